"""The engine: evaluates schedules, counts steps, casts, and calls each parameter's rule."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from nfopt import hypers
from nfopt.errors import NfoptError, located
from nfopt.hypers import Hypers
from nfopt.plan import Group, Plan, place
from nfopt.rules.base import Buffers, Rule

Entry = dict[str, Any]  # one parameter's state: `step` and its buffers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Run:
    """All that an update reads and writes, by path. Only trained parameters are in it."""

    params: dict[str, jax.Array]
    grads: dict[str, Any]  # without the gradients that are None
    entries: dict[str, Entry]
    shared: dict[str, Any]  # the whole-tree values

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_buffers(self, buffers: Mapping[str, Entry]) -> Self:
        entries = {path: {**entry, **buffers.get(path, {})} for path, entry in self.entries.items()}
        return self.replace(entries=entries)

    def with_shared(self, **values: Any) -> Self:
        return self.replace(shared={**self.shared, **values})


def maths_dtype(array: Any) -> Any:
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def widen(array: jax.Array) -> jax.Array:
    return jnp.asarray(array, maths_dtype(array))


def cast_like(new: jax.Array, old: Any) -> jax.Array:
    """`new` in the type of `old`. A lost weak type would make the caller's jit trace again."""
    if not getattr(old, "weak_type", False):
        return jnp.asarray(new, old.dtype)
    return primitives.convert_element_type_p.bind(
        new, new_dtype=old.dtype, weak_type=True, sharding=None
    )


def group_values(group: Group, itr: Any, changes: Hypers) -> dict[str, Any]:
    """A group's hyperparameters at step `itr`, after its overrides."""
    assert group.rule is not None
    given = {name: changes.get(name, value) for name, value in group.hypers.items()}
    values = hypers.evaluate(group.rule, given, itr)
    return scale_rate(values, changes.get("lr_scale"))


def scale_rate(values: Hypers, factor: Any) -> dict[str, Any]:
    if factor is None:
        return dict(values)
    return {**values, "lr": hypers.cast(values["lr"], float) * hypers.cast(factor, float)}


def init_entry(group: Group, path: str, param: jax.Array) -> Entry:
    """The state of a parameter that has had no update."""
    return {"step": jnp.zeros((), jnp.int32), **_init_buffers(group, path, widen(param))}


def _init_buffers(group: Group, path: str, param: jax.Array) -> Buffers:
    with located(f"{place(group)}, parameter {path!r}"):
        rule = _bind(group, group_values(group, 0, {}), param.dtype)
        buffers = rule._init_at(path, param, group.hypers)
        if not isinstance(buffers, Mapping) or "step" in buffers:
            raise NfoptError(
                f"{type(rule).__name__}.init must return a dict of buffers, none of them named "
                f"'step', got {buffers!r}."
            )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), dict(buffers))


def _bind(group: Group, values: Hypers, dtype: Any) -> Rule:
    assert group.rule is not None
    return group.rule(**{name: hypers.cast(value, dtype) for name, value in values.items()})


def update(plan: Plan, values: Mapping[str, Hypers], run: Run) -> Run:
    """One update of every parameter that has a gradient. `values` is by group name."""
    params, entries = dict(run.params), dict(run.entries)
    for group in plan.active:
        assert group.rule is not None
        # Under a jit of its own, the rule is traced once for each shape, not for each array.
        update_array = jax.jit(
            functools.partial(_update_array, group, values[group.name]), static_argnums=0
        )
        for path in group.paths:
            if path in run.grads:
                label = path if group.rule._reads_path else group.paths[0]
                params[path], entries[path] = update_array(
                    label, params[path], run.grads[path], entries[path], plan.scales.get(path)
                )
    return run.replace(params=params, entries=entries).with_shared(count=run.shared["count"] + 1)


def _update_array(
    group: Group, values: Hypers, path: str, param: Any, grad: Any, entry: Entry, scale: Any
) -> tuple[jax.Array, Entry]:
    wide = widen(param)
    rule = _bind(group, scale_rate(values, scale), wide.dtype)
    stored = _starting_buffers(group, path, wide, entry)
    step = entry["step"] + 1
    buffers = jax.tree.map(lambda x: _to_maths(x, wide.dtype), stored)
    new_param, buffers = rule.update(
        wide, grad.astype(wide.dtype), buffers, step.astype(wide.dtype)
    )

    before, after = jax.tree.map(jnp.shape, ((param, stored), (new_param, dict(buffers))))
    if before != after:
        raise NfoptError(
            f"{place(group)}: {type(rule).__name__} must return the parameter and its buffers in "
            f"the shapes it was given, {before}, but returned {after}."
        )
    buffers = jax.tree.map(cast_like, dict(buffers), stored)
    return cast_like(new_param, param), {**entry, **buffers, "step": step}


def _to_maths(buffer: jax.Array, dtype: Any) -> jax.Array:
    return buffer.astype(dtype) if jnp.issubdtype(buffer.dtype, jnp.floating) else buffer


def _starting_buffers(group: Group, path: str, param: jax.Array, entry: Entry) -> Buffers:
    """The rule's buffers in `entry`.

    `states()` knows no parameter values, so buffers that start from them are made again here, at
    the first update.
    """
    init = functools.partial(_init_buffers, group, path)
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(param)
    stored = {name: entry[name] for name in shapes}
    used = [*traced.jaxpr.outvars, *(var for eqn in traced.eqns for var in eqn.invars)]
    if not any(var is traced.jaxpr.invars[0] for var in used):
        return stored
    first = entry["step"] == 0
    return jax.tree.map(lambda a, b: jnp.where(first, cast_like(a, b), b), init(param), stored)
