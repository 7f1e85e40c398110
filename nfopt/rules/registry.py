"""The rules that a config can name."""

import dataclasses
import inspect
from typing import Any, TypeVar, dataclass_transform

from nfopt import names, schedules
from nfopt.errors import NfoptError, brief, suggest
from nfopt.hypers import Adapter, declared
from nfopt.rules import optax_rule
from nfopt.rules.base import Rule, is_for_matrices

RULES: dict[str, type[Rule]] = {}

T = TypeVar("T", bound=type[Rule] | type[schedules.Schedule])


@dataclass_transform()
def register(rule: T) -> T:
    """Lets configs name a subclass of `Rule` or `Schedule`, by its class name in any letter case.

    It is a class decorator. A class that is no dataclass yet becomes a frozen one, unless it is a
    schedule with an `__init__`. It shadows a built-in one of its name.
    """
    if not (isinstance(rule, type) and issubclass(rule, Rule | schedules.Schedule)):
        raise NfoptError(
            f"register takes a subclass of nfopt.Rule or nfopt.Schedule, got {brief(rule)}."
        )
    if issubclass(rule, Rule):
        names.enter(_checked(rule), RULES, reserved=["Hybrid"])
    else:
        schedules.register(rule)
    return rule


def _checked(rule: type[Rule]) -> type[Rule]:
    has_update = rule.update is not Rule.update
    has_direction = rule.direction is not Rule.direction or is_for_matrices(rule)
    if taken := sorted(vars(Rule).keys() & _field_names(rule)):
        raise NfoptError(f"{rule.__name__}'s field {taken[0]!r} is a member of Rule. Rename it.")
    if not (has_update or has_direction) or rule.__abstractmethods__:
        either = ["update(self, param, grad, buffers, t), or direction with the same arguments"]
        raise NfoptError(f"{rule.__name__} must define {min(rule.__abstractmethods__ or either)}.")
    if rule.couples_decay and is_for_matrices(rule):
        raise NfoptError(
            f"{rule.__name__}.matrix_part never sees the weight, so it cannot couple a decay. "
            "Remove couples_decay, or define direction."
        )
    if "__dataclass_fields__" not in vars(rule) and not issubclass(rule, Adapter):
        dataclasses.dataclass(frozen=True)(rule)
    if not has_update and ("lr" not in declared(rule) or declared(rule)["lr"].optional):
        raise NfoptError(
            f"{rule.__name__} has a direction, so it needs a rate that is never None. Add the "
            "field `lr: float`, or define update in place of direction."
        )
    return rule


def _field_names(rule: type[Rule]) -> list[str]:
    """Its own, before it is a dataclass too."""
    annotations = inspect.get_annotations(rule).items()
    return [name for name, annotation in annotations if "ClassVar" not in str(annotation)]


def find_rule(opt: Any) -> type[Rule] | None:
    """The rule that an `opt` entry stands for, or `None` for Hybrid, which has none."""
    if opt is None or (isinstance(opt, str) and names.find(opt, ["Hybrid"])):
        return None
    if borrowed := optax_rule.as_rule(opt):
        return borrowed
    if isinstance(opt, str):
        if rule := RULES.get(names.find(opt, RULES)):
            return rule
        raise NfoptError(f"Unknown optimizer {brief(opt)}. {suggest(opt, [*RULES, 'Hybrid'])}")
    if isinstance(opt, type) and issubclass(opt, Rule):
        return _checked(opt)
    if isinstance(opt, type) and hasattr(opt, "__nfopt_rule__"):  # an optimizer class
        return opt.__nfopt_rule__()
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
