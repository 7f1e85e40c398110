import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.arrays.layouts import Shape
from nfopt.arrays.shardings import Axes
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Result
from nfopt.rules.muon import Muon
from nfopt.rules.registry import register


@register
class NorMuon(Muon):
    """Muon, with each output unit's step divided by its recent size. For hidden matrices only.

        d = Muon's orthogonalized momentum
        v <- beta2 * v + (1 - beta2) * (the mean of d^2 over each unit's inputs)
        n = d / (sqrt(v) + eps)
        p <- p * (1 - lr * weight_decay) - lr * s * n / |n|

    With `scale="match_adamw"`, s = 0.2 * sqrt(inputs * outputs), as in the paper. With
    `"original"`, the step is as long as Muon's, as in the authors' code. The buffer `exp_avg_sq`
    (v) has one number for each unit.

    Li, Liu, Liang, Chen and Zhao, "NorMuon: Making Muon more efficient and scalable", 2025.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.NorMuon(p := jnp.zeros((2, 3)), lr=1.0, scale="match_adamw")
        >>> new, _ = opt.step(p, jnp.array([[1.0, 0.0, 9.0], [0.0, 1.0, 9.0]]), opt.states())
        >>> [round(x, 3) for x in jnp.mean(new**2, 0).tolist()]  # Each unit moves as far.
        [0.04, 0.04, 0.04]

    Args:
        lr, momentum, weight_decay, nesterov, scale, ns_steps, eps, stack_axes, coefficients: As
            for `Muon`.
        beta2: The decay of v.
    """

    beta2: Scalar = hyper(0.95, "[0, 1)")

    non_negative = full_precision = ("exp_avg_sq",)

    def init(self, param: Array) -> Buffers:
        return super().init(param) | {"exp_avg_sq": jnp.zeros((1, param.shape[1]), param.dtype)}

    def buffer_axes(self, shape: Shape) -> dict[str, Axes]:
        return {"exp_avg_sq": (None, 1)}

    def matrix_part(self, x: Array, buffers: Buffers, t: Array) -> Result:
        (inputs, outputs), d = x.shape, self._orthogonalized(x)
        squares = jnp.sum(d * d, -2, keepdims=True)  # of each unit
        v = self.beta2 * buffers["exp_avg_sq"] + (1 - self.beta2) * squares / max(inputs, 1)
        factors = 1 / (root(v) + self.eps)
        length = root(jnp.sum(squares * factors**2, -1, keepdims=True))
        if self.scale == "original":
            s = self._factor(inputs, outputs) * root(jnp.sum(squares, -1, keepdims=True))
        else:
            s = jnp.full_like(length, 0.2 * (inputs * outputs) ** 0.5)
        factors *= s / jnp.where(length > 0, length, 1)
        return d * factors, {"exp_avg_sq": v}
