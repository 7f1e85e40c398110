from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from nfopt.arrays.layouts import Layout, Shape, is_vector
from nfopt.backend.norms import norm
from nfopt.errors import NfoptError
from nfopt.hypers import Scalar, hyper
from nfopt.rules.base import Buffers, Growth, Law, Result, Rule
from nfopt.rules.registry import register

# For each step, (a, b, c) of a x + b x^3 + c x^5. The last serves for all further steps.
_POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
]
_MARGIN = (
    1.01  # The paper applies each polynomial to x / 1.01, as rounding may overshoot its range.
)
_POLYNOMIALS = {
    "original": [(3.4445, -4.7750, 2.0315)],
    "polar_express": [
        *((a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _POLAR_EXPRESS),
        (1.875, -1.25, 0.375),
    ],
}


@register
class Muon(Rule):
    """Momentum, orthogonalized by Newton-Schulz iteration. For hidden matrices only.

        m <- momentum * m + (1 - momentum) * g
        d = orthogonalize(momentum * m + (1 - momentum) * g)     or of m, without Nesterov
        p <- p * (1 - lr * weight_decay) - lr * s * d

    Give embeddings, the output layer and all vectors to AdamW. A vector here is an error. With a
    `Model`, so is a table or a head that no group names by its path or role.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024. Liu et al.,
    "Muon is Scalable for LLM Training", 2025. PyTorch iterates in bfloat16. Here the arrays are
    float32, and their products have the platform's default precision.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Muon(p := jnp.zeros((2, 2)), lr=1.0)
        >>> new, _ = opt.step(p, jnp.diag(jnp.array([100.0, 1.0])), opt.states())
        >>> [round(x, 1) for x in new.diagonal().tolist()]  # Both move about as far.
        [-0.7, -0.7]

    Args:
        lr: The learning rate.
        momentum: The decay of m.
        weight_decay: Decoupled weight decay, or `None`.
        nesterov: Whether to look one momentum step ahead.
        scale: `"original"` has s = sqrt(max(1, outputs / inputs)). `"match_adamw"` has
            s = 0.2 * sqrt(max(inputs, outputs)), so that AdamW's rate and decay carry over.
        ns_steps: The number of Newton-Schulz steps.
        eps: The least norm by which the momentum is divided.
        stack_axes: In place of a layout, the number of leading axes that index separate layers.
        coefficients: `"polar_express"` gives each step a polynomial of its own, which brings the
            singular values closer to 1 in as many steps (Amsel, Persson, Musco and Gower, "The
            Polar Express", 2025).
    """

    lr: Scalar = hyper(within="[0, inf)")
    momentum: Scalar = hyper(0.95, "[0, 1)")
    weight_decay: Scalar | None = hyper(None, "[0, inf)")
    nesterov: bool | None = True
    scale: Literal["original", "match_adamw"] = "original"
    ns_steps: int = hyper(5, "[1, 100]")
    eps: Scalar = hyper(1e-7, "(0, inf)")
    stack_axes: int | None = hyper(None, "[0, inf)")
    coefficients: Literal["original", "polar_express"] = "original"

    layout_name = "stack_axes"
    unfit_roles = ("embedding", "head")

    def default_layout(self, shape: Shape) -> Layout:
        layout = Layout.of_matrices(shape, self.stack_axes)
        if not layout.is_matrix and (self.stack_axes or not is_vector(shape, None)):
            rank = (self.stack_axes or 0) + 1  # `kind` would take this one for a matrix.
            pick = f"max_ndim: {rank}" if len(shape) <= rank else 'match: ["*/scale", "*/offset"]'
            raise self._no_matrix(shape, pick)
        return layout

    def init(self, param: Array) -> Buffers:
        if param.ndim < 2:
            raise self._no_matrix(param.shape, "kind: vector")
        return {"momentum": jnp.zeros_like(param)}

    def _no_matrix(self, shape: Shape, pick: str) -> NfoptError:
        return NfoptError(
            f"{type(self).__name__} is for matrices, and this has shape {shape}. Add a group for "
            f"such parameters before this one: {{{pick}, opt: AdamW, lr: 1e-3}}."
        )

    def elementwise_part(self, grad: Array, buffers: Buffers) -> Result:
        m = self.momentum * buffers["momentum"] + (1 - self.momentum) * grad
        d = self.momentum * m + (1 - self.momentum) * grad if self.nesterov else m
        return d, {"momentum": m}

    def matrix_part(self, x: Array, buffers: Buffers, t: Array) -> Result:
        return self._factor(*x.shape) * self._orthogonalized(x), {}

    def width_law(self, growth: Growth) -> Law:
        """Qiu et al., arXiv 2512.05620: lr * s goes as sqrt(outputs / inputs)."""
        aspect = (growth.outputs / growth.inputs) ** 0.5
        own = self._factor(*growth.large) / self._factor(*growth.small)
        return {"lr": aspect / own, "eps": 1 / aspect}

    def _orthogonalized(self, x: Array) -> Array:
        return orthogonalize(x, self.ns_steps, self.eps, self.coefficients)

    def _factor(self, inputs: int, outputs: int) -> float:
        if self.scale == "original":
            return max(1, outputs / max(inputs, 1)) ** 0.5
        return 0.2 * max(inputs, outputs) ** 0.5


def orthogonalize(x: Array, steps: int, eps: Scalar, coefficients: str = "original") -> Array:
    """Moves the singular values of each matrix close to 1, and keeps its singular vectors.

    Iterating on the Gram matrix alone would save a quarter of the work. But with the bfloat16
    products of a TPU, it is 10 to 100% off on matrices of low rank, where this is under 1% off.
    """
    table = _POLYNOMIALS[coefficients]
    is_tall = x.shape[-2] > x.shape[-1]

    def iterate(step: Array, x: Array) -> Array:
        a, b, c = (
            table[0] if len(table) == 1 else jnp.array(table, x.dtype).at[step].get(mode="clip")
        )
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        polynomial = b * gram + c * (gram @ gram)
        return a * x + (x @ polynomial if is_tall else polynomial @ x)

    size = norm(x, (x.ndim - 2, x.ndim - 1)).value
    size = size if coefficients == "original" else _MARGIN * size
    return jax.lax.fori_loop(0, steps, iterate, x / jnp.maximum(size, eps))
