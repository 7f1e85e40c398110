"""Whole numbers that must not wrap around: counts are int32, and so are JAX's integers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LAST = 2**31 - 1


def increment(count: jax.Array, by: Any = 1) -> jax.Array:
    """`count + by`, for a `by` of 0 or 1. It stops at `LAST`."""
    return jnp.minimum(count, LAST - by) + by


def dither(count: jax.Array) -> jax.Array:
    """A number in (0, 1). Those of any run of counts are spread evenly, by the golden ratio."""
    bits = count.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) + jnp.uint32(2**31)
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def would_wrap(number: Any) -> bool:
    """Whether it is an integer on the host that is too large for JAX."""
    is_numpy = isinstance(number, np.ndarray | np.generic) and number.dtype.kind in "iu"
    if not (isinstance(number, int) or (is_numpy and number.shape == ())):
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    return not limits.min <= int(number) <= limits.max
