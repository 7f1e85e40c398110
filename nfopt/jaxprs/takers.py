"""What a backward pass hands its gradients to."""

import abc
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from nfopt.arrays.slices import Slice
from nfopt.arrays.trees import PyTree

ByPath = dict[str, Any]
Parts = Mapping[str, Slice]  # by path, the slice of its gradient that is handed over


class Taker(abc.ABC):
    """It holds arrays for each path. For each few gradients, it reads, takes and then writes."""

    def read(self, held: ByPath, parts: Parts) -> ByPath:
        """The slices of what it holds that go with those of the gradients."""
        return {path: parts[path].take(x) for path, x in held.items()}

    def weights_in(self, slices: ByPath) -> ByPath:
        """If it changes the weights, their slices. A scan then reads these, and not the old."""
        return {}

    @abc.abstractmethod
    def take(self, grads: ByPath, parts: Parts, slices: ByPath) -> tuple[ByPath, PyTree]:
        """The new slices, and anything to report."""

    def write(
        self, held: ByPath, parts: Parts, slices: ByPath, others: PyTree
    ) -> tuple[ByPath, PyTree]:
        """What it holds, with these slices; and `others`, which were made from the old ones."""
        return {path: parts[path].put(x, slices[path]) for path, x in held.items()}, others

    def before(self, done: PyTree, operand: Any) -> tuple[PyTree, Any]:
        """What it has `done` outside a scan, and an operand of the work that comes next."""
        return done, operand


class Report(NamedTuple):
    """What `take` has reported, with a first axis over its calls: a scan's trips, or one."""

    parts: Parts
    found: PyTree


class Adder(Taker):
    """Adds the gradients to what it holds."""

    def take(self, grads: ByPath, parts: Parts, slices: ByPath) -> tuple[ByPath, None]:
        return jax.tree.map(operator.add, slices, grads), None
