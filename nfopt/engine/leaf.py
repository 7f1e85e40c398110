"""One parameter's update, from the stored buffers back to them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nfopt import hypers
from nfopt.arrays.counts import incremented
from nfopt.arrays.dtypes import cast_like, maths_dtype, widen
from nfopt.arrays.sparse import values_of
from nfopt.backend.branches import Gate, both, select, shielded
from nfopt.backend.jaxprs import inlined
from nfopt.backend.scalars import merged_by, reveal
from nfopt.engine.layers import Layers
from nfopt.engine.leaf_state import LeafState, bind
from nfopt.engine.measures import Measures, Update, clipped_units, measured
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers
from nfopt.modifiers.cautious import cautious, cautious_decay
from nfopt.modifiers.hyperball import RADIUS, on_hyperball
from nfopt.plan.parts import Group, in_group
from nfopt.rules.base import Buffers, Result, decayed, descend, traits
from nfopt.storage import hashing, weights as stored_weights
from nfopt.storage.precision import COMPENSATION, Precision
from nfopt.storage.rows import Rows
from nfopt.storage.weights import rounded
from nfopt.wrappers.data import ParamState


class GroupStep(NamedTuple):
    """What all the parameters of a group share in one step."""

    group: Group
    values: Hypers  # the hyperparameters at this step
    gate: Gate
    zero: jax.Array  # an opaque zero: see `backend/scalars.py`
    stats_by: str | None = None  # the `by` of `Stats`, if there is one


class ScaleAndSeed(NamedTuple):
    """What differs between parameters of one shape. It is an argument, so they share one trace."""

    scale: Any  # the factor on the rate, or None
    seed: Any  # for stochastic rounding, or None


class Direction(NamedTuple):
    """Takes the place of a gradient if the rule has done its work already: see `dealing`."""

    u: jax.Array
    buffers: Buffers
    grad: jax.Array | None  # only if a modifier needs it


def update(
    step: GroupStep, path: str, param: Any, state: ParamState, grad: Any, own: ScaleAndSeed
) -> tuple[tuple[jax.Array, Measures], ParamState]:
    """Updates one parameter, and returns it and its measures with its new state."""
    group, gate, dtype = step.group, step.gate, maths_dtype(param)
    count = incremented(state["step"], 1 - step.zero)  # With a plain 1, a CPU repeats this sum.
    leaf, modifiers = LeafState(group, path, param), group.modifiers
    done, grad = (grad, grad.grad) if isinstance(grad, Direction) else (None, grad)
    state = leaf.started(state, both(gate, count == 1))
    layers, layout = leaf.layers if done is None else Layers(None), leaf.layout
    by_layer = own.scale, state[RADIUS] if modifiers.hyperball else None
    numbers = [layers.numbers(x, layout, param.shape) for x in by_layer]
    values, numbers = shielded(gate, (step.values, numbers))
    store = leaf.store(bind(group, values, dtype), COMPENSATION in state)

    # Load the rows that the gradient touches, which for a dense one are all.
    rows = Rows.touched_by(grad, param, gate)
    loaded = store.load(state, rows, count)
    bits = functools.partial(_bits, count, reveal(own.seed, step.zero), rows)
    old, t = widen(rows.take(param)), count.astype(dtype)
    grad = None if grad is None else values_of(grad).astype(dtype)

    def one_layer(weights: Any, g: Any, buffers: Buffers, scale: Any, radius: Any) -> Any:
        """The rule's direction, the modifiers, and then the decay and the rate."""
        rule, ours = bind(group, hypers.scale_rate(values, scale), dtype), traits(group.rule)
        shapes, axes = jax.tree.map(jnp.shape, (weights, buffers)), layers.axes(layout, weights)
        counts = clipped_units(rule, weights, g) if step.stats_by and group.clips_units else {}
        if not ours.has_direction(rule):
            after, new = _checked(group, rule.update(weights, g, buffers, t), shapes)
            return Update(after, g if group.has_group_rule else after - weights, counts, None), new
        if done is None:
            u, new = _checked(group, rule.direction(weights, g, dict(buffers), t), shapes)
        else:
            u, new = shielded(gate, done.u), done.buffers
        u = cautious(u, g, axes) if modifiers.cautious else u
        if modifiers.hyperball:
            after, change, radius = on_hyperball(weights, u, rule.lr, radius, axes)
            return Update(after, change, counts, radius), new
        shrinkage = ours.shrinkage(rule, buffers, t)
        if modifiers.cautious_decay and shrinkage is not None:
            shrinkage = cautious_decay(shrinkage, u, weights)
        taken = decayed(rule.lr * u, weights, shrinkage) if step.stats_by else None
        return Update(descend(weights, u, rule.lr, shrinkage), taken, counts, None), new

    @inlined  # The store may call it again, and the rule is still traced once.
    def compute(loaded: Buffers) -> tuple[Update, Buffers]:
        weights, g, buffers = shielded(gate, (old, grad, in_dtype(loaded, dtype)))
        rest = buffers.pop(COMPENSATION, None)
        weights = weights if rest is None else weights + rest
        (weights, g), buffers = layers.split((weights, g), buffers)
        made, new = layers.each(one_layer)(weights, g, buffers, *numbers)
        (weights, change), new = layers.join(made[:2], new, old.shape)
        weights, kept = rounded(group.precision, weights, param, rest is not None, bits)
        if layout and np.ndim(own.scale):  # A layer whose factor is 0 keeps its every bit.
            before = (old.astype(weights.dtype), dict.fromkeys(kept, rest))
            weights, kept = select(layout.spread(own.scale) != 0, (weights, kept), before)
        return Update(weights, change, *made[2:]), jax.tree.map(cast_like, new | kept, loaded)

    made, buffers = compute(loaded)

    # Store them.
    made, changed = store.save(made, buffers, bits, compute)
    kept = {"step": count}
    if modifiers.hyperball:
        kept[RADIUS] = made.radius.reshape(state[RADIUS].shape)
    changed |= select(gate, kept, {name: state[name] for name in kept})

    def stored(weights: jax.Array) -> jax.Array:
        return cast_like(rows.put(param, merged_by(state["step"], weights)), param)

    found = {}
    if step.stats_by:
        stack = group.layouts.get(path) if step.stats_by == "path" else None
        found = measured(made, compute, loaded, stored, rows, count, stack)
    return (stored(made.weights), found), state | changed


@jax.jit(static_argnums=0)
def read_weights(precision: Precision, param: Any, state: ParamState, _: None, own: Any) -> Any:
    """See `StepContext`. It has the arguments and results that `group.for_path` expects."""
    return stored_weights.read(precision, param, state), state


def eval_weights(group: Group, path: str, param: Any, state: ParamState, _: None, own: Any) -> Any:
    """The weights plus the rule's `eval_offset`. Its arguments and results are `read_weights`'."""
    leaf, name = LeafState(group, path, param), traits(group.rule).eval_offset
    offset = leaf.store(leaf.rule, COMPENSATION in state).formats[name].decode(state)
    return cast_like(stored_weights.read(group.precision, param, state) + offset, param), state


@jax.jit(static_argnums=0)
def write_weights(
    precision: Precision, param: Any, state: ParamState, given: ParamState, own: ScaleAndSeed
) -> tuple[jax.Array, ParamState]:
    """See `StepContext`. `given` has the `weights`, and whether they are `due`."""

    def bits(name: str, shape: tuple[int, ...]) -> jax.Array:
        rows, name = Rows(param.shape, None), f"rewrite {name}"  # not the bits of the update
        return _bits(state["step"], reveal(own.seed, 0), rows, name, shape)

    new = stored_weights.write(precision, given["weights"], param, state, bits)
    param, rest = select(given["due"], new, (param, {name: state[name] for name in new[1]}))
    return param, state | rest


def _checked(group: Group, result: Any, shapes: Any) -> Result:
    """What a rule has returned, if it has those shapes."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    result = (result[0], dict(result[1])) if is_pair and isinstance(result[1], Mapping) else result
    if (found := jax.tree.map(jnp.shape, result)) != shapes:
        with in_group(group):
            raise NfoptError(
                f"{getattr(group.rule, '__name__', '')} must return the parameter, or its "
                f"direction, and its buffers in the shapes it was given, {shapes}, but returned "
                f"{found}."
            )
    return result


def _bits(count: jax.Array, seed: Any, rows: Rows, name: str, shape: Any) -> jax.Array:
    return hashing.random_bits(hashing.mix(count.astype(jnp.uint32), seed), name, rows, shape)


def in_dtype(buffers: Buffers, dtype: Any) -> Buffers:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, buffers
    )
