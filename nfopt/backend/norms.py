"""The norms of many arrays, and whether they are finite. Each reads the arrays once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.dtypes import maths_dtype, root, widest
from nfopt.backend.platforms import by_platform

Arrays = Sequence[jax.Array]
ByPath = Mapping[str, jax.Array]
Axes = tuple[int, ...] | None  # those that a sum is over; None is all


class Norm(NamedTuple):
    """The norm `size / unit`. The unit is 1, unless the plain sum of squares overflows."""

    size: jax.Array
    unit: jax.Array

    @property
    def value(self) -> jax.Array:
        return self.size / self.unit


class Squares(NamedTuple):
    """Two vectors of sums of squares. Any finite array has a finite sum in the second.

    Attributes:
        plain: In the unit 1.
        shrunk: In a small unit. It may be all zeros if the plain sums have a finite total.
    """

    plain: jax.Array
    shrunk: jax.Array

    def total(self) -> Norm:
        """The joint norm. It has a finite derivative also at zero."""
        plain, shrunk = jnp.sum(self.plain), jnp.sum(self.shrunk)
        one, small = np.array([1, _small_unit(plain.dtype)], plain.dtype)
        fits = is_finite(plain)
        return Norm(root(jnp.where(fits, plain, shrunk)), jnp.where(fits, one, small))

    def each(self) -> jax.Array:
        large = jnp.sqrt(self.shrunk) / _small_unit(self.plain.dtype)
        return jnp.where(is_finite(self.plain), jnp.sqrt(self.plain), large)

    def all_finite(self) -> jax.Array:
        return is_finite(jnp.sum(self.shrunk))


def squares(
    arrays: ByPath,
    axes: Mapping[str, Axes] | None = None,
    join: Callable[[ByPath], jax.Array] | None = None,
) -> Squares:
    """Each array's sum over its `axes`, by default all. `join` makes a vector of such sums."""
    dtype, over = widest(arrays.values()), axes or {}

    def vector(sums: ByPath) -> jax.Array:
        return join(sums).astype(dtype) if join else _stacked(list(sums.values()), dtype)

    def at_once(arrays: ByPath) -> Squares:
        by_unit = (
            {p: _squares(x, dtype, over.get(p), by) for p, x in arrays.items()}
            for by in _units(dtype)
        )
        return Squares(*map(vector, by_unit))

    def again_if_needed(arrays: ByPath) -> Squares:
        sums = {path: _squares(x, dtype, over.get(path)) for path, x in arrays.items()}

        def shrunk() -> jax.Array:
            return vector({p: _shrunk_squares(x, over.get(p), sums[p]) for p, x in arrays.items()})

        plain = vector(sums)
        fits = is_finite(jnp.sum(plain))
        return Squares(plain, jax.lax.cond(fits, lambda: jnp.zeros_like(plain), shrunk))

    return by_platform(dict(arrays), gpu=at_once, other=again_if_needed)


def norm(x: jax.Array, axes: Axes = None, bulk: jax.Array | None = None) -> Norm:
    """The norms over `axes`, which stay with a length of 1; or the one norm of the whole array.

    Args:
        bulk: If `x` is a sum, the term that may be huge. A CPU then need not store `x`.
    """

    def at_once(x: jax.Array, bulk: jax.Array) -> Squares:
        # As one complex sum. For two sums down columns, XLA would store the squares.
        shrunk = bulk * _units(x.dtype)[1]
        both = jnp.sum(jax.lax.complex(x * x, shrunk * shrunk), axes)
        return Squares(both.real, both.imag)

    def again_if_needed(x: jax.Array, bulk: jax.Array) -> Squares:
        plain = _squares(x, x.dtype, axes)
        branches = (lambda: jnp.zeros_like(plain)), (lambda: _shrunk_squares(bulk, axes, plain))
        # Not their sum, which XLA would make from the squares, and store those for two readers.
        return Squares(plain, jax.lax.cond(is_finite(jnp.max(plain, initial=0)), *branches))

    plain, shrunk = by_platform(x, x if bulk is None else bulk, gpu=at_once, other=again_if_needed)
    fits = is_finite(plain) | (shrunk == 0)
    one, small = np.array([1, _small_unit(x.dtype)], x.dtype)
    size, unit = root(jnp.where(fits, plain, shrunk)), jnp.where(fits, one, small)
    return Norm(*(jnp.expand_dims(part, axes or ()) for part in (size, unit)))


def squares_of_part(x: jax.Array, dtype: Any, axes: Axes) -> Squares:
    """Sums over `axes` that can be added to those of other parts. They read the array at once."""
    return Squares(*(_squares(x, dtype, axes, unit) for unit in _units(dtype)))


def sum_of_squares(x: jax.Array, axes: Axes) -> jax.Array:
    return _squares(x, maths_dtype(x), axes)


def all_finite(arrays: Arrays) -> jax.Array:
    """By sums, which any infinity or NaN spoils. On a CPU, `isfinite(x).all()` stores a mask."""
    dtype = widest(arrays)

    def again_if_needed(arrays: Arrays) -> jax.Array:
        def without_overflow() -> jax.Array:
            return _total([_roots(x, dtype) for x in arrays], dtype)

        plain = _total([_sum(x, dtype) for x in arrays], dtype)
        return is_finite(jax.lax.cond(is_finite(plain), lambda: plain, without_overflow))

    def at_once(arrays: Arrays) -> jax.Array:
        _, small = _units(dtype)  # XLA shares these sums with those of `squares`.
        return is_finite(_total([_squares(x, dtype, None, small) for x in arrays], dtype))

    return by_platform(jax.lax.stop_gradient(list(arrays)), gpu=at_once, other=again_if_needed)


def is_finite(x: jax.Array) -> jax.Array:
    """`jnp.isfinite`, from the bits. Under fast math, a compiler may assume that any float is."""
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), f"uint{info.bits}")
    return (bits << 1) >> (info.nmant + 1) != 2**info.nexp - 1


def _units(dtype: Any) -> jax.Array:
    """1 and the small unit. A GPU makes the sums of squares in both in one pass.

    The units come from one vector, so XLA also merges the kernels of arrays that have one shape.
    """
    return jax.lax.optimization_barrier(jnp.array([1, _small_unit(dtype)], dtype))


def _small_unit(dtype: Any) -> float:
    """2^-80 in float32. In this unit, 2^32 squares of the largest float have a finite sum."""
    return 2.0 ** (-5 * jnp.finfo(dtype).maxexp // 8)


def _total(numbers: Arrays, dtype: Any) -> jax.Array:
    return jnp.sum(_stacked(numbers, dtype))


def _stacked(numbers: Arrays, dtype: Any) -> jax.Array:
    return jnp.stack(numbers) if numbers else jnp.zeros(0, dtype)


# Under jits of their own, these are traced once for each shape, not for each array.


@jax.jit(static_argnums=(1, 2))
def _squares(x: jax.Array, dtype: Any, axes: Axes, unit: jax.Array | None = None) -> jax.Array:
    x = x.astype(dtype) if unit is None else x.astype(dtype) * unit
    return jnp.sum(x * x, axes)


@jax.jit(static_argnums=1)
def _shrunk_squares(x: jax.Array, axes: Axes, plain: jax.Array) -> jax.Array:
    # Each array gets a unit of its own. XLA would take a constant one out of the square, where it
    # underflows, and on a CPU it would spread a shared one over a temporary.
    plain = jnp.sum(plain)
    return _squares(x, plain.dtype, axes, jnp.where(plain == 0, plain, _small_unit(plain.dtype)))


@jax.jit(static_argnums=1)
def _sum(x: jax.Array, dtype: Any) -> jax.Array:
    return jnp.sum(x.astype(dtype))


@jax.jit(static_argnums=1)
def _roots(x: jax.Array, dtype: Any) -> jax.Array:
    return jnp.sum(jnp.sqrt(jnp.abs(x.astype(dtype))))
