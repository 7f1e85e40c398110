"""Sorting the `overrides` of a step by group."""

from collections.abc import Mapping
from typing import Any

import jax

from nfopt.errors import NfoptError, located, suggest
from nfopt.hypers import Hyper, declared, split_betas
from nfopt.plan import FACTOR, Group, Plan

Changes = dict[str, dict[str, Any]]  # group name -> hyperparameter -> value


def resolve(plan: Plan, overrides: Any) -> Changes:
    """What `overrides` changes in each group. A group's own entry wins."""
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping):
        raise NfoptError(f"overrides must be a mapping such as {{'lr': 0.1}}, got {overrides!r}.")
    groups = {group.name: group for group in plan.groups}
    changes: Changes = {}
    with located("overrides"):
        general = {key: value for key, value in overrides.items() if key not in groups}
        _spread(general, plan.active, changes, [group.name for group in plan.active])
    for name, entry in overrides.items():
        if name in groups:
            with located(f"overrides for group {name!r}"):
                if not isinstance(entry, Mapping):
                    raise NfoptError(f"Give a mapping such as {{'lr': 0.1}}, not {entry!r}.")
                if groups[name] not in plan.active:
                    raise NfoptError("It is frozen or empty, so it has nothing to override.")
                _spread(entry, [groups[name]], changes, [])
    return changes


def _spread(
    entries: Mapping[str, Any], groups: list[Group], changes: Changes, other_keys: list[str]
) -> None:
    if not entries:
        return
    offers = {group.name: _overridable(group) for group in groups}
    known = {name: None for offer in offers.values() for name in offer}
    for name, value in split_betas(entries, known).items():
        if name not in known:
            raise NfoptError(_why_not(name, groups, [*known, *other_keys]))
        for group_name, offer in offers.items():
            if name in offer:
                # Reading a device array's value would wait for the device.
                offer[name].check_number(name, value, read=not isinstance(value, jax.Array))
                changes.setdefault(group_name, {})[name] = value


def _overridable(group: Group) -> dict[str, Hyper]:
    offer = {n: hyper for n, hyper in declared(group.rule).items() if hyper.varies(group.hypers[n])}
    return {**offer, "lr_scale": FACTOR} if "lr" in offer else offer


def _why_not(name: str, groups: list[Group], known: list[str]) -> str:
    for group in groups:
        if hyper := declared(group.rule).get(name):
            if hyper.kind == "number":
                return (
                    f"{name!r} is switched off (None), so it is not in use. Build the optimizer "
                    "with a number for it, such as 0."
                )
            return (
                f"{name!r} is a flag or fixed setting: it shapes the compiled step, and cannot be "
                "overridden. Set it when you build the optimizer."
            )
    return f"{name!r} is no hyperparameter or group in use. {suggest(name, known)}"
