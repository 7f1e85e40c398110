"""Forms that mean the same as the obvious ones, but that XLA compiles or runs faster."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")
_MOST_OPERANDS = 32


def when(condition: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if `condition` holds, else `value` without any work."""
    # The change must be the true branch: XLA updates in place there, and copies in the other.
    return jax.lax.cond(condition, change, lambda value: value, value)


def opaque_zero(count: jax.Array) -> jax.Array:
    """An int32 0 that XLA cannot fold, as it does not know that a count is never negative.

    `optimization_barrier` is the documented way to hide a value, but on a CPU it has no effect.
    """
    return (count < 0).astype(jnp.int32)


def hide(number: int) -> np.ndarray:
    """A uint32 for `reveal`. A plain constant would be built into the kernel that reads it, and
    XLA would compile that kernel for each array, where it now does for each shape."""
    return np.array([number, number ^ 1], np.uint32)


def reveal(hidden: Any, zero: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(hidden, zero, keepdims=False, allow_negative_indices=False)


def stack(arrays: Sequence[jax.Array]) -> jax.Array:
    """`jnp.stack`, in pieces: its compile time grows faster than the number of arrays."""
    starts = range(0, len(arrays), _MOST_OPERANDS)
    return jnp.concatenate([_stack(arrays[i : i + _MOST_OPERANDS]) for i in starts])


def unstack(array: jax.Array, zero: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`, with one kernel for all the rows."""
    return [_row(array, hide(index), zero) for index in range(len(array))]


_stack = jax.jit(jnp.stack)


@jax.jit
def _row(array: jax.Array, index: jax.Array, zero: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, reveal(index, zero), keepdims=False)
