"""The record that passes through the wrappers to the rules and back, and who may observe it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
from jax import Array

from nfopt.arrays.layouts import Layout, Shape
from nfopt.arrays.slices import Slices
from nfopt.arrays.sparse import Grad
from nfopt.arrays.trees import PyTree
from nfopt.backend.branches import Gate
from nfopt.backend.norms import Squares
from nfopt.storage.store import Update

ParamState = dict[str, PyTree]  # one parameter's count, `step`, and its buffers
Numbers = dict[str, Array]  # by name
Updated = tuple[Array, ParamState, Update]  # a new parameter and state, and what made them
Measure = Callable[[Updated, Callable[[ParamState], Updated], ParamState, Numbers], Numbers]

# The whole-tree key of an observer's numbers. They start at 0, and are neither saved nor adopted.
OBSERVED = "stats"
GRAD_NORM = "grad_norm"  # among the `measures`, if the gradients were not there from the start


class Clipping(NamedTuple):
    """The gradients' squares before they were clipped, and what they were multiplied by in turn."""

    squares: Squares
    factors: tuple[Array, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepData:
    """What one step reads and writes, by path. Only trained parameters are in it.

    The first three fields come back from a stage. The next five only go inwards.

    Attributes:
        shared: The values of the whole tree, such as its `count` of updates.
        grads: Dense or sparse, and without those that are `None`.
        gate: Where it is false, every stage must leave all that it is given as it is.
        squares: Those of `grads`, once a stage has called `with_squares`.
        clipping: From a stage further out that `clips`.
        slices: For a parameter whose arrays are slices of the stored ones, which those are.
        measures: What the observer has found in each parameter's update.
    """

    params: dict[str, Array]
    param_states: dict[str, ParamState]
    shared: dict[str, PyTree]
    grads: dict[str, Grad] = field(default_factory=dict)
    gate: Gate = None
    squares: Squares | None = None
    clipping: Clipping | None = None
    slices: dict[str, Slices] = field(default_factory=dict)
    measures: dict[str, Numbers] = field(default_factory=dict)
    observer: "Observer | None" = field(default=None, metadata={"static": True})

    def replace(self, **changes: Any) -> Self:
        stale: dict[str, Any] = {"squares": None} if "grads" in changes else {}
        return dataclasses.replace(self, **stale | changes)

    def with_buffers(self, buffers: Mapping[str, ParamState]) -> Self:
        states = {path: state | buffers.get(path, {}) for path, state in self.param_states.items()}
        return self.replace(param_states=states)

    def with_shared(self, **values: PyTree) -> Self:
        return self.replace(shared={**self.shared, **values})

    def results(self) -> "StepData":
        """The fields that come back, which are all that must pass through a branch."""
        return StepData(self.params, self.param_states, self.shared, observer=self.observer)

    def with_results(self, other: "StepData") -> Self:
        return self.replace(
            params=other.params, param_states=other.param_states, shared=other.shared
        )


class Observed(NamedTuple):
    """What an observer is told of a parameter. `flags` names its rule's `unit_flags`."""

    group: str
    shape: Shape
    layout: Layout | None
    flags: tuple[str, ...]


class Observer(abc.ABC):
    """Sees into the other stages of a step, and changes nothing but its own numbers."""

    @abc.abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """Those of its numbers, by name."""

    @abc.abstractmethod
    def start(self, data: StepData) -> StepData:
        """`data`, as it enters the outermost stage."""

    @abc.abstractmethod
    def summed_axes(self, path: str) -> tuple[int, ...]:
        """Those of that parameter's axes which one of its numbers covers."""

    @abc.abstractmethod
    def column(self, by_path: Mapping[str, Array]) -> Array:
        """Such numbers in one vector, with 0 for an absent path."""

    @abc.abstractmethod
    def find_squares(self, grads: Mapping[str, Array]) -> Squares:
        """The sums of squares that all stages share, in the rows that it wants."""

    @abc.abstractmethod
    def note_skip(self, data: StepData, skips: Array) -> StepData:
        """`data`, with its numbers for a skipped step if that `skips`."""

    @abc.abstractmethod
    def measure(self, path: str) -> Measure:
        """A function that finds that parameter's `measures`. Twins get equal ones.

        It gets the update; a function that makes that again from a state; the old state; and the
        rule's `unit_flags`.
        """

    @abc.abstractmethod
    def metrics(self, numbers: Numbers) -> Numbers:
        """Its part of `opt.metrics`."""
