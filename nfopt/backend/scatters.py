"""Adding up rows by id, with the same bits at every run and on every replica."""

import jax
import jax.numpy as jnp

from nfopt.backend.platforms import by_platform


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`table.at[ids].add(rows)`. Ids are not negative, and those past the table are dropped."""
    return by_platform(table, ids, rows, gpu=_in_a_fixed_order, other=_plain)


def _plain(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[ids].add(rows, mode="drop")


def _in_a_fixed_order(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """A GPU adds rows of one id in whatever order its threads come. So they are summed first."""
    count = len(ids)
    if count < 2:
        return _plain(table, ids, rows)
    order = jnp.argsort(ids, stable=True)
    ids, rows = ids[order], rows[order]
    # Each row becomes the sum of those of its id up to it, in rounds that double their reach.
    for reach in (2**i for i in range((count - 1).bit_length())):
        is_same = jnp.expand_dims(ids[reach:] == ids[:-reach], range(1, rows.ndim))
        rows = jnp.concatenate([rows[:reach], rows[reach:] + jnp.where(is_same, rows[:-reach], 0)])
    is_last = jnp.append(ids[1:] != ids[:-1], True) & (ids < len(table))
    ids = jnp.where(is_last, ids, len(table) + jnp.arange(count, dtype=ids.dtype))
    return table.at[ids].add(rows, mode="drop", unique_indices=True)
