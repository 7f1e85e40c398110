"""Making new states in place, so that a sharded buffer is never whole on one device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from nfopt.arrays import offload, shardings
from nfopt.arrays.shardings import Axes
from nfopt.arrays.trees import RESERVED, PyTree
from nfopt.backend.placement import shard_like
from nfopt.engine import group_rules
from nfopt.engine.packing import States
from nfopt.engine.state_shardings import shardings_by_path
from nfopt.engine.state_spec import StateSpec, fresh_shared, fresh_state
from nfopt.plan.group import Group
from nfopt.plan.plan import Plan
from nfopt.rules.base import GroupState
from nfopt.wrappers.data import ParamState

_MOST_FROM_THE_HOST = 2**24  # bytes. Sending a larger array takes longer than compiling its kernel.


def make_states(
    spec: StateSpec, params: Mapping[str, jax.Array] | None = None, places: States | None = None
) -> States:
    """New states with the shardings `places`. By default, they follow their parameters."""
    plan, follows = spec.plan, places is None
    if places is None:
        places = spec.shardings(shardings_by_path(params) if params else plan.tree.shardings)
    by_path, of_shared = spec.split(places)
    # Zeros stand in for params on Explicit axes, which rules know nothing of. Whatever starts from
    # the values is made again at the first update.
    given = dict.fromkeys(spec.starts)
    given.update({p: x for p, x in (params or {}).items() if not shardings.is_explicit(x)})
    shared = fresh_shared(plan)
    is_eager = not isinstance(shared["count"], jax.core.Tracer)

    @functools.cache
    def compiled(path: str, places: tuple[Sharding, ...]) -> Callable[..., ParamState]:
        treedef: Any = jax.tree.structure(spec.starts[path].shapes)
        make = functools.partial(_make_state, plan, path)
        return _jit(make, treedef.unflatten(places) if places else None)

    param_states = {}
    for path, (twin, shapes, fills) in spec.starts.items():
        treedef: Any = jax.tree.structure(shapes)
        leaves = jax.tree.leaves(shapes)
        own = treedef.flatten_up_to({name: by_path[path][name] for name in shapes})
        if is_eager and all(map(_is_for_the_host, leaves, fills)):
            param_states[path] = treedef.unflatten(map(_fill, leaves, fills, own))
        else:
            param_states[path] = compiled(twin, tuple(jax.tree.leaves(own)))(given[path])
    shared = jax.tree.map(shardings.put, shared, {name: of_shared[name] for name in shared})
    for group in filter(lambda group: group.has_group_rule, plan.active):
        wanted = {RESERVED: of_shared[group_rules.shared_key(group)]}
        for path in group.paths:
            wanted[path] = {n: x for n, x in by_path[path].items() if n not in param_states[path]}
        make = _jit(functools.partial(_make_group_state, plan, group), wanted)
        group_rules.merge(group, make({p: given[p] for p in group.paths}), param_states, shared)
    for path, param in (params or {}).items() if follows else ():
        if isinstance(param, jax.core.Tracer) and path not in plan.tree.state_specs:
            # Only XLA may know its sharding.
            tie = functools.partial(_tie, param)
            param_states[path] = jax.tree.map(tie, param_states[path], spec.axes[path])
    return spec.join(param_states, shared)


def _is_for_the_host(array: jax.ShapeDtypeStruct, fill: np.ndarray | None) -> bool:
    return fill is not None and array.size * array.dtype.itemsize <= _MOST_FROM_THE_HOST


def _fill(
    array: jax.ShapeDtypeStruct, fill: np.ndarray | None, place: Sharding | None
) -> jax.Array:
    return shardings.put(np.full(array.shape, fill, array.dtype), place)


def _make_state(plan: Plan, path: str, param: jax.Array | None) -> ParamState:
    return jax.tree.map(jnp.copy, fresh_state(plan, path, _stand_in(plan, path, param)))


def _make_group_state(plan: Plan, group: Group, given: Mapping[str, jax.Array]) -> GroupState:
    params = {path: _stand_in(plan, path, given[path]) for path in group.paths}
    return jax.tree.map(jnp.copy, group_rules.init(plan, group, group.values(0, {}), params))


def _stand_in(plan: Plan, path: str, param: jax.Array | None) -> jax.Array:
    """The parameter as the plan knows it; zeros if there is none."""
    shape = plan.trained[path]
    return jnp.zeros_like(shape) if param is None else jnp.asarray(param, shape.dtype)


def _jit(function: Callable[..., PyTree], places: PyTree) -> Callable[..., PyTree]:
    if not jax.tree.leaves(places):
        return jax.jit(function)
    return jax.jit(
        lambda x: jax.tree.map(offload.typed_for, function(x), places), out_shardings=places
    )


def _tie(param: jax.Array, buffer: jax.Array, axes: Axes) -> jax.Array:
    """Under jit, a new buffer that has its parameter's axes, sharded as that is."""
    if axes != tuple(range(param.ndim)) or buffer.shape != param.shape:
        return buffer
    return shardings.typed_like(shard_like(buffer, param), param)
