"""Whole numbers that must not wrap around: counts are int32, and so are JAX's integers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LAST = 2**31 - 1


def increment(count: jax.Array, by: Any = 1) -> jax.Array:
    """`count + by`, for a `by` of 0 or 1. It stops at `LAST`."""
    return jnp.minimum(count, LAST - by) + by


def would_wrap(number: Any) -> bool:
    """Whether it is an integer on the host that is too large for JAX."""
    is_numpy = isinstance(number, np.ndarray | np.generic) and number.dtype.kind in "iu"
    if not (isinstance(number, int) or (is_numpy and number.shape == ())):
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    return not limits.min <= int(number) <= limits.max
