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
    corrected,
    decayed,
    squared,
)
from nfopt.rules.registry import register


@register
class ScheduleFreeAdamW(Rule):
    """AdamW that averages its iterates in place of a decay of the rate. Evaluate `eval_params`.

        v <- beta2 * v + (1 - beta2) * g^2
        z <- z - lr * (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p)
        x <- (1 - c) * x + c * z       c = w / (the sum of all w), w = t^r * max(lr)^weight_lr_power
        p <- beta1 * x + (1 - beta1) * z

    The params are the point p at which gradients are taken, and `eval_params` returns x. The
    buffer `average_offset` is x - p, from which z follows. It stays float32 unless `state_dtype`
    names it, as it forgets too slowly for rounding errors to fade. Keep `beta1` constant.
    BatchNorm's statistics belong to p, so they must be made again for x.

    Defazio, Yang, Mehta, Mishchenko, Khaled and Cutkosky, "The Road Less Scheduled", NeurIPS 2024.
    The arguments and defaults are those of their package.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.ScheduleFreeAdamW(p := jnp.zeros(()), lr=1.0, beta1=0.5)
        >>> p, states = opt.step(p, jnp.ones(()), opt.states())
        >>> p, states = opt.step(p, jnp.ones(()), states)
        >>> print(f"{p:.2f} {opt.eval_params(p, states):.2f}")
        -1.75 -1.50

    Args:
        lr: The learning rate, which needs no decay.
        beta1: Where p lies between z and x.
        beta2, eps: As for `Adam`.
        weight_decay: Decoupled weight decay at p, or `None`.
        warmup_steps: The rate rises to `lr` over this many updates. `metrics` reports `lr` itself.
        r: Above 0, later iterates count more in the average.
        weight_lr_power: Above 0, the iterates of the warm-up count less.
    """

    lr: Scalar = hyper(0.0025, "[0, inf)")
    beta1: Scalar = hyper(0.9, "(0, 1)")
    beta2: Scalar = hyper(0.999, "[0, 1)")
    eps: Scalar = hyper(1e-8, "[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    warmup_steps: Scalar = hyper(0, "[0, inf)")
    r: Scalar = hyper(0, "[0, inf)")
    weight_lr_power: Scalar = hyper(2, "[0, inf)")

    non_negative = ("exp_avg_sq",)
    full_precision = ("average_offset", "lr_max", "weight_sum")
    eval_offset = "average_offset"

    def width_law(self, growth: Growth) -> Law:
        return adaptive_law(growth, has_l2=False, eps=1)

    def init(self, param: Array) -> Buffers:
        whole = {name: jnp.zeros_like(param) for name in ("average_offset", "exp_avg_sq")}
        return whole | {name: jnp.zeros((), param.dtype) for name in ("lr_max", "weight_sum")}

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        lr = self.lr * t / jnp.maximum(t, self.warmup_steps)
        lr_max = jnp.maximum(buffers["lr_max"], lr)
        w = t**self.r * lr_max**self.weight_lr_power
        weight_sum = buffers["weight_sum"] + w
        c = w / jnp.where(weight_sum > 0, weight_sum, 1)

        v = self.beta2 * buffers["exp_avg_sq"] + (1 - self.beta2) * squared(grad)
        u = capped(grad) / (root(corrected(v, self.beta2, t)) + self.eps)
        step, beta = lr * decayed(u, param, self.weight_decay), self.beta1
        # The equations above, in x - p. That is (1 - beta1) * (x - z).
        offset = buffers["average_offset"] + (1 - beta) * step
        param = param - (1 - beta) * step - c * beta / (1 - beta) * offset
        new = {"average_offset": (1 - c) * offset, "exp_avg_sq": v}
        return param, new | {"lr_max": lr_max, "weight_sum": weight_sum}
