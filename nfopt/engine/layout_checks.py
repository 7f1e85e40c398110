"""Refusing a step that depends on what a parameter's axes mean, where that is not known."""

from collections.abc import Iterator, Mapping

from nfopt.arrays.layouts import Layout
from nfopt.engine.needs import Needs
from nfopt.errors import NfoptError
from nfopt.plan import selectors
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan
from nfopt.plan.readings import Need, essence
from nfopt.plan.roles import Verdict


def check(plan: Plan) -> None:
    """Raises if a rule would have to guess a layout, cannot follow one, or is not for a role."""
    needs = Needs(plan)
    doubtful = [
        path
        for group in plan.active
        for path, reading in group.readings.items()
        if reading.doubt and _asks(group, path) and needs.of(path) > reading.suffices
    ]
    if doubtful:
        with in_group(group := plan.group_of[doubtful[0]]):
            raise selectors.unknown(
                f"{group.cls.__name__} needs the layout", doubtful, plan.tree, plan.readings
            )
    for group in plan.active:
        _check_roles(group)
        if group.has_group_rule:
            _check_group_rule(needs, group)


def _asks(group: Group, path: str) -> bool:
    """A subclass in NFNets' style sees arrays as NFNets' classes do."""
    return not (group.own_layout or (group.cls.reads_path and group.readings[path].is_inferred))


def _check_group_rule(needs: Needs, group: Group) -> None:
    """Raises if an optax group has a layout that should change its step, and cannot."""
    shapes = {path: needs.plan.trained[path].shape for path in group.paths}
    changed = {p: x for p, x in group.layouts.items() if not x.is_as_stored(shapes[p])}
    if not changed:
        return
    layers = {path: layout.layer_shape(shapes[path]) for path, layout in changed.items()}
    need = max(needs.of_group_rule(group, x) for x in ({}, layers))
    stacks = [path for path, layout in changed.items() if layout.axes("s")]
    if paths := {Need.STACK: stacks, Need.ORDER: list(changed)}.get(need):
        with in_group(group, paths[0]):
            raise NfoptError(
                f"{group.cls.__name__} cannot follow the layout {changed[paths[0]].letters!r}: it "
                "mixes an array's elements, and optax sees arrays as they are stored. Use one of "
                "nfopt's rules here. Or, to accept that, give these paths the layout null."
            )


def _check_roles(group: Group) -> None:
    if group.selector.keys() & {"role", *selectors.BY_PATH}:
        return
    for path, reading in group.readings.items():
        if reading.role in group.cls.unfit_roles:
            with in_group(group, path):
                raise NfoptError(
                    f"{group.cls.__name__} is not meant for the role {reading.role!r}. Add a group "
                    f"before this one: {{role: [{', '.join(group.cls.unfit_roles)}], opt: AdamW, "
                    "lr: 1e-3}. Or, if that is meant, have a group name it by its path or its role."
                )


def inferred_paths(plan: Plan) -> list[str]:
    """Those whose layout comes from the tree alone, and may decide their group or their step."""

    def may_matter(path: str, group: Group) -> bool:
        is_by_layer = group.rule and (group.modifiers.over_layers or not group.cls.elementwise)
        has_rule = (is_by_layer or group.has_group_rule) and _asks(group, path)
        return bool(has_rule) or path in by_kind

    by_kind = set(_sorted_by_kind(plan))
    return [
        path
        for path, reading in plan.readings.items()
        if reading.is_inferred
        and plan.tree.shapes[path].ndim > 1
        and may_matter(path, plan.group_of[path])
    ]


def _sorted_by_kind(plan: Plan) -> Iterator[str]:
    """The paths that a group has taken or passed over for their `kind`."""
    left = set(plan.tree.shapes)
    for group in plan.groups:
        if "kind" in group.selector:
            rest = {key: x for key, x in group.selector.items() if key != "kind"}
            yield from left.intersection(selectors.pick(rest, plan.tree, plan.readings, ()))
        left -= set(group.paths)


def check_against(plan: Plan, verdicts: Mapping[str, Verdict]) -> None:
    """Raises if the model uses a parameter otherwise than was inferred, and that matters."""
    needs, by_kind, wrong = Needs(plan), set(_sorted_by_kind(plan)), {}
    # A loss without matrices, such as a quadratic, says nothing of inputs and outputs.
    has_matrices = any({"i", "o"} <= set(x.letters or "") for x in verdicts.values())
    for path in inferred_paths(plan):
        verdict = verdicts[path]
        letters = verdict.guess if "s" in verdict.guess else verdict.letters
        if letters and ("s" in letters or (has_matrices and "o" in letters)):
            layout, group = Layout.of(letters, plan.tree.shapes[path].shape), plan.group_of[path]
            is_misplaced = path in by_kind and plan.readings[path].is_vector == layout.is_matrix
            if is_misplaced or (
                group.rule and _asks(group, path) and _differs(needs, path, layout)
            ):
                wrong[path] = letters
    if wrong:
        path, letters = next(iter(wrong.items()))
        more = f", and {len(wrong) - 1} more likewise" * (len(wrong) > 1)
        raise NfoptError(
            f"The loss uses {path!r} as {letters!r}, which the optimizer could not tell from the "
            f"params{more}. Build it from nfopt.read_model(loss, params, ...) in their place, or "
            f"add {selectors.layouts_line(wrong, plan.tree)}."
        )


def _differs(needs: Needs, path: str, layout: Layout) -> bool:
    group, shape = needs.plan.group_of[path], needs.plan.trained[path].shape

    def differs_in(need: Need) -> bool:
        return essence(group.layouts.get(path), shape, need) != essence(layout, shape, need)

    most = Need.MATRIX if group.has_matrix_rule else Need.ORDER
    return differs_in(most) and differs_in(needs.of(path))  # The second takes a trace.
