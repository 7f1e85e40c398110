"""One parameter's buffers, between the form in which they are kept and the form a rule sees."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.backend.branches import Gate, both, seldom
from nfopt.backend.scalars import opaque_zero
from nfopt.errors import NfoptError, suggest
from nfopt.storage import in_place
from nfopt.storage.in_place import Apply
from nfopt.storage.precision import Arrays, Format, Int8, RandomBits
from nfopt.storage.rows import Rows
from nfopt.storage.sketch import Cells, CountMinSketch, CountSketch, Sketch

EXACT, ERROR = "_exact", "_error"  # the endings of the names that `track_error` adds


class Store:
    """Keeps each buffer in its format. An update reads and writes the touched rows."""

    def __init__(self, formats: Mapping[str, Format]) -> None:
        self.formats = formats

    def init(self, buffers: Arrays) -> Arrays:
        if any(isinstance(form, Int8) for form in self.formats.values()):
            buffers = jax.lax.optimization_barrier(buffers)  # XLA would fold the scales, slowly.
        # Half-way bits round to nearest.
        return self._encode(buffers, lambda name, shape: jnp.full(shape, 2**31, jnp.uint32))

    def update(
        self, entry: Arrays, rows: Rows, t: jax.Array, bits: RandomBits, apply: Apply
    ) -> tuple[Any, Arrays]:
        """The first result of `apply(buffers)`, and the changed part of `entry`."""
        stored = self._take(entry, rows)
        if any(form.is_narrow for form in self.formats.values()):
            result, new = in_place.update(apply, self.formats, stored, bits, opaque_zero(t))
        else:
            result, new = apply(stored)
        return result, _put(entry, rows, new)

    def _encode(self, buffers: Arrays, bits: RandomBits, old: Arrays | None = None) -> Arrays:
        encoded = (form.encode(buffers[name], bits, old=old) for name, form in self.formats.items())
        return {key: array for arrays in encoded for key, array in arrays.items()}

    def _take(self, entry: Arrays, rows: Rows) -> Arrays:
        stored = {}
        for form in self.formats.values():
            if isinstance(form, Int8) and rows.indices is not None and len(rows.shape) == 1:
                raise NfoptError("int8 blocks span a vector's rows, so it takes no SparseGrad.")
            stored.update({key: jax.tree.map(rows.take, entry[key]) for key in form.keys})
        return stored


def _put(entry: Arrays, rows: Rows, new: Arrays) -> Arrays:
    return jax.tree.map(rows.put, {key: entry[key] for key in new}, new)


class SketchStore(Store):
    """Keeps some buffers in sketches, and the rest in their formats."""

    def __init__(
        self,
        formats: Mapping[str, Format],
        sketch: Sketch,
        first_row: Mapping[str, jax.Array],
        non_negative: Collection[str],
        bound: Callable[[Arrays], Arrays],
    ) -> None:
        """`first_row` has the initial buffers of a table with one row. The rest is the rule's."""
        sketched = sketch.names(first_row)
        if not first_row:
            raise NfoptError("The rule keeps no buffer here, so there is nothing to sketch.")
        for name in sketched:
            if name not in first_row:
                raise NfoptError(f"There is no buffer {name!r}. {suggest(name, first_row)}")
            if jnp.shape(first_row[name])[:1] != (1,):
                raise NfoptError(f"The buffer {name!r} has no rows. Leave it out of buffers.")
        if sketch.clean_every and not set(sketched) & set(non_negative):
            raise NfoptError("clean_every is for non-negative buffers, and none is sketched.")
        super().__init__(formats)
        self.sketch, self.first_row, self.bound = sketch, first_row, bound
        self.kinds: dict[str, Any] = {
            name: CountMinSketch if name in non_negative else CountSketch for name in sketched
        }

    def init(self, buffers: Arrays) -> Arrays:
        entry = super().init(buffers)
        for name, kind in self.kinds.items():
            rows, *row_shape = buffers[name].shape
            shape = (self.sketch.depth, self.sketch.width(rows), *row_shape)
            entry[name] = kind.init(shape, self.first_row[name])
            if self.sketch.track_error:
                entry[name + EXACT] = buffers[name]
                entry[name + ERROR] = jnp.zeros((), buffers[name].dtype)
        return entry

    def update(
        self, entry: Arrays, rows: Rows, t: jax.Array, bits: RandomBits, apply: Apply
    ) -> tuple[Any, Arrays]:
        cells = Cells(self.sketch, rows)
        sketches = {name: self._cleaned(name, entry[name], t, rows.gate) for name in self.kinds}
        stored = self._take(entry, rows)
        plain = {name: form.decode(stored) for name, form in self.formats.items()}
        old = self.bound({**plain, **self._read(sketches, cells)})
        result, new = apply(old)
        changed = _put(entry, rows, self._encode(new, bits, stored))
        for name, kind in self.kinds.items():
            changed[name] = kind.write(sketches[name], cells, old[name], new[name])

        if self.sketch.track_error:
            _, exact = apply(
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

    def _cleaned(self, name: str, sketch: jax.Array, t: jax.Array, gate: Gate) -> jax.Array:
        if not self.sketch.clean_every or self.kinds[name] is not CountMinSketch:
            return sketch
        factor = jnp.asarray(self.sketch.clean_factor, sketch.dtype)
        return seldom(both(gate, t % self.sketch.clean_every == 0), lambda x: x * factor, sketch)
