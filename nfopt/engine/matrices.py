"""The directions of a rule for whole matrices, shared out over the devices, a few at a time.

Matrices of one shape are stacked, whether they are layers of one parameter or parameters of their
own. Each device works out the directions of its share, and XLA brings them back to the parameters.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from nfopt.arrays import shardings
from nfopt.arrays.counts import increment
from nfopt.arrays.dtypes import maths_dtype
from nfopt.arrays.layouts import Layout
from nfopt.backend.branches import Gate, detach_unless
from nfopt.backend.placement import constrain, count_devices, fetch_after, map_over_devices
from nfopt.engine.leaf import check_result, prepare
from nfopt.engine.placement import Placement
from nfopt.hypers import Hypers, scale_each
from nfopt.plan.group import Group, in_group
from nfopt.plan.layers import Layers
from nfopt.plan.leaves import Leaf, jit_for_twins
from nfopt.plan.plan import Plan
from nfopt.rules.base import Buffers, Result
from nfopt.storage.rows import Rows
from nfopt.wrappers.data import ParamState, StepData

_MOST_AT_ONCE = 2**24  # elements. Larger matrices keep a device busy one by one, in less memory.


class _Member(NamedTuple):
    """How a parameter's matrices lie. A spec is `None` if it is not known."""

    layout: Layout
    param_spec: PartitionSpec | None
    input_spec: PartitionSpec | None  # of the input of `matrix_part`
    buffer_specs: tuple[tuple[str, PartitionSpec], ...]


class _Stack(NamedTuple):
    """A parameter's axes of layers as one, in which each device's matrices lie together.

    Attributes:
        parts, shares: For each axis, into how many parts it is split, and the length of one.
    """

    parts: tuple[int, ...]
    shares: tuple[int, ...]

    @classmethod
    def of(cls, member: _Member, param: Array) -> "_Stack":
        mesh, spec = shardings.spread_over(param), dict(enumerate(member.input_spec or ()))
        axes = member.layout.axes("s")
        parts = [shardings.parts(mesh, spec.get(axis)) if mesh else 1 for axis in axes]
        shares = (param.shape[axis] // n for axis, n in zip(axes, parts, strict=True))
        return cls(tuple(parts), tuple(shares))

    def flatten(self, x: Array) -> Array:
        rank, rest = len(self.parts), x.shape[len(self.parts) :]
        x = x.reshape(*itertools.chain(*zip(self.parts, self.shares, strict=True)), *rest)
        return jnp.moveaxis(x, range(0, 2 * rank, 2), range(rank)).reshape(-1, *rest)

    def unflatten(self, x: Array) -> Array:
        rank, rest = len(self.parts), x.shape[1:]
        x = x.reshape(*self.parts, *self.shares, *rest)
        x = jnp.moveaxis(x, range(rank), range(0, 2 * rank, 2))
        return x.reshape(*map(operator.mul, self.parts, self.shares), *rest)


class _Arguments(NamedTuple):
    """Those of `matrix_part`, and the factor on the rate. Each has a first axis of matrices."""

    x: Array
    buffers: Buffers
    t: Array
    scale: Array


def find_directions(
    plan: Plan, placement: Placement, group: Group, hypers: Hypers, data: StepData
) -> dict[str, Result]:
    """By path, those of the group's parameters that one device should not work on at once."""
    paths = [path for path in group.paths if path in data.grads] if group.has_matrix_rule else []
    if not paths:
        return {}
    devices, members = count_devices(data.params[paths[0]], placement.pmap_axis), {}
    for path in paths:
        layout, size = plan.leaves[path].layout, data.params[path].size
        is_shared = devices > 1 or (layout and layout.axes("s") and size > _MOST_AT_ONCE)
        if layout and layout.is_matrix and size and is_shared:
            members[path] = _member(plan, placement, path, layout, data)
    before = jit_for_twins(functools.partial(_before, hypers, data.gate))
    on_matrices = jit_for_twins(functools.partial(_on_matrices, hypers, placement.pmap_axis))

    found, leaves = {}, {path: plan.leaves[path].on(data.slices.get(path)) for path in members}
    for stacked in _stacks(plan, data.params, members, devices):
        arguments, buffers = {}, {}
        with in_group(group, first := stacked[0]):
            for path in stacked:
                state = fetch_after(data.param_states[path], data.grads[path])
                arrays = data.params[path], state, data.grads[path]
                arguments[path], buffers[path] = before(leaves[path], members[path], *arrays)
            stack = jax.tree.map(lambda *x: jnp.concatenate(x), *arguments.values())
            results, start = on_matrices(plan.leaves[first], members[first], stack), 0
        for path in stacked:
            rows = slice(start, start := start + len(arguments[path].x))
            own = jax.tree.map(operator.itemgetter(rows), results)
            layers, param = plan.leaves[path].layers, data.params[path]
            found[path] = _after(members[path], layers, param, own, buffers[path])
    return found


def _member(plan: Plan, placement: Placement, path: str, layout: Layout, data: StepData) -> _Member:
    state, shape = data.param_states[path], data.params[path].shape
    specs: dict[Any, Any] = {name: spec for (own, name), spec in placement.specs if own == path}
    of_param, exempt = specs.pop(None, None), plan.group_of[path].cls.full_precision
    # The input is made where the buffers are, which ZeRO splits further than the parameter.
    like = (n for n in specs if state[n].shape == shape and n not in exempt)
    return _Member(layout, of_param, specs.get(next(like, None), of_param), tuple(specs.items()))


def _stacks(
    plan: Plan, params: Mapping[str, Array], members: Mapping[str, _Member], devices: int
) -> Iterator[list[str]]:
    """The parameters that are stacked together: as few as give each device an equal share."""
    waiting: dict[Hashable, dict[str, int]] = collections.defaultdict(dict)
    for path, (layout, _, spec, _) in members.items():
        param = params[path]
        count = math.prod(layout.lengths("s", param.shape))
        split = layout.flat_spec(spec or jax.P())
        kind: Any = (
            layout.layer_shape(param.shape),
            maths_dtype(param),
            split,
            count % devices == 0,
        )
        kind += tuple(plan.leaves[path].factors.items())
        waiting[kind][path] = count
        if sum(waiting[kind].values()) % devices == 0:
            yield list(waiting.pop(kind))
    yield from map(list, waiting.values())


def _before(
    hypers: Hypers,
    gate: Gate,
    leaf: Leaf,
    member: _Member,
    param: Array,
    state: ParamState,
    grad: Array,
) -> tuple[_Arguments, Buffers]:
    """The arguments of the rule's `matrix_part`, and its buffers at that point."""
    dtype, t = maths_dtype(param), increment(state["step"])
    state, rows = prepare(leaf, param, state, t, gate), Rows(param.shape, None, gate)
    _, buffers = leaf.store.load(param, state, rows, lambda _, buffers: buffers)
    buffers = leaf.rule_buffers(buffers)
    rule = leaf.group.make_rule(scale_each(hypers, leaf.factors), dtype, leaf.spread(leaf.scale))
    x, done = rule.elementwise_part(detach_unless(gate, grad.astype(dtype)), dict(buffers))
    # Otherwise XLA might move the inputs of that part, and then move its buffers back.
    x = constrain(x, member.input_spec, param)
    rest = leaf.layers.split(x, {name: b for name, b in buffers.items() if name not in done})
    stack = member.layout.lengths("s", param.shape)
    scale = jnp.broadcast_to(1.0 if leaf.scale is None else leaf.scale, stack)
    arguments = _Arguments(*rest, jnp.full(stack, t, dtype), scale)
    return jax.tree.map(_Stack.of(member, param).flatten, arguments), buffers | done


def _on_matrices(
    hypers: Hypers, pmap_axis: Hashable, leaf: Leaf, member: _Member, stack: _Arguments
) -> Result:
    group, layers, hypers = leaf.group, leaf.layers, scale_each(hypers, leaf.factors)
    by_layer = Layout("s" * len(member.layout.axes("s")) + "io", is_matrix=True)

    def flat(spec: PartitionSpec | None, is_like_param: Any = True) -> PartitionSpec | None:
        layout = member.layout if is_like_param else by_layer
        return None if spec is None else layout.flat_spec(spec)

    def on_one(own: _Arguments) -> Result:
        rule = group.make_rule(hypers, own.x.dtype, own.scale if "lr" in hypers else None)
        return check_result(group.cls, rule.matrix_part(own.x, dict(own.buffers), own.t), own[:2])

    known = dict(member.buffer_specs)
    specs = {name: flat(known.get(name), layers.is_like_param(name)) for name in stack.buffers}
    specs = {name: x if stack.buffers[name].ndim == 3 else None for name, x in specs.items()}
    # Both sides of a `cond` would run at every step in a batch.
    batch = 1 if group.cls.has_branches else max(_MOST_AT_ONCE // stack.x[0].size, 1)
    all_specs = _Arguments._make((flat(member.input_spec), specs, None, None))
    return map_over_devices(on_one, stack, all_specs, pmap_axis, batch)


def _after(member: _Member, layers: Layers, param: Array, made: Result, old: Buffers) -> Result:
    """The results of `matrix_part`, with the axes and the shardings of what they replace."""
    specs = dict(member.buffer_specs)
    u, new = jax.tree.map(_Stack.of(member, param).unflatten, made)
    u, new = layers.join(u, new, param.shape)
    new = {name: constrain(x, specs.get(name), old[name]) for name, x in new.items()}
    return constrain(u, member.param_spec, param), old | new
