"""Making and changing plans, with all the checks that shapes alone allow."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nfopt import hypers
from nfopt.errors import NfoptError, brief, located, our_names, some, suggest, suggest_key
from nfopt.hypers import Hyper, Hypers, declared
from nfopt.modifiers.settings import Modifiers
from nfopt.plan import by_glob, selectors, sources
from nfopt.plan.containers import UnorderedGroups
from nfopt.plan.group import DEFAULT, ENGINE_KEYS, Group, WrapperSpec, in_group
from nfopt.plan.params import ParamTree, group_name
from nfopt.plan.plan import Plan
from nfopt.plan.selectors import SELECTORS
from nfopt.rules.base import GroupRule, Rule
from nfopt.rules.registry import RULES, find_rule, require_rowwise
from nfopt.storage.precision import Precision
from nfopt.storage.sketch import Sketch
from nfopt.wrappers.base import WRAPPERS, Wrapper

GROUP_KEYS = ("name", "opt", "frozen", *SELECTORS)
TOP_KEYS = ("opt", "groups", "lr_scales", "layouts", "tuned_on")
# A config needs these for its structure. A rule's field shadows any other key of its name.
RESERVED_KEYS = (
    "opt",
    "groups",
    "lr_scales",
    "lr_scale",
    "name",
    "frozen",
    "params",
    "match",
    "regex",
)
Claim = tuple[tuple[str, ...], tuple[str, ...]]


def build_plan(
    tree: ParamTree,
    top: Hypers,
    specs: Sequence[Mapping[str, Any]],
    lr_scales: Any,
    given_layouts: Any,
    tuned_on: Any,
) -> Plan:
    """The plan for a top level (`opt` and hyperparameters) and groups, in order."""
    top = dict(top)
    with located("Top level"):
        rule = find_rule(top.pop("opt", None))
        _refuse_wrappers(top, rule)
        if rule:
            top = _checked(rule, top, (*TOP_KEYS, *WRAPPERS))
        elif top:
            _refuse_without_rule(top, (*TOP_KEYS, *WRAPPERS))

    with located("layouts", "layouts"):
        given_layouts = {} if given_layouts is None else given_layouts
        readings = sources.read_all(tree, by_glob.layouts_by_path(given_layouts, tree))

    groups: list[Group] = []
    taken: dict[str, Group] = {}
    claim = functools.partial(_claim, tree, readings, taken, isinstance(specs, UnorderedGroups))
    for index, spec in enumerate(specs):
        name = group_name(spec, index)
        with located(f"Group {name!r}", "groups", index):
            group = _group(name, spec, rule, claim)
        groups.append(dataclasses.replace(group, keys=("groups", index)))
        taken.update(dict.fromkeys(group.paths, groups[-1]))
    rest = tuple(path for path in tree.shapes if path not in taken)
    if rest and not rule:
        raise NfoptError(
            f"Parameters in no group: {some(rest)}. Add a group for them, with an opt or "
            "frozen: true, or give the top level an opt.",
            keys=("groups",),
        )
    if rest:
        groups.append(Group(DEFAULT, rest, {}, rule, inherits=True, own={}, hypers={}))
    for index, group in enumerate(groups):
        paths = tuple(path for path in group.paths if taken.get(path, group) is group)
        own = {path: readings[path] for path in paths}
        group = _complete(dataclasses.replace(group, paths=paths, readings=own), top)
        groups[index] = sources.with_layouts(group, tree)
    _check_names(groups)
    for group in groups:
        _check_real(group, tree)
    with located("lr_scales", "lr_scales"):
        factors = by_glob.checked_factors({} if lr_scales is None else lr_scales)
        scales = by_glob.scales_by_path(factors, tree, groups)
    patterns = by_glob.checked_layouts(given_layouts)
    by_path = factors, scales, patterns, readings
    return Plan(tree, rule, top, tuple(groups), *by_path, tuple(specs), tuned_on)


def with_top(plan: Plan, name: str, value: Any) -> Plan:
    """The plan with another value for one top-level hyperparameter."""
    if not (plan.rule and name in declared(plan.rule)):
        for spec in filter(lambda spec: name in spec.hypers, plan.wrappers):
            values = {**spec.hypers, **hypers.check_all(spec.cls, {name: value})}
            new = dataclasses.replace(spec, hypers=values)
            _check_needs(new)
            return dataclasses.replace(
                plan, wrappers=tuple(new if x is spec else x for x in plan.wrappers)
            )
    if plan.rule is None:
        raise NfoptError(
            f"This optimizer has no top-level {name}: each group has its own values. Pass "
            f"overrides={{{name!r}: value}} to step."
        )
    given = {name: value}
    if name not in _for_engine(plan.rule, plan.top_values()):  # `_complete` checks those.
        given = hypers.check_all(plan.rule, given, plan.top_values())
    top = {**plan.top, **given}
    groups = tuple(sources.with_layouts(_complete(group, top), plan.tree) for group in plan.groups)
    return dataclasses.replace(plan, top=top, groups=groups)


def add_wrapper(plan: Plan, wrapper: type[Wrapper], given: Hypers, groups: Any) -> Plan:
    """The plan with `wrapper` around it."""
    if plan.wrapper_with(lambda cls: cls is wrapper):
        raise NfoptError(f"The optimizer has a {wrapper.__name__} already. Use each wrapper once.")
    if inner := plan.wrapper_with(lambda cls: wrapper.key in cls.must_enclose):
        ours, theirs = wrapper.__name__, inner.cls.__name__
        raise NfoptError(
            f"It cannot go outside {theirs}, which must get the gradients as they are. Write "
            f"{theirs}({ours}(opt, ...))."
        )
    values = hypers.with_defaults(wrapper, hypers.check_all(wrapper, given))
    spec = WrapperSpec(wrapper, values, _by_group(plan, wrapper, {} if groups is None else groups))
    _check_needs(spec)
    # An observer means the same anywhere, so it takes the place that it has in a config.
    observers = [x for x in (spec, *plan.wrappers) if x.cls.observes]
    rest = [x for x in (spec, *plan.wrappers) if x not in observers]
    at = next((i for i, x in enumerate(rest) if x.cls.follows_updates), len(rest))
    return dataclasses.replace(plan, wrappers=(*rest[:at], *observers, *rest[at:]))


def _check_needs(spec: WrapperSpec) -> None:
    levels = [spec.values(name) for name in (None, *spec.groups)]
    for name, other in spec.cls.needs.items():
        given_at = [level for level in levels if level[name] is not None]
        if given_at and not any(level[other] for level in given_at):
            raise NfoptError(f"{name} does nothing without {other}=True. Add that, or remove it.")


def _by_group(plan: Plan, wrapper: type[Wrapper], groups: Any) -> dict[str, Hypers]:
    if groups and not wrapper.per_group:
        raise NfoptError(f"{wrapper.__name__} acts on all groups together, so it takes no groups.")
    if not isinstance(groups, Mapping) or not all(isinstance(x, Mapping) for x in groups.values()):
        raise NfoptError(f"groups must map a group's name to its values, got {brief(groups)}.")
    trained = [x.name for x in plan.groups if x.rule and (x.paths or x.is_optional)]
    checked: dict[str, Hypers] = {}
    for name, given in groups.items():
        if name not in trained:
            raise NfoptError(
                f"No trained group has the name {name!r}. {suggest(name, trained)}",
                keys=("groups", name),
            )
        with located(f"Group {name!r}", "groups", name):
            checked[name] = hypers.check_all(wrapper, given)
    return checked


def _claim(
    tree: ParamTree, readings: Any, taken: Mapping[str, Group], is_unordered: bool, selector: Hypers
) -> Claim:
    """The paths that a selector gets, and those that it leaves to earlier groups."""
    picked = selectors.pick(selector, tree, readings, taken)
    paths = tuple(path for path in picked if path not in taken)
    own = set(paths)
    shadowed = tuple(path for path in picked if path not in own)
    if shadowed and is_unordered:
        raise NfoptError(
            f"It and group {taken[shadowed[0]].name!r} both fit {shadowed[0]!r}, and a ConfigDict "
            "does not keep their order. Make their selectors disjoint, or give a list of groups."
        )
    if picked and not paths and "role" not in selector:
        raise NfoptError(
            f"It picks nothing: group {taken[picked[0]].name!r} comes first and takes "
            f"{picked[0]!r}, and the first group that fits wins. Move this group up, or remove it."
        )
    return paths, shadowed


def our_keys(keys: Iterable[str], rule: type[Rule] | None) -> list[str]:
    """Those of nfopt's config keys that no field of `rule` shadows."""
    return [key for key in keys if key in RESERVED_KEYS or not (rule and key in declared(rule))]


def _group(
    name: str,
    spec: Mapping[str, Any],
    top_rule: type[Rule] | None,
    claim: Callable[[Hypers], Claim],
) -> Group:
    rule = find_rule(spec["opt"]) if "opt" in spec else top_rule
    selector = {key: spec[key] for key in our_keys(SELECTORS, rule) if key in spec}
    paths, shadowed = claim(selector)
    make = functools.partial(Group, name, paths, selector, hypers={}, shadowed=shadowed)
    own = {key: value for key, value in spec.items() if key not in our_keys(GROUP_KEYS, rule)}
    _refuse_wrappers(own, rule)
    Hyper(kind="flag").check("frozen", spec.get("frozen"))
    if spec.get("frozen"):
        if unused := [key for key in ("opt", *own) if spec.get(key) is not None]:
            raise NfoptError(f"It is frozen, so {some(unused)} would do nothing. Remove one.")
        return make(None, inherits=False, own={})
    if rule is None:
        _refuse_other_name_for_opt(own)
        raise NfoptError("It has no optimizer. Give it an opt, such as 'Adam', or frozen: true.")
    # Scripts that switch between rules turn off features that only some of them have.
    foreign = {key for other in RULES.values() for key in declared(other)} - set(declared(rule))
    foreign -= set(ENGINE_KEYS)
    if rule.decay_name != "weight_decay":  # Its own decay would stay on.
        foreign.discard("weight_decay")
    own = {key: value for key, value in own.items() if value is not None or key not in foreign}
    own = _checked(rule, own, GROUP_KEYS)
    return make(rule, inherits="opt" not in spec, own=own)


def _checked(rule: type[Rule], given: Hypers, other_keys: Sequence[str]) -> dict[str, Any]:
    """A level's hyperparameters, storage settings and modifiers, checked."""
    taken = declared(rule).keys() & RESERVED_KEYS
    if taken and dataclasses.is_dataclass(rule):
        raise NfoptError(
            f"{rule.__name__}'s field {some(taken)} is a config key. Rename the field."
        )
    storage = _for_engine(rule, given)
    _sketch(rule, storage)
    Modifiers.parse(storage)
    if Precision.parse(storage).changes().get("state_dtype") and issubclass(rule, GroupRule):
        raise NfoptError(
            f"state_dtype is for nfopt's rules, and {rule.__name__} keeps its own state."
        )
    rest = {key: value for key, value in given.items() if key not in storage}
    return {**hypers.check_all(rule, rest, (*other_keys, *ENGINE_KEYS)), **storage}


def _for_engine(rule: type[Rule], given: Hypers) -> dict[str, Any]:
    return {key: given[key] for key in ENGINE_KEYS if key in given and key not in declared(rule)}


def _sketch(rule: type[Rule], given: Hypers) -> Sketch | None:
    if given.get("sketch") is None or given["sketch"] is False:
        return None
    with located("sketch", "sketch"):
        require_rowwise(rule, "keep its buffers in sketches")
        return Sketch.parse(given["sketch"])


def _complete(group: Group, top: Hypers) -> Group:
    if group.rule is None or not (group.paths or group.is_optional):
        return group
    given = {**(top if group.inherits else {}), **group.own}
    storage = _for_engine(group.rule, given)
    with in_group(group):
        modifiers = Modifiers.parse(storage)
        given |= modifiers.defaults(group.rule, given, group.own)
    try:
        values = hypers.with_defaults(group.rule, given)
    except NfoptError as error:
        why = "" if group.inherits else " A group with its own opt inherits nothing."
        with in_group(group):
            raise NfoptError(f"{error}{why}") from None
    sketch, precision = _sketch(group.rule, storage), Precision.parse(storage)
    return dataclasses.replace(
        group, hypers=values, sketch=sketch, precision=precision, modifiers=modifiers
    )


def _refuse_wrappers(given: Hypers, rule: type[Rule] | None) -> None:
    for key in given.keys() & our_keys(WRAPPERS, rule):
        raise NfoptError(
            f"{key!r} wraps a whole optimizer. Put it at the top level of a config, or use "
            f"nfopt.{WRAPPERS[key].__name__}(opt, ...).",
            keys=(key,),
        )


def _refuse_without_rule(given: Hypers, known: Sequence[str]) -> None:
    _refuse_other_name_for_opt(given)
    key, value = next(iter(given.items()))
    if key in ENGINE_KEYS or any(key in declared(rule) for rule in RULES.values()):
        fix = "Add an opt beside it, or move it into the groups."
    else:
        fix = suggest_key(key, known)
    raise NfoptError(
        f"No opt is given here, so {key!r} (set to {brief(value)}) would do nothing. {fix}",
        keys=(key,),
    )


def _refuse_other_name_for_opt(given: Hypers) -> None:
    for key in (key for key in given if "opt" in our_names(key)):
        raise NfoptError(
            f"Unknown key {brief(key)} (set to {brief(given[key])}). Did you mean 'opt'?",
            keys=(key,),
        )


def _check_names(groups: Sequence[Group]) -> None:
    seen: set[str] = set()
    for group in groups:
        if not isinstance(group.name, str) or not group.name:
            raise NfoptError(f"A group's name must be text, got {group.name!r}.", keys=group.keys)
        if group.name in seen:
            top = " (the top level's group has that name)" if group.name == DEFAULT else ""
            raise NfoptError(
                f"Two groups have the name {group.name!r}{top}. Rename one.", keys=group.keys
            )
        seen.add(group.name)


def _check_real(group: Group, tree: ParamTree) -> None:
    for path in group.paths if group.rule else ():
        if tree.shapes[path].dtype.kind == "c":
            raise NfoptError(
                f"Parameter {path!r} is complex, and the rules are for real numbers. Store its "
                "real and imaginary parts as separate arrays, or freeze it."
            )
