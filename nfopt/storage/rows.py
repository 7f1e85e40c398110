"""Reading and writing the rows of an array that an update touches."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.sparse import is_sparse
from nfopt.backend.branches import Gate, select


@dataclass(frozen=True)
class Rows:
    """Some rows of a table, or all of an array of any shape."""

    shape: tuple[int, ...]  # the parameter's
    indices: jax.Array | None  # sorted and distinct, as `coalesce` leaves them; None is all
    gate: Gate = None  # where it is false, `put` changes nothing

    @classmethod
    def touched_by(cls, grad: Any, param: jax.Array, gate: Gate = None) -> "Rows":
        return cls(param.shape, grad.indices if is_sparse(grad) else None, gate)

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

    def put(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        """`array` with its rows replaced. Padding is dropped."""
        if self._is_whole(array):
            return select(self.gate, rows, array)
        # Selecting among the ids leaves the rest of the table alone.
        padding = self.shape[0] + jnp.arange(len(self.ids), dtype=jnp.int32)
        return array.at[select(self.gate, self.ids, padding)].set(
            rows.astype(array.dtype), mode="drop", indices_are_sorted=True, unique_indices=True
        )
