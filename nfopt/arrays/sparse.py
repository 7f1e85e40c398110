"""Gradients that touch only some rows of a table."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import varying
from nfopt.errors import NfoptError

PADDING = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseGrad:
    """The gradient of a table, as n row ids and n rows.

    Repeated ids are summed. Ids outside `[0, rows)` are padding. The ids, not the values, say which
    rows were touched: only those rows and their buffers are updated.

    Examples:
        >>> SparseGrad(jnp.array([2, 2, -1]), jnp.ones((3, 1))).to_dense(rows=3).tolist()
        [[0.0], [0.0], [2.0]]

    Attributes:
        indices: Integers of shape `(n,)`.
        values: Floats of shape `(n, *table.shape[1:])`.
    """

    indices: Any
    values: Any

    def to_dense(self, rows: int) -> jax.Array:
        """The same gradient as an array with that many rows."""
        table = jnp.zeros((rows, *self.values.shape[1:]), self.values.dtype)
        return table.at[row_ids(narrowed(self).indices, rows)].add(self.values, mode="drop")


Grad = jax.Array | SparseGrad


def is_sparse(node: object) -> TypeGuard[SparseGrad]:
    return isinstance(node, SparseGrad)


def check_sparse(grad: SparseGrad, shape: tuple[int, ...]) -> None:
    """Raises unless `grad` can be the gradient of a table of that shape."""
    if not shape:
        raise NfoptError("The parameter is a scalar, so it has no rows. Pass a dense gradient.")
    if not (hasattr(grad.indices, "dtype") and hasattr(grad.values, "dtype")):
        raise NfoptError("Its indices and values must be arrays. Use jnp.asarray.")
    if not jnp.issubdtype(grad.indices.dtype, jnp.integer):
        raise NfoptError(f"Its indices must be integer row ids, got dtype {grad.indices.dtype}.")
    if not jnp.issubdtype(grad.values.dtype, jnp.floating):
        raise NfoptError(f"Its values must be floating-point, got dtype {grad.values.dtype}.")
    if grad.indices.ndim != 1 or grad.values.shape != (*grad.indices.shape, *shape[1:]):
        raise NfoptError(
            f"For a table of shape {shape} it needs indices of shape (n,) and values of shape "
            f"({', '.join(map(str, ('n', *shape[1:])))}); got {grad.indices.shape} and "
            f"{grad.values.shape}. Flatten any batch axes."
        )


def narrowed(grad: SparseGrad) -> SparseGrad:
    """With padding for NumPy's ids that int32 cannot hold. JAX would wrap them onto real rows."""
    ids = grad.indices
    if not (isinstance(ids, np.ndarray) and ids.dtype.itemsize > 4):
        return grad
    return SparseGrad(
        np.where((ids >= 0) & (ids < 2**31), ids.astype(np.int32), PADDING), grad.values
    )


def row_ids(indices: Any, rows: int) -> jax.Array:
    """int32 ids, with `rows` for all padding."""
    indices = jnp.asarray(indices)
    fits = (indices >= 0) & (indices <= min(rows - 1, jnp.iinfo(indices.dtype).max))
    return jnp.where(fits, indices.astype(jnp.int32), rows)


def values_of(grad: Any) -> jax.Array:
    return grad.values if is_sparse(grad) else grad


def map_values(function: Callable[[jax.Array], jax.Array], grad: Any) -> Any:
    """Applies `function` to a dense gradient, or to the rows of a sparse one."""
    return SparseGrad(grad.indices, function(grad.values)) if is_sparse(grad) else function(grad)


def psum(grads: Any, axis_name: Hashable) -> Any:
    """`jax.lax.psum` for trees with a `SparseGrad`, whose ids that would add up.

    Sparse gradients are gathered from the devices and joined; everything else is summed.
    """

    def gather(array: jax.Array) -> jax.Array:
        # Under shard_map's checks, the result must be known to be the same on all devices.
        to = "invarying" if varying.is_checked(axis_name) else "varying"
        return jax.lax.all_gather(array, axis_name, tiled=True, to=to)

    def reduce(node: Any) -> Any:
        return jax.tree.map(gather, node) if is_sparse(node) else jax.lax.psum(node, axis_name)

    return jax.tree.map(reduce, grads, is_leaf=is_sparse)


def pmean(grads: Any, axis_name: Hashable) -> Any:
    """`jax.lax.pmean` for trees with a `SparseGrad`. See `psum`."""
    count = jax.lax.axis_size(axis_name)
    divide = functools.partial(map_values, lambda x: x / count)
    return jax.tree.map(divide, psum(grads, axis_name), is_leaf=is_sparse)
