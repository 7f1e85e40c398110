"""Groups whose rule sees all their parameters together, as optax's optimizers do."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import offload
from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import RESERVED
from nfopt.backend.branches import detach_unless, select
from nfopt.errors import NfoptError, some
from nfopt.hypers import Hypers, changing
from nfopt.jaxprs.trace import Trace
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan
from nfopt.rules.base import GroupRule, GroupState
from nfopt.wrappers.data import ParamState, StepData

Arrays = Mapping[str, Any]


def shared_key(group: Group) -> str:
    """The key of the group's own values among the whole tree's: a path, as names may change."""
    return key_at(min(group.paths))


def key_at(first_path: str) -> str:
    return f"group:{first_path}"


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


def find_averages(plan: Plan, group: Any, data: StepData) -> Arrays:
    """The weights to evaluate, by path, if its rule keeps an average."""
    params, held = _inputs(group, data)
    rule = group.rule(**group.values(0, {}))
    found = rule.find_averages(params, offload.fetch(held), plan.tree.keys)
    return {path: select(held[path]["step"] > 0, x, params[path]) for path, x in found.items()}


@functools.lru_cache(maxsize=64)
def counts_apart(plan: Plan, group: Any) -> bool:
    """Whether its parameters share nothing but counts, so that each can go by its own."""
    if not group.rule.is_alike_for_all(values := group.values(0, {})):
        return False
    params = dict.fromkeys("ab", jax.ShapeDtypeStruct((2, 2), jnp.float32))
    keys, rule = {path: (path,) for path in params}, group.rule(**values)
    state = jax.eval_shape(lambda x: rule.init_all(x, keys, ()), params)
    shared = state[RESERVED].values()
    if not (shared and all(x.shape == () and x.dtype == jnp.int32 for x in shared)):
        return False

    def of_second(*both: Any) -> Any:
        (a, b), (g, h), (own, other) = zip(*(x[:3] for x in both), strict=True)
        whole = {"a": own, "b": other, RESERVED: both[1][3]}
        moves, new = rule.update_all({"a": a, "b": b}, {"a": g, "b": h}, whole, keys)
        return moves["b"], new[RESERVED]

    one = params["a"], params["a"], state["a"]
    trace = Trace(of_second, one, (*one, state[RESERVED]))
    return not any(jax.tree.leaves(trace.used_arguments()[0]))


def _update_each(
    rule: GroupRule, params: Arrays, grads: Arrays, state: GroupState, steps: Arrays
) -> tuple[Arrays, GroupState]:
    """`update_all`, in which a parameter that has joined late is as many updates behind."""
    most = jnp.max(jnp.stack(list(steps.values())))

    @jax.jit  # Traced once for each shape.
    def update_one(param: jax.Array, grad: jax.Array, own: ParamState, step: jax.Array) -> Any:
        counts = {name: jnp.maximum(x - (most - step), 0) for name, x in state[RESERVED].items()}
        alone = {"p": own, RESERVED: counts}
        moves, new = rule.update_all({"p": param}, {"p": grad}, alone, {"p": ("p",)})
        return moves["p"], new["p"], new[RESERVED]

    made = {
        path: update_one(x, grads[path], state[path], steps[path]) for path, x in params.items()
    }
    first = next(iter(params))
    counts = update_one(params[first], grads[first], state[first], most)[2]
    new = {path: x[1] for path, x in made.items()}
    return {path: x[0] for path, x in made.items()}, new | {RESERVED: counts}


def _inputs(group: Group, data: StepData) -> tuple[Arrays, dict[str, ParamState]]:
    params = {path: widen(data.params[path]) for path in group.paths}
    held = {path: data.param_states[path] for path in group.paths}
    return params, held | {RESERVED: data.shared[shared_key(group)]}


def find_deltas(
    plan: Plan, group: Any, values: Hypers, grads: Arrays, data: StepData
) -> tuple[Arrays, StepData]:
    """What to add to each of the group's parameters, and `data` with the rule's new state."""
    if lacking := [path for path in group.paths if path not in grads]:
        with in_group(group):
            raise NfoptError(
                f"The gradient at {some(lacking)} is None, and {group.rule.__name__} updates its "
                "whole group at once. Pass zeros, or give those paths a group of their own."
            )
    params, held = _inputs(group, data)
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
    dense = {p: grads[p].astype(x.dtype) for p, x in params.items()}
    with in_group(group):
        if counts_apart(plan, group):
            steps = {path: held[path]["step"] for path in group.paths}
            updates, state = _update_each(group.rule(**values), params, dense, state, steps)
        else:
            updates, state = group.rule(**values).update_all(params, dense, state, plan.tree.keys)

    moved = {path: updates[path] for path in grads}
    for path in moved.keys() & plan.scales.keys():
        moved[path] *= plan.leaves[path].spread(jnp.asarray(plan.scales[path], moved[path].dtype))
    state = {owner: select(data.gate, state[owner], old[owner]) for owner in (RESERVED, *moved)}
    return moved, data.with_shared(**{shared_key(group): state.pop(RESERVED)}).with_buffers(state)
