import jax.numpy as jnp
from jax import Array

from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Growth, Law, Result, Rule, decayed
from nfopt.rules.registry import register


@register
class SGD(Rule):
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum.

        g <- g + weight_decay * p
        m <- momentum * m + (1 - dampening) * g
        p <- p - lr * d

    The direction d is m; or g + momentum * m with Nesterov; or g without momentum. The buffer
    `momentum` starts at 0 and is dampened on the first step too, where PyTorch's is not.

    Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in
    deep learning", ICML 2013.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.SGD(p := jnp.ones(2), lr=0.1, momentum=0.9)
        >>> [round(x, 3) for x in opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0].tolist()]
        [0.7, 1.4]

    Args:
        lr: The learning rate.
        weight_decay: The factor of an L2 penalty, or `None`.
        momentum: The share of m that carries over. `None` keeps no buffer.
        dampening: The share of the gradient that is left out of m.
        nesterov: Whether to look one momentum step ahead.
    """

    lr: Scalar = hyper(within="[0, inf)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    momentum: Scalar | None = hyper(None, "[0, inf)")
    dampening: Scalar = hyper(0, "[0, 1]")
    nesterov: bool | None = None

    elementwise = rowwise = couples_decay = True
    needs = dict.fromkeys(("dampening", "nesterov"), "momentum")

    def width_law(self, growth: Growth) -> Law:
        return {"lr": growth.outputs / growth.inputs}

    def init(self, param: Array) -> Buffers:
        return {} if self.momentum is None else {"momentum": jnp.zeros_like(param)}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        g = decayed(grad, param, self.weight_decay)
        if self.momentum is None:
            return g, {}
        m = self.momentum * buffers["momentum"] + (1 - self.dampening) * g
        if not self.nesterov:
            return m, {"momentum": m}
        # The sum is regrouped so that g feeds m alone: XLA stores a g that feeds two outputs.
        return decayed(grad + self.momentum * m, param, self.weight_decay), {"momentum": m}
