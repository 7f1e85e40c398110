"""Norms, checks and scaling of gradients, dense or sparse."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import maths_dtype, widen
from nfopt.arrays.sparse import map_values, values_of
from nfopt.backend import norms


def global_norm(grads: Mapping[str, Any]) -> norms.Norm:
    return norms.norm([values_of(grad) for grad in grads.values()])


def all_finite(grads: Mapping[str, Any]) -> jax.Array:
    return norms.all_finite([values_of(grad) for grad in grads.values()])


@jax.jit
def scaled(grad: Any, *factors: Any) -> Any:
    """A dense or sparse gradient times each factor in turn, in float32 or wider."""

    def scale(x: jax.Array) -> jax.Array:
        return math.prod((jnp.asarray(by, maths_dtype(x)) for by in factors), start=widen(x))

    return map_values(scale, grad)
