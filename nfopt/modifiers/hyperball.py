"""Steps of a fixed relative length, on the sphere that a layer starts on.

Wen, Dang, Lyu, Ma and Liang, 2025.
"""

import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.backend.reductions import sums
from nfopt.hypers import Scalar
from nfopt.rules.base import capped

RADIUS = "radius"  # the buffer with each layer's R
UNKNOWN = -1  # its value until the first update, which takes it from the weights


def on_hyperball(
    param: Array, u: Array, lr: Scalar, radius: Array, axes: tuple[int, ...]
) -> tuple[Array, Array, Array, Array]:
    """R * unit(p - lr * R * unit(u)), over a layer's `axes`; the same as a move and a decay; R.

    Where R is 0, it is the plain step p - lr * u.
    """
    u = capped(u)
    # The new norm follows from these three sums, which take one pass.
    pp, pu, uu = sums((param * param, param * u, u * u), tuple(sorted(axes)))
    radius = jnp.where(radius == UNKNOWN, root(pp), radius)
    rate = jnp.where(radius > 0, lr * radius * _inverse(root(uu)), lr)
    growth = rate * (rate * uu - 2 * pu)  # of the squared norm
    norm = root(jnp.maximum(pp + growth, 0))
    factor = jnp.where(radius > 0, radius * _inverse(norm), 1)
    # 1 - factor, without the rounding of that difference, for a p that is on the sphere.
    shrinkage = jnp.where(radius > 0, growth * _inverse(norm * (norm + root(pp))), 0)
    return factor * (param - rate * u), factor * rate * u, shrinkage, radius


def _inverse(x: Array) -> Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))
