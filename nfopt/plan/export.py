"""A plan as the plain data of a config."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.errors import NfoptError
from nfopt.hypers import Adapter, declared, is_number
from nfopt.plan.group import DEFAULT, Group, WrapperSpec
from nfopt.plan.params import group_name
from nfopt.plan.plan import Plan
from nfopt.plan.selectors import exact_glob
from nfopt.rules.base import Rule
from nfopt.rules.registry import RULES
from nfopt.schedules import spelling
from nfopt.wrappers.base import WRAPPERS


def write_config(plan: Plan) -> dict[str, Any]:
    config = {"opt": _rule(plan.rule), **as_data(plan.top)}
    groups: list[dict[str, Any]] = []
    for group in plan.groups:
        is_rest = group.name == DEFAULT and group.inherits and not (group.selector or group.own)
        if group.paths and not is_rest:
            named = {} if group.name == group_name({}, len(groups)) else {"name": group.name}
            groups.append({**named, **_selector(plan, group), **_treatment(group)})
    if groups:
        config["groups"] = groups
    if plan.lr_scales:
        config["lr_scales"] = as_data(plan.lr_scales)
    if plan.factors:
        config["tuned_on"] = {exact_glob(path): dict(x) for path, x in plan.factors.items()}
    if layouts := {**plan.layout_globs, **_found_layouts(plan)}:
        config["layouts"] = layouts
    keys = [wrapper.cls.key for wrapper in plan.wrappers]
    if keys != [key for key in WRAPPERS if key in keys]:
        written = " around ".join(wrapper.cls.__name__ for wrapper in plan.wrappers)
        order = ", ".join(wrapper.__name__ for wrapper in WRAPPERS.values())
        raise NfoptError(
            f"A config cannot express {written}. It applies wrappers in this order, outermost "
            f"first: {order}. Nest them that way, or build this optimizer in Python."
        )
    for key in declared(plan.rule).keys() & keys if plan.rule else ():
        raise NfoptError(
            f"A config cannot express {WRAPPERS[key].__name__} here, as {key} is a field of the "
            "top level's rule. Rename that, or build this optimizer in Python."
        )
    return {**config, **{wrapper.cls.key: _wrapper(plan, wrapper) for wrapper in plan.wrappers}}


def _found_layouts(plan: Plan) -> dict[str, str]:
    """Those that the groups follow, from the model or the tree. A plain vector needs none."""
    return {
        exact_glob(path): layout.letters
        for group in plan.groups
        for path, layout in group.layouts.items()
        if group.readings[path].source in ("model", "tree") and layout.letters not in ("", "o")
    }


def _wrapper(plan: Plan, wrapper: WrapperSpec) -> Any:
    groups = {x.name: wrapper.groups[x.name] for x in plan.active if x.name in wrapper.groups}
    values = as_data({**wrapper.hypers, **({"groups": groups} if groups else {})})
    return values if len(values) > 1 else next(iter(values.values()), True)


def _selector(plan: Plan, group: Group) -> dict[str, Any]:
    """As it was given, unless it needs Python or the `Model`."""
    needs_more = {"params", "where", *(("kind", "role") if plan.tree.verdicts else ())}
    is_text = not any(isinstance(x, re.Pattern) for x in jax.tree.leaves(dict(group.selector)))
    if is_text and not group.selector.keys() & needs_more:
        return as_data(group.selector)
    return {"match": [exact_glob(path) for path in group.paths]}


def _treatment(group: Group) -> dict[str, Any]:
    if group.rule is None:
        return {"frozen": True}
    return ({} if group.inherits else {"opt": _rule(group.rule)}) | as_data(group.own)


def _rule(rule: type[Rule] | None) -> Any:
    if rule is None:
        return "Hybrid"
    if issubclass(rule, Adapter) and rule.config_name:
        return rule.config_name
    return rule.__name__ if RULES.get(rule.__name__) is rule else rule


def as_data(value: Any) -> Any:
    """`value` in dicts, lists and Python numbers, as far as it can be."""
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [as_data(item) for item in value]
    if spelled := spelling(value):
        return {"schedule": spelled[0], **as_data(spelled[1])}
    if isinstance(value, np.dtype | type(jnp.float32)) or (
        isinstance(value, type) and issubclass(value, np.generic)
    ):
        return np.dtype(value).name
    if hasattr(value, "item") and not isinstance(value, jax.core.Tracer | type):
        return (
            value.item() if is_number(value) or (value.shape, value.dtype) == ((), bool) else value
        )
    return value
