"""One parameter's buffers, between the form in which they are kept and the form a rule sees."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.errors import NfoptError, suggest
from nfopt.storage.rows import Rows
from nfopt.storage.sketch import Cells, CountMinSketch, CountSketch, Sketch

Arrays = dict[str, Any]
EXACT, ERROR = "_exact", "_error"  # the endings of the names that `track_error` adds


class Store:
    """Keeps buffers as they are. An update reads and writes the touched rows."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names

    def init(self, buffers: Arrays) -> Arrays:
        return buffers

    def update(
        self, entry: Arrays, rows: Rows, t: jax.Array, rule: Callable[[Arrays], tuple[Any, Arrays]]
    ) -> tuple[Any, Arrays]:
        """Calls `rule(buffers)`, and returns its first result and the changed part of `entry`."""
        stored = {name: entry[name] for name in self.names}
        result, buffers = rule(jax.tree.map(rows.take, stored))
        return result, jax.tree.map(rows.put, stored, buffers)


class SketchStore(Store):
    """Keeps some buffers in sketches, and the rest as they are."""

    def __init__(
        self,
        sketch: Sketch,
        first_row: Mapping[str, jax.Array],
        non_negative: Collection[str],
        bound: Callable[[Arrays], Arrays],
    ) -> None:
        """`first_row` has the initial buffers of a table with one row. The rest is the rule's."""
        sketched = list(first_row) if sketch.buffers is None else sketch.buffers
        if not first_row:
            raise NfoptError("The rule keeps no buffer here, so there is nothing to sketch.")
        for name in sketched:
            if name not in first_row:
                raise NfoptError(f"There is no buffer {name!r}. {suggest(name, first_row)}")
            if jnp.shape(first_row[name])[:1] != (1,):
                raise NfoptError(f"The buffer {name!r} has no rows. Leave it out of buffers.")
        if sketch.clean_every and not set(sketched) & set(non_negative):
            raise NfoptError("clean_every is for non-negative buffers, and none is sketched.")
        super().__init__([name for name in first_row if name not in sketched])
        self.sketch, self.first_row, self.bound = sketch, first_row, bound
        self.kinds: dict[str, Any] = {
            name: CountMinSketch if name in non_negative else CountSketch for name in sketched
        }

    def init(self, buffers: Arrays) -> Arrays:
        entry = dict(buffers)
        for name, kind in self.kinds.items():
            rows, *row_shape = buffers[name].shape
            shape = (self.sketch.depth, self.sketch.width(rows), *row_shape)
            entry[name] = kind.init(shape, self.first_row[name])
            if self.sketch.track_error:
                entry[name + EXACT] = buffers[name]
                entry[name + ERROR] = jnp.zeros((), buffers[name].dtype)
        return entry

    def update(
        self, entry: Arrays, rows: Rows, t: jax.Array, rule: Callable[[Arrays], tuple[Any, Arrays]]
    ) -> tuple[Any, Arrays]:
        cells = Cells(self.sketch, rows)
        sketches = {name: self._cleaned(name, entry[name], t) for name in self.kinds}
        plain = {name: rows.take(entry[name]) for name in self.names}
        old = self.bound({**plain, **self._read(sketches, cells)})
        result, new = rule(old)
        changed = {name: rows.put(entry[name], new[name]) for name in self.names}
        for name, kind in self.kinds.items():
            changed[name] = kind.write(sketches[name], cells, old[name], new[name])

        if self.sketch.track_error:
            _, exact = rule(
                {**plain, **{name: rows.take(entry[name + EXACT]) for name in self.kinds}}
            )
            for name, estimate in self._read(changed, cells).items():
                changed[name + EXACT] = rows.put(entry[name + EXACT], exact[name])
                real = jnp.broadcast_to(cells.expand(cells.real), estimate.shape)
                error = jnp.mean(jnp.abs(estimate - exact[name]), where=real)
                changed[name + ERROR] = jnp.where(jnp.any(real), error, entry[name + ERROR])
        return result, changed

    def _read(self, sketches: Arrays, cells: Cells) -> Arrays:
        return {
            name: kind.read(sketches[name], cells, self.first_row[name])
            for name, kind in self.kinds.items()
        }

    def _cleaned(self, name: str, sketch: jax.Array, t: jax.Array) -> jax.Array:
        if not self.sketch.clean_every or self.kinds[name] is not CountMinSketch:
            return sketch
        factor = jnp.asarray(self.sketch.clean_factor, sketch.dtype)
        return jax.lax.cond(
            t % self.sketch.clean_every == 0, lambda x: x * factor, lambda x: x, sketch
        )
