"""The engine: one update of every parameter, group by group."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.counts import incremented
from nfopt.arrays.sparse import is_sparse
from nfopt.arrays.trees import RESERVED
from nfopt.backend.branches import select, shielded
from nfopt.backend.scalars import cpu_opaque_zero, hide
from nfopt.engine import joint, single
from nfopt.hypers import Hypers
from nfopt.plan.parts import Group, Plan, in_group
from nfopt.rules.registry import require_rowwise
from nfopt.storage.hashing import seed_of
from nfopt.storage.rows import coalesce
from nfopt.wrappers.base import Change, Rewrite
from nfopt.wrappers.run import Entry, Run


def update(plan: Plan, values: Mapping[str, Hypers], run: Run) -> Run:
    """One update of every parameter that has a gradient. `values` is by group name."""
    params, entries, shared = dict(run.params), dict(run.entries), dict(run.shared)
    zero = cpu_opaque_zero(shared["count"])
    for group in plan.active:
        grads = _gradients(group, run)
        if grads and joint.is_joint(group):
            key = joint.shared_key(group)
            held = {**entries, RESERVED: shared[key]}
            given = shielded(run.gate, (values[group.name], params, grads, held))
            grads, state = joint.moves(plan, group, *given)
            state = select(run.gate, state, {p: {n: held[p][n] for n in state[p]} for p in state})
            shared[key] = state.pop(RESERVED)
            entries.update({path: {**entries[path], **state[path]} for path in state})
        # Under a jit of its own, the rule is traced once for each shape, not for each array.
        update_array = jax.jit(
            functools.partial(single.update, group, values[group.name], zero, run.gate),
            static_argnums=0,
        )
        for path, grad in grads.items():
            label = path if group.rule and group.rule._reads_path else group.paths[0]
            update_here = functools.partial(update_array, label)
            params[path], entries[path] = _on_each(
                plan, update_here, path, params[path], grad, entries[path]
            )
    shared["count"] = select(run.gate, incremented(shared["count"]), shared["count"])
    return run.replace(params=params, entries=entries, shared=shared)


def rewriter(plan: Plan, change: Change) -> Rewrite:
    """How a wrapper changes parameters: see `Call.rewriter`."""
    rewrite = jax.jit(lambda group, *args: single.rewrite(group, change, *args), static_argnums=0)

    def rewrite_at(path: str, param: jax.Array, entry: Entry) -> tuple[jax.Array, Entry]:
        rewrite_here = functools.partial(rewrite, plan.group_of[path])
        return _on_each(plan, rewrite_here, path, param, None, entry)

    return rewrite_at


def _on_each(
    plan: Plan, function: Any, path: str, param: Any, grad: Any, entry: Entry
) -> tuple[Any, Entry]:
    """`function(param, grad, entry, scale, seed)`, which is for one plain parameter."""
    group = plan.group_of[path]
    if entry["step"].ndim:
        each = [_scale_and_seed(plan, group, member) for member in plan.stacks[path]]
        own = jax.tree.map(lambda *numbers: jnp.array(numbers), *each)
        return _update_stack(function, param, grad, entry, *own)
    if jnp.ndim(param) > plan.trained[path].ndim:
        return _update_lifted(function, param, grad, entry, *_scale_and_seed(plan, group, path))
    return function(param, grad, entry, *_scale_and_seed(plan, group, path))


def _scale_and_seed(plan: Plan, group: Group, path: str) -> tuple[Any, Any]:
    seed = hide(int(seed_of(path))) if group.precision.changes() else None
    return plan.scales.get(path), seed


def _update_stack(update: Any, param: Any, grad: Any, entry: Entry, *own: Any) -> tuple[Any, Entry]:
    """The update of each parameter in a stack: see `packing`."""
    step = entry["step"]
    param, entry = jax.vmap(update)(param, grad, {**entry, "step": step.ravel()}, *own)
    return param, {**entry, "step": entry["step"].reshape(step.shape)}


def _update_lifted(
    update: Any, param: Any, grad: Any, entry: Entry, *own: Any
) -> tuple[Any, Entry]:
    """The update of a parameter under an axis of length 1: see `lifting`."""
    axes = jax.tree.map(lambda x: 0 if x.ndim else None, entry)
    return jax.vmap(update, (0, 0, axes, None, None), (0, axes))(param, grad, entry, *own)


def _gradients(group: Group, run: Run) -> dict[str, Any]:
    assert group.rule is not None
    grads = {path: run.grads[path] for path in group.paths if path in run.grads}
    for path in filter(lambda path: is_sparse(grads[path]), grads):
        with in_group(group, path):
            require_rowwise(group.rule, "take a SparseGrad")
    return grads


def coalesced(grads: Mapping[str, Any], params: Mapping[str, jax.Array]) -> dict[str, Any]:
    """The gradients, with the repeated ids of each sparse one summed."""
    return {p: coalesce(g, len(params[p])) if is_sparse(g) else g for p, g in grads.items()}
