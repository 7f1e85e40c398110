"""`nfopt check --plot`: each group's rate, and every other value that follows a schedule."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nfopt.errors import NfoptError, shortened
from nfopt.hypers import declared, is_schedule
from nfopt.plan.plan import Plan

_POINTS = 1000
_MOST_FOR_LABEL = 80  # characters
_STEPS = 1000  # where no schedule has a length


def _values(plan: Plan) -> Iterator[tuple[str, str, Any]]:
    """The name of each value to draw, whose it is, and the value."""
    owners: list[tuple[str, type, Any]] = [(x.name, x.cls, x.hypers) for x in plan.active]
    for wrapper in plan.wrappers:
        name = wrapper.cls.__name__
        owners.append((name, wrapper.cls, wrapper.hypers))
        owners += [(f"{name}, {group}", wrapper.cls, own) for group, own in wrapper.groups.items()]
    for owner, cls, values in owners:
        for name, value in values.items():
            if declared(cls)[name].varies(value) and (name == "lr" or is_schedule(value)):
                yield name, owner, value


def _length(schedule: Any) -> float:
    """The step from which a schedule stays as it is, or a fair part of one without an end."""
    given = getattr(schedule, "arguments", None) or getattr(schedule, "__dict__", {})
    for name in ("num_steps", "decay_steps", "total_steps"):
        if given.get(name) is not None:
            return given[name]
    boundaries = [*(given.get("boundaries_and_scales") or ()), *(given.get("boundaries") or ())]
    parts = [_length(part) for part in given.get("schedules", ())]
    cycles = sum(cycle["decay_steps"] for cycle in given.get("cosine_kwargs", ()))
    start = (
        max(boundaries, default=0) + given.get("warmup_steps", 0) + given.get("transition_begin", 0)
    )
    periods = (given.get(name, 0) for name in ("transition_steps", "decay_interval", "timescale"))
    phase = sum(periods) + cycles + sum(parts[-1:])
    is_endless = given.keys() & {"decay_rate", "decay_factor", "timescale"}
    return start + (10 * phase if is_endless else phase or start / 5)


def curves(plan: Plan, steps: int | None) -> tuple[np.ndarray, dict[str, dict[str, np.ndarray]]]:
    """The step numbers, and the values at them by name and owner."""
    found = list(_values(plan))
    steps = steps or int(max((_length(value) for *_, value in found), default=0)) or _STEPS
    itrs = np.unique(np.linspace(0, min(steps, 2**31 - 1), _POINTS).astype(np.int32))
    by_name: dict[str, dict[str, np.ndarray]] = {}
    for name, owner, value in found:
        line = jax.vmap(value)(itrs) if is_schedule(value) else value
        by_name.setdefault(name, {})[owner] = np.broadcast_to(line, itrs.shape)
    return itrs, by_name


def plot(plan: Plan, path: Path, steps: int | None) -> None:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise NfoptError("--plot needs matplotlib. Install it, or nfopt's `plot` extra.") from error
    itrs, by_name = curves(plan, steps)
    if not by_name:
        raise NfoptError("--plot has nothing to draw: no group has a rate or a schedule.")
    figure = Figure(figsize=(7, 0.5 + 2.5 * len(by_name)), layout="constrained")
    panels = figure.subplots(len(by_name), sharex=True, squeeze=False)[:, 0]
    for axes, (name, lines) in zip(panels, by_name.items(), strict=True):
        for index, line in enumerate(lines.values()):
            # Groups often share a schedule. Dashes let each show through the next.
            axes.plot(itrs, line, linestyle=("-", "--", ":", "-.")[index % 4])
        legend = axes.legend(axes.lines, [shortened(owner, _MOST_FOR_LABEL) for owner in lines])
        for label in legend.get_texts():
            label.set_parse_math(False)
        axes.set_ylabel(name)
    panels[-1].set_xlabel("step")
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError, RuntimeError) as error:
        raise NfoptError(f"The plot cannot be saved as {path}: {error}") from error
