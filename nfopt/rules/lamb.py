import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import (
    Buffers,
    Result,
    Rule,
    bias_correction,
    capped,
    corrected,
    decayed,
    decayed_again,
    squared,
    trust_ratio,
)
from nfopt.rules.registry import register


@register
class LAMB(Rule):
    """Adam, with each layer's step scaled to a share `lr` of that layer's norm.

        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * g^2
        d = m / (sqrt(v + eps_root) + eps) + weight_decay * p      m and v bias-corrected
        p <- p - lr * d * |p| / |d|

    The ratio is 1 where either norm is 0. The buffers are Adam's. A stack gets a ratio for each
    layer.

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
    ICLR 2020.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.LAMB(p := jnp.full(2, 10.0), lr=0.1)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [9.0, 11.0]

    Args:
        lr, beta1, beta2, eps, eps_root: As for `Adam`.
        weight_decay: Added to the direction before the ratio is taken, or `None`.
    """

    lr: Scalar = hyper(within="[0, inf)")
    beta1: Scalar = hyper(0.9, "[0, 1)")
    beta2: Scalar = hyper(0.999, "[0, 1)")
    eps: Scalar = hyper(1e-6, "[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    eps_root: Scalar = hyper(0, "[0, inf)")

    non_negative = ("exp_avg_sq",)
    couples_decay = True

    def init(self, param: Array) -> Buffers:
        return {"exp_avg": jnp.zeros_like(param), "exp_avg_sq": jnp.zeros_like(param)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        m = self.beta1 * buffers["exp_avg"] + (1 - self.beta1) * capped(grad)
        v = self.beta2 * buffers["exp_avg_sq"] + (1 - self.beta2) * squared(grad)
        c1, c2 = bias_correction(self.beta1, t), bias_correction(self.beta2, t)
        size = root(corrected(v, self.beta2, t) + self.eps_root) + self.eps
        d = decayed(corrected(m, self.beta1, t) / size, param, self.weight_decay)
        # For its norm, d is spelled otherwise: XLA stores a d that is used twice.
        again = m / ((root(v / c2 + self.eps_root) + self.eps) * c1)
        again = decayed_again(again, param, self.weight_decay)
        return d * trust_ratio(param, root(jnp.sum(again * again))), {"exp_avg": m, "exp_avg_sq": v}
