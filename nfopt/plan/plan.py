"""What an optimizer is to do with each parameter."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from nfopt.arrays.trees import Flat
from nfopt.errors import NfoptError, located, nearest
from nfopt.hypers import Hypers, declared, is_schedule
from nfopt.modifiers.settings import DECAY_RATE, SHARE
from nfopt.plan.group import Group, WrapperSpec
from nfopt.plan.leaves import Leaf, resolve
from nfopt.plan.params import ParamTree, select
from nfopt.plan.readings import Reading
from nfopt.plan.widths import Factors, factors_by_path
from nfopt.rules.base import Rule
from nfopt.wrappers.base import Wrapper
from nfopt.wrappers.data import Observed, Observer


@dataclass(frozen=True, eq=False)
class Plan:
    """Built and checked once, from shapes alone."""

    tree: ParamTree
    rule: type[Rule] | None  # the top level's
    top: Hypers
    groups: tuple[Group, ...]
    lr_scales: Mapping[str, Any]
    scales: Mapping[str, Any]  # by path, the product of its lr_scales: a number, or one by layer
    layout_globs: Mapping[str, str | None]  # `layouts` as it was given
    readings: Mapping[str, Reading]  # by path
    specs: tuple[Mapping[str, Any], ...]  # the groups as they were given
    tuned_on: Any = None  # as it was given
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
        shapes = self.tree.shapes
        return {path: shapes[path] for path in shapes if self.group_of[path].rule}

    @functools.cached_property
    def schedules(self) -> dict[str, Any]:
        """Those in use, under names such as `lr/head` and `decay/ema`."""
        levels: list[tuple[str, type, Hypers]] = [(x.name, x.cls, x.settings) for x in self.active]
        for wrapper in self.wrappers:
            levels.append((wrapper.cls.key, wrapper.cls, wrapper.hypers))
            levels += [(name, wrapper.cls, own) for name, own in wrapper.groups.items()]
        return {
            f"{name}/{owner}": value
            for owner, cls, values in levels
            for name, value in values.items()
            if is_schedule(value) and declared(cls).get(name, SHARE).varies(value)
        }

    @functools.cached_property
    def factors(self) -> dict[str, Factors]:
        """By path, those that `tuned_on` puts on its hyperparameters."""
        with located("tuned_on", "tuned_on"):
            return factors_by_path(self.tuned_on, self.tree, self.groups)

    @functools.cached_property
    def leaves(self) -> dict[str, Leaf]:
        """By path, those of the trained parameters."""
        found = [resolve(group, self.trained, self.scales, self.factors) for group in self.active]
        by_path = {path: leaf for leaves in found for path, leaf in leaves.items()}
        return {path: by_path[path] for path in self.trained}

    @functools.cached_property
    def observer(self) -> Observer | None:
        """That of the wrapper that observes the steps, if there is one."""
        wrapper = self.wrapper_with(lambda cls: cls.observes)
        if wrapper is None:
            return None
        params = {}
        for path, param in self.trained.items():
            group = self.group_of[path]
            find_flags = functools.partial(self.leaves[path].unit_flags, group.values(0, {}))
            has_flags = group.cls.unit_flags is not Rule.unit_flags
            flags = tuple(jax.eval_shape(find_flags, param, param)) if has_flags else ()
            params[path] = Observed(group.name, param.shape, group.layouts.get(path), flags)
        return wrapper.as_given().observer(params, [x.cls for x in self.wrappers])

    @property
    def owners(self) -> list[type]:
        """The rules and wrappers whose hyperparameters it has."""
        return [*(group.cls for group in self.active), *(x.cls for x in self.wrappers)]

    def find(self, path: str) -> str:
        """The whole path of a parameter, which may be given without its box's suffix."""
        if (found := self.tree.whole_paths.get(path)) is None:
            raise NfoptError(f"No parameter has the path {path!r}. {nearest(path, self.group_of)}")
        return found

    def select(self, what: str, tree: Flat, lead: tuple[int, ...] = ()) -> dict[str, Any]:
        """The checked leaves of a "parameter" or "gradient" tree, under the leading axes `lead`."""
        return select(what, tree, self.tree, self.trained, lead)

    def wrapper_with(self, test: Callable[[type[Wrapper]], object]) -> WrapperSpec | None:
        """Of the wrappers whose class passes the test, the one that a config puts outermost."""
        found = (wrapper for wrapper in self.wrappers if test(wrapper.cls))
        return min(found, key=lambda wrapper: wrapper.cls.order, default=None)

    def top_values(self) -> dict[str, Any]:
        """The top-level hyperparameters, as given or by default. A rule's hide a wrapper's."""
        values = {name: x for wrapper in self.wrappers[::-1] for name, x in wrapper.hypers.items()}
        for name, hyper in declared(self.rule).items() if self.rule else ():
            if name in self.top or hyper.default is not dataclasses.MISSING:
                values[name] = self.top.get(name, hyper.default)
        return values | {name: x for name, x in self.top.items() if name == DECAY_RATE}
