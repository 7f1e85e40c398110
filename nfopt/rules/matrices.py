"""Products and decompositions for the rules that work on whole matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def product(*matrices: jax.Array) -> jax.Array:
    """From left to right, in full float32 also where a device would round by default."""
    result, *rest = matrices
    for matrix in rest:
        result = jnp.matmul(result, matrix, precision="highest")
    return result


def _basis(decompose: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """`decompose`, for matrices of any scale. Its derivative is 0 where the basis is arbitrary."""

    def of_any_scale(x: jax.Array) -> jax.Array:
        largest = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), axis=(-2, -1), keepdims=True)
        return decompose(x / jnp.where(largest > 2**20, largest, 1))

    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        basis, linear = jax.linearize(of_any_scale, *primals)
        exists = jnp.isfinite(linear(jnp.ones_like(basis))).all(axis=(-2, -1), keepdims=True)
        return basis, jnp.where(exists, linear(jnp.where(exists, tangents[0], 0)), 0)

    function = jax.custom_jvp(of_any_scale)
    function.defjvp(jvp)
    return function


eigenvectors = _basis(lambda x: jnp.linalg.eigh(x)[1][..., ::-1])  # by falling eigenvalue
orthonormal = _basis(lambda x: jnp.linalg.qr(x)[0])
