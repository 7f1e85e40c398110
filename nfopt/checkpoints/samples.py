"""The values of functions that a record cannot spell: schedules, and optax's transformations."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.hypers import Hypers, declared, is_schedule
from nfopt.modifiers.settings import SHARE
from nfopt.plan.group import Group
from nfopt.plan.plan import Plan
from nfopt.schedules import BuiltinSchedule

STEPS = [0]  # Each is a sixth more than the one before. Stored samples depend on this list.
while (_next := STEPS[-1] + max(1, STEPS[-1] // 6)) < 2**31 - 2:
    STEPS.append(_next)

_SCALES = (0, 1e-7, 1e-2, 1, 1e3)  # of the gradients' norm, at which decay, eps and clipping show
_UPDATES = 12  # in a row, with gradients that differ in size and sign, so that averages show
_BETWEEN = 64  # the steps from one of `STEPS` to the next over which a schedule is averaged
_HUGE = 1e30  # Infinity is stored as the largest float32.


def of_schedules(cls: type, values: Hypers) -> dict[str, list[float]]:
    """By name, those of a rule's or wrapper's schedules that nfopt did not write.

    Each has its values at `STEPS`, and then its means between them, where a boundary shows.
    """
    return {
        name: _of_schedule(x)
        for name, x in values.items()
        if is_schedule(x) and not isinstance(x, BuiltinSchedule)
        if declared(cls).get(name, SHARE).varies(x)
    }


def of_transformation(plan: Plan, group: Group) -> dict[str, list[float]]:
    """If a group has a function of the user's for its rule or among its settings, what it does.

    That is a few updates from each of `STEPS` on, for a model of the same paths and ranks that has
    two elements along each axis. One that needs the real shapes has no samples.
    """
    rule: Any = group.rule
    functions = [
        k for k, x in group.hypers.items() if is_schedule(x) and not declared(rule)[k].varies(x)
    ]
    if not group.has_group_rule or (rule.config_name and not functions):
        return {}
    random, keys = np.random.RandomState(0), plan.tree.keys  # whose numbers NumPy never changes
    shapes = {path: [min(n, 2) for n in plan.trained[path].shape] for path in sorted(group.paths)}
    params = {path: jnp.float32(random.uniform(0.5, 2, shape)) for path, shape in shapes.items()}

    noise = {path: random.normal(1, 1.5, (_UPDATES, *shape)) for path, shape in shapes.items()}
    sizes = np.exp(random.normal(0, 1.5, _UPDATES)) / np.sqrt(
        sum(x[0].size for x in noise.values())
    )
    gradients = {path: jnp.asarray((x.T * sizes).T, jnp.float32) for path, x in noise.items()}

    def distance(count: jax.Array, scale: jax.Array) -> jax.Array:
        transformation = rule(**group.values(count, {}))

        def update(state: Any, unscaled: dict[str, jax.Array]) -> tuple[Any, Any]:
            grads = {path: x * scale for path, x in unscaled.items()}
            moves, state = transformation.update_all(params, grads, state, keys)
            return state, sum(jnp.vdot(moves[path], x) for path, x in params.items())

        state = jax.tree.map(
            lambda x: jnp.full_like(x, count) if jnp.issubdtype(x.dtype, jnp.signedinteger) else x,
            transformation.init_all(params, keys, ()),
        )
        return jax.lax.scan(update, state, gradients)[1].sum()

    with contextlib.suppress(Exception), jax.default_matmul_precision("highest"):
        rows = _at(STEPS, lambda n: jax.lax.map(lambda x: distance(n, x), jnp.float32(_SCALES)))
        names = (f"its update for gradients of {scale:g}" for scale in _SCALES)
        return dict(zip(names, np.transpose(rows).tolist(), strict=True))
    return {}


def of_projection(plan: Plan, group: Group) -> dict[str, list[float]]:
    """If its `project` is a function, the mean sizes that it gives arrays of many scales.

    They have two elements along each axis. A function that needs the real shapes has no samples.
    """
    if not callable(project := group.modifiers.project):
        return {}
    shape = [min(n, 2) for n in plan.trained[min(group.paths)].shape]
    weights = jnp.float32(np.random.RandomState(0).normal(size=shape))

    def size(index: jax.Array) -> jax.Array:
        return jnp.mean(jnp.abs(project(weights * (-1.2) ** (index - len(STEPS) // 2))))

    with contextlib.suppress(Exception):
        return {"project": _at(np.arange(len(STEPS)), size).tolist()}
    return {}


def first_change(old: list[float], new: list[float]) -> str | None:
    """In words. Another device may round otherwise, and that is no change."""
    before, after = np.array(old), np.array(new)
    size = np.minimum(np.abs(before), np.abs(1 - before))  # A decay acts by its distance from 1.
    # Rounding goes by the values so far: those past a run's end, or at a pole, may be huge.
    finite = np.where(np.abs(before) < _HUGE, np.abs(before), 0).reshape(-1, len(STEPS))
    noise = 1e-6 * np.maximum.accumulate(finite, axis=1).ravel()
    for at in np.flatnonzero(np.abs(after - before) > 1e-3 * size + noise):
        when = f"at step {STEPS[at]}" if at < len(STEPS) else f"after step {STEPS[at % len(STEPS)]}"
        return f"{when} was {before[at]:.6g} and is now {after[at]:.6g}"
    return None


def _of_schedule(schedule: Callable[[jax.Array], Any]) -> list[float]:
    steps = np.linspace(STEPS, [*STEPS[1:], STEPS[-1]], _BETWEEN, endpoint=False, dtype=np.int64)
    values = _at(steps.ravel(), lambda step: jnp.sum(schedule(step))).reshape(steps.shape)
    return [*values[0].tolist(), *values.mean(0).tolist()]


def _at(steps: Any, function: Callable[[jax.Array], Any]) -> np.ndarray:
    """Past the end of a run, a schedule may well be NaN."""
    with jax.debug_nans(False), jax.debug_infs(False):
        values = jax.lax.map(lambda step: function(step), np.array(steps, np.int32))
    return np.nan_to_num(np.asarray(values, np.float32)).astype(np.float64)
