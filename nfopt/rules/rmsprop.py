from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Rule, decayed
from nfopt.rules.registry import register


@register
@dataclass(frozen=True)
class RMSProp(Rule):
    """RMSProp in TensorFlow 1's form.

        g <- g + weight_decay * p
        r <- decay * r + (1 - decay) * g^2
        m <- momentum * m + lr * g / sqrt(r + eps)
        p <- p - m

    The buffer `rms` (r) starts at 1, and `momentum` (m) at 0. PyTorch starts r at 0, adds eps
    outside the root, and applies lr after the momentum.

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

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
    rowwise = True

    def init(self, param: jax.Array) -> Buffers:
        if self.momentum is None:
            return {"rms": jnp.ones_like(param)}
        return {"rms": jnp.ones_like(param), "momentum": jnp.zeros_like(param)}

    def update(
        self, param: jax.Array, grad: jax.Array, buffers: Buffers, t: jax.Array
    ) -> tuple[jax.Array, Buffers]:
        g = decayed(grad, param, self.weight_decay)
        r = self.decay * buffers["rms"] + (1 - self.decay) * g**2
        move = self.lr * g / jnp.sqrt(r + self.eps)
        if self.momentum is None:
            return param - move, {"rms": r}
        m = self.momentum * buffers["momentum"] + move
        return param - m, {"rms": r, "momentum": m}
