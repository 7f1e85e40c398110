"""Settings that are valid but have no effect. They are no errors, as one config may serve several
models, and a script may switch a feature off without removing what goes with it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from nfopt.errors import some
from nfopt.hypers import declared
from nfopt.plan import selectors
from nfopt.plan.group import Group
from nfopt.plan.plan import Plan


def idle_settings(plan: Plan) -> Iterator[str]:
    """A sentence for each."""
    if plan.tree.floats:
        yield (
            f"Python numbers are not trained, and the params have some: {some(plan.tree.floats)}. "
            "To train one, pass jnp.asarray(x). Otherwise keep it out of the params."
        )
    trained = [x for x in plan.groups if x.rule and (x.paths or x.is_optional)]
    for name, value in plan.top.items():
        heirs = [group for group in trained if group.inherits and name not in group.own]
        if plan.active and _is_chosen(plan.rule, name, value):
            if not heirs:
                yield f"No trained group inherits {name} from the top level, so it does nothing."
            elif all(missing := [_missing(group, name) for group in heirs]):
                yield f"{name} does nothing without {missing[0]}. Add that, or remove it."
    for group in plan.active:
        for name, value in group.own.items():
            if _is_chosen(group.rule, name, value) and (other := _missing(group, name)):
                yield f"Group {group.name!r}: {name} does nothing without {other}."
    for glob, factor in plan.lr_scales.items():
        picked = selectors.matching(glob, plan.group_of, plan.tree.unboxed, "glob")
        if not picked & plan.trained.keys():
            yield f"lr_scales: {glob!r} picks only frozen parameters, so {factor} does nothing."


def _is_chosen(rule: Any, name: str, value: Any) -> bool:
    """Whether the value is one that nobody had to give: not required, off or the default."""
    if value is None or value is False or rule.reads_path:  # A subclass passes defaults.
        return False
    hyper = declared(rule).get(name)
    if hyper is None:  # a storage setting
        return True
    is_default = isinstance(value, int | float | str) and value == hyper.default
    return hyper.default is not dataclasses.MISSING and not is_default


def _missing(group: Group, name: str) -> str | None:
    """The hyperparameter that `name` needs, if it is off."""
    own: Any = group.rule
    if name == "cautious_decay" and group.modifiers.cautious_decay:
        is_off = group.modifiers.hyperball or group.hypers.get(own.decay_name) is None
        return own.decay_name if is_off and group.modifiers.weight_decay_rate is None else None
    other = own.needs.get(name)
    return other if other and group.hypers[other] is None else None
