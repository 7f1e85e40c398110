"""Norms, checks and scaling of gradients, dense or sparse."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import maths_dtype, widen
from nfopt.arrays.sparse import map_values, values_of


def global_norm(grads: Mapping[str, Any]) -> jax.Array:
    return jnp.sqrt(_total([_sum_of_squares(values_of(grad)) for grad in grads.values()]))


def all_finite(grads: Mapping[str, Any]) -> jax.Array:
    return jnp.isfinite(_total([_zero_if_finite(values_of(grad)) for grad in grads.values()]))


def _total(numbers: list[jax.Array]) -> jax.Array:
    if not numbers:
        return jnp.zeros((), jnp.float32)
    dtype = max((x.dtype for x in numbers), key=lambda dtype: dtype.itemsize)
    return jnp.sum(jnp.stack([x.astype(dtype) for x in numbers]))


# Under jits of their own, these are traced once for each shape, not for each array.


@jax.jit
def _sum_of_squares(x: jax.Array) -> jax.Array:
    x = widen(x)
    return jnp.sum(x * x)


@jax.jit
def _zero_if_finite(x: jax.Array) -> jax.Array:
    # x - x is 0 for a finite x and NaN otherwise. Unlike isfinite(x).all(), XLA sums it without
    # a temporary, and unlike sum(x) it cannot overflow.
    x = widen(x)
    return jnp.sum(x - x)


@jax.jit
def scaled(grad: Any, factor: Any) -> Any:
    """A dense or sparse gradient times `factor`, in float32 or wider."""
    return map_values(lambda x: widen(x) * jnp.asarray(factor, maths_dtype(x)), grad)
