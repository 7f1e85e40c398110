"""Where a step is in a phase of a schedule. Steps are subtracted as integers, so this is exact."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nfopt.arrays.counts import LAST
from nfopt.arrays.dtypes import root


def as_array(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, float)


def progress(itr: ArrayLike, start: ArrayLike, end: ArrayLike) -> jax.Array:
    """From 0 at `start` to 1 at `end`. A phase of no length is over when it starts."""
    length = _minus(end, start)
    share = jnp.clip(_minus(itr, start) / jnp.where(length > 0, length, 1), 0, 1)
    return jnp.where(_minus(itr, end) >= 0, 1, share)


def since(itr: ArrayLike, start: ArrayLike) -> jax.Array:
    return jnp.maximum(_minus(itr, start), 0)


def mix(a: ArrayLike, b: ArrayLike, share: jax.Array) -> jax.Array:
    """Exactly `a` at share 0, and exactly `b` at share 1."""
    return (1 - share) * as_array(a) + share * as_array(b)


def cosine(progress: jax.Array) -> jax.Array:
    return (1 - jnp.cos(jnp.pi * progress)) / 2


# From the progress of a phase to the share of the way.
SHAPES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda progress: progress,
    "cosine": cosine,
    "sqrt": root,
}


def _minus(a: Any, b: Any) -> jax.Array:
    if isinstance(a, Real) and isinstance(b, Real):
        return as_array(float(a) - float(b))
    (whole_a, rest_a), (whole_b, rest_b) = _parts(a), _parts(b)
    return as_array(whole_a - whole_b) + (rest_a - rest_b)


def _parts(steps: Any) -> tuple[Any, Any]:
    """A number of steps as an integer, and the float that this leaves over."""
    if isinstance(steps, Real):
        whole = min(int(float(steps)), LAST)
        return whole, float(steps) - whole
    is_whole = jnp.issubdtype(jnp.result_type(steps), jnp.signedinteger)
    return (jnp.asarray(steps, int), 0.0) if is_whole else (0, as_array(steps))
