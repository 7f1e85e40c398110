import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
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
class Adagrad(Rule):
    """Adagrad in PyTorch's form.

        g <- g + weight_decay * p
        s <- s + g^2
        p <- p - lr * g / (sqrt(s) + eps)

    The buffer `sum_sq` is s. optax adds eps inside the root, and starts s at 0.1.

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", JMLR 2011.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Adagrad(p := jnp.ones(2), lr=0.1)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.9, 1.1]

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
    elementwise = rowwise = couples_decay = True
    init_only = ("initial_accumulator",)

    def width_law(self, growth: Growth) -> Law:
        return None if self.initial_accumulator else adaptive_law(growth, has_l2=True, eps=1)

    def init(self, param: Array) -> Buffers:
        return {"sum_sq": jnp.full_like(param, self.initial_accumulator)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        s = buffers["sum_sq"] + squared(decayed(grad, param, self.weight_decay))
        g = capped(decayed_again(grad, param, self.weight_decay))
        return g / (root(s) + self.eps), {"sum_sq": s}
