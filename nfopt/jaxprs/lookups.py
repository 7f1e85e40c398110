"""Recognising the operations that read whole rows of a table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode

from nfopt.arrays.sparse import PADDING
from nfopt.jaxprs.walk import Equation


class Lookup(NamedTuple):
    ids: jax.Array  # the row that each read sends its gradient to, or padding
    lay_out: Callable[[jax.Array], jax.Array]  # from one row for each id to the result's layout


def find_lookup(
    eqn: Equation, shape: tuple[int, ...], indices: Sequence[jax.Array]
) -> Lookup | None:
    """The lookup that `eqn` makes in its first operand, a table of that shape, if it is one."""
    name, params = eqn.primitive.name, eqn.params
    out_shape: tuple[int, ...] = eqn.outvars[0].aval.shape if eqn.outvars else ()
    if name == "gather":
        return _gather(params, shape, indices[0])
    if name == "dynamic_slice" and out_shape[1:] == shape[1:]:
        start = jnp.clip(_int32(indices[0]), 0, shape[0] - out_shape[0])
        return Lookup(start + jnp.arange(out_shape[0], dtype=jnp.int32), lambda rows: rows)
    if name == "slice" and out_shape[1:] == shape[1:]:
        stride = params["strides"][0] if params["strides"] else 1
        ids = jnp.arange(params["start_indices"][0], params["limit_indices"][0], stride, jnp.int32)
        return Lookup(ids, lambda rows: rows)
    if name in ("broadcast_in_dim", "squeeze", "reshape") and shape[0] == 1:
        # What lookups in a table of one row are simplified to.
        return Lookup(jnp.zeros(1, jnp.int32), lambda row: eqn.primitive.bind(row, **params))
    return None


def _gather(params: Any, shape: tuple[int, ...], indices: jax.Array) -> Lookup | None:
    dims, (length, *row_shape) = params["dimension_numbers"], params["slice_sizes"]
    if tuple(row_shape) != shape[1:] or 0 not in dims.start_index_map or dims.operand_batching_dims:
        return None
    indices, column = _int32(indices), dims.start_index_map.index(0)
    start, last = indices[..., column], shape[0] - length
    if params["mode"] == GatherScatterMode.CLIP:
        start, fits = jnp.clip(start, 0, last), jnp.ones(start.shape, bool)
    else:
        # In the other modes, `jax.grad` drops a read that is out of range in any dimension.
        others = jnp.delete(indices, column, axis=-1)
        fits = (start >= 0) & (start <= last) & jnp.all(others == 0, axis=-1)
    ids = start[..., None] + jnp.arange(length, dtype=jnp.int32).reshape((1,) * start.ndim + (-1,))
    kept = [
        n for axis, n in enumerate(params["slice_sizes"]) if axis not in dims.collapsed_slice_dims
    ]

    def lay_out(rows: jax.Array) -> jax.Array:
        rows = rows.reshape((*start.shape, *kept))
        return jnp.moveaxis(rows, range(start.ndim, rows.ndim), dims.offset_dims)

    return Lookup(jnp.where(fits[..., None], ids, PADDING), lay_out)


def _int32(indices: Any) -> jax.Array:
    """The indices as int32. Those that do not fit stay out of range, on their own side."""
    indices = jnp.asarray(indices)
    own, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    return jnp.clip(indices, max(own.min, -1), min(own.max, wanted.max)).astype(jnp.int32)
