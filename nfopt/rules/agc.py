from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root, widen
from nfopt.arrays.layouts import Layout, Shape, is_vector
from nfopt.backend import norms
from nfopt.errors import NfoptError
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Growth, Law, Result
from nfopt.rules.registry import register
from nfopt.rules.sgd import SGD


@register
class SGD_AGC(SGD):
    """SGD with adaptive gradient clipping, the optimizer of NFNets.

    For each unit (see `unitwise_norm`), before weight decay:

        limit = clipping * max(|p|, eps)
        g <- g * limit / max(|g|, 1e-6)    where |g| > limit

    Brock, De, Smith and Simonyan, "High-Performance Large-Scale Image Recognition Without
    Normalization", ICML 2021. The paper leaves the classifier unclipped.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.SGD_AGC(p := jnp.array([3.0, 4.0]), lr=1.0, clipping=0.1)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [2.7, 4.4]

    Args:
        lr, weight_decay, momentum, dampening, nesterov: As for `SGD`.
        clipping: The largest ratio of a unit's gradient norm to its weight norm. `None` is SGD.
        eps: The least weight norm, so that weights that start at zero can move.
        unit_axis: The axis that indexes units, in place of a layout.
    """

    clipping: Scalar | None = hyper(0.01, "[0, inf)")
    eps: Scalar = hyper(1e-3, "[0, inf)")
    unit_axis: int | None = None

    elementwise = rowwise = False
    layout_name = "unit_axis"

    def ignores_layout(self, layout: Layout, shape: Shape) -> bool:
        if is_vector(shape, None):
            return not layout.axes("s")
        own = Layout.of("ioo" if len(shape) == 3 else "i*o", shape)
        return layout.without_ones(shape) == own.without_ones(shape)

    def default_layout(self, shape: Shape) -> Layout | None:
        if self.unit_axis is None:
            return None
        if not -len(shape) <= self.unit_axis < len(shape):
            raise NfoptError(
                f"unit_axis={self.unit_axis} is not an axis of shape {shape}. "
                "Set it in a group of parameters that have that axis."
            )
        unit = self.unit_axis % len(shape)
        return Layout("i" * unit + "o" + "i" * (len(shape) - unit - 1), is_matrix=True)

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        if self.clipping is not None:
            length, limit = self._length(grad), self._limit(param)
            grad = grad * jnp.where(length > limit, limit / jnp.maximum(length, 1e-6), 1)
        return super().direction(param, grad, buffers, t)

    def width_law(self, growth: Growth) -> Law:
        return super().width_law(growth) if self.clipping is None else None

    def unit_flags(self, param: Array, grad: Array) -> dict[str, Array]:
        if self.clipping is None:
            return {}
        return {"clipped_units": self._length(grad) > self._limit(param)}

    def _limit(self, param: Array) -> Array:
        assert self.clipping is not None
        size = compute_norm(param, self._within_unit(param), keepdims=True)
        return self.clipping * jnp.maximum(size, self.eps)

    def _length(self, grad: Array) -> Array:
        return norms.norm(widen(grad), self._within_unit(grad)).value.astype(grad.dtype)

    def _within_unit(self, x: Array) -> tuple[int, ...]:
        # With `unit_axis`, a matrix of one input still has a unit for each output.
        axes = _within_unit(x.shape) if self.unit_axis is None else (0,)
        return tuple(range(x.ndim)) if axes is None else axes


def compute_norm(x: Array, axis: int | Sequence[int] | None, keepdims: bool) -> Array:
    """The L2 norm of `x` over `axis`, summed in float32 or wider."""
    x = jnp.asarray(x)
    wide = widen(x)
    norm = root(jnp.sum(wide * wide, axis=axis, keepdims=keepdims))
    return norm.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else norm


def unitwise_norm(x: Array) -> Array:
    """The L2 norm of each output unit of a weight in Haiku's layouts.

    That is the norm of the whole array if at most one axis is longer than 1; over axis 0 for
    ranks 2 and 3 (IO); and over all axes but the last from rank 4 (HWIO).

    Examples:
        >>> unitwise_norm(jnp.array([[3.0, 0.0], [4.0, 1.0]])).tolist()
        [[5.0, 1.0]]
    """
    axes = _within_unit(x.shape)
    return compute_norm(x, axes, keepdims=axes is not None)


def _within_unit(shape: Shape) -> tuple[int, ...] | None:
    if is_vector(shape, None):
        return None
    return (0,) if len(shape) <= 3 else tuple(range(len(shape) - 1))
