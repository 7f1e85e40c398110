"""Sorting the `overrides` of a step by group and wrapper."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nfopt.errors import NfoptError, brief, located, suggest
from nfopt.hypers import NON_NEGATIVE, Hyper, Hypers, declared, is_same, split_betas
from nfopt.modifiers.settings import DECAY_RATE, SHARE
from nfopt.plan.group import Group
from nfopt.plan.plan import Plan

Changes = dict[str, dict[str, Any]]  # a group's name or a wrapper's scope -> name -> value


@dataclass(frozen=True)
class _Target:
    scope: str
    cls: Any
    values: Hypers
    on_hyperball: bool = False
    label: str = ""

    @property
    def unused(self) -> str | None:
        return self.cls.decay_name if self.on_hyperball else None

    @functools.cached_property
    def offer(self) -> dict[str, Hyper]:
        """What can be overridden here."""
        fixed = (*getattr(self.cls, "init_only", ()), self.unused)
        hypers = declared(self.cls).items()
        offer = {n: hyper for n, hyper in hypers if hyper.varies(self.values[n]) and n not in fixed}
        offer |= {DECAY_RATE: SHARE} if self.values.get(DECAY_RATE) is not None else {}
        return {**offer, "lr_scale": NON_NEGATIVE} if "lr" in offer else offer


def resolve(plan: Plan, overrides: Any) -> Changes:
    """What `overrides` changes where. A group's own entry wins."""
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping):
        raise NfoptError(
            f"overrides must be a mapping such as {{'lr': 0.1}}, got {brief(overrides)}."
        )
    groups = {group.name: group for group in plan.groups}
    # A group may have a hyperparameter's name. Its entry is then the one that is a mapping.
    fields = {name for owner in plan.owners for name in declared(owner)} | {"lr_scale", "betas"}
    by_group = {
        name: entry
        for name, entry in overrides.items()
        if name in groups and (name not in fields or isinstance(entry, Mapping))
    }
    changes: Changes = {}
    for name, entry in by_group.items():
        with located(f"overrides for group {name!r}"):
            if not isinstance(entry, Mapping):
                raise NfoptError(f"Give a mapping such as {{'lr': 0.1}}, not {brief(entry)}.")
            if not (
                groups[name] in plan.active or (groups[name].rule and groups[name].is_optional)
            ):
                raise NfoptError("It is frozen or empty, so it has nothing to override.")
            _spread(entry, plan, [groups[name]], changes, everywhere=False)
    with located("overrides"):
        general = {key: value for key, value in overrides.items() if key not in by_group}
        _spread(general, plan, plan.active, changes, everywhere=True)
    return changes


def _spread(
    entries: Hypers, plan: Plan, groups: list[Group], changes: Changes, everywhere: bool
) -> None:
    """Gives each entry to the rules that have its name, or else to the wrappers that do."""
    if not entries:
        return
    rules = [_Target(x.name, x.rule, x.settings, x.modifiers.hyperball, x.name) for x in groups]
    wrappers = []
    for wrapper in plan.wrappers:
        names = [group.name for group in groups] if wrapper.cls.per_group else [None] * everywhere
        wrappers += [
            _Target(wrapper.scope(n), wrapper.cls, wrapper.values(n), label=n or "") for n in names
        ]
    known = {name: None for target in rules + wrappers for name in target.offer}
    for name, value in split_betas(entries, known).items():
        if name not in known:
            others = [group.name for group in groups] if everywhere else []
            raise NfoptError(_why_not(name, rules + wrappers, [*known, *others]))
        if name == "lr_scale" and (left := [x.scope for x in rules if name not in x.offer]):
            raise NfoptError(
                f"lr_scale cannot reach group {left[0]!r}, which has no lr. Give it to the other "
                "groups by name."
            )
        takers = [x for x in rules if name in x.offer] or [x for x in wrappers if name in x.offer]
        for target in takers:
            target.offer[name].check_argument(name, value)
        takers = [x for x in takers if name not in changes.get(x.scope, {})]
        _require_one_value(name, [x for x in takers if x.label and name != "lr_scale"])
        for target in takers:
            changes.setdefault(target.scope, {})[name] = value


def _require_one_value(name: str, takers: list[_Target]) -> None:
    for one, other in itertools.pairwise(takers):
        if not is_same(one.values[name], other.values[name]):
            scale = " To scale every group's rate, pass lr_scale." if name == "lr" else ""
            raise NfoptError(
                f"Groups {one.label!r} and {other.label!r} differ in {name}, and one value would "
                f"replace both.{scale} To set one group's, pass {{{one.label!r}: {{{name!r}: x}}}}."
            )


def _why_not(name: str, targets: list[_Target], known: list[str]) -> str:
    for target in targets:
        if hyper := declared(target.cls).get(name):
            if name == target.unused:
                return f"hyperball keeps each layer's norm, so it takes no {name}. Remove that."
            if hyper.kind == "number" and target.values[name] is None:
                return (
                    f"{name!r} is switched off (None), so it is not in use. Build the optimizer "
                    "with a number for it, such as 0."
                )
            return (
                f"{name!r} is a flag or fixed setting: it shapes the compiled step, and cannot be "
                "overridden. Set it when you build the optimizer."
            )
    return f"{name!r} is no hyperparameter or group in use. {suggest(name, known)}"
