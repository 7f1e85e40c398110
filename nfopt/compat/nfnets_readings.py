"""Refusing, in `nfopt.nfnets`, the settings that NFNets reads otherwise than nfopt does."""

from dataclasses import MISSING

from nfopt.errors import NfoptError
from nfopt.hypers import Hypers, declared
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan
from nfopt.rules.adam import Adam
from nfopt.rules.agc import SGD_AGC
from nfopt.rules.fromage import Fromage
from nfopt.rules.rmsprop import RMSProp
from nfopt.rules.sgd import SGD

_THEIRS = (SGD, SGD_AGC, Adam, RMSProp, Fromage)
_FLAGS = {"nesterov": "momentum", "use_adamw": "weight_decay"}  # each with what it acts on


def check(plan: Plan) -> None:
    for group in plan.active:
        with in_group(group):
            if group.rule in _THEIRS:
                check_flags(group.hypers)
            if plan.rule is None and _is_theirs(group):
                _check_defaults(plan, group)


def check_flags(values: Hypers) -> None:
    """NFNets takes a flag for on unless it is `None`."""
    for flag, needed in _FLAGS.items():
        value = values.get(flag)
        if value is not None and not value and values.get(needed) is not None:
            raise NfoptError(
                f"NFNets reads {flag}={value} as on. Give True for its numbers, or None for off."
            )


def _check_defaults(plan: Plan, group: Group) -> None:
    """NFNets' Hybrid gives every group the default of the first rule that has one of that name."""
    for name in group.hypers.keys() - group.own.keys():
        rules = (x.cls for x in plan.groups if _is_theirs(x) and name in declared(x.cls))
        first = next(rule for rule in rules if declared(rule)[name].default is not MISSING)
        pooled, own = declared(first)[name].default, group.hypers[name]
        if (pooled or own) and pooled != own:
            raise NfoptError(
                f"NFNets' Hybrid would give it {first.__name__}'s {name}={pooled}, and its own "
                f"default is {own}. Give the group the {name} that you mean."
            )


def _is_theirs(group: Group) -> bool:
    return group.rule is not None and (group.rule in _THEIRS or group.rule.reads_path)
