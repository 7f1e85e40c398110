"""The engine's work on one array: it counts steps, casts, and joins the rule to its storage."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt import hypers
from nfopt.arrays.counts import incremented, would_wrap
from nfopt.arrays.dtypes import cast_like, maths_dtype, widen
from nfopt.arrays.jaxprs import reads_input
from nfopt.arrays.sparse import values_of
from nfopt.backend.branches import Gate, both, select, shielded
from nfopt.backend.scalars import merged_by, reveal
from nfopt.errors import NfoptError, located
from nfopt.hypers import Hypers
from nfopt.plan.parts import Group, in_group
from nfopt.rules.base import Buffers, Rule
from nfopt.storage import hashing, weights
from nfopt.storage.precision import COMPENSATION, SCALE
from nfopt.storage.rows import Rows
from nfopt.storage.store import ERROR, EXACT, SketchStore, Store
from nfopt.wrappers.base import Change
from nfopt.wrappers.run import Entry


def checked_itr(itr: Any) -> Any:
    if itr is not None and not hypers.is_number(itr):
        axis = " It seems to carry a device axis." if jnp.ndim(itr) == 1 else ""
        raise NfoptError(f"itr must be one number, the step count from 0, got {itr!r}.{axis}")
    if would_wrap(itr):
        raise NfoptError(f"itr is {itr}, which JAX's integers cannot hold. Pass float(itr).")
    return itr


def group_values(group: Group, itr: Any, changes: Hypers) -> dict[str, Any]:
    """A group's hyperparameters at step `itr`, after its overrides."""
    assert group.rule is not None
    given = {name: changes.get(name, value) for name, value in group.hypers.items()}
    values = hypers.evaluate(group.rule, given, checked_itr(itr))
    return scale_rate(values, changes.get("lr_scale"))


def scale_rate(values: Hypers, factor: Any) -> dict[str, Any]:
    if factor is None:
        return dict(values)
    return {**values, "lr": hypers.cast(values["lr"], float) * hypers.cast(factor, float)}


def init(group: Group, path: str, param: jax.Array) -> Entry:
    """The state of a parameter that has had no update."""
    with in_group(group, path):
        buffers = _init_buffers(group, path, widen(param))
        if group.precision.compensates(param):
            buffers[COMPENSATION] = jnp.zeros_like(widen(param))
        stored = _store(group, _first_rule(group, param), path, param, buffers).init(buffers)
    return {"step": jnp.zeros((), jnp.int32), **stored}


def update(
    group: Group,
    values: Hypers,
    zero: jax.Array,
    gate: Gate,
    path: str,
    param: Any,
    grad: Any,
    entry: Entry,
    scale: Any,
    seed: Any,
) -> tuple[jax.Array, Entry]:
    """The new parameter and state. `scale` multiplies the rate, and `seed` is for rounding."""
    # With a plain 1, XLA would copy the old count and repeat the sum for each of its readers.
    dtype, step = maths_dtype(param), incremented(entry["step"], 1 - zero)
    rule = _bind(group, shielded(gate, scale_rate(values, scale)), dtype)
    shapes, reads_param = _trace_init(group, path, param)
    if COMPENSATION in entry:
        shapes[COMPENSATION] = jax.ShapeDtypeStruct(param.shape, dtype)
    if reads_param:
        # `states()` knows no parameter values, so such buffers are made again at the first update.
        fresh = init(group, path, param)
        held = {name: entry[name] for name in fresh}
        entry = {**entry, **select(both(gate, step == 1), fresh, held)}

    rows = Rows.touched_by(grad, param, gate)
    old = widen(rows.take(param))
    bits = functools.partial(_bits, step, seed, zero, rows)

    def apply(held: Buffers) -> tuple[jax.Array, Buffers]:
        buffers = jax.tree.map(lambda x: _to_maths(x, dtype), held)
        exact, g, buffers = shielded(gate, (old, values_of(grad).astype(dtype), buffers))
        rest = buffers.pop(COMPENSATION, None)
        exact = exact if rest is None else exact + rest
        before = jax.tree.map(jnp.shape, (exact, buffers))
        new, buffers = rule.update(exact, g, buffers, step.astype(dtype))
        if (after := jax.tree.map(jnp.shape, (new, dict(buffers)))) != before:
            with in_group(group):
                raise NfoptError(
                    f"{type(rule).__name__} must return the parameter and its buffers in the "
                    f"shapes it was given, {before}, but returned {after}."
                )
        new, rest = weights.rounded(group.precision, new, param.dtype, rest is not None, bits)
        buffers = {**buffers, **rest}
        return new, jax.tree.map(cast_like, buffers, held)

    new, changed = _store(group, rule, path, param, shapes).update(entry, rows, step, bits, apply)
    changed["step"] = select(gate, step, entry["step"])
    return cast_like(rows.put(param, merged_by(entry["step"], new)), param), {**entry, **changed}


def rewrite(
    group: Group, change: Change, param: Any, _: None, entry: Entry, scale: Any, seed: Any
) -> tuple[jax.Array, Entry]:
    """The parameter and state after a wrapper's `change`, rounded as an update is."""
    due, new, buffers = change(group.name, weights.read(group.precision, param, entry), entry)
    if due is False:
        return param, {**entry, **buffers}

    def bits(name: str, shape: tuple[int, ...]) -> jax.Array:
        """Other bits than those of the update before it."""
        return _bits(entry["step"], seed, 0, Rows(param.shape, None), f"rewrite {name}", shape)

    new, rest = weights.write(group.precision, new, param, entry, bits)
    param, rest = select(due, (new, rest), (param, {name: entry[name] for name in rest}))
    return param, {**entry, **buffers, **rest}


def _bits(step: jax.Array, seed: Any, zero: Any, rows: Rows, name: str, shape: Any) -> jax.Array:
    key = hashing.mix(step.astype(jnp.uint32), reveal(seed, zero))
    return hashing.random_bits(key, name, rows, shape)


def _to_maths(buffer: jax.Array, dtype: Any) -> jax.Array:
    return buffer.astype(dtype) if jnp.issubdtype(buffer.dtype, jnp.floating) else buffer


def _bind(group: Group, values: Hypers, dtype: Any) -> Rule:
    assert group.rule is not None
    return group.rule(**{name: hypers.cast(value, dtype) for name, value in values.items()})


def _first_rule(group: Group, param: jax.Array) -> Rule:
    return _bind(group, group_values(group, 0, {}), maths_dtype(param))


def _init_buffers(group: Group, path: str, param: jax.Array) -> Buffers:
    rule = _first_rule(group, param)
    buffers = rule._init_at(path, param, group.hypers)
    if not isinstance(buffers, Mapping):
        raise NfoptError(
            f"{type(rule).__name__}.init must return a dict of buffers, got {buffers!r}."
        )
    derived = {f"{name}{end}" for name in (*buffers, COMPENSATION) for end in (SCALE, EXACT, ERROR)}
    for name in buffers.keys() & {"step", COMPENSATION, *derived}:
        raise NfoptError(
            f"{type(rule).__name__}.init returns a buffer named {name!r}, which nfopt keeps for "
            "its own use. Rename it."
        )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), dict(buffers))


def _trace_init(group: Group, path: str, param: jax.Array) -> tuple[dict[str, Any], bool]:
    """The shapes of the rule's buffers, and whether they start from the parameter's values."""
    make = functools.partial(_init_buffers, group, path)
    traced, shapes = jax.make_jaxpr(make, return_shape=True)(widen(param))
    return shapes, any(reads_input(traced.jaxpr))


def _store(group: Group, rule: Rule, path: str, param: jax.Array, buffers: Buffers) -> Store:
    if group.sketch is None:
        return Store(group.precision.formats(buffers, rule.non_negative, rule.full_precision))
    with located("sketch", "sketch"):
        if param.ndim == 0:
            raise NfoptError("A scalar has no rows. Sketch a group of tables only.")
        if _trace_init(group, path, param)[1]:
            raise NfoptError("Buffers that start from the parameter's values cannot be sketched.")
        first_row = _init_buffers(group, path, jnp.zeros((1, *param.shape[1:]), maths_dtype(param)))
        plain = {n: x for n, x in buffers.items() if n not in group.sketch.names(first_row)}
        if not plain and "state_dtype" in group.precision.changes():
            raise NfoptError("A sketch is float32. Set state_dtype: float32 in this group.")
        formats = group.precision.formats(plain, rule.non_negative, rule.full_precision)
        return SketchStore(formats, group.sketch, first_row, rule.non_negative, rule.bound)
