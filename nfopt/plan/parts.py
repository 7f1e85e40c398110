"""A plan, and the groups and wrappers that it is made of."""

import dataclasses
import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nfopt.arrays.layouts import Layout
from nfopt.arrays.trees import RESERVED, Flat, is_bias
from nfopt.errors import NfoptError, located, nearest
from nfopt.hypers import Hypers, declared, evaluate, is_schedule, scale_rate
from nfopt.modifiers.settings import MODIFIER_KEYS, Modifiers
from nfopt.plan.params import Model, select
from nfopt.rules.base import BuiltinRule, GroupRule, Rule, traits
from nfopt.rules.matrices import MatrixRule
from nfopt.storage.precision import Precision
from nfopt.storage.sketch import Sketch
from nfopt.wrappers.stats_table import STATS, Entry, StatsTable

DEFAULT = "default"  # the name of the group that the top level makes
# Inherited like hyperparameters, but unknown to the rule.
STORAGE_KEYS = ("sketch", "state_dtype", "rounding")
ENGINE_KEYS = (*STORAGE_KEYS, *MODIFIER_KEYS)
OPTIONS = ("groups", "lr_scales", "replicated", "layouts")  # the keywords of every optimizer class
MOST_TO_PACK = 4096  # elements. Copying a larger array costs more than its own kernels do.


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
    keys: tuple[Any, ...] = ()  # where it is in a config
    sketch: Sketch | None = None
    precision: Precision = dataclasses.field(default_factory=Precision)
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)  # by path
    modifiers: Modifiers = dataclasses.field(default_factory=Modifiers)
    shadowed: tuple[str, ...] = ()  # the paths that it picks, and an earlier group has taken

    def view(self, path: str) -> Layout | None:
        """The parameter's layout, if that makes a difference to the rule."""
        return None if traits(self.rule).elementwise else self.layouts.get(path)

    def layout_in_use(self, path: str) -> Layout | None:
        """The parameter's layout, if that makes a difference to the rule or to a modifier."""
        return self.layouts.get(path) if self.modifiers.over_layers else self.view(path)

    @property
    def can_pack(self) -> bool:
        """A user's rule with `full_precision` may have a `cond` to refresh such a buffer."""
        if self.rule is None or self.sketch or self.has_group_rule:
            return False
        own = traits(self.rule)
        branches = own.branches if issubclass(self.rule, BuiltinRule) else self.rule.full_precision
        return not (own.reads_path or branches)

    @property
    def has_group_rule(self) -> bool:
        return self.rule is not None and issubclass(self.rule, GroupRule)

    @property
    def has_matrix_rule(self) -> bool:
        return self.rule is not None and issubclass(self.rule, MatrixRule)

    @property
    def clips_units(self) -> bool:
        return self.hypers.get(traits(self.rule).unit_clipping) is not None

    def values(self, itr: Any, changes: Hypers) -> dict[str, Any]:
        """Its hyperparameters at step `itr`, after its overrides."""
        given = {name: changes.get(name, value) for name, value in self.hypers.items()}
        return scale_rate(evaluate(self.rule, given, itr), changes.get("lr_scale"))

    def takes_from_top(self, name: str) -> bool:
        return self.inherits and name in self.hypers and name not in self.own


@dataclass(frozen=True, eq=False)
class WrapperSpec:
    """A wrapper and its hyperparameters."""

    cls: Any
    hypers: Hypers
    groups: Mapping[str, Hypers]  # the values that groups have of their own

    def values(self, group: str | None) -> Hypers:
        return {**self.hypers, **self.groups.get(group or "", {})}

    def scope(self, group: str | None) -> str:
        """The key of its overrides, which no group's name can be."""
        return f"{RESERVED}/{self.cls.key}/{group if self.cls.per_group else ''}"


@dataclass(frozen=True, eq=False)
class Plan:
    """Built and checked once, from shapes alone."""

    model: Model
    rule: type[Rule] | None  # the top level's
    top: Hypers
    groups: tuple[Group, ...]
    lr_scales: Mapping[str, Any]
    scales: Mapping[str, Any]  # by path, the product of its lr_scales: a number, or one by layer
    layout_globs: Mapping[str, str | None]  # `layouts` as it was given
    layouts: Mapping[str, Layout | None]  # by path, for those that a glob fits
    specs: tuple[Mapping[str, Any], ...]  # the groups as they were given
    wrappers: tuple[WrapperSpec, ...] = ()  # outermost first

    @functools.cached_property
    def group_of(self) -> dict[str, Group]:
        return {path: group for group in self.groups for path in group.paths}

    @functools.cached_property
    def active(self) -> list[Group]:
        """The groups that update something."""
        return [group for group in self.groups if group.rule and group.paths]

    @functools.cached_property
    def trained(self) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = self.model.shapes
        return {path: shapes[path] for path in shapes if self.group_of[path].rule}

    @functools.cached_property
    def schedules(self) -> dict[str, Any]:
        """Those in use, under names such as `lr/head` and `decay/ema`."""
        levels = [(group.name, group.rule, group.hypers) for group in self.active]
        for wrapper in self.wrappers:
            levels.append((wrapper.cls.key, wrapper.cls, wrapper.hypers))
            levels += [(name, wrapper.cls, own) for name, own in wrapper.groups.items()]
        return {
            f"{name}/{owner}": value
            for owner, cls, values in levels
            for name, value in values.items()
            if is_schedule(value) and declared(cls)[name].varies(value)
        }

    @functools.cached_property
    def packs(self) -> dict[str, tuple[str, ...]]:
        """The small parameters that packed states update together, by the first path of each."""
        alike: dict[Any, list[str]] = {}
        levels = (
            x for wrapper in self.wrappers for x in (wrapper.hypers, *wrapper.groups.values())
        )
        tells_biases = any(values.get("eta") is not None for values in levels)  # SAM's
        for group in filter(lambda group: group.can_pack, self.active):
            for path in group.paths:
                shape, placed = self.model.shapes[path], self.model.shardings.get(path)
                if shape.size <= MOST_TO_PACK and (placed is None or placed.is_fully_replicated):
                    scale = np.shape(self.scales[path]) if path in self.scales else None
                    # A factor or a statistic for each layer needs the layout too.
                    by_layer = scale or self.stats_by == "path"
                    layout = group.layouts.get(path) if by_layer else group.layout_in_use(path)
                    kind = group, shape, scale, layout, tells_biases and is_bias(path)
                    alike.setdefault(kind, []).append(path)
        return {paths[0]: tuple(paths) for paths in alike.values() if len(paths) > 1}

    @functools.cached_property
    def counters(self) -> set[str]:
        """The names of the scalars that the engine and the wrappers keep for each parameter."""
        return {"step", *(name for wrapper in self.wrappers for name in wrapper.cls.scalars)}

    @property
    def stats_by(self) -> str | None:
        return stats.hypers["by"] if (stats := self.wrapper(STATS)) else None

    @functools.cached_property
    def stats_table(self) -> StatsTable | None:
        if self.stats_by is None:
            return None
        entries, by_path = {}, self.stats_by == "path"
        in_packs = [path for paths in self.packs.values() for path in paths]
        for path in dict.fromkeys([*in_packs, *self.trained]):
            group, shape = self.group_of[path], self.trained[path].shape
            kept = layout.axes("s") if by_path and (layout := group.layouts.get(path)) else ()
            entries[path] = Entry(
                label=path if by_path else group.name,
                stack=tuple(shape[axis] for axis in kept),
                summed=tuple(axis - len(shape) for axis in range(len(shape)) if axis not in kept),
                clips_units=group.clips_units,
            )
        return StatsTable(entries, bool(self.wrapper("clip_norm")), bool(self.wrapper("lookahead")))

    def find(self, path: str) -> str:
        """The whole path of a parameter, which may be given without its box's suffix."""
        if (found := self.model.whole_paths.get(path)) is None:
            raise NfoptError(f"No parameter has the path {path!r}. {nearest(path, self.group_of)}")
        return found

    def select(self, what: str, tree: Flat, lead: tuple[int, ...] = ()) -> dict[str, Any]:
        """The checked leaves of a "parameter" or "gradient" tree, under the leading axes `lead`."""
        return select(what, tree, self.model, self.trained, lead)

    def wrapper(self, key: str) -> WrapperSpec | None:
        return next((wrapper for wrapper in self.wrappers if wrapper.cls.key == key), None)

    def top_values(self) -> dict[str, Any]:
        """The top-level hyperparameters, as given or by default. A rule's hide a wrapper's."""
        values = {name: x for wrapper in self.wrappers[::-1] for name, x in wrapper.hypers.items()}
        for name, hyper in declared(self.rule).items() if self.rule else ():
            if name in self.top or hyper.default is not dataclasses.MISSING:
                values[name] = self.top.get(name, hyper.default)
        return values


def in_group(group: Group, path: str | None = None) -> AbstractContextManager[None]:
    """Names the group, and one of its parameters, in errors raised inside."""
    place = "Top level" if group.name == DEFAULT else f"Group {group.name!r}"
    return located(place if path is None else f"{place}, parameter {path!r}", *group.keys)
