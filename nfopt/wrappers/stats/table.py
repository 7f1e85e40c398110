"""Where `Stats` keeps its numbers: in a few vectors, with a row for each parameter or layer."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nfopt.arrays import varying
from nfopt.arrays.dtypes import widest
from nfopt.arrays.layouts import Shape
from nfopt.backend import norms
from nfopt.backend.branches import Gate, run_if_skipped, select
from nfopt.backend.scalars import compute_once
from nfopt.wrappers.data import OBSERVED, Measure, Numbers, Observed, Observer, StepData
from nfopt.wrappers.norms import with_squares
from nfopt.wrappers.stats.measures import TOTAL, Measurer

NORMS = ("grad_norm", "update_norm", "param_norm")


class Entry(NamedTuple):
    """One parameter's rows.

    Attributes:
        label: What it is reported under: its group's name, or its path.
        stack: The shape of its layers if each has a row, and else `()`.
        summed: The axes that a row covers.
        flags: The names of its rule's `unit_flags`.
    """

    label: str
    stack: Shape
    summed: tuple[int, ...]
    flags: tuple[str, ...]

    @classmethod
    def of(cls, path: str, param: Observed, by_path: bool) -> Self:
        kept = param.layout.axes("s") if by_path and param.layout else ()
        summed = tuple(axis for axis in range(len(param.shape)) if axis not in kept)
        stack = tuple(param.shape[axis] for axis in kept)
        return cls(path if by_path else param.group, stack, summed, param.flags)


@dataclass(frozen=True, eq=False)
class Table(Observer):
    """The rows of one plan.

    Attributes:
        entries: By path.
        has_clipping: Whether a wrapper `clips`.
        has_later_moves: Whether one `writes_weights` after their update.
    """

    entries: Mapping[str, Entry]
    has_clipping: bool
    has_later_moves: bool

    @functools.cached_property
    def counts(self) -> list[str]:
        """The columns that count units: those that have a flag, and all of them."""
        flags = {name: None for entry in self.entries.values() for name in entry.flags}
        return [*flags, *(name + TOTAL for name in flags)]

    def shapes(self) -> dict[str, Shape]:
        rows = sum(math.prod(entry.stack) for entry in self.entries.values())
        columns: dict[str, Shape] = dict.fromkeys((*NORMS, *self.counts), (rows,))
        return columns | {"clip_factor": ()} if self.has_clipping else columns

    def start(self, data: StepData) -> StepData:
        """Under shard_map, the columns vary as any of the arrays do."""
        axes = set().union(*map(varying.axes_of, jax.tree.leaves(data)))
        columns = {name: varying.vary(x, axes) for name, x in data.shared[OBSERVED].items()}
        return data.with_shared(**{OBSERVED: columns})

    def summed_axes(self, path: str) -> tuple[int, ...]:
        return self.entries[path].summed

    def find_squares(self, grads: Mapping[str, Array]) -> norms.Squares:
        summed = {path: entry.summed for path, entry in self.entries.items()}
        return norms.squares(grads, summed, self.column)

    def note_skip(self, data: StepData, skips: Array) -> StepData:
        def sizes(old: Array) -> Array:
            return varying.vary(self.param_norms(data, {}).astype(old.dtype), varying.axes_of(old))

        data, squares = (data, data.clipping.squares) if data.clipping else with_squares(data)
        idle = {name: jnp.full(x, name == "clip_factor") for name, x in self.shapes().items()}
        idle["grad_norm"] = squares.each()
        idle["param_norm"] = run_if_skipped(skips, sizes, data.shared[OBSERVED]["param_norm"])
        return note(data, skips, **idle)

    def measure(self, path: str) -> Measure:
        return Measurer(self.entries[path].stack, self.entries[path].summed)

    def column(self, by_path: Mapping[str, Array]) -> Array:
        rows = (by_path.get(p, np.zeros(x.stack, np.float32)) for p, x in self.entries.items())
        parts = [np.zeros(0, np.float32), *(x.ravel() for x in rows)]
        dtype = widest(parts)
        return jnp.concatenate([part.astype(dtype) for part in parts])

    def param_norms(self, data: StepData, known: Mapping[str, Array]) -> Array:
        """That column. Some params' sums of squares are `known`, and the rest are read."""
        rest = {path: x for path, x in data.params.items() if path not in known}
        rest = compute_once(jax.lax.stop_gradient(rest))  # A GPU then sums them apart.
        sums = {p: norms.sum_of_squares(x, self.entries[p].summed) for p, x in rest.items()}
        return jnp.sqrt(self.column({**known, **sums}))

    def metrics(self, numbers: Numbers) -> Numbers:
        # Each row adds to one number: its label's, or that of a layer under its label.
        places: dict[str, tuple[slice, Shape]] = {}
        targets: list[int] = []
        count = 0
        for label, stack, _, _ in self.entries.values():
            if label not in places:
                places[label] = (slice(count, count := count + math.prod(stack)), stack)
            targets += range(count)[places[label][0]]
        totals, by_label = _reduce(numbers, np.array(targets, np.int32), count)
        flagged = {(name, entry.label) for entry in self.entries.values() for name in entry.flags}
        return totals | {
            f"{name}/{label}": values[rows].reshape(stack)
            for name, values in by_label.items()
            for label, (rows, stack) in places.items()
            if name not in self.counts or (name, label) in flagged
        }


def note(data: StepData, gate: Gate, **columns: Array) -> StepData:
    """`data`, with these columns where the gate is open."""
    old, new = data.shared[OBSERVED], jax.lax.stop_gradient(columns)
    new = {n: varying.vary(x.astype(old[n].dtype), varying.axes_of(old[n])) for n, x in new.items()}
    return data.with_shared(**{OBSERVED: old | select(gate, new, {n: old[n] for n in new})})


@jax.jit(static_argnums=2)
def _reduce(columns: Numbers, targets: Array, count: int) -> tuple[Numbers, Numbers]:
    """The metrics of the whole tree, and those of each of `count` targets."""

    def joint(norms: Array, targets: Array, count: int) -> Array:
        # In units of the largest, as a spike's square may overflow.
        largest = jax.ops.segment_max(norms, targets, count)
        unit = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
        return unit * jnp.sqrt(jax.ops.segment_sum((norms / unit[targets]) ** 2, targets, count))

    totals = {name: joint(columns[name], 0 * targets, 1)[0] for name in NORMS}
    each = {name: joint(columns[name], targets, count) for name in NORMS}
    each["update_ratio"] = _share(each["update_norm"], each["param_norm"])
    if "clip_factor" in columns:  # Before the first update, it is 0 like the rest.
        totals["clip_factor"] = jnp.where(totals["grad_norm"] == 0, 1, columns["clip_factor"])
    for name in (name for name in columns if name + TOTAL in columns):
        sums = (jax.ops.segment_sum(columns[x], targets, count) for x in (name, name + TOTAL))
        each[name] = _share(*sums)
    return totals, each


def _share(part: Array, whole: Array) -> Array:
    return jnp.where(part == 0, 0, part / whole)
