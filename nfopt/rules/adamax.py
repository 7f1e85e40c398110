import jax.numpy as jnp
from jax import Array

from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Growth, Law, Result, Rule, adaptive_law, corrected, decayed
from nfopt.rules.registry import register


@register
class Adamax(Rule):
    """Adam with the infinity norm.

        g <- g + weight_decay * p
        m <- beta1 * m + (1 - beta1) * g
        u <- max(beta2 * u, |g| + eps)
        p <- p - lr * m / ((1 - beta1^t) * u)

    The buffers `exp_avg` (m) and `exp_inf` (u) start at 0.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", ICLR 2015, section 7.1.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Adamax(p := jnp.ones(2), lr=0.1)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.9, 1.1]

    Args:
        lr: The learning rate.
        beta1: The decay of m.
        beta2: The decay of u.
        eps: Keeps u above zero.
        weight_decay: The factor of an L2 penalty, or `None`.
    """

    lr: Scalar = hyper(2e-3, "[0, inf)")
    beta1: Scalar = hyper(0.9, "[0, 1)")
    beta2: Scalar = hyper(0.999, "[0, 1)")
    eps: Scalar = hyper(1e-8, "[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")

    non_negative = ("exp_inf",)
    elementwise = couples_decay = True

    def width_law(self, growth: Growth) -> Law:
        return adaptive_law(growth, has_l2=True, eps=1)

    def init(self, param: Array) -> Buffers:
        return {"exp_avg": jnp.zeros_like(param), "exp_inf": jnp.zeros_like(param)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        g = decayed(grad, param, self.weight_decay)
        m = self.beta1 * buffers["exp_avg"] + (1 - self.beta1) * g
        u = jnp.maximum(self.beta2 * buffers["exp_inf"], jnp.abs(g) + self.eps)
        return corrected(m, self.beta1, t) / u, {"exp_avg": m, "exp_inf": u}
