import jax.numpy as jnp
from jax import Array

from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Growth, Law, Result, Rule, adaptive_law
from nfopt.rules.registry import register


@register
class Lion(Rule):
    """Steps by the sign of a momentum, and keeps one buffer.

        p <- p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m <- beta2 * m + (1 - beta2) * g

    The buffer `exp_avg` (m) starts at 0. Its steps are longer than Adam's, so start from a rate 3
    to 10 times lower, and a decay as much higher. The defaults are optax's.

    Chen et al., "Symbolic Discovery of Optimization Algorithms", NeurIPS 2023.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Lion(p := jnp.zeros(2), lr=0.5)
        >>> print(opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0])
        [-0.5  0.5]

    Args:
        lr: The learning rate.
        beta1: The share of m in the step's sign.
        beta2: The decay of m.
        weight_decay: Decoupled weight decay, or `None`.
    """

    lr: Scalar = hyper(within="[0, inf)")
    beta1: Scalar = hyper(0.9, "[0, 1)")
    beta2: Scalar = hyper(0.99, "[0, 1)")
    weight_decay: Scalar | None = hyper(1e-3, "[0, inf)")

    elementwise = rowwise = True

    def width_law(self, growth: Growth) -> Law:
        return adaptive_law(growth, has_l2=False)

    def init(self, param: Array) -> Buffers:
        return {"exp_avg": jnp.zeros_like(param)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        m = buffers["exp_avg"]
        u = jnp.sign(self.beta1 * m + (1 - self.beta1) * grad)
        return u, {"exp_avg": self.beta2 * m + (1 - self.beta2) * grad}
