"""Keeps a run from outlasting its config's schedules, and so from training at a rate of 0."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nfopt


def optimizer_for(
    model: nfopt.Model, file: Path, steps: int, shrink: bool = False
) -> nfopt.Optimizer:
    """The config's optimizer, with its schedules stretched if their `num_steps` is too short.

    Without `shrink`, a shorter run leaves them as they are, and can be resumed to their end.
    """
    opt = nfopt.from_config(model, file)
    config = opt.to_config()
    if not (updates := steps // config.get("accumulate", 1)):
        raise ValueError(f"{file} accumulates over more than {steps} steps; raise --steps")
    schedules = list(_schedules_in(config))
    length = max((x.get("num_steps") or 0 for x in schedules), default=0) or updates
    if length < updates or (shrink and length > updates):
        for schedule in schedules:
            for key in (key for key, x in schedule.items() if _counts_steps(key) and x):
                schedule[key] = (np.array(schedule[key]) * updates / length).tolist()
        print(f"The schedules of {file} are scaled from {length:g} updates to {updates}.")
        opt = nfopt.from_config(model, config)
    if not any(_has_rate(model, opt, itr) for itr in (updates - 1, updates)):
        raise ValueError(
            f"{file}: every rate is 0 before update {updates}, where this run ends. Make the "
            "schedules that long, or change --steps."
        )
    return opt


def _schedules_in(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict) and "schedule" in data:
        yield data
    elif isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _schedules_in(value)


def _counts_steps(key: str) -> bool:
    return key.endswith("steps") or key in ("decay_interval", "timescale", "transition_begin")


def _has_rate(model: nfopt.Model, opt: nfopt.Optimizer, itr: int) -> bool:
    trained = filter(None, (opt.get_opt_params(path, itr) for path in model.roles))
    return any(np.any(values.get("lr", 1)) for values in trained)
