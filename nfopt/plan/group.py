"""The groups and wrappers that a plan is made of."""

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import DTypeLike

from nfopt.arrays.layouts import Layout, require_rows
from nfopt.arrays.trees import RESERVED
from nfopt.errors import located
from nfopt.hypers import Hypers, cast, evaluate, is_schedule, scale_rate
from nfopt.modifiers.settings import DECAY_RATE, MODIFIER_KEYS, Modifiers
from nfopt.plan.readings import Reading
from nfopt.rules.base import GroupRule, Rule, is_for_matrices
from nfopt.storage.precision import Precision
from nfopt.storage.sketch import Sketch
from nfopt.wrappers.base import Wrapper

DEFAULT = "default"  # the name of the group that the top level makes
# Inherited like hyperparameters, but unknown to the rule.
STORAGE_KEYS = ("sketch", "state_dtype", "rounding")
ENGINE_KEYS = (*STORAGE_KEYS, *MODIFIER_KEYS)
# The keywords of every optimizer class.
OPTIONS = ("groups", "lr_scales", "replicated", "layouts", "tuned_on")


@dataclass(frozen=True, eq=False)
class Group:
    """Parameters that share a rule and its hyperparameters."""

    name: str
    paths: tuple[str, ...]
    selector: Mapping[str, Any]
    rule: type[Rule] | None  # None: frozen
    inherits: bool  # whether it takes the top level's rule and hyperparameters
    own: Hypers  # what the group itself was given
    hypers: Hypers  # with inherited values and defaults
    keys: tuple[str | int, ...] = ()  # where it is in a config
    sketch: Sketch | None = None
    precision: Precision = dataclasses.field(default_factory=Precision)
    readings: Mapping[str, Reading] = dataclasses.field(default_factory=dict)  # by path
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)  # those it follows
    modifiers: Modifiers = dataclasses.field(default_factory=Modifiers)
    shadowed: tuple[str, ...] = ()  # the paths that it picks, and an earlier group has taken

    @property
    def cls(self) -> type[Rule]:
        """The rule of a group that is not frozen."""
        assert self.rule is not None
        return self.rule

    @property
    def has_group_rule(self) -> bool:
        return self.rule is not None and issubclass(self.rule, GroupRule)

    @property
    def has_matrix_rule(self) -> bool:
        return self.rule is not None and is_for_matrices(self.rule)

    @property
    def is_optional(self) -> bool:
        """Whether it is meant to pick nothing in some models."""
        return "role" in self.selector

    @property
    def own_layout(self) -> str | None:
        """The name of the hyperparameter that tells its rule a layout, if that is set."""
        name = self.rule.layout_name if self.rule else None
        return name if name and self.hypers.get(name) is not None else None

    def require_rows(self, path: str, feature: str) -> None:
        """Raises unless its step can go by the first axis. An element-wise one can, by any."""
        layout, is_given = self.layouts.get(path), self.readings[path].source == "layouts"
        if layout and (is_given or layout.axes("s") or not self.cls.elementwise):
            require_rows(layout, feature)

    @property
    def settings(self) -> Hypers:
        """Its rule's hyperparameters, and the modifier that is a number or a schedule too."""
        rate = self.modifiers.weight_decay_rate
        return self.hypers if rate is None else {**self.hypers, DECAY_RATE: rate}

    def values(self, itr: Any, changes: Hypers) -> dict[str, Any]:
        """Its `settings` at step `itr`, after its overrides."""
        given = {name: changes.get(name, value) for name, value in self.settings.items()}
        if DECAY_RATE not in self.hypers and is_schedule(given.get(DECAY_RATE)):
            given[DECAY_RATE] = given[DECAY_RATE](itr)
        return scale_rate(evaluate(self.rule, given, itr), changes.get("lr_scale"))

    def make_rule(self, values: Hypers, dtype: DTypeLike, scale: Any = None) -> Any:
        """Its rule with these values in that dtype, and with its rate times `scale`."""
        values = {name: cast(value, dtype) for name, value in scale_rate(values, scale).items()}
        if isinstance(values.get("lr"), jax.Array):  # It may have a number for each layer.
            values["lr"] = values["lr"].astype(dtype)
        return self.cls(**{name: values[name] for name in self.hypers})

    def takes_from_top(self, name: str) -> bool:
        return self.inherits and name in self.settings and name not in self.own


@dataclass(frozen=True, eq=False)
class WrapperSpec:
    """A wrapper and its hyperparameters."""

    cls: type[Wrapper]
    hypers: Hypers
    groups: Mapping[str, Hypers]  # the values that groups have of their own

    def values(self, group: str | None) -> Hypers:
        return {**self.hypers, **self.groups.get(group or "", {})}

    def as_given(self, group: str | None = None) -> Any:
        """The wrapper with its own values or that group's. Its schedules are not evaluated."""
        return self.cls(**self.values(group))

    def scope(self, group: str | None) -> str:
        """The key of its overrides, which no group's name can be."""
        return f"{RESERVED}/{self.cls.key}/{group if self.cls.per_group else ''}"


def in_group(group: Group, path: str | None = None) -> AbstractContextManager[None]:
    """Names the group, and one of its parameters, in errors raised inside."""
    place = "Top level" if group.name == DEFAULT else f"Group {group.name!r}"
    return located(place if path is None else f"{place}, parameter {path!r}", *group.keys)
