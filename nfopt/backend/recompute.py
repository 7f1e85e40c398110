"""Computing an array twice, where XLA would store it between its two readers."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from nfopt.arrays import varying
from nfopt.arrays.trees import PyTree, map_floats
from nfopt.backend.platforms import by_platform
from nfopt.jaxprs.trace import Trace

T = TypeVar("T")


def recompute(result: T, function: Callable[[PyTree], T], inputs: PyTree, count: jax.Array) -> T:
    """The `result` of `function(inputs)` again, in a way that XLA cannot tell is the same.

    `count` is any count: XLA does not know that it is never negative.
    """
    zero = count < 0

    def disguise(x: jax.Array) -> jax.Array:
        keeps_type = varying.axes_of(zero) <= varying.axes_of(x)
        is_number = jnp.issubdtype(x.dtype, jnp.number)
        return x + zero.astype(x.dtype) if is_number and x.ndim and keeps_type else x

    return _unless_costly(result, function, jax.tree.map(disguise, inputs))


def recompute_after(
    first: jax.Array, result: T, function: Callable[[PyTree], T], inputs: PyTree
) -> T:
    """The `result` of `function(inputs)`. A CPU makes it again, once `first` has read the inputs.

    Its kernels have one output each, so it can then overwrite the inputs.
    """

    def again() -> T:
        return _unless_costly(result, function, map_floats(lambda x: _after(x, first), inputs))

    return by_platform(gpu=lambda: result, other=again)


def wait_for(array: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
    """`array`. A GPU then makes it in the last kernel that makes the others of its shape."""
    if not others:
        return array
    return by_platform(gpu=lambda: functools.reduce(_after, others, array), other=lambda: array)


def _after(array: jax.Array, other: jax.Array) -> jax.Array:
    """`array`, which then seems to depend on `other` if that has its shape."""
    if other.shape != array.shape or not varying.axes_of(other) <= varying.axes_of(array):
        return array
    return jnp.where(other > jnp.inf, 0, array)


def _unless_costly(result: T, function: Callable[[PyTree], T], inputs: PyTree) -> T:
    """A matrix product is stored anyway, so it is not made twice."""
    trace = Trace(function, inputs)
    return result if trace.is_costly() else trace(inputs)
