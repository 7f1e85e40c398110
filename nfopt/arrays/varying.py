"""The mesh axes over which `shard_map` knows a value to vary. Elsewhere there are none.

They decide where gradients are summed: that of a value is summed over the axes it does not vary on.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp


def axes_of(x: Any) -> frozenset[Any]:
    """Those of an array, or of a result of `jax.eval_shape`."""
    kind = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)).manual_axis_type
    return frozenset(kind.varying if kind else ())


def vary(array: jax.Array, axes: Collection[Any]) -> jax.Array:
    missing = tuple(sorted(set(axes) - axes_of(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def full_like(shape: jax.ShapeDtypeStruct, value: int) -> jax.Array:
    return vary(jnp.full(shape.shape, value, shape.dtype), axes_of(shape))


def is_checked(axis_name: Any) -> bool:
    """Whether variation over that axis is tracked. Under pmap and vmap it is not."""
    return bool(axes_of(jax.lax.axis_index(axis_name)))
