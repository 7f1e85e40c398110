"""Groups whose rule sees all their parameters together, as optax's optimizers do."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import RESERVED
from nfopt.backend.branches import detach_unless, select
from nfopt.hypers import Hypers, changing
from nfopt.jaxprs.trace import Trace
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan
from nfopt.rules.base import GroupState
from nfopt.wrappers.data import ParamState, StepData

Arrays = Mapping[str, Any]


def shared_key(group: Group) -> str:
    """The key of the group's own values among the whole tree's: a path, as names may change."""
    return f"group:{min(group.paths)}"


def is_own(key: str) -> bool:
    """Whether that whole-tree value is a group's. It may be large; the others are a few numbers."""
    return key.startswith("group:")


def init(plan: Plan, group: Any, values: Hypers, params: Arrays) -> GroupState:
    with in_group(group):
        wide = {path: widen(params[path]) for path in group.paths}
        scheduled = changing(group.rule, group.hypers)
        return group.rule(**values).init_all(wide, plan.tree.keys, scheduled)


def merge(
    group: Group, state: GroupState, param_states: dict[str, ParamState], shared: ParamState
) -> None:
    """Adds the group rule's state to the parts of the states."""
    param_states.update({path: {**param_states[path], **state[path]} for path in group.paths})
    shared[shared_key(group)] = state[RESERVED]


def find_deltas(
    plan: Plan, group: Any, values: Hypers, grads: Arrays, data: StepData
) -> tuple[Arrays, StepData]:
    """What to add to each parameter that has a gradient, and `data` with the rule's new state."""
    params = {path: widen(data.params[path]) for path in group.paths}
    held = {**data.param_states, RESERVED: data.shared[shared_key(group)]}
    params, grads = detach_unless(data.gate, (params, grads))

    # `states()` knows no parameter values, so what starts from them is made at the first update.
    start = Trace(functools.partial(init, plan, group, values), params)
    old = {owner: {n: held[owner][n] for n in part} for owner, part in start.shapes.items()}
    is_first = jnp.all(jnp.stack([held[path]["step"] == 0 for path in group.paths]))
    state = jax.tree.map(
        lambda again, fresh, old: jnp.where(is_first, fresh, old) if again else old,
        start.dependent_results(),
        start(params),
        detach_unless(data.gate, old),
    )
    dense = {p: grads.get(p, jnp.zeros_like(x)).astype(x.dtype) for p, x in params.items()}
    with in_group(group):
        updates, state = group.rule(**values).update_all(params, dense, state, plan.tree.keys)

    moved = {path: updates[path] for path in grads}
    for path in moved.keys() & plan.scales.keys():
        moved[path] *= plan.leaves[path].spread(jnp.asarray(plan.scales[path], moved[path].dtype))
    state = {owner: select(data.gate, state[owner], old[owner]) for owner in (RESERVED, *moved)}
    return moved, data.with_shared(**{shared_key(group): state.pop(RESERVED)}).with_buffers(state)
