"""Floats: casts between the dtype in which an array is kept and that of the maths, and roots."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp


def maths_dtype(array: Any) -> Any:
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def widest(arrays: Iterable[Any]) -> Any:
    """The dtype for maths on all of them together."""
    return jnp.float64 if jnp.float64 in map(maths_dtype, arrays) else jnp.float32


def widen(array: jax.Array) -> jax.Array:
    return jnp.asarray(array, maths_dtype(array))


@jax.custom_jvp
def root(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0 where `jnp.sqrt` has infinity.

    It is for sums of squares. Their own derivative is 0 there, and 0 * inf is NaN.
    """
    return jnp.sqrt(x)


@root.defjvp
def _root_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = root(*primals)
    return y, tangents[0] * jnp.where(y > 0, 0.5 / jnp.where(y > 0, y, 1), 0)


@jax.custom_jvp
def inverse_root(x: jax.Array) -> jax.Array:
    """x^-0.5, with a derivative that never forms x^-1.5, which overflows for a tiny x."""
    return x**-0.5


inverse_root.defjvps(lambda tangent, y, x: tangent / x * (-0.5 * y))


@jax.custom_jvp
def with_derivative_of(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`. Its own derivative is zero, which would stop a gradient through the step."""
    return rounded


with_derivative_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def add_dithered(x: jax.Array, change: jax.Array, share: jax.Array) -> jax.Array:
    """`x + change`, rounded so that it is right on average over the shares between 0 and 1."""
    total = x + change
    near, lost = jax.lax.stop_gradient((total, change - (total - x)))
    far = next_towards(near, lost)
    is_far = jnp.abs(lost) > share.astype(x.dtype) * jnp.abs(far - near)
    return with_derivative_of(total, jnp.where(is_far, far, near))


def next_towards(x: jax.Array, side: jax.Array) -> jax.Array:
    """The neighbouring float, above `x` if `side` is positive. For 0, it is of no use."""
    bits = jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    bits = jnp.where((side > 0) == (x > 0), bits + 1, bits - 1)
    return jax.lax.bitcast_convert_type(bits, x.dtype)


def cast_like(new: jax.Array, old: Any) -> jax.Array:
    """`new` in the type of `old`. A lost weak type would make the caller's jit trace again."""
    if not getattr(old, "weak_type", False):
        return jnp.asarray(new, old.dtype)
    return jax.lax.convert_element_type_p.bind(
        new, new_dtype=old.dtype, weak_type=True, sharding=None
    )
