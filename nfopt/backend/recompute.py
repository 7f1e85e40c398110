"""Computing an array twice, where XLA would store it between its two readers."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from nfopt.arrays import varying
from nfopt.arrays.trees import PyTree
from nfopt.backend.platforms import by_platform
from nfopt.jaxprs.trace import Trace

T = TypeVar("T")


def recompute(result: T, function: Callable[[PyTree], T], inputs: PyTree, count: jax.Array) -> T:
    """The `result` of `function(inputs)` again, in a way that XLA cannot tell is the same.

    It is the first result itself if that takes a matrix product, which XLA stores anyway. `count`
    is any count: XLA does not know that it is never negative.
    """
    zero, trace = count < 0, Trace(function, inputs)

    def disguise(x: jax.Array) -> jax.Array:
        keeps_type = varying.axes_of(zero) <= varying.axes_of(x)
        is_number = jnp.issubdtype(x.dtype, jnp.number)
        return x + zero.astype(x.dtype) if is_number and x.ndim and keeps_type else x

    return result if trace.is_costly() else trace(jax.tree.map(disguise, inputs))


def wait_for(array: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
    """`array`. A GPU then makes it in the last kernel that makes the others of its shape."""

    def waiting(array: jax.Array) -> jax.Array:
        for other in (x for x in others if x.shape == array.shape):
            if varying.axes_of(other) <= varying.axes_of(array):
                array = jnp.where(other > jnp.inf, 0, array)
        return array

    return by_platform(array, gpu=waiting, other=lambda array: array) if others else array
