"""The gradients of a step that updates inside its backward pass, and the stacks that it cannot."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from nfopt.arrays.shardings import axes_in
from nfopt.arrays.slices import Slice
from nfopt.engine import obstacles
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import some
from nfopt.jaxprs.backward import Backward
from nfopt.jaxprs.stacks import why_stored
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
    """The step is right either way. A stack of single numbers costs nothing to speak of."""
    by_reason: dict[str, list[str]] = {}
    for path, verdict in objective.program.read().items():
        gradient: Any = backward.gradients.get(path)
        stack, shape = backward.stacks.get(path), getattr(gradient, "shape", ())
        axes = [stack.slice.axis] if stack else verdict.looped
        axis = next((i for i, n in enumerate(shape) if i in axes and n > 1), None)
        if axis is not None and len(shape) > 1:
            found = why_stored(gradient, axis, stack, backward.later, backward.live)
            if reason := reasons.get(path, found):
                by_reason.setdefault(reason.rstrip("."), []).append(path)
    for reason, paths in by_reason.items():
        warnings.warn(
            f"update_in_backward stores the whole gradient of {some(paths, most=20)}: {reason}.",
            stacklevel=2,
        )
