"""Stacking many small arrays, and taking them apart again."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from nfopt.arrays import varying
from nfopt.backend.platforms import by_platform
from nfopt.backend.scalars import hide, opaque_zero, reveal

_MOST_OPERANDS = 32


def stack(arrays: Sequence[jax.Array]) -> jax.Array:
    """`jnp.stack`, in pieces: its compile time grows faster than the number of arrays."""
    starts = range(0, len(arrays), _MOST_OPERANDS)
    return jnp.concatenate([_stack(arrays[i : i + _MOST_OPERANDS]) for i in starts])


def unstack(array: jax.Array, count: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`. A GPU writes many rows in one kernel, and a CPU compiles one for all rows."""

    def merged(array: jax.Array, zero: jax.Array) -> list[jax.Array]:
        # XLA merges kernels that read one small vector, here `never`. Without a barrier on the
        # stack, they would make their rows anew, from copies of the old ones that they replace.
        array, never = jax.lax.optimization_barrier((array, jnp.zeros(len(array), bool)))
        return list(map(_unless, jnp.unstack(never), jnp.unstack(array)))

    def shared(array: jax.Array, zero: jax.Array) -> list[jax.Array]:
        return [_row(array, hide(index), zero) for index in range(len(array))]

    array = varying.vary(array, varying.axes_of(count))
    return by_platform(array, opaque_zero(count), gpu=merged, other=shared)


_stack = jax.jit(jnp.stack)


@jax.jit
def _unless(never: jax.Array, row: jax.Array) -> jax.Array:
    return jnp.where(never, 0, row)


@jax.jit
def _row(array: jax.Array, index: jax.Array, zero: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, reveal(index, zero), keepdims=False)
