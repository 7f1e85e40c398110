"""Making XLA read an array before it changes it in place. Where it cannot tell, it copies it.

A GPU keeps to an `optimization_barrier`. A CPU drops that early, so it needs a real dependence.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp

from nfopt.arrays import offload
from nfopt.arrays.trees import PyTree, is_trainable
from nfopt.backend.platforms import by_platform

T = TypeVar("T")


def read_now(slices: T, index: jax.Array) -> T:
    """The same slices. A CPU then takes each of them once, and not in every kernel that uses it."""
    leaves, structure = jax.tree.flatten(slices)
    own = {i: x for i, x in enumerate(leaves) if not offload.is_on_host(x)}

    def through_a_branch(own: PyTree) -> PyTree:
        return jax.lax.cond(index >= 0, lambda: own, lambda: jax.tree.map(jnp.zeros_like, own))

    own = by_platform(own, gpu=lambda x: x, other=through_a_branch)
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | own).values())


def all_first(arrays: T) -> T:
    """The same arrays. A GPU then makes all of them before it uses any."""
    return jax.lax.optimization_barrier(arrays)


def one_after(results: PyTree) -> jax.Array:
    """The number 1, which XLA takes to depend on the floats among these results."""
    floats = filter(is_trainable, jax.tree.leaves(results))
    return jnp.where(
        sum(jnp.sum(jnp.asarray(x, float)) for x in floats) > jnp.inf, 0.0, jnp.ones(())
    )


def one_after_on_cpu(results: PyTree) -> jax.Array:
    """A GPU finds the order by itself, and would lose a chance to merge collectives."""
    return by_platform(gpu=lambda: jnp.ones(()), other=lambda: one_after(results))
