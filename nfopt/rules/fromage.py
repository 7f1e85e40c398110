import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.backend.norms import norm
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Result, Rule, decayed
from nfopt.rules.registry import register


@register
class Fromage(Rule):
    """Frobenius matched gradient descent: each array moves by a share `lr` of its own norm.

        g <- g + weight_decay * p
        p <- (p - lr * g * |p| / |g|) / sqrt(1 + lr^2)

    Bernstein, Vahdat, Yue and Liu, "On the distance between two neural networks and the
    stability of learning", NeurIPS 2020.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Fromage(p := jnp.array([3.0, 4.0]), lr=0.75)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.6, 5.6]

    Args:
        lr: The learning rate.
        weight_decay: The factor of an L2 penalty, or `None`.
        eps: The least value of either norm, so that arrays that start at zero can move.
    """

    lr: Scalar = hyper(within="[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    eps: Scalar = hyper(1e-5, "[0, inf)")

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        size = root(jnp.sum(param * param))
        length = norm(decayed(grad, param, self.weight_decay), bulk=grad).value
        rate = self.lr * jnp.maximum(size, self.eps) / jnp.maximum(length, self.eps)
        # The decay is folded in so that g feeds its norm alone: XLA stores a g that is used twice.
        kept = 1 if self.weight_decay is None else 1 - rate * self.weight_decay
        return (kept * param - rate * grad) * (1 + self.lr**2) ** -0.5, {}
