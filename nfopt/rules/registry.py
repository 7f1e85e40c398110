"""The rules that a config can name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from nfopt import names
from nfopt.errors import NfoptError, brief, suggest
from nfopt.rules import optax_rule
from nfopt.rules.base import Rule

RULES: dict[str, type[Rule]] = {}

R = TypeVar("R", bound=type[Rule])
T = TypeVar("T")


def register(rule: R) -> R:
    """Lets configs and groups name `rule`, by its class name in any letter case.

    It is a class decorator. A class that is no dataclass yet becomes a frozen one. It replaces a
    built-in rule of its name that nfopt has added since 0.1.
    """
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise NfoptError(f"register takes a subclass of nfopt.Rule, got {brief(rule)}.")
    _check_rule(rule)
    taken = by_name(rule.__name__, RULES)
    # The same definition may run again, as in a notebook.
    redefined = taken and (taken.__module__, taken.__name__) == (rule.__module__, rule.__name__)
    if taken and names.is_built_in(taken) and names.is_new("rules", taken.__name__):
        del RULES[taken.__name__]
    elif (taken and not redefined) or rule.__name__.lower() == "hybrid":
        raise NfoptError(f"The name {rule.__name__!r} is taken. Rename the class.")
    RULES[rule.__name__] = rule
    return rule


def _check_rule(rule: type[Rule]) -> None:
    if rule.__abstractmethods__:
        raise NfoptError(f"{rule.__name__} must define update(self, param, grad, buffers, t).")
    if "__dataclass_fields__" not in vars(rule) and not hasattr(rule, "_declared"):
        dataclasses.dataclass(frozen=True)(rule)


def by_name(name: str, known: Mapping[str, T]) -> T | None:
    """The entry of `known` with that name, in any letter case."""
    return next((value for key, value in known.items() if key.lower() == name.lower()), None)


def find_rule(opt: Any) -> type[Rule] | None:
    """The rule that an `opt` entry stands for, or `None` for Hybrid, which has none."""
    if opt is None or (isinstance(opt, str) and opt.lower() == "hybrid"):
        return None
    if borrowed := optax_rule.as_rule(opt):
        return borrowed
    if isinstance(opt, str):
        if rule := by_name(opt, RULES):
            return rule
        raise NfoptError(f"Unknown optimizer {brief(opt)}. {suggest(opt, [*RULES, 'Hybrid'])}")
    if isinstance(opt, type) and issubclass(opt, Rule):
        _check_rule(opt)
        return opt
    if isinstance(opt, type) and hasattr(opt, "_as_rule"):
        return opt._as_rule()
    raise NfoptError(
        f"opt must be a name or a class, such as 'Adam' or nfopt.Adam, or an optax optimizer; "
        f"got {brief(opt)}."
    )


def require_rowwise(rule: type[Rule], task: str) -> None:
    if not rule.rowwise:
        able = ", ".join(name for name, other in RULES.items() if other.rowwise)
        raise NfoptError(
            f"{rule.__name__} does not work row by row, so it cannot {task}. Put the table in a "
            f"group with one of {able}."
        )
