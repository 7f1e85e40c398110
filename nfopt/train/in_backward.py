"""The gradients of a step that updates inside its backward pass, and the stacks that it cannot."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nfopt.arrays.shardings import axes_in
from nfopt.arrays.slices import Slice
from nfopt.engine import obstacles
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import some
from nfopt.jaxprs.backward import Backward
from nfopt.jaxprs.stacks import scan_behind, why_stored
from nfopt.train.averaging import Arrays
from nfopt.train.gradients import Gradients, Objective


def trace_backward(
    spec: StateSpec, objective: Objective, trained: Arrays, seen: Callable[[Arrays], Arrays]
) -> Backward:
    """Its other results are the `Gradients` without `grads`. The loss gets `seen(trained)`."""
    reasons: dict[str, str] = {}

    def differentiate(trained: Arrays, one: jax.Array) -> tuple[Arrays, Gradients]:
        on_part = functools.partial(objective.on_part, seen(trained), factor=one)
        found = objective.finish(objective.on_batch(on_part))
        return found.grads, found._replace(grads={})

    def may_slice(path: str, part: Slice) -> bool:
        split = dict(enumerate(objective.specs.get(path, ()))).get(part.axis or 0)
        if axes_in(jax.P(split)):
            reasons[path] = f"its layers are split over {split!r}. Shard another of its axes"
        elif reason := obstacles.against_slices(spec, path, part):
            reasons[path] = reason
        return path not in reasons

    backward = Backward(differentiate, trained, may_slice)
    _warn_of_stored(objective, backward, reasons)
    return backward


def _warn_of_stored(objective: Objective, backward: Backward, reasons: dict[str, str]) -> None:
    """The step is right either way."""
    by_reason: dict[str, list[str]] = {}
    for path, verdict in objective.program.verdicts.items():
        if reason := _why_stored(backward, path, verdict.looped, reasons.get(path)):
            by_reason.setdefault(reason.rstrip("."), []).append(path)
    for reason, paths in by_reason.items():
        warnings.warn(
            f"update_in_backward stores the whole gradient of {some(paths, most=20)}: {reason}.",
            stacklevel=2,
        )


def _why_stored(
    backward: Backward, path: str, looped: Sequence[int] | None, obstacle: str | None
) -> str | None:
    gradient: Any = backward.gradients.get(path)
    stack, shape = backward.stacks.get(path), getattr(gradient, "shape", ())
    if len(shape) < 2:  # A number for each layer costs nothing to speak of.
        return None
    if axes := [stack.slice.axis or 0] if stack else looped:
        axis = next((axis for axis in axes if shape[axis] > 1), None)
        if axis is None:
            return None
        return obstacle or why_stored(gradient, axis, stack, backward.later, backward.live)
    is_behind = len(shape) > 2 and scan_behind(backward.graph, gradient, backward.later)
    if looped is not None or is_behind:
        return (
            "a scan takes another array that the model makes from it, as by jnp.stack or a "
            "product. Keep the layers in one array, and change each one inside the scan"
        )
    return None
