"""Norms, checks and scaling of gradients, dense or sparse."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import maths_dtype, widen
from nfopt.arrays.sparse import Grad, map_values, values_of
from nfopt.backend import norms
from nfopt.wrappers.data import StepData


def with_squares(data: StepData) -> tuple[StepData, norms.Squares]:
    """The gradients' squares, without a derivative, and `data` with them for later stages."""
    if data.squares is not None:
        return data, data.squares
    values = {path: jax.lax.stop_gradient(values_of(grad)) for path, grad in data.grads.items()}
    squares = data.observer.find_squares(values) if data.observer else norms.squares(values)
    return data.replace(squares=squares), squares


def global_norm(grads: Mapping[str, Grad], known: norms.Squares | None = None) -> norms.Norm:
    """The joint norm, with its derivative. If their squares are `known`, it reads no gradient."""
    values = {path: values_of(grad) for path, grad in grads.items()}
    size, unit = (known or norms.squares(jax.lax.stop_gradient(values))).total()
    return norms.Norm(_as_norm_of(values, unit, size), unit)


@jax.custom_jvp
def _as_norm_of(values: Any, unit: jax.Array, size: jax.Array) -> jax.Array:
    return size


@_as_norm_of.defjvp
def _norm_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (values, unit, _), size = primals, _as_norm_of(*primals)
    inverse = jnp.where(size > 0, 1 / jnp.where(size > 0, size, 1), 0)
    slopes = (
        jnp.sum(scaled(x, unit, inverse) * scaled(tangents[0][path], unit)).astype(size.dtype)
        for path, x in values.items()
    )
    return size, sum(slopes, jnp.zeros_like(size))


def all_finite(grads: Mapping[str, Grad]) -> jax.Array:
    return norms.all_finite([values_of(grad) for grad in grads.values()])


@jax.jit
def scaled(grad: Any, *factors: Any) -> Any:
    """A dense or sparse gradient times each factor in turn, in float32 or wider."""

    def times(x: jax.Array) -> jax.Array:
        return math.prod((jnp.asarray(by, maths_dtype(x)) for by in factors), start=widen(x))

    return map_values(times, grad)


def second_gradients(first: Mapping[str, Grad], second: Mapping[str, Grad]) -> dict[str, Grad]:
    """Those at a nearby point. They are NaN if `first`, which led there, is not finite."""
    factor = jnp.where(all_finite(first), 1.0, jnp.nan)
    return {path: scaled(grad, factor) for path, grad in second.items() if path in first}
