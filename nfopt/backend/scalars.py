"""The numbers that each parameter has of its own, such as its count."""

import collections
import functools
from collections.abc import Mapping
from itertools import chain
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import varying
from nfopt.backend.platforms import by_platform

T = TypeVar("T")
_POOL = 90  # XLA lets a GPU kernel have 96 inputs and outputs.


def pool_scalars(scalars: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """The same numbers, which a GPU then reads from a few vectors.

    Work on a lone scalar is a kernel of its own. XLA merges kernels that read the same vector.
    """
    alike = collections.defaultdict(list)
    for path, x in scalars.items():
        if x.ndim == 0:
            alike[jax.typeof(x)].append(path)
    pools = [
        paths[start : start + _POOL]
        for paths in alike.values()
        if len(paths) > 1
        for start in range(0, len(paths), _POOL)
    ]
    if not pools:
        return dict(scalars)
    values = by_platform(
        [[scalars[path] for path in pool] for pool in pools],
        gpu=lambda pools: list(map(_through_a_vector, pools)),
        other=lambda pools: pools,
    )
    return {**scalars, **dict(zip(chain(*pools), chain(*values), strict=True))}


@jax.jit
def _through_a_vector(scalars: list[jax.Array]) -> list[jax.Array]:
    return list(jnp.unstack(jax.lax.optimization_barrier(jnp.stack(scalars))))


def compute_once(numbers: T) -> T:
    """The same numbers, worked out once. A GPU would else do so in every kernel that reads them."""
    return by_platform(numbers, gpu=jax.lax.optimization_barrier, other=lambda x: x)


def prevent_folding(constants: T) -> T:
    """The same arrays. XLA would else work out what follows from them as it compiles, slowly."""
    return jax.lax.optimization_barrier(constants)


def share_kernel(count: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """`new`. On a GPU, its kernel then reads the pool that `count` is in.

    So XLA updates all the arrays of one shape in one kernel, whether or not the rule reads counts.
    """
    if not varying.axes_of(count) <= varying.axes_of(new):
        return new
    return by_platform(new, gpu=lambda x: jnp.where(count < 0, old, x), other=lambda x: x)


def unstack(vector: jax.Array, count: jax.Array) -> list[jax.Array]:
    """`jnp.unstack` along the last axis. `count` is any count.

    A CPU compiles a kernel for each constant index, and one for all the indices that it must look
    up. It cannot tell that a count is never negative.
    """

    def plain(vector: jax.Array) -> list[jax.Array]:
        return list(jnp.unstack(vector, axis=-1))

    def looked_up(vector: jax.Array) -> list[jax.Array]:
        zero = (count < 0).astype(jnp.int32)
        return [_look_up(vector, np.array([i, -1], np.int32), zero) for i in range(len(vector))]

    if count.ndim or not varying.axes_of(count) <= varying.axes_of(vector):
        return plain(vector)
    return by_platform(vector, gpu=plain, other=looked_up)


@jax.jit
def _look_up(vector: jax.Array, indices: jax.Array, which: jax.Array) -> jax.Array:
    options = {"keepdims": False, "allow_negative_indices": False}
    take = functools.partial(jax.lax.dynamic_index_in_dim, **options)
    return take(vector, take(indices, which))
