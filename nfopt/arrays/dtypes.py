"""Casts between the dtype in which an array is kept and that of the maths."""

from typing import Any

import jax
import jax.numpy as jnp


def maths_dtype(array: Any) -> Any:
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def widen(array: jax.Array) -> jax.Array:
    return jnp.asarray(array, maths_dtype(array))


def cast_like(new: jax.Array, old: Any) -> jax.Array:
    """`new` in the type of `old`. A lost weak type would make the caller's jit trace again."""
    if not getattr(old, "weak_type", False):
        return jnp.asarray(new, old.dtype)
    return jax.lax.convert_element_type_p.bind(
        new, new_dtype=old.dtype, weak_type=True, sharding=None
    )
