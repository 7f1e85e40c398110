"""What a schedule does over a run. Any function can be one, so this goes by its values."""

from numbers import Real
from typing import Any

import jax
import numpy as np

from nfopt.arrays.counts import LAST
from nfopt.schedules import BuiltinSchedule, levels


def has_ended(schedule: Any, itr: int) -> bool:
    """Whether it stays level from `itr` on, after a decay or after its `num_steps`."""
    before = np.concatenate([np.linspace(0, itr, 256), np.geomspace(1, itr + 1, 256) - 1])
    values = _at(schedule, np.concatenate([before, _steps_from(itr, 64)]))
    earlier, later = np.split(values, [len(before)])
    end = getattr(schedule, "num_steps", None) if isinstance(schedule, BuiltinSchedule) else None
    has_moved = earlier != later[0] if end is not None and itr >= end else earlier > later[0]
    return bool(np.all(later == later[0]) and np.any(has_moved))


def is_always_zero(schedule: Any) -> bool:
    fields = vars(schedule) if isinstance(schedule, BuiltinSchedule) else {}
    # Sampling compiles. In our schedules, only a phase of no length can hide a level from the run.
    if fields and not any(_is_zero(x) for name, x in fields.items() if name.endswith("steps")):
        return all(map(_is_zero, (levels(schedule) or {}).values()))
    return not np.any(_at(schedule, _steps_from(0, 2048)))


def _is_zero(number: Any) -> bool:
    return isinstance(number, Real) and number == 0


def _steps_from(itr: int, count: int) -> np.ndarray:
    return np.minimum(itr + np.geomspace(1, LAST - itr + 1, count) - 1, LAST)


def _at(schedule: Any, steps: np.ndarray) -> np.ndarray:
    """NaNs for a schedule that holds traced numbers."""
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        values = jax.lax.map(lambda step: schedule(step), steps.astype(np.int32))
        is_traced = isinstance(values, jax.core.Tracer)
        return np.full(len(steps), np.nan) if is_traced else np.asarray(values)
