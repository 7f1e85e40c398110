from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like, widen, with_derivative_of
from nfopt.arrays.sparse import values_of
from nfopt.arrays.trees import is_bias
from nfopt.errors import NfoptError
from nfopt.hypers import Scalar, cast, hyper
from nfopt.storage.hashing import random_bits, seed_of
from nfopt.storage.precision import round_stochastically
from nfopt.storage.rows import Rows
from nfopt.wrappers.base import Inner, StepContext, Wrapper, register
from nfopt.wrappers.data import StepData
from nfopt.wrappers.norms import global_norm, scaled, second_gradients


@register
class SAM(Wrapper):
    """Sharpness-aware minimization: steps with the gradient at a nearby, worse point.

        e = rho * g / |g|                 or, adaptive:  rho * p^2 * g / | |p| * g |
        g <- grad_fn(p + e)

    The norm is over all trained parameters, and the step starts from the untouched p. Call it as
    `step(..., grad_fn=f)`, where `f(params)` returns gradients, or use `make_train_step`. The other
    wrappers see the second gradient. Clipping and Accumulate go inside SAM.

    For 16-bit params, p + e is rounded stochastically, as e is mostly below their precision.

    Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization for Efficiently Improving
    Generalization", ICLR 2021. Kwon, Kim, Park and Choi, "ASAM", ICML 2021.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.SAM(nfopt.SGD(p := jnp.zeros(2), lr=1.0), rho=5.0)
        >>> print(opt.step(p, jnp.array([3.0, -4.0]), opt.states(), grad_fn=lambda p: 2 * p)[0])
        [-6.  8.]

    Args:
        rho: The distance to the nearby point.
        adaptive: Whether to measure that distance relative to each weight (ASAM).
        eta: With `adaptive`, a number gives the form of ASAM's authors, who use 0.01: |p| + eta in
            place of |p|, and 1 for biases. Those are the arrays named `b`, `bias` or `offset`.
    """

    rho: Scalar = hyper(0.05, "[0, inf)")
    adaptive: bool = False
    eta: Scalar | None = hyper(None, "[0, inf)")

    key = "sam"
    order = 10
    must_enclose = ("accumulate", "clip_norm")
    keywords = ("grad_fn",)
    needs = dict.fromkeys(("eta",), "adaptive")
    per_group = perturbs = True

    @classmethod
    def check_call(cls, keywords: Mapping[str, Any]) -> None:
        if not callable(keywords.get("grad_fn")):
            raise NfoptError(
                "SAM needs the gradients at a second point. Call step(..., grad_fn=f), where "
                "f(params) returns gradients for the same batch, or use nfopt.make_train_step."
            )

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        return inner(data.replace(grads=second_gradients(data.grads, context.keywords["grad_fn"])))

    def nearby(self, data: StepData, context: StepContext) -> dict[str, jax.Array]:
        rows = {p: Rows.touched_by(g, data.params[p], data.gate) for p, g in data.grads.items()}
        here = {path: widen(rows[path].take(data.params[path])) for path in rows}

        def weighted(path: str, x: Any) -> Any:
            own, size = context.at(path), jnp.abs(here[path])
            if not own.adaptive or (own.eta is not None and is_bias(path)):
                return x
            return scaled(x, size if own.eta is None else size + cast(own.eta, size.dtype))

        directions = {path: weighted(path, values_of(grad)) for path, grad in data.grads.items()}
        norm, unit = global_norm(directions)
        inverse = jnp.where(norm > 0, 1 / jnp.where(norm > 0, norm, 1), 0)
        params = dict(data.params)
        for path, direction in directions.items():
            rate = cast(context.at(path).rho, norm.dtype) * inverse
            move = scaled(weighted(path, scaled(direction, unit)), rate)
            there = here[path] + move.astype(here[path].dtype)
            if (dtype := params[path].dtype).itemsize == 2:
                draw = random_bits(data.shared["count"], seed_of(path), rows[path])
                drawn = round_stochastically(there, dtype, draw("nearby", there.shape))
                there = with_derivative_of(there.astype(dtype), drawn)
            params[path] = cast_like(rows[path].put(params[path], there), params[path])
        return params
