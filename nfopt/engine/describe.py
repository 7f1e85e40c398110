"""A plan as a table for people."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

from nfopt.arrays.trees import count_bytes
from nfopt.engine.layout import Layout
from nfopt.hypers import is_schedule
from nfopt.plan.parts import Layer
from nfopt.rules.optax_names import OptaxSchedule
from nfopt.schedules import BuiltinSchedule

MOST_PATHS = 12


def describe(layout: Layout) -> str:
    plan = layout.plan
    rows = [("group", "rule", "parameters", "state bytes")]
    details: list[list[str]] = [[]]
    for group in plan.groups:
        size = sum(math.prod(plan.model.shapes[path].shape) for path in group.paths)
        state = count_bytes([layout.entries.get(path) for path in group.paths])
        rule = group.rule.__name__ if group.rule else "frozen"
        rows.append((group.name, rule, f"{size:,}", f"{state:,}"))
        paths = [
            f"{path} (lr x {_show(plan.scales[path])})" if path in plan.scales else path
            for path in group.paths[:MOST_PATHS]
        ]
        if len(group.paths) > MOST_PATHS:
            paths.append(f"and {len(group.paths) - MOST_PATHS} more")
        details.append(
            [
                *_wrap(
                    _settings({**group.hypers, "sketch": group.sketch, **group.precision.changes()})
                ),
                *_wrap("paths: " + ", ".join(paths)),
            ]
        )
    total = sum(math.prod(shape.shape) for shape in plan.model.shapes.values())
    rows.append(("total", "", f"{total:,}", f"{count_bytes(layout.tree):,}"))
    details.append([line for layer in plan.layers for line in _wrap(_layer(layer))])

    w = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for (name, rule, count, memory), detail in zip(rows, details, strict=True):
        lines += [f"{name:<{w[0]}}  {rule:<{w[1]}}  {count:>{w[2]}}  {memory:>{w[3]}}", *detail]
    return "\n".join(lines)


def _layer(layer: Layer) -> str:
    own = "".join(f"; {name}: {_settings(values)}" for name, values in layer.groups.items())
    return f"inside {layer.wrapper.__name__}({_settings(layer.hypers)}{own})"


def _settings(values: Mapping[str, Any]) -> str:
    shown = {name: x for name, x in values.items() if x is not None and x is not False}
    return ", ".join(f"{name}={_show(value)}" for name, value in shown.items())


def _show(value: Any) -> str:
    if is_schedule(value) and not isinstance(value, BuiltinSchedule | OptaxSchedule):
        return getattr(value, "__name__", type(value).__name__)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(
        text,
        100,
        initial_indent="    ",
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )
