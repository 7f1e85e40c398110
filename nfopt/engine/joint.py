"""Groups whose rule sees all their parameters together, as optax's optimizers do."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import widen
from nfopt.arrays.jaxprs import reads_input
from nfopt.arrays.trees import RESERVED
from nfopt.hypers import Hypers, changing
from nfopt.plan.parts import Group, Plan, in_group
from nfopt.rules.base import JointRule, JointState

Arrays = Mapping[str, Any]


def is_joint(group: Group) -> bool:
    return group.rule is not None and issubclass(group.rule, JointRule)


def shared_key(group: Group) -> str:
    """Where the group's own values are, among the whole-tree ones. Its name may change."""
    return f"group:{min(group.paths)}"


def _rule(group: Group, values: Hypers) -> Any:
    assert group.rule is not None
    return group.rule(**values)


def init(plan: Plan, group: Group, values: Hypers, params: Arrays) -> JointState:
    with in_group(group):
        wide = {path: widen(params[path]) for path in group.paths}
        scheduled = changing(group.rule, group.hypers)
        return _rule(group, values).init_all(wide, plan.model.keys, scheduled)


def moves(
    plan: Plan, group: Group, values: Hypers, params: Arrays, grads: Arrays, held: Arrays
) -> tuple[dict[str, jax.Array], JointState]:
    """What to add to each parameter that has a gradient, and the new state of those and the group.

    `held` has each parameter's entry by path, and the group's own values under `RESERVED`.
    """
    wide = {path: widen(params[path]) for path in group.paths}
    traced, shapes = jax.make_jaxpr(lambda x: init(plan, group, values, x), return_shape=True)(wide)
    # `states()` knows no parameter values, so what starts from them is made at the first update.
    structure, leaves = jax.tree.structure(shapes), jax.tree.leaves(wide)
    from_params = jax.tree.unflatten(structure, reads_input(traced.jaxpr))
    first = jnp.all(jnp.stack([held[path]["step"] == 0 for path in group.paths]))
    state = jax.tree.map(
        lambda again, fresh, old: jnp.where(first, fresh, old) if again else old,
        from_params,
        jax.tree.unflatten(structure, jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *leaves)),
        {owner: {name: held[owner][name] for name in part} for owner, part in shapes.items()},
    )
    dense = {
        p: grads[p].astype(x.dtype) if p in grads else jnp.zeros_like(x) for p, x in wide.items()
    }
    with in_group(group):
        updates, state = _rule(group, values).update_all(wide, dense, state, plan.model.keys)
    moved = {path: updates[path] for path in group.paths if path in grads}
    for path in moved.keys() & plan.scales.keys():
        moved[path] = moved[path] * jnp.asarray(plan.scales[path], moved[path].dtype)
    return moved, {owner: state[owner] for owner in (RESERVED, *moved)}
