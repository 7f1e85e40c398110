"""Dynamic loss scaling, which keeps small float16 gradients from rounding to 0.

It follows PyTorch's GradScaler. Its state is a dict: the `scale`, and the `good_steps` since the
last overflow or growth.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.devices import first_number
from nfopt.backend.norms import is_finite
from nfopt.backend.scalars import compute_once
from nfopt.errors import NfoptError, brief
from nfopt.hypers import is_number
from nfopt.schedules import as_float
from nfopt.wrappers.norms import scaled

LossScale = dict[str, Any]

_START, _GROWTH_INTERVAL = 2.0**16, 2000
_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def starting_scale(loss_scale: Any) -> float | None:
    """From the argument of `make_train_step`. `None` is no scaling."""
    if loss_scale is None or isinstance(loss_scale, bool | np.bool_):
        return _START if loss_scale else None
    if not (is_number(loss_scale) and _LEAST <= as_float(loss_scale) <= _MOST):
        raise NfoptError(
            "loss_scale must be True, or the scale to start from: a positive number that float32 "
            f"can hold, such as 2**16. Got {brief(loss_scale)}."
        )
    return float(loss_scale)


def starting_from(start: float | None, saved: LossScale | None = None) -> LossScale | None:
    """The state for a step with that starting scale. It goes on from `saved`, if there is one."""
    if start is None:
        return None
    return saved or {"scale": np.array(start, np.float32), "good_steps": np.array(0, np.int32)}


def like(template: LossScale) -> Any:
    """A first state with the scale of that one, or with the default if it is only a shape."""
    scale = template["scale"]
    if isinstance(scale, jax.ShapeDtypeStruct):
        return starting_from(_START)
    return starting_from(first_number(scale))


def check_state(start: float | None, state: LossScale | None) -> None:
    if start is None and state is not None:
        raise NfoptError(
            "The state has a loss scale, and this step does not scale its loss. Pass "
            "loss_scale=True to make_train_step, or use state._replace(loss_scale=None)."
        )
    if start is not None and not (isinstance(state, dict) and {*state} == {"scale", "good_steps"}):
        raise NfoptError(
            "This step scales its loss, and the state has no loss scale. Take that of a state "
            "from step.init: state._replace(loss_scale=fresh.loss_scale)."
        )


def unscaled(grads: dict[str, Any], scale: jax.Array) -> dict[str, Any]:
    """The gradients of the loss, in float32 or wider, from those of `scale` times the loss."""
    # Two factors, as the inverse of the largest scales is too small for a float.
    first = jnp.where(scale > 1, 0.25, 1).astype(scale.dtype)
    factors = compute_once((first, 1 / (scale * first)))
    return {path: scaled(grad, *factors) for path, grad in grads.items()}


def adjusted(state: LossScale, overflows: Any, is_good: jax.Array) -> LossScale:
    """The state after a step. One that neither overflows nor is good changes nothing."""
    scale = state["scale"]
    good_steps = jnp.where(overflows, 0, state["good_steps"] + is_good.astype(jnp.int32))
    is_due = good_steps >= _GROWTH_INTERVAL
    grown = jnp.where(is_due & is_finite(scale * 2), scale * 2, scale)
    # A scale of 0 could never grow again.
    shrunk = jnp.maximum(scale / 2, _LEAST)
    scale = jnp.where(overflows, shrunk, grown)
    return {"scale": scale, "good_steps": jnp.where(is_due, 0, good_steps)}
