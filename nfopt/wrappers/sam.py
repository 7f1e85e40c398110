import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like, widen
from nfopt.arrays.sparse import values_of
from nfopt.errors import NfoptError
from nfopt.hypers import Scalar, cast, hyper
from nfopt.storage.rows import Rows
from nfopt.wrappers.base import Call, Inner, Wrapper
from nfopt.wrappers.norms import all_finite, global_norm, scaled
from nfopt.wrappers.run import Run


@dataclass(frozen=True)
class SAM(Wrapper):
    """Sharpness-aware minimization: steps with the gradient at a nearby, worse point.

        e = rho * g / |g|                 or, adaptive:  rho * p^2 * g / | |p| * g |
        g <- grad_fn(p + e)

    The norm is over all trained parameters, and the step starts from the untouched p. Call it as
    `step(..., grad_fn=f)`, where `f(params)` returns gradients, or use `make_train_step`.

    Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization for Efficiently Improving
    Generalization", ICLR 2021. Kwon, Kim, Park and Choi, "ASAM", ICML 2021.

    Args:
        rho: The distance to the nearby point.
        adaptive: Whether to measure that distance relative to each weight (ASAM).
    """

    rho: Scalar = hyper(0.05, "[0, inf)")
    adaptive: bool = False

    key = "sam"
    keywords = ("grad_fn",)
    per_group = True

    @classmethod
    def check_call(cls, keywords: Mapping[str, Any], outer: Sequence[type[Wrapper]]) -> None:
        if not callable(keywords.get("grad_fn")):
            raise NfoptError(
                "SAM needs the gradients at a second point. Call step(..., grad_fn=f), where "
                "f(params) returns gradients for the same batch, or use nfopt.make_train_step."
            )
        for name in (wrapper.__name__ for wrapper in outer if wrapper.changes_gradients):
            warnings.warn(
                f"{name} is outside SAM, so it acts on the first gradient only, and the update "
                f"uses the second. Write SAM({name}(opt, ...)).",
                stacklevel=5,
            )

    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        # `step` runs the stack twice, so that grad_fn stays out of the compiled code: first to
        # get the nearby point, then with the gradients there.
        if "grad_fn" not in call.keywords:
            return run.replace(params=self._nearby(run, call))
        return inner(
            run.replace(grads=second_gradients(run.grads, run.nearby_grads), nearby_grads={})
        )

    def _nearby(self, run: Run, call: Call) -> dict[str, jax.Array]:
        rows = {
            path: Rows.touched_by(g, run.params[path], run.gate) for path, g in run.grads.items()
        }
        here = {path: widen(rows[path].take(run.params[path])) for path in rows}

        def weighted(path: str, x: Any) -> Any:
            return scaled(x, jnp.abs(here[path])) if call.at(path).adaptive else x

        directions = {path: weighted(path, values_of(grad)) for path, grad in run.grads.items()}
        norm, unit = global_norm(directions)
        inverse = jnp.where(norm > 0, 1 / jnp.where(norm > 0, norm, 1), 0)
        params = dict(run.params)
        for path, direction in directions.items():
            rate = cast(call.at(path).rho, norm.dtype) * inverse
            move = scaled(weighted(path, scaled(direction, unit)), rate)
            there = here[path] + move.astype(here[path].dtype)
            params[path] = cast_like(rows[path].put(params[path], there), params[path])
        return params


def second_gradients(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """`second`, or NaN if `first` is not finite: the nearby point then had no meaning."""
    factor = jnp.where(all_finite(first), 1.0, jnp.nan)
    return {path: scaled(grad, factor) for path, grad in second.items() if path in first}
