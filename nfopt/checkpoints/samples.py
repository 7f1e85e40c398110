"""The values of functions that a record cannot spell: schedules, and optax's transformations."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.hypers import Hypers, declared, is_schedule
from nfopt.plan.group import Group
from nfopt.plan.plan import Plan
from nfopt.schedules import BuiltinSchedule

STEPS = [0]  # Each is a sixth more than the one before. Stored samples depend on this list.
while (_next := STEPS[-1] + max(1, STEPS[-1] // 6)) < 2**31 - 2:
    STEPS.append(_next)

_SCALES = (0, 1e-7, 1e-2, 1e3)  # of gradients, at which decay, eps, the rate and clipping show


def of_schedules(cls: type, values: Hypers) -> dict[str, list[float]]:
    """By name, those of a rule's or wrapper's schedules that nfopt did not write, at `STEPS`."""
    return {
        name: _at_steps(x)
        for name, x in values.items()
        if is_schedule(x) and declared(cls)[name].varies(x) and not isinstance(x, BuiltinSchedule)
    }


def of_transformation(plan: Plan, group: Group) -> dict[str, list[float]]:
    """If a group has a function of the user's for its rule or among its settings, what it does.

    That is two updates from each of `STEPS` on, for a model of the same paths and ranks that has
    two elements along each axis. One that needs the real shapes has no samples.
    """
    rule: Any = group.rule
    functions = [
        k for k, x in group.hypers.items() if is_schedule(x) and not declared(rule)[k].varies(x)
    ]
    if not group.has_group_rule or (rule.config_name and not functions):
        return {}
    random, keys = np.random.RandomState(0), plan.model.keys  # whose numbers NumPy never changes
    shapes = {path: [min(n, 2) for n in plan.trained[path].shape] for path in sorted(group.paths)}
    params = {path: jnp.float32(random.uniform(0.5, 2, shape)) for path, shape in shapes.items()}

    def distance(count: jax.Array, scale: jax.Array) -> jax.Array:
        transformation = rule(**group.values(count, {}))

        def update(state: Any, share: jax.Array) -> tuple[Any, Any]:
            grads = {path: x * scale * share for path, x in params.items()}
            moves, state = transformation.update_all(params, grads, state, keys)
            return state, sum(jnp.vdot(moves[path], x) for path, x in params.items())

        state = jax.tree.map(
            lambda x: jnp.full_like(x, count) if jnp.issubdtype(x.dtype, jnp.signedinteger) else x,
            transformation.init_all(params, keys, ()),
        )
        return jax.lax.scan(update, state, jnp.float32([1, 0.25]))[1].sum()

    with contextlib.suppress(Exception), jax.default_matmul_precision("highest"):
        rows = _at_steps(lambda n: jax.lax.map(lambda x: distance(n, x), jnp.float32(_SCALES)))
        names = (f"its update for gradients of {scale:g}" for scale in _SCALES)
        return dict(zip(names, np.transpose(rows).tolist(), strict=True))
    return {}


def first_change(old: list[float], new: list[float]) -> str | None:
    """In words. Another device may round otherwise, and that is no change."""
    before, after = (np.reshape(x, (len(STEPS), -1)).sum(1) for x in (old, new))
    size = np.minimum(np.abs(before), np.abs(1 - before))  # A decay acts by its distance from 1.
    for at in np.flatnonzero(np.abs(after - before) > 1e-3 * size + 1e-6 * np.abs(before).max()):
        return f"at step {STEPS[at]} was {before[at]:.6g} and is now {after[at]:.6g}"
    return None


def _at_steps(function: Callable[[jax.Array], Any]) -> list[Any]:
    values = jax.lax.map(lambda step: function(step), np.array(STEPS, np.int32))
    return np.nan_to_num(np.asarray(values, np.float32)).tolist()
