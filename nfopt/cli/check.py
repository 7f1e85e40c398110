"""`nfopt check`: building a config's optimizer, with or without a model, and reporting on it."""

import itertools
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.trees import PyTree, count_bytes
from nfopt.checkpoints import changes, record
from nfopt.cli import memory
from nfopt.config.read import build, recipe_in
from nfopt.config.recipe import Recipe
from nfopt.engine import describe
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, brief, located, printable, table
from nfopt.hypers import required
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.plan import selectors, widths
from nfopt.plan.build import our_keys
from nfopt.plan.by_glob import checked_factors, checked_layouts
from nfopt.plan.model import Model
from nfopt.plan.params import group_name
from nfopt.plan.plan import Plan
from nfopt.rules.registry import find_rule

_MOST_AXES = 8


def check(
    path: str,
    params: PyTree,
    saved: record.Json | None,
    devices: int | None = None,
    fsdp: bool = False,
) -> tuple[Plan, str]:
    """The plan and the report. `saved` is a checkpoint's record of its optimizer."""
    with recipe_in(path) as recipe:
        opt = _without_model(recipe) if params is None else build(params, recipe)
    _try_a_step(opt)
    _warn_of_stray_dashes(recipe.groups or [])
    plan, spec = engine_of(opt).plan, engine_of(opt).spec
    if params is None:
        return plan, "\n".join([*_groups(plan, recipe), "", _valid(path, alone=True)])
    if saved and (
        found := changes.differences(record.as_read_by(plan, saved), record.record(plan))
    ):
        warnings.warn(
            f"The checkpoint was saved with another optimizer: {'; '.join(found[:6])}. To resume "
            "with this one, call restore(state, adopt=True).",
            stacklevel=1,
        )
    lines = [*_parameters(spec), "", describe.describe(spec, with_paths=False), ""]
    params = params.params if isinstance(params, Model) else params
    lines += [*memory.report(spec, params, devices, fsdp), ""] if devices else []
    return plan, "\n".join([*lines, _memory(spec), _valid(path, alone=False)])


def _valid(path: str, alone: bool) -> str:
    rest = " To see what its patterns pick, add --model or --checkpoint." if alone else ""
    return f"{printable(path)} is valid.{rest}"


def _warn_of_stray_dashes(groups: list[dict[str, Any]]) -> None:
    picking = set(selectors.SELECTORS)
    for index, (group, after) in enumerate(itertools.pairwise(groups)):
        if group.keys() <= picking and not after.keys() & {"name", *picking}:
            warnings.warn(
                f"Group {brief(group_name(group, index))} only picks, and the next takes all that "
                "is left. If they are meant as one, remove the dash between them; if not, name "
                "them.",
                stacklevel=1,
            )


def _try_a_step(opt: Optimizer) -> None:
    """Traces one, which finds a fault in a rule's `update`. The trees are flat dicts by path."""
    perturbs = engine_of(opt).plan.wrapper_with(lambda cls: cls.perturbs)
    grad_fn = (lambda params: params) if perturbs else None
    shapes = engine_of(opt).plan.trained
    jax.eval_shape(
        lambda p, states: opt.step(p, p, states, grad_fn=grad_fn), shapes, engine_of(opt).spec.tree
    )


def _without_model(recipe: Recipe) -> Optimizer:
    """For a model that has one stand-in for each group, of a rank that its rule takes."""
    if recipe.lr_scales is not None:
        with located("lr_scales", "lr_scales"):
            checked_factors(recipe.lr_scales)
    if recipe.layouts is not None:
        with located("layouts", "layouts"):
            checked_layouts(recipe.layouts)
    with located("tuned_on", "tuned_on"):
        widths.checked(recipe.tuned_on)
    recipe = recipe._replace(tuned_on=None)
    given, groups = [], recipe.groups
    if isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
        given, groups = groups, _picking_stand_ins(groups, recipe)
    if recipe.rule and given and (missing := _missing(recipe)):
        warnings.warn(
            f"The top level has no {missing}, so the groups must cover every parameter.",
            stacklevel=1,
        )
    elif recipe.rule or not given:
        given = [*given, {}]
    errors = []
    for rank in (2, 4, 3, 1):
        params = {_name(i): _stand_in(recipe.top, group, rank) for i, group in enumerate(given)}
        try:
            return build(
                params, recipe._replace(groups=groups, lr_scales=None, layouts={"*": None})
            )
        except NfoptError as error:
            errors.append(error)
    raise errors[0]


def _missing(recipe: Recipe) -> str:
    return " or ".join(name for name in required(recipe.rule) if name not in recipe.top)


def _name(index: int) -> str:
    return f"(stand-in {index})"


def _picking_stand_ins(groups: list[dict[str, Any]], recipe: Recipe) -> list[dict[str, Any]]:
    """The groups, with their selectors checked and replaced."""
    replaced: list[dict[str, Any]] = []
    earlier: list[dict[str, Any]] = []
    for index, group in enumerate(groups):
        with located(f"Group {brief(group_name(group, index))}", "groups", index):
            own = _selector(group, recipe)
            selectors.check(own)
            if "params" in own:
                raise NfoptError("A file cannot hold params. Use match.", keys=("params",))
            if own.get("min_ndim", 0) > own.get("max_ndim", float("inf")):
                raise NfoptError("min_ndim is above max_ndim, so it picks nothing.")
            if any(other == {"match": "*"} or other.items() <= own.items() for other in earlier):
                raise NfoptError(
                    "It picks nothing: an earlier group takes all that fits it, and the first "
                    "wins. Move this group up, or remove it."
                )
        earlier.append(own)
        rest = {key: value for key, value in group.items() if key not in own}
        replaced.append(rest | {"match": _name(index)} if own else rest)
    return replaced


def _selector(group: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    keys = our_keys(selectors.SELECTORS, find_rule(group["opt"]) if "opt" in group else recipe.rule)
    return {key: group[key] for key in keys if key in group}


def _stand_in(top: dict[str, Any], group: dict[str, Any], rank: int) -> jax.ShapeDtypeStruct:
    given = group if "opt" in group else top | group
    stacked, unit = (
        int(x) if isinstance(x, int | float) and abs(x) < _MOST_AXES else 0
        for x in (given.get("stack_axes"), given.get("unit_axis"))
    )
    rank = max(rank + max(stacked, 0), abs(unit) + 1, group.get("min_ndim", 0))
    is_vector = "vector" in (group.get("kind"), *selectors.listed(group.get("role")))
    rank = min(rank, group.get("max_ndim", rank), 1 if is_vector else _MOST_AXES)
    return jax.ShapeDtypeStruct((4,) * int(rank), jnp.float32)


def _groups(plan: Plan, recipe: Recipe) -> list[str]:
    rows = [("group", "rule", "picks")]
    details: list[list[str]] = [[]]
    for index, group in enumerate(plan.groups):
        given = recipe.groups[index] if group.keys else {}
        picks = describe.settings(_selector(given, recipe))
        rows.append((group.name, describe.rule_name(group), picks or "all that is left"))
        details.append(describe.wrap(describe.group_settings(group)))
    lines = describe.with_details(table(rows, numbers=0), details)
    scales = [
        f"lr x {describe.factor(x)} for {glob}" for glob, x in (recipe.lr_scales or {}).items()
    ]
    scales += [f"layout {x or 'null'} for {glob}" for glob, x in (recipe.layouts or {}).items()]
    return [*lines, *map(printable, [*scales, *map(describe.wrapper_settings, plan.wrappers)])]


def _parameters(spec: StateSpec) -> list[str]:
    plan = spec.plan
    titles = ("parameter", "shape", *describe.READING, "group", "rule", "lr x", "state bytes")
    rows: list[tuple[str, ...]] = [titles]
    for path, shape in plan.tree.shapes.items():
        group, scale = plan.group_of[path], plan.scales.get(path)
        factor = "" if scale is None or not group.rule else describe.factor(scale)
        size = f"{count_bytes(spec.param_states.get(path)):,}"
        treatment = (group.name, describe.rule_name(group), factor, size)
        rows.append((path, str(shape.shape), *describe.reading(plan, path), *treatment))
    if not describe.has_readings(plan):
        rows = [row[:2] + row[2 + len(describe.READING) :] for row in rows]
    return table(rows, numbers=2)


def _memory(spec: StateSpec) -> str:
    state, params = count_bytes(spec.tree), count_bytes(spec.plan.tree.shapes)
    count = max(sum(x.size for x in spec.plan.tree.shapes.values()), 1)
    usual, without = (
        f"{memory.size(n)} ({n / count:.3g} bytes a parameter)"
        for n in (state + params + count_bytes(spec.plan.trained), state + params)
    )
    return (
        f"State memory: {memory.size(state)}, beside {memory.size(params)} of params.\n"
        f"With gradients, that is {usual}. Without, as with update_in_backward, {without}."
    )
