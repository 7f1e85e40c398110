from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import root
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Rule, decayed
from nfopt.rules.registry import register


@register
@dataclass(frozen=True)
class Adagrad(Rule):
    """Adagrad in PyTorch's form.

        g <- g + weight_decay * p
        s <- s + g^2
        p <- p - lr * g / (sqrt(s) + eps)

    The buffer `sum_sq` is s. optax adds eps inside the root, and starts s at 0.1.

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", JMLR 2011.

    Args:
        lr: The learning rate.
        eps: Added to the denominator.
        initial_accumulator: The value at which s starts. Only the states' creation reads it.
        weight_decay: The factor of an L2 penalty, or `None`.
    """

    lr: Scalar = hyper(within="[0, inf)")
    eps: Scalar = hyper(1e-10, "[0, inf)")
    initial_accumulator: Scalar = hyper(0, "[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")

    non_negative = ("sum_sq",)
    rowwise = True
    _init_only = ("initial_accumulator",)

    def init(self, param: jax.Array) -> Buffers:
        return {"sum_sq": jnp.full_like(param, self.initial_accumulator)}

    def update(
        self, param: jax.Array, grad: jax.Array, buffers: Buffers, t: jax.Array
    ) -> tuple[jax.Array, Buffers]:
        g = decayed(grad, param, self.weight_decay)
        s = buffers["sum_sq"] + g**2
        return param - self.lr * g / (root(s) + self.eps), {"sum_sq": s}
