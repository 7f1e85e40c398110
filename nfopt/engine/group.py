"""One update of every parameter, group by group."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jax import Array

from nfopt.arrays import offload
from nfopt.arrays.counts import increment
from nfopt.arrays.sparse import Grad, is_sparse
from nfopt.backend.branches import Gate, detach_unless, select
from nfopt.backend.placement import fetch_after
from nfopt.engine import group_rules, matrices
from nfopt.engine.leaf import update as update_leaf
from nfopt.engine.placement import Placement
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers, scale_each
from nfopt.plan.group import Group, in_group
from nfopt.plan.leaves import Leaf, jit_for_twins
from nfopt.plan.overrides import Changes
from nfopt.plan.plan import Plan
from nfopt.rules.base import Result
from nfopt.rules.registry import require_rowwise
from nfopt.wrappers.data import Measure, Numbers, ParamState, StepData


def update(
    plan: Plan, placement: Placement, itr: Any, changes: Changes, has_deltas: bool, data: StepData
) -> StepData:
    """Updates every parameter that has a gradient, with the hyperparameters of step `itr`.

    If it `has_deltas`, the group rules have run, and what they found stands for those gradients.
    """
    last = None  # the parameter that was updated last
    for group in plan.active:
        grads: Mapping[str, Grad] = {p: data.grads[p] for p in group.paths if p in data.grads}
        if not grads:
            continue
        for path in filter(lambda path: is_sparse(grads[path]), grads):
            _check_sparse(group, path)
        hypers = detach_unless(data.gate, group.values(itr, changes.get(group.name, {})))
        if group.has_group_rule and not has_deltas:
            grads, data = group_rules.find_deltas(plan, group, hypers, grads, data)
        directions = matrices.find_directions(plan, placement, group, hypers, data)

        update_one = jit_for_twins(functools.partial(_update_one, hypers, data.gate))
        params, states, measures = dict(data.params), dict(data.param_states), dict(data.measures)
        for path, grad in grads.items():
            measure = data.observer.measure(path) if data.observer else None
            # Buffers on the host come for one parameter at a time.
            state = fetch_after(states[path], (last, data.grads[path]))
            leaf = plan.leaves[path].on(data.slices.get(path))
            with in_group(group, path):
                last, state, measures[path] = update_one(
                    leaf, measure, params[path], state, grad, directions.get(path)
                )
            params[path], states[path] = last, offload.send_back(state, states[path])
        data = data.replace(params=params, param_states=states, measures=measures)
    count = data.shared["count"]
    return data.with_shared(count=select(data.gate, increment(count), count))


def _update_one(
    hypers: Hypers,
    gate: Gate,
    leaf: Leaf,
    measure: Measure | None,
    param: Array,
    state: ParamState,
    grad: Grad,
    direction: Result | None,
) -> tuple[Array, ParamState, Numbers]:
    """The new parameter and state, and what an observer finds in the update."""
    grad, direction, scale = detach_unless(gate, (grad, direction, leaf.scale))
    leaf, hypers = dataclasses.replace(leaf, scale=scale), scale_each(hypers, leaf.factors)
    run = functools.partial(
        update_leaf, leaf, hypers, param, grad=grad, gate=gate, direction=direction
    )
    new_param, new_state, made = done = run(state)
    if measure is None:
        return new_param, new_state, {}
    flags = leaf.unit_flags(hypers, made.weights, made.grad)
    return new_param, new_state, measure(done, run, state, dict(flags))


def _check_sparse(group: Group, path: str) -> None:
    with in_group(group, path):
        require_rowwise(group.cls, "take a SparseGrad")
        if name := "project" if callable(group.modifiers.project) else group.modifiers.over_layers:
            raise NfoptError(
                f"{name} needs all of a layer, so it cannot take a SparseGrad. Put the table in a "
                f"group with {name}: false."
            )
        group.require_rows(path, "a SparseGrad")
