"""Count sketches and count-min sketches, which keep a table's buffer in a share of its memory.

Spring, Kyrillidis, Mohan and Shrivastava, "Compressing Gradient Optimizers via Count-Sketches",
ICML 2019. A sketch is an array of shape `(depth, width, *row_shape)`: `depth` hash tables.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from nfopt import hypers
from nfopt.backend.branches import both
from nfopt.backend.scatters import add_rows
from nfopt.errors import NfoptError
from nfopt.hypers import hyper
from nfopt.storage.hashing import mix
from nfopt.storage.rows import Rows


@dataclass(frozen=True)
class Sketch:
    """A group's `sketch` setting.

    Attributes:
        size: The sketch's memory as a share of the buffer's.
        depth: The number of hash tables.
        buffers: The names of the buffers to sketch. By default, all.
        clean_every, clean_factor: A count-min sketch, which overestimates, is multiplied by the
            factor before every such update.
        track_error: Also keeps the exact buffers, so that `metrics` can report the error.
    """

    size: float = hyper(within="(0, 64]")
    depth: int = hyper(3, "[1, 64]")
    buffers: tuple[str, ...] | None = None
    clean_every: int | None = hyper(None, "[1, inf)")
    clean_factor: float = hyper(0.25, "[0, 1]")
    track_error: bool = False

    @classmethod
    def parse(cls, entry: Any) -> Self:
        """From a config's entry: a mapping of the fields, or the size alone."""
        given = hypers.check_all(cls, entry if isinstance(entry, Mapping) else {"size": entry})
        for name in ("size", "clean_factor"):
            if hypers.is_schedule(given.get(name)) or isinstance(given.get(name), jax.core.Tracer):
                raise NfoptError(f"{name} must be a plain number, got {given[name]!r}.")
        if "clean_factor" in given and given.get("clean_every") is None:
            raise NfoptError("clean_factor does nothing without clean_every. Add it.")
        names = given.get("buffers")
        if names is not None:
            given["buffers"] = tuple(names) if isinstance(names, list | tuple) else (names,)
            if not all(isinstance(name, str) for name in given["buffers"]):
                raise NfoptError(f"buffers takes names, such as exp_avg_sq; got {names!r}.")
            if not given["buffers"]:
                raise NfoptError("buffers is empty. Name some, or leave it out to sketch all.")
        return cls(**hypers.evaluate(cls, hypers.with_defaults(cls, given), 0))

    def names(self, buffers: Collection[str]) -> Collection[str]:
        return buffers if self.buffers is None else self.buffers

    def width(self, rows: int) -> int:
        return max(1, round(self.size * rows / self.depth))


class Cells:
    """Where the touched rows fall in the hash tables of a sketch."""

    def __init__(self, sketch: Sketch, rows: Rows) -> None:
        self.depth, self.width = sketch.depth, sketch.width(rows.shape[0])
        self.trailing = (1,) * (len(rows.shape) - 1)
        self.tables = jnp.arange(self.depth, dtype=jnp.int32)[:, None]
        ids, table = rows.ids.astype(jnp.uint32)[None], self.tables.astype(jnp.uint32)
        # The ids are cut into blocks of `width`, and table j turns block b by j * b places. So
        # buckets are evenly filled and, unless the width is tiny, two rows share a bucket in at
        # most one table: no single row can spoil another's median or minimum.
        width = jnp.uint32(self.width)
        block = ids // width
        turn = table * (block % width) + mix(block // width, table) % width
        buckets = ((ids % width + turn) % width).astype(jnp.int32)
        self.real = both(rows.gate, rows.ids < rows.shape[0])
        self.buckets = jnp.where(self.real[None], buckets, self.width)  # padding falls outside
        self.bits = mix(ids, table + jnp.uint32(self.depth)) & 1

    def expand(self, per_row: jax.Array) -> jax.Array:
        return per_row.reshape(per_row.shape + self.trailing)

    def signs(self, dtype: Any) -> jax.Array:
        return self.expand(1 - 2 * self.bits.astype(dtype))

    def of(self, sketch: jax.Array) -> Any:
        return sketch.at[self.tables, self.buckets]

    def read(self, sketch: jax.Array) -> jax.Array:
        return self.of(sketch).get(mode="clip")

    def sharers(self, dtype: Any) -> jax.Array:
        """For each cell, the number of touched rows in its bucket."""
        counts = self.of(jnp.zeros((self.depth, self.width), dtype)).add(1, mode="drop")
        return self.expand(jnp.maximum(self.read(counts), 1))


class CountSketch:
    """For a signed buffer: a hashed sign for each row and table, read by median."""

    @staticmethod
    def init(shape: tuple[int, ...], start: jax.Array) -> jax.Array:
        return jnp.zeros(shape, start.dtype)

    @staticmethod
    def read(sketch: jax.Array, cells: Cells, start: jax.Array) -> jax.Array:
        return start + _median(list(cells.read(sketch) * cells.signs(sketch.dtype)))

    @staticmethod
    def write(sketch: jax.Array, cells: Cells, old: jax.Array, new: jax.Array) -> jax.Array:
        # If c rows each added their change, a moving average would multiply their bucket by
        # 1 - c * (1 - beta), which diverges for large c. So the bucket takes their mean.
        share = cells.signs(sketch.dtype) / cells.sharers(sketch.dtype)
        return jax.vmap(add_rows)(sketch, cells.buckets, share * (new - old)[None])


class CountMinSketch:
    """For a non-negative buffer: read by minimum."""

    @staticmethod
    def init(shape: tuple[int, ...], start: jax.Array) -> jax.Array:
        return jnp.broadcast_to(start, shape)

    @staticmethod
    def read(sketch: jax.Array, cells: Cells, start: jax.Array) -> jax.Array:
        return functools.reduce(jnp.minimum, cells.read(sketch))

    @staticmethod
    def write(sketch: jax.Array, cells: Cells, old: jax.Array, new: jax.Array) -> jax.Array:
        # A conservative update. A row that grows raises a bucket only as far as its new value, and
        # one that shrinks lowers it by the change. The bucket takes the largest of these, so it
        # stays bounded and non-negative however many rows share it.
        held, old, new = cells.read(sketch), old[None], new[None]
        wanted = jnp.maximum(held - jnp.where(old > new, old - new, 0), new)
        return cells.of(cells.of(sketch).set(wanted, mode="drop")).max(wanted, mode="drop")


def _median(values: list[jax.Array]) -> jax.Array:
    """By an odd-even sorting network, which fuses; `jnp.median` sorts, many times slower."""
    for phase in range(len(values)):
        for i in range(phase % 2, len(values) - 1, 2):
            a, b = values[i : i + 2]
            values[i : i + 2] = jnp.minimum(a, b), jnp.maximum(a, b)
    return (values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2
