"""Reading and writing the rows of an array that an update touches."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import widen
from nfopt.arrays.slices import Slices
from nfopt.arrays.sparse import SparseGrad, is_sparse, row_ids
from nfopt.backend.branches import Gate, select
from nfopt.backend.scatters import add_rows


@dataclass(frozen=True)
class Rows:
    """Some rows of a table, or all of an array of any shape."""

    shape: tuple[int, ...]  # the parameter's
    indices: jax.Array | None  # sorted and distinct, as `coalesce` leaves them; None is all
    gate: Gate = None  # where it is false, `put` changes nothing
    slices: Slices | None = None  # if the arrays are slices of the stored ones

    @classmethod
    def touched_by(
        cls, grad: Any, param: jax.Array, gate: Gate = None, slices: Slices | None = None
    ) -> "Rows":
        return cls(param.shape, grad.indices if is_sparse(grad) else None, gate, slices)

    @property
    def ids(self) -> jax.Array:
        """The row ids. Those from `shape[0]` on are padding."""
        return jnp.arange(self.shape[0], dtype=jnp.int32) if self.indices is None else self.indices

    def _is_whole(self, array: jax.Array) -> bool:
        return self.indices is None or array.shape[:1] != self.shape[:1]

    def take(self, array: jax.Array) -> jax.Array:
        """The rows of `array`. Padding reads the last row. An array without rows comes whole."""
        if self._is_whole(array):
            return array
        if not len(array):
            return jnp.zeros((len(self.ids), *array.shape[1:]), array.dtype)
        return array.at[self.ids].get(mode="clip", indices_are_sorted=True)

    def without_padding(self, rows: jax.Array) -> jax.Array:
        """Rows as `take` returns them, with zeros for the padding."""
        if self.indices is None:
            return rows
        return jnp.where(jnp.expand_dims(self.ids < self.shape[0], range(1, rows.ndim)), rows, 0)

    def put(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        """`array` with its rows replaced. Padding is dropped."""
        if self._is_whole(array):
            return select(self.gate, rows, array)
        # Selecting among the ids leaves the rest of the table alone.
        padding = self.shape[0] + jnp.arange(len(self.ids), dtype=jnp.int32)
        return array.at[select(self.gate, self.ids, padding)].set(
            rows.astype(array.dtype), mode="drop", indices_are_sorted=True, unique_indices=True
        )


@jax.jit(static_argnums=1)
def coalesce(grad: SparseGrad, rows: int) -> SparseGrad:
    """The same gradient with sorted, distinct ids. Padding has ids from `rows`, and zero values."""
    ids = row_ids(grad.indices, rows)
    values = widen(grad.values)
    n = len(ids)
    if n == 0:
        return SparseGrad(ids, values)
    # Sorting the ids alone and searching them is quicker than sorting them with their places.
    ordered = jax.lax.sort(ids, is_stable=False)
    slots = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0, dtype=jnp.int32)
    slots = jnp.where(ordered < rows, slots, n)
    distinct = (rows + jnp.arange(n, dtype=jnp.int32)).at[slots].set(ordered, mode="drop")
    targets = jnp.where(ids < rows, jnp.searchsorted(distinct, ids, method="scan_unrolled"), n)
    return SparseGrad(distinct, add_rows(jnp.zeros_like(values), targets, values))
