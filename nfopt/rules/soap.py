import jax
import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.arrays.layouts import Layout, Shape
from nfopt.arrays.shardings import Axes
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Result, Rule, bias_correction, capped
from nfopt.rules.matrices import eigenvectors, orthonormal, product
from nfopt.rules.registry import register

Arrays = tuple[Array, ...]
SIDES = {"left": -2, "right": -1}  # and the axis that each acts on


@register
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's preconditioner.

        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * (QL' g QR)^2
        p <- p * (1 - lr * weight_decay) - lr * QL (QL' m QR / (sqrt(v) + eps)) QR'
        L <- beta2 * L + (1 - beta2) * g g'        and R likewise, from g' g

    m and v are bias-corrected, and `exp_avg` holds QL' m QR. QL and QR hold the eigenvectors of L
    and R. As in the authors' code, a matrix's first gradient only sets them up. Later they follow
    by one power iteration and a QR decomposition, sorted by eigenvalue. Vectors get plain AdamW.
    If one side is much the longer, its first basis is partly arbitrary, so runs on different
    devices agree in quality but not in their digits.

    Vyas, Morwani, Zhao, Kwun, Shapira, Brandfonbrener, Janson and Kakade, "SOAP: Improving and
    Stabilizing Shampoo using Adam", 2024.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.SOAP(p := jnp.ones((2, 2)), lr=0.1)
        >>> opt.step(p, p, opt.states())[0].tolist()  # The first gradient only sets up the bases.
        [[1.0, 1.0], [1.0, 1.0]]

    Args:
        lr: The learning rate.
        beta1: The decay of m.
        beta2: The decay of v, L and R.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay, or `None`.
        precondition_frequency: The number of updates between refreshes of QL and QR.
        max_precond_dim: A longer side is not rotated. A side of length n costs 2 n^2 numbers.
        stack_axes: As for `Muon`.
    """

    lr: Scalar = hyper(within="[0, inf)")
    beta1: Scalar = hyper(0.95, "[0, 1)")
    beta2: Scalar = hyper(0.95, "[0, 1)")
    eps: Scalar = hyper(1e-8, "[0, inf)")
    weight_decay: Scalar | None = hyper(0.01, "[0, inf)")
    precondition_frequency: int = hyper(10, "[1, inf)")
    max_precond_dim: int = hyper(10_000, "[0, inf)")
    stack_axes: int | None = hyper(None, "[0, inf)")

    non_negative = ("exp_avg_sq",)
    full_precision = ("left", "left_basis", "right", "right_basis")
    has_branches = True
    layout_name = "stack_axes"

    def default_layout(self, shape: Shape) -> Layout:
        return Layout.of_matrices(shape, self.stack_axes)

    def init(self, param: Array) -> Buffers:
        buffers = {"exp_avg": jnp.zeros_like(param), "exp_avg_sq": jnp.zeros_like(param)}
        for side, axis in SIDES.items():
            if param.ndim == 2 and param.size and param.shape[axis] <= self.max_precond_dim:
                square = (param.shape[axis],) * 2
                buffers[side] = buffers[f"{side}_basis"] = jnp.zeros(square, param.dtype)
        return buffers

    def matrix_part(self, x: Array, buffers: Buffers, t: Array) -> Result:
        m, v = buffers["exp_avg"], buffers["exp_avg_sq"]
        bases = {side: buffers[f"{side}_basis"] for side in SIDES if side in buffers}
        g = capped(x)
        # At the first step the bases are zero, which leaves m and v zero as well.
        count, rotated_g = t - 1 if bases else t, _rotate(g, bases)
        # m is kept rotated: rounding errors then stay in proportion to the v that divides them.
        m = self.beta1 * m + (1 - self.beta1) * rotated_g
        v = self.beta2 * v + (1 - self.beta2) * rotated_g**2
        m_hat = m / bias_correction(self.beta1, jnp.maximum(count, 1))
        v_hat = v / bias_correction(self.beta2, jnp.maximum(count, 1))
        rotated = jnp.where(count > 0, m_hat / (root(v_hat) + self.eps), 0)
        direction = _rotate(rotated, {side: q.mT for side, q in bases.items()})

        new = {}
        for side, q in bases.items():
            gram = product(g, g.mT) if side == "left" else product(g.mT, g)
            new[side] = self.beta2 * buffers[side] + (1 - self.beta2) * gram
            new[f"{side}_basis"], m, v = self._refreshed(side, new[side], count, q, m, v)
        return direction, new | {"exp_avg": m, "exp_avg_sq": v}

    def decay_share(self, buffers: Buffers, t: Array) -> Scalar | None:
        if self.weight_decay is None or not buffers.keys() & SIDES:
            return super().decay_share(buffers, t)
        return self.lr * (jnp.minimum(t - 1, 1) * self.weight_decay)

    def buffer_axes(self, shape: Shape) -> dict[str, Axes]:
        return dict.fromkeys(self.full_precision, (None, None))

    def _refreshed(self, side: str, gram: Array, count: Array, *old: Array) -> Arrays:
        """One side's basis, and m and v in it."""

        def start(q: Array, m: Array, v: Array) -> Arrays:
            return eigenvectors(gram), m, v

        def iterate(q: Array, m: Array, v: Array) -> Arrays:
            moved = product(gram, q)
            order = jnp.argsort(-jnp.sum(q * moved, axis=-2, keepdims=True), axis=-1)
            new = orthonormal(jnp.take_along_axis(moved, order, axis=-1))
            v = jnp.take_along_axis(v, order.mT if side == "left" else order, SIDES[side])
            return new, _rotate(m, {side: product(q.mT, new)}), v

        due = count % self.precondition_frequency == 0
        case = jnp.where(count == 0, 1, jnp.where(due, 2, 0))
        return jax.lax.switch(case, [lambda *same: same, start, iterate], *old)


def _rotate(x: Array, bases: dict[str, Array]) -> Array:
    """QL' x QR, for the sides that have a basis."""
    if "left" in bases:
        x = product(bases["left"].mT, x)
    return product(x, bases["right"]) if "right" in bases else x
