"""One parameter's update, from the stored arrays back to them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nfopt.arrays.counts import increment
from nfopt.arrays.dtypes import cast_like, maths_dtype
from nfopt.arrays.sparse import Grad, values_of
from nfopt.backend.branches import Gate, both, select
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers, cast
from nfopt.jaxprs.slicing import on_slices
from nfopt.modifiers.cautious import cautious, cautious_decay
from nfopt.modifiers.hyperball import RADIUS, on_hyperball
from nfopt.modifiers.projection import projected
from nfopt.modifiers.settings import DECAY_RATE
from nfopt.plan.leaves import Leaf
from nfopt.rules.base import Buffers, Result, descend
from nfopt.storage.rows import Rows
from nfopt.storage.store import Step, Update
from nfopt.wrappers.data import ParamState, Updated


def update(
    leaf: Leaf,
    hypers: Hypers,
    param: Array,
    state: ParamState,
    grad: Grad,
    gate: Gate,
    direction: Result | None = None,
) -> Updated:
    """The new parameter and state, and the update that made them.

    `direction` is the rule's result, if the devices have worked that out together: see `matrices`.
    """
    t, rows = increment(state["step"]), Rows.touched_by(grad, param, gate, leaf.slices)
    state = prepare(leaf, param, state, t, gate)
    weights, buffers = leaf.store.load(param, state, rows, functools.partial(_bound, leaf, hypers))
    take_step = functools.partial(_take_step, leaf, hypers, t, direction)
    if leaf.group.modifiers.project is not None:
        take_step = functools.partial(_project, leaf, rows.take(param), take_step)
    inputs = weights, values_of(grad), buffers
    made = Update(rows, t, take_step, *inputs, take_step(*inputs))
    return *leaf.store.save(param, state, leaf.seed, made), made


def prepare(leaf: Leaf, param: Array, state: ParamState, t: Array, gate: Gate) -> ParamState:
    """Starts the buffers that depend on the weights, and cleans sketches, if due at update `t`."""
    if leaf.starts_from_weights:  # `states()` did not know their values.
        fresh = leaf.init(param)
        state = state | select(both(gate, t == 1), fresh, {name: state[name] for name in fresh})
    return leaf.store.clean(state, t, gate)


def _take_step(
    leaf: Leaf,
    hypers: Hypers,
    count: Array,
    direction: Result | None,
    weights: Array,
    grad: Array,
    buffers: Buffers,
) -> Step:
    """The rule's direction, the modifiers, and then the decay and the rate."""
    modifiers, dtype = leaf.group.modifiers, weights.dtype
    radius, buffers = buffers.get(RADIUS), leaf.rule_buffers(buffers)
    rule = leaf.group.make_rule(hypers, dtype, leaf.spread(leaf.scale))
    grad, t = grad.astype(dtype), count.astype(dtype)
    mask = leaf.spread(leaf.scale) != 0 if np.ndim(leaf.scale) else None
    if not rule.has_direction():
        after, new = _call_rule("update", leaf, hypers, weights, grad, buffers, t)
        change = grad if leaf.group.has_group_rule else after - weights
        return Step(after, new, -1, change, layer_mask=mask)

    u, new = direction or _call_rule("direction", leaf, hypers, weights, grad, buffers, t)
    axes = leaf.layout.axes("io") if leaf.layout else tuple(range(weights.ndim))
    if modifiers.cautious:
        u = cautious(u, grad, axes)
    if modifiers.hyperball and radius is not None:
        after, move, decay, found = on_hyperball(weights, u, rule.lr, leaf.spread(radius), axes)
        return Step(after, new | {RADIUS: found.reshape(radius.shape)}, 1, move, decay, mask)
    is_by_rate = modifiers.weight_decay_rate is not None
    decay = cast(hypers[DECAY_RATE], dtype) if is_by_rate else rule.decay_share(buffers, t)
    if modifiers.cautious_decay and decay is not None:
        decay = cautious_decay(decay, u, weights)
    return Step(descend(weights, u, rule.lr, decay), new, rule.lr, u, decay, mask)


def _project(
    leaf: Leaf, param: Array, take_step: Callable[..., Step], weights: Array, *rest: Any
) -> Step:
    """The step, with the projection as a part of its move."""
    step = take_step(weights, *rest)
    after = project(leaf, step.weights, param)
    move = step.rate * step.direction + (step.weights - after)
    return step._replace(weights=after, rate=1, direction=move)


def project(leaf: Leaf, weights: Array, param: Array) -> Array:
    """The weights in the set of its group's `project`, if any. `param` is the stored parameter."""
    given = leaf.group.modifiers.project
    function = functools.partial(projected, given, layout=leaf.layout)
    if leaf.slices and callable(given):
        part = leaf.slices.param
        return on_slices(function, (weights, param), (part, part), part)
    return weights if given is None else function(weights, param)


def _call_rule(
    method: str, leaf: Leaf, hypers: Hypers, weights: Array, grad: Array, buffers: Buffers, t: Array
) -> Result:
    """The rule's `direction` or `update`, for each layer."""

    def for_one_layer(arrays: tuple[Array, Array], buffers: Buffers, scale: Any) -> Result:
        rule = leaf.group.make_rule(hypers, weights.dtype, scale)
        result = getattr(rule, method)(*arrays, dict(buffers), t)
        return check_result(type(rule), result, (arrays[0], buffers))

    scale, layout = leaf.spread(leaf.scale), leaf.layers.layout
    if layout and scale is not None:
        scale = jnp.broadcast_to(leaf.scale, layout.lengths("s", weights.shape))
    call = functools.partial(leaf.layers.map, for_one_layer)
    if leaf.slices is None or leaf.takes_apart(leaf.slices.param.axis):
        return call((weights, grad), buffers, scale)
    part, own = leaf.slices.param, {name: leaf.slices.state[name] for name in buffers}
    arrays, slices = ((weights, grad), buffers), ((part, part), own)
    return on_slices(lambda *x: call(*x, scale), arrays, slices, (part, own))


def check_result(rule: type, result: Any, given: Result) -> Result:
    """What a rule has returned, if that has the shapes that it was given."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    result = (result[0], dict(result[1])) if is_pair and isinstance(result[1], Mapping) else result
    if (found := jax.tree.map(jnp.shape, result)) != (shapes := jax.tree.map(jnp.shape, given)):
        raise NfoptError(
            f"{rule.__name__} must return the parameter, or its direction, and its buffers in the "
            f"shapes it was given, {shapes}, but returned {found}."
        )
    return result[0], jax.tree.map(cast_like, result[1], given[1])


def _bound(leaf: Leaf, hypers: Hypers, weights: Array, buffers: Buffers) -> Buffers:
    """The rule's `bound`, for each layer."""
    rule = leaf.group.make_rule(hypers, maths_dtype(weights))
    own = leaf.rule_buffers(buffers)
    return buffers | leaf.layers.map(lambda _, x: (None, rule.bound(x)), weights, own)[1]
