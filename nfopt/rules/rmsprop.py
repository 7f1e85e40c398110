import jax.numpy as jnp
from jax import Array

from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import (
    Buffers,
    Growth,
    Law,
    Result,
    Rule,
    adaptive_law,
    capped,
    decayed,
    decayed_again,
    squared,
)
from nfopt.rules.registry import register


@register
class RMSProp(Rule):
    """RMSProp in TensorFlow 1's form.

        g <- g + weight_decay * p
        r <- decay * r + (1 - decay) * g^2
        m <- momentum * m + lr * g / sqrt(r + eps)
        p <- p - m

    The buffer `rms` (r) starts at 1, and `momentum` (m) at 0. PyTorch starts r at 0, adds eps
    outside the root, and applies lr after the momentum.

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.RMSProp(p := jnp.ones(2), lr=0.1, decay=0.0)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.9, 1.1]

    Args:
        lr: The learning rate.
        decay: The decay of r.
        momentum: The share of m that carries over. `None` keeps no buffer.
        weight_decay: The factor of an L2 penalty, or `None`.
        eps: Added to r, inside the root.
    """

    lr: Scalar = hyper(within="[0, inf)")
    decay: Scalar = hyper(within="[0, 1]")
    momentum: Scalar | None = hyper(None, "[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    eps: Scalar = hyper(1e-8, "[0, inf)")

    non_negative = ("rms",)
    elementwise = rowwise = couples_decay = True

    def width_law(self, growth: Growth) -> Law:
        return adaptive_law(growth, has_l2=True, eps=2)

    def init(self, param: Array) -> Buffers:
        if self.momentum is None:
            return {"rms": jnp.ones_like(param)}
        return {"rms": jnp.ones_like(param), "momentum": jnp.zeros_like(param)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        g = decayed(grad, param, self.weight_decay)
        r = self.decay * buffers["rms"] + (1 - self.decay) * squared(g)
        g = capped(decayed_again(grad, param, self.weight_decay))
        return g / jnp.sqrt(r + self.eps), {"rms": r}

    def has_direction(self) -> bool:
        return self.momentum is None  # m holds past steps with their rates.

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        u, new = self.direction(param, grad, buffers, t)
        if self.momentum is None:
            return param - self.lr * u, new
        m = self.momentum * buffers["momentum"] + self.lr * u
        return param - m, {**new, "momentum": m}
