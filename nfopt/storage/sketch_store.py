"""A store that keeps some of a table's buffers in sketches."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from nfopt.backend.branches import Gate, both, detach_unless, run_if_rare
from nfopt.errors import NfoptError, suggest
from nfopt.storage.precision import Arrays
from nfopt.storage.rows import Rows
from nfopt.storage.sketch import Cells, CountMinSketch, CountSketch, Sketch
from nfopt.storage.store import Bound, Store, Update

EXACT, ERROR = "_exact", "_error"  # the endings of the names that `track_error` adds
Kinds = Mapping[str, type[CountSketch] | type[CountMinSketch]]  # by the name of a buffer


def choose_kinds(sketch: Sketch, first_row: Arrays, non_negative: Collection[str]) -> Kinds:
    """The buffers to sketch. `first_row` has the shapes of those of a table with one row."""
    if not first_row:
        raise NfoptError("The rule keeps no buffer here, so there is nothing to sketch.")
    names = sketch.names(first_row)
    for name in names:
        if name not in first_row:
            raise NfoptError(f"There is no buffer {name!r}. {suggest(name, first_row)}")
        if jnp.shape(first_row[name])[:1] != (1,):
            raise NfoptError(f"The buffer {name!r} has no rows. Leave it out of buffers.")
    if sketch.clean_every and not set(names) & set(non_negative):
        raise NfoptError("clean_every is for non-negative buffers, and none is sketched.")
    return {name: CountMinSketch if name in non_negative else CountSketch for name in names}


@dataclass(frozen=True, eq=False)
class SketchStore(Store):
    """Keeps the buffers in `kinds` in sketches, and the rest in their formats.

    Attributes:
        first_row: Returns the initial buffers of a table with one row.
    """

    sketch: Sketch
    kinds: Kinds
    first_row: Callable[[], Arrays]

    def init(self, buffers: Arrays) -> Arrays:
        state, first_row = super().init(buffers), self.first_row()
        for name, kind in self.kinds.items():
            rows, *row_shape = buffers[name].shape
            shape = (self.sketch.depth, self.sketch.width(rows), *row_shape)
            state[name] = kind.init(shape, first_row[name])
            if self.sketch.track_error:
                state[name + EXACT] = buffers[name]
                state[name + ERROR] = jnp.zeros((), buffers[name].dtype)
        return state

    def clean(self, state: Arrays, count: Array, gate: Gate) -> Arrays:
        if not self.sketch.clean_every:
            return state

        def shrink(sketch: Array) -> Array:
            return sketch * jnp.asarray(self.sketch.clean_factor, sketch.dtype)

        is_due = both(gate, count % self.sketch.clean_every == 0)
        names = (name for name, kind in self.kinds.items() if kind is CountMinSketch)
        return state | {name: run_if_rare(is_due, shrink, state[name]) for name in names}

    def load(self, param: Array, state: Arrays, rows: Rows, bound: Bound) -> tuple[Array, Arrays]:
        weights, buffers = super().load(param, state, rows, bound)
        estimates = self._read(state, Cells(self.sketch, rows))
        return weights, bound(weights, buffers | detach_unless(rows.gate, estimates))

    def save(
        self, param: Array, state: Arrays, seed: Array, update: Update
    ) -> tuple[Array, Arrays]:
        (new_param, new), rows = super().save(param, state, seed, update), update.rows
        cells, after = Cells(self.sketch, rows), update.step.buffers
        for name, kind in self.kinds.items():
            new[name] = kind.write(state[name], cells, update.buffers[name], after[name])
        if not self.sketch.track_error:
            return new_param, new

        _, unsketched = super().load(param, state, rows, lambda _, buffers: buffers)
        exact = {name: rows.take(state[name + EXACT]) for name in self.kinds}
        exact = update.take_step(update.weights, update.grad, unsketched | exact).buffers
        for name, estimate in self._read(new, cells).items():
            new[name + EXACT] = rows.put(state[name + EXACT], exact[name])
            real = jnp.broadcast_to(cells.expand(cells.real), estimate.shape)
            error = jnp.mean(jnp.abs(estimate - exact[name]), where=real)
            new[name + ERROR] = jnp.where(jnp.any(real), error, state[name + ERROR])
        return new_param, new

    def _read(self, sketches: Arrays, cells: Cells) -> Arrays:
        first_row = self.first_row()
        return {n: kind.read(sketches[n], cells, first_row[n]) for n, kind in self.kinds.items()}
