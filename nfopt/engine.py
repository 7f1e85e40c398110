"""The engine: evaluates schedules, counts steps, casts, and calls each parameter's rule."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from nfopt import hypers
from nfopt.dtypes import cast_like, maths_dtype, widen
from nfopt.errors import NfoptError, located
from nfopt.hypers import Hypers
from nfopt.plan import Group, Plan, place
from nfopt.registry import require_rowwise
from nfopt.rules.base import Buffers, Rule
from nfopt.sparse import coalesce, is_sparse, values_of
from nfopt.storage.rows import Rows
from nfopt.storage.store import SketchStore, Store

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
    with _at(group, path):
        buffers = _init_buffers(group, path, widen(param))
        stored = _store(group, _first_rule(group, param), path, param, buffers).init(buffers)
    return {"step": jnp.zeros((), jnp.int32), **stored}


def _at(group: Group, path: str) -> AbstractContextManager[None]:
    return located(f"{place(group)}, parameter {path!r}")


def _first_rule(group: Group, param: jax.Array) -> Rule:
    return _bind(group, group_values(group, 0, {}), maths_dtype(param))


def _init_buffers(group: Group, path: str, param: jax.Array) -> Buffers:
    rule = _first_rule(group, param)
    buffers = rule._init_at(path, param, group.hypers)
    if not isinstance(buffers, Mapping) or "step" in buffers:
        raise NfoptError(
            f"{type(rule).__name__}.init must return a dict of buffers, none of them named "
            f"'step', got {buffers!r}."
        )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), dict(buffers))


def _trace_init(group: Group, path: str, param: jax.Array) -> tuple[list[str], bool]:
    """The names of the rule's buffers, and whether they start from the parameter's values."""
    init = functools.partial(_init_buffers, group, path)
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(widen(param))
    used = [*traced.jaxpr.outvars, *(var for eqn in traced.eqns for var in eqn.invars)]
    return list(shapes), any(var is traced.jaxpr.invars[0] for var in used)


def _store(group: Group, rule: Rule, path: str, param: jax.Array, names: Collection[str]) -> Store:
    if group.sketch is None:
        return Store(names)
    with located("sketch"):
        if param.ndim == 0:
            raise NfoptError("A scalar has no rows. Sketch a group of tables only.")
        if _trace_init(group, path, param)[1]:
            raise NfoptError("Buffers that start from the parameter's values cannot be sketched.")
        first_row = _init_buffers(group, path, jnp.zeros((1, *param.shape[1:]), maths_dtype(param)))
        return SketchStore(group.sketch, first_row, rule.non_negative, rule.bound)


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
                if is_sparse(run.grads[path]):
                    with _at(group, path):
                        require_rowwise(group.rule, "take a SparseGrad")
                label = path if group.rule._reads_path else group.paths[0]
                params[path], entries[path] = update_array(
                    label, params[path], run.grads[path], entries[path], plan.scales.get(path)
                )
    return run.replace(params=params, entries=entries).with_shared(count=run.shared["count"] + 1)


def _update_array(
    group: Group, values: Hypers, path: str, param: Any, grad: Any, entry: Entry, scale: Any
) -> tuple[jax.Array, Entry]:
    dtype = maths_dtype(param)
    rule = _bind(group, scale_rate(values, scale), dtype)
    step = entry["step"] + 1
    names, reads_param = _trace_init(group, path, param)
    if reads_param:
        # `states()` knows no parameter values, so such buffers are made again at the first update.
        fresh = _init_buffers(group, path, widen(param))
        held = {name: entry[name] for name in names}
        start = jax.tree.map(lambda a, b: jnp.where(step == 1, cast_like(a, b), b), fresh, held)
        entry = {**entry, **start}

    rows = Rows.touched_by(grad, param)
    old = widen(rows.take(param))

    def apply(buffers: Buffers) -> tuple[jax.Array, Buffers]:
        wide = jax.tree.map(lambda x: _to_maths(x, dtype), buffers)
        new, wide = rule.update(old, values_of(grad).astype(dtype), wide, step.astype(dtype))
        before, after = jax.tree.map(jnp.shape, ((old, buffers), (new, dict(wide))))
        if before != after:
            raise NfoptError(
                f"{place(group)}: {type(rule).__name__} must return the parameter and its buffers "
                f"in the shapes it was given, {before}, but returned {after}."
            )
        return new, jax.tree.map(cast_like, dict(wide), buffers)

    new, changed = _store(group, rule, path, param, names).update(entry, rows, step, apply)
    return cast_like(rows.put(param, new), param), {**entry, **changed, "step": step}


def _to_maths(buffer: jax.Array, dtype: Any) -> jax.Array:
    return buffer.astype(dtype) if jnp.issubdtype(buffer.dtype, jnp.floating) else buffer


def coalesced(grads: Mapping[str, Any], params: Mapping[str, jax.Array]) -> dict[str, Any]:
    """The gradients, with the repeated ids of each sparse one summed."""
    return {p: coalesce(g, len(params[p])) if is_sparse(g) else g for p, g in grads.items()}
