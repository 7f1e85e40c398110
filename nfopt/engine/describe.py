"""A plan as a table for people."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nfopt.arrays.trees import count_bytes
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import printable, table
from nfopt.hypers import is_schedule
from nfopt.plan.group import Group, WrapperSpec
from nfopt.plan.plan import Plan
from nfopt.schedules import BuiltinSchedule, spelling

MOST_PATHS = 12
READING = ("role", "layout", "from", "rule sees")


def describe(spec: StateSpec, with_paths: bool = True) -> str:
    plan = spec.plan
    rows: list[tuple[str, ...]] = [("group", "rule", "parameters", "state bytes")]
    details: list[list[str]] = [[]]
    for group in plan.groups:
        size = sum(math.prod(plan.tree.shapes[path].shape) for path in group.paths)
        state = count_bytes([spec.param_states.get(path) for path in group.paths])
        rows.append((group.name, rule_name(group), f"{size:,}", f"{state:,}"))
        paths = [
            f"{path} (lr x {factor(plan.scales[path])})" if path in plan.scales else path
            for path in group.paths
        ]
        listed = _listed("paths", paths) if with_paths else []
        details.append([*wrap(group_settings(group)), *listed, *_shadowed(plan, group)])
    total = sum(math.prod(shape.shape) for shape in plan.tree.shapes.values())
    rows.append(("total", "", f"{total:,}", f"{count_bytes(spec.tree):,}"))
    details.append([line for wrapper in plan.wrappers for line in wrap(wrapper_settings(wrapper))])

    if any(not x.is_fully_replicated for x in plan.tree.shardings.values()):
        found = bytes_for_each_device(spec, plan.tree.shardings)
        rows[0] += ("params per device", "state per device")
        rows[1:] = [
            (*row, f"{x[0]:,}", f"{x[2]:,}") for row, x in zip(rows[1:], found, strict=True)
        ]
    lines = with_details(table(rows, numbers=len(rows[0]) - 2), details)
    if with_paths and has_readings(plan):
        rows = [(x, str(y.shape), *reading(plan, x)) for x, y in plan.tree.shapes.items()]
        lines += ["", *table([("parameter", "shape", *READING), *rows], numbers=0)]
    if plan.factors:
        lines += ["", *_factors(plan)]
    return "\n".join(lines)


def _factors(plan: Plan) -> list[str]:
    """Those from `tuned_on` that act: on a hyperparameter that is neither off nor 0."""
    acting = {
        path: {name: x for name, x in own.items() if _is_on(plan.group_of[path].hypers[name])}
        for path, own in plan.factors.items()
    }
    names = sorted({name for own in acting.values() for name in own}, key=lambda x: (x != "lr", x))
    rows = [(path, *(f"{own.get(x, 1):.4g}" for x in names)) for path, own in acting.items()]
    return table([("factors from tuned_on", *names), *rows], numbers=len(names))


def _is_on(value: Any) -> bool:
    return value is not None and not (isinstance(value, int | float) and value == 0)


def _listed(title: str, paths: Sequence[str]) -> list[str]:
    rest = [f"and {len(paths) - MOST_PATHS} more"] * (len(paths) > MOST_PATHS)
    return wrap(f"{title}: {', '.join([*paths[:MOST_PATHS], *rest])}")


def _shadowed(plan: Plan, group: Group) -> list[str]:
    """What earlier groups took from it. One without a selector only asks for the rest."""
    lost: dict[str, list[str]] = {}
    for path in group.shadowed if group.selector else ():
        lost.setdefault(plan.group_of[path].name, []).append(path)
    return [x for name, paths in lost.items() for x in _listed(f"taken first by {name}", paths)]


def bytes_for_each_device(spec: StateSpec, of_params: Mapping[str, Any], mesh: Any = None) -> Any:
    """Those of the params, the gradients and the state: for each group, and then in total."""
    plan, places = spec.plan, spec.shardings(of_params, mesh)

    def held(x: Any, sharding: Any) -> int:
        return math.prod(sharding.shard_shape(x.shape) if sharding else x.shape) * x.dtype.itemsize

    states, shared = spec.split(jax.tree.map(held, spec.tree, places))
    rows = []
    for group in plan.groups:
        params = sum(held(plan.tree.shapes[path], of_params.get(path)) for path in group.paths)
        state = sum(jax.tree.leaves([states.get(path) for path in group.paths]))
        rows.append((params, params if group.rule else 0, state))
    return [*rows, tuple(map(sum, zip(*rows, (0, 0, sum(jax.tree.leaves(shared))), strict=True)))]


def has_readings(plan: Plan) -> bool:
    """Whether there is more to say of the parameters than their shapes."""
    return bool(plan.tree.verdicts) or any(group.layouts for group in plan.groups)


def reading(plan: Plan, path: str) -> tuple[str, ...]:
    """A parameter's cells for `READING`, such as `hidden`, `sioo`, `model`, `12 x (512, 512)`."""
    shape, found = plan.tree.shapes[path].shape, plan.readings[path]
    layout = plan.group_of[path].layouts.get(path)
    stack: tuple[int, ...] = ()
    if in_use := plan.leaves[path].layout if path in plan.trained else layout:
        stack, shape = in_use.lengths("s", shape), in_use.layer_shape(shape)
    letters = "not known" if found.doubt else found.layout.letters if found.layout else ""
    return found.role or "", letters, found.source, " x ".join(map(str, (*stack, shape)))


def factor(scale: Any) -> str:
    """One from `lr_scales`, or a list of them."""
    return (
        f"[{', '.join(map(_show, np.ravel(scale).tolist()))}]" if np.ndim(scale) else _show(scale)
    )


def with_details(lines: Sequence[str], details: Sequence[Sequence[str]]) -> list[str]:
    return [x for line, detail in zip(lines, details, strict=True) for x in (line, *detail)]


def rule_name(group: Group) -> str:
    return group.rule.__name__ if group.rule else "frozen"


def group_settings(group: Group) -> str:
    storage = {"sketch": group.sketch, **group.precision.changes(), **group.modifiers.changes()}
    return settings({**group.hypers, **storage})


def wrapper_settings(wrapper: WrapperSpec) -> str:
    own = "".join(f"; {name}: {settings(values)}" for name, values in wrapper.groups.items())
    return f"inside {wrapper.cls.__name__}({settings(wrapper.hypers)}{own})"


def settings(values: Mapping[str, Any]) -> str:
    shown = {name: x for name, x in values.items() if x is not None and x is not False}
    return ", ".join(f"{name}={_show(value)}" for name, value in shown.items())


def _show(value: Any) -> str:
    if spelled := spelling(value):
        return f"{spelled[0]}({', '.join(f'{name}={x!r}' for name, x in spelled[1].items())})"
    if is_schedule(value) and not isinstance(value, BuiltinSchedule):
        return getattr(value, "__name__", type(value).__name__)
    return f"{value:g}" if isinstance(value, float) else str(value)


def wrap(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        100,
        initial_indent="    ",
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )
