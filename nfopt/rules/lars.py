import jax.numpy as jnp
from jax import Array

from nfopt.backend.norms import norm
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Result, Rule, decayed, trust_ratio
from nfopt.rules.registry import register


@register
class LARS(Rule):
    """SGD with momentum, with each layer's gradient scaled to that layer's norm.

        g <- g + weight_decay * p
        d = lr * g * trust_coefficient * |p| / (|g| + eps)
        m <- momentum * m + d
        p <- p - m                     or, with Nesterov:  p - (d + momentum * m)

    d is lr * g where either norm is 0. As in the paper and in optax, the buffer `velocity` (m)
    holds past steps with their rates. Give gains and biases to SGD. A stack gets a ratio for each
    layer.

    You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", 2017.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.LARS(p := jnp.array([30.0, 40.0]), lr=10.0)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [29.7, 40.4]

    Args:
        lr: The learning rate.
        weight_decay: The factor of an L2 penalty, or `None`.
        trust_coefficient: A factor on the ratio of the norms.
        eps: Added to the gradient's norm.
        momentum: The share of m that carries over. `None` keeps no buffer.
        nesterov: Whether to look one momentum step ahead.
    """

    lr: Scalar = hyper(within="[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    trust_coefficient: Scalar = hyper(1e-3, "[0, inf)")
    eps: Scalar = hyper(0, "[0, inf)")
    momentum: Scalar | None = hyper(0.9, "[0, inf)")
    nesterov: bool | None = False

    couples_decay = True
    needs = dict.fromkeys(("nesterov",), "momentum")

    def init(self, param: Array) -> Buffers:
        return {} if self.momentum is None else {"velocity": jnp.zeros_like(param)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        length = norm(decayed(grad, param, self.weight_decay), bulk=grad).value
        ratio = trust_ratio(param, length, self.trust_coefficient, self.eps)
        # The ratio is folded in so that g feeds its norm alone: XLA stores a g that is used twice.
        return decayed(ratio * grad, ratio * param, self.weight_decay), {}

    def has_direction(self) -> bool:
        return self.momentum is None

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        d = self.lr * self.direction(param, grad, buffers, t)[0]
        if self.momentum is None:
            return param - d, {}
        m = self.momentum * buffers["velocity"] + d
        return param - (d + self.momentum * m if self.nesterov else m), {"velocity": m}
