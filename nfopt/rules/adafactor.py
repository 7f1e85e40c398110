import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from nfopt.arrays.dtypes import inverse_root, root
from nfopt.arrays.layouts import Layout, Shape
from nfopt.arrays.shardings import Axes
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import (
    Buffers,
    Growth,
    Law,
    Result,
    Rule,
    adaptive_law,
    capped,
    descend,
    largest,
    squared,
)
from nfopt.rules.registry import register


@register
class Adafactor(Rule):
    """Adam's second moment, kept for a matrix as one number for each row and each column.

        b = 1 - (t - decay_offset)^-decay_rate
        R <- b * R + (1 - b) * (the mean of g^2 + eps in each row)       and C, in each column
        u = g / sqrt(R C / mean(R))
        u <- u / max(1, rms(u) / clipping_threshold) * max(rms(p), 1e-3)
        p <- p * (1 - weight_decay_rate) - lr * u

    The buffers are `exp_avg_sq_row` and `exp_avg_sq_col`. With a layout they are those of each
    layer's inputs and outputs, and else of the two longest axes. A vector or small matrix keeps a
    whole `exp_avg_sq`. The arguments and defaults are optax's, with `state_dtype` and groups in
    place of its dtype and mask.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", ICML 2018.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> states = nfopt.Adafactor(jnp.ones((512, 128)), lr=0.01).states()
        >>> states["exp_avg_sq_row"].shape, states["exp_avg_sq_col"].shape
        ((512,), (128,))

    Args:
        lr: The learning rate. The default is what optax does without one.
        min_dim_size_to_factor: A matrix with a shorter side is not factored.
        decay_rate: The exponent by which b approaches 1.
        decay_offset: The count at which b starts again from 0, as for fine-tuning.
        multiply_by_parameter_scale: Whether to multiply by rms(p), so that `lr` is relative.
        clipping_threshold: The largest rms(u), or `None`.
        momentum: If given, the step is a moving average of lr * u, in the buffer `momentum`.
        weight_decay_rate: The share of p that each step takes away, whatever `lr` is, or `None`.
        eps: Added to g^2.
        factored: Whether to factor at all.
    """

    lr: Scalar = hyper(1.0, "[0, inf)")
    min_dim_size_to_factor: int = hyper(128, "[1, inf)")
    decay_rate: Scalar = hyper(0.8, "[0, inf)")
    decay_offset: Scalar = hyper(0, "[0, inf)")
    multiply_by_parameter_scale: bool | None = True
    clipping_threshold: Scalar | None = hyper(1.0, "(0, inf)")
    momentum: Scalar | None = hyper(None, "[0, 1)")
    weight_decay_rate: Scalar | None = hyper(None, "[0, inf)")
    eps: Scalar = hyper(1e-30, "(0, inf)")
    factored: bool | None = True

    non_negative = ("exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col")
    full_precision = ("exp_avg_sq_row", "exp_avg_sq_col")
    decay_name = "weight_decay_rate"

    def _averaged_axes(self, shape: tuple[int, ...]) -> dict[str, int]:
        """For each factor, the axis that it is a mean over."""
        longest = np.argsort(shape, kind="stable")[-2:].tolist()
        if not self.factored or len(shape) < 2 or shape[longest[0]] < self.min_dim_size_to_factor:
            return {}
        return {"exp_avg_sq_row": max(longest), "exp_avg_sq_col": min(longest)}

    def ignores_layout(self, layout: Layout, shape: Shape) -> bool:
        is_factored = any(map(self._averaged_axes, (shape, layout.layer_shape(shape))))
        return layout.is_as_stored(shape) or not (is_factored or layout.axes("s"))

    def buffer_axes(self, shape: tuple[int, ...]) -> dict[str, Axes]:
        factors = self._averaged_axes(shape).items()
        return {name: tuple(x for x in range(len(shape)) if x != axis) for name, axis in factors}

    def init(self, param: Array) -> Buffers:
        factors = self._averaged_axes(param.shape).items()
        shapes = {name: param.shape[:axis] + param.shape[axis + 1 :] for name, axis in factors}
        buffers = {name: jnp.zeros(shape, param.dtype) for name, shape in shapes.items()}
        buffers = buffers or {"exp_avg_sq": jnp.zeros_like(param)}
        return buffers | ({} if self.momentum is None else {"momentum": jnp.zeros_like(param)})

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        rate = jnp.maximum(t - self.decay_offset, 1) ** -self.decay_rate
        squares = squared(grad)
        if axes := self._averaged_axes(grad.shape):
            means = {name: jnp.mean(squares, axis, keepdims=True) for name, axis in axes.items()}
            row, column = (
                (1 - rate) * buffers[name].reshape(mean.shape) + rate * (mean + self.eps)
                for name, mean in means.items()
            )
            total = jnp.mean(row, axes["exp_avg_sq_col"], keepdims=True)
            factors = [jnp.sqrt(total) * inverse_root(row), inverse_root(column)]
            new = {name: x.squeeze(axes[name]) for name, x in zip(axes, (row, column), strict=True)}
        else:
            v = (1 - rate) * buffers["exp_avg_sq"] + rate * (squares + self.eps)
            factors, new = [inverse_root(v)], {"exp_avg_sq": v}
        u = math.prod(factors, start=capped(grad))
        if self.clipping_threshold is not None:
            # |u|, spelled otherwise: XLA stores a u that is used twice.
            size = math.prod(factors, start=jnp.minimum(jnp.abs(grad), largest(grad)))
            u = u / jnp.maximum(1, _rms(size) / self.clipping_threshold)
        return u * jnp.maximum(_rms(param), 1e-3) if self.multiply_by_parameter_scale else u, new

    def width_law(self, growth: Growth) -> Law:
        law = adaptive_law(growth, has_l2=False, eps=2)
        if self.multiply_by_parameter_scale:
            # The weights start at 1 / sqrt(inputs), and a head's at 1 / inputs.
            law["lr"] *= growth.inputs ** (1 if growth.role == "head" else 0.5)
        return law

    def decay_share(self, buffers: Buffers, t: Array) -> Scalar | None:
        return self.weight_decay_rate

    def has_direction(self) -> bool:
        return self.momentum is None  # It holds past steps with their rates.

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        u, new = self.direction(param, grad, buffers, t)
        if self.momentum is None:
            return descend(param, u, self.lr, self.weight_decay_rate), new
        m = self.momentum * buffers["momentum"] + (1 - self.momentum) * self.lr * u
        return descend(param, m, 1, self.weight_decay_rate), new | {"momentum": m}


def _rms(x: Array) -> Array:
    return root(jnp.sum(x * x) / max(x.size, 1))
