"""Changing some parameters and their trailing copies, at the few steps where that is due."""

from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp

from nfopt.backend.branches import cond, select
from nfopt.backend.platforms import by_platform

Pair = tuple[jax.Array, dict[str, jax.Array]]  # a parameter and some of its buffers
Pairs = dict[str, Pair]


def change_where_due(
    due: Mapping[str, jax.Array], change: Callable[[str, Pair], Pair], pairs: Pairs
) -> Pairs:
    """`change(path, pair)` for every pair. It must change only a pair that is due."""

    def everywhere(pairs: Pairs) -> Pairs:
        return {path: change(path, pair) for path, pair in pairs.items()}

    return by_platform(pairs, gpu=everywhere, other=lambda x: cond(_any(due), everywhere, x))


def copy_where_due(due: Mapping[str, jax.Array], pairs: Pairs, scattered: Collection[str]) -> Pairs:
    """The pairs, each with one buffer, which becomes a copy of the parameter where that is due.

    This comes before the update, which changes those that are `scattered` row by row.
    """

    def fused(pairs: Pairs) -> Pairs:
        copied = {path: _copied(due[path], *pair) for path, pair in pairs.items()}
        # Fused with later work, this would read a table after its update, so XLA would copy it.
        return copied | {path: jax.lax.optimization_barrier(copied[path]) for path in scattered}

    def in_order(pairs: Pairs) -> Pairs:
        return {path: _copied_and_read_back(due[path], *pair) for path, pair in pairs.items()}

    return by_platform(pairs, gpu=fused, other=lambda x: cond(_any(due), in_order, x))


def _any(flags: Mapping[str, jax.Array]) -> jax.Array:
    return jnp.any(jnp.stack([flag.any() if flag.ndim else flag for flag in flags.values()]))


@jax.jit
def _copied(due: jax.Array, param: jax.Array, buffers: dict[str, jax.Array]) -> Pair:
    return param, select(due, dict.fromkeys(buffers, param), buffers)


@jax.jit
def _copied_and_read_back(due: jax.Array, param: jax.Array, buffers: dict[str, jax.Array]) -> Pair:
    # The parameter is unchanged. Reading it back makes the update wait for the copy; without that
    # order, XLA duplicates every parameter at every step.
    _, buffers = _copied(due, param, buffers)
    (copy,) = buffers.values()
    return select(due, copy, param), buffers
