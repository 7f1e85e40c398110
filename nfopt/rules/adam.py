import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.errors import NfoptError
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import (
    Buffers,
    Growth,
    Law,
    Result,
    Rule,
    adaptive_law,
    bias_correction,
    capped,
    corrected,
    decayed,
    decayed_again,
    squared,
)
from nfopt.rules.registry import register


@register
class Adam(Rule):
    """Adam, with its decoupled-decay and AMSGrad forms.

        g <- g + weight_decay * p
        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * g^2
        p <- p - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t) + eps_root) + eps)

    The buffers `exp_avg` (m) and `exp_avg_sq` (v) start at 0.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", ICLR 2015. Reddi, Kale and
    Kumar, "On the Convergence of Adam and Beyond", ICLR 2018.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Adam(p := jnp.ones(2), lr=0.1)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.9, 1.1]

    Args:
        lr: The learning rate.
        beta1: The decay of m. `None` keeps no m, and the numerator is g.
        beta2: The decay of v. `None` keeps no v, and the denominator is |g| + eps.
        eps: Added to the denominator, after bias correction.
        weight_decay: The factor of an L2 penalty, or `None`.
        use_adamw: Decay as p <- p * (1 - lr * weight_decay) first, and leave g alone.
        amsgrad: Use `max_exp_avg_sq`, the running maximum of v, in place of v.
        eps_root: Added inside the root, as in optax. It bounds derivatives through the step.
        nesterov: Looks one step of m ahead, as optax's `nadam` and `nadamw` do. The numerator is
            beta1 * m / (1 - beta1^(t + 1)) + (1 - beta1) * g / (1 - beta1^t).
    """

    lr: Scalar = hyper(within="[0, inf)")
    beta1: Scalar | None = hyper(0.9, "[0, 1)")
    beta2: Scalar | None = hyper(0.999, "[0, 1)")
    eps: Scalar = hyper(1e-8, "[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    use_adamw: bool | None = None
    amsgrad: bool | None = False
    eps_root: Scalar = hyper(0, "[0, inf)")
    nesterov: bool | None = False

    non_negative = ("exp_avg_sq", "max_exp_avg_sq")
    elementwise = rowwise = True
    needs = dict.fromkeys(("nesterov",), "beta1")
    optional_buffers = dict.fromkeys(("max_exp_avg_sq",), "exp_avg_sq")

    def __post_init__(self) -> None:
        if self.amsgrad and self.beta2 is None:
            raise NfoptError("amsgrad needs v, which beta2=None switches off. Drop one of them.")

    def init(self, param: Array) -> Buffers:
        kept = {
            "exp_avg": self.beta1 is not None,
            "exp_avg_sq": self.beta2 is not None,
            "max_exp_avg_sq": self.amsgrad,
        }
        return {name: jnp.zeros_like(param) for name in kept if kept[name]}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        g, new = grad if self.use_adamw else decayed(grad, param, self.weight_decay), {}
        m_hat = capped(g)
        if self.beta1 is not None:
            m = new["exp_avg"] = self.beta1 * buffers["exp_avg"] + (1 - self.beta1) * capped(g)
            m_hat = corrected(m, self.beta1, t)
            if self.nesterov:
                again = grad if self.use_adamw else decayed_again(grad, param, self.weight_decay)
                ahead = self.beta1 * corrected(m, self.beta1, t + 1)
                m_hat = ahead + (1 - self.beta1) * corrected(capped(again), self.beta1, t)
        if self.beta2 is not None:
            v = self.beta2 * buffers["exp_avg_sq"] + (1 - self.beta2) * squared(g)
            new["exp_avg_sq"] = v
            if self.amsgrad:
                v = new["max_exp_avg_sq"] = jnp.maximum(buffers["max_exp_avg_sq"], v)
            size = root(v / bias_correction(self.beta2, t) + self.eps_root)
        else:
            with_root = root(squared(g) + self.eps_root)
            size = jnp.where(self.eps_root > 0, with_root, jnp.abs(capped(g)))
        return m_hat / (size + self.eps), new

    def decay_share(self, buffers: Buffers, t: Array) -> Scalar | None:
        return super().decay_share(buffers, t) if self.use_adamw else None

    def width_law(self, growth: Growth) -> Law:
        return adaptive_law(growth, not self.use_adamw, eps=1, eps_root=2)

    def bound(self, buffers: Buffers) -> Buffers:
        if self.beta1 is None or self.beta2 is None:
            return buffers
        # By Cauchy-Schwarz, m^2 <= v * (1 - beta1)^2 / ((1 - beta2) * (1 - beta1^2 / beta2)).
        # The floor is for beta1^2 >= beta2, where Adam itself has no such bound.
        gap = jnp.maximum(1 - self.beta1**2 / (self.beta2 + 1e-30), 1e-4)
        most = (1 - self.beta1) * root(buffers["exp_avg_sq"] / ((1 - self.beta2) * gap))
        return {**buffers, "exp_avg": jnp.clip(buffers["exp_avg"], -most, most)}


@register
class AdamW(Adam):
    """Adam with decoupled weight decay: p <- p * (1 - lr * weight_decay), then Adam's step.

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", ICLR 2019. As in PyTorch and
    optax, the decay is scaled by `lr`. Its default is PyTorch's 0.01; optax's is 1e-4.

    The arguments are those of `Adam`.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.AdamW(p := jnp.ones(2), lr=0.1, weight_decay=0.5)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.85, 1.05]
    """

    weight_decay: Scalar | None = 0.01
    use_adamw: bool | None = True
