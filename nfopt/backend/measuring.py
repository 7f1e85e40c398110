"""The sums of squares of an update and of its result, made while a GPU makes the update."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nfopt.arrays import varying
from nfopt.arrays.shardings import spread_over
from nfopt.arrays.trees import PyTree
from nfopt.backend.norms import Squares, sum_of_squares
from nfopt.backend.platforms import by_platform
from nfopt.backend.recompute import recompute

Pair = tuple[jax.Array, jax.Array]  # a parameter's change and its new value, or a sum for each


def squares_of_update(
    made: Pair,
    make: Callable[[PyTree], Pair],
    state: PyTree,
    count: jax.Array,
    axes: tuple[int, ...],
) -> Pair:
    """The sums over `axes` of the arrays that `make(state)` has `made`."""

    def apart() -> Pair:
        over = varying.axes_of(made[0]) | varying.axes_of(made[1])  # as a complex sum would vary
        moved, size = (varying.vary(sum_of_squares(x, axes), over) for x in made)
        return moved, size

    def together() -> Pair:
        # XLA always merges kernels that read the same arrays, and only sometimes a kernel with one
        # that reads its results. So the sums get an update of their own, which is never stored.
        return _paired(*recompute(made, make, state, count), axes)

    is_whole = made[0].shape == made[1].shape
    return by_platform(gpu=together, other=apart) if is_whole else apart()


def _paired(x: jax.Array, y: jax.Array, axes: tuple[int, ...]) -> Pair:
    """As one complex sum: a kernel with two sums cannot write its other results in place."""
    y = y.astype(x.dtype)
    both = jax.lax.complex(x * x, y * y)
    # The kernel sums short runs. With few long ones, XLA would store the update and sum it apart.
    kept = x.shape[: x.ndim - len(axes)]
    is_last = axes == tuple(range(len(kept), x.ndim))
    is_small = 0 < x.size < 2**20 and spread_over(x) is None
    if is_small and is_last and math.prod(x.shape[len(kept) :]) % 64 == 0:
        both, axes = both.reshape(*kept, -1, 64), (-2, -1)
    if first := [axis for axis in axes if 32 <= both.shape[axis] <= 16384][-1:]:
        both = jax.lax.optimization_barrier(jnp.sum(both, first, keepdims=True))
    total = jnp.sum(both, axes)
    return total.real, total.imag


def one_after(sums: Squares) -> jax.Array:
    """A factor of 1 that waits for these sums, so that they stay out of the update's kernel."""
    one = varying.vary(jnp.ones((), sums.plain.dtype), varying.axes_of(sums.plain))

    def waiting(sums: Squares) -> jax.Array:
        never = jnp.sum(sums.plain + sums.shrunk) < 0
        return jax.lax.optimization_barrier(jnp.where(never, 0, one))

    return by_platform(sums, gpu=waiting, other=lambda sums: one)
