"""What keeps an optimizer, or one of its stacks, from being updated inside the backward pass."""

import functools

import jax
import jax.numpy as jnp

from nfopt.arrays.slices import Slice
from nfopt.engine import leaf as leaves
from nfopt.engine.in_backward import slices_of
from nfopt.engine.sliced_groups import SlicedGroup
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError
from nfopt.jaxprs.slicing import MixesSlicesError
from nfopt.storage.precision import SCALE
from nfopt.wrappers.data import StepData

_SAY_SO = "If these are layers, say so with read_model or layouts."


def check_optimizer(spec: StateSpec) -> None:
    """Raises if it needs the whole gradient at once."""
    plan = spec.plan
    for cls in (wrapper.cls for wrapper in plan.wrappers):
        if not (cls.follows_updates or cls.judges_by_norm):
            raise NfoptError(
                f"{cls.__name__} keeps the whole gradient, or a point made from it, and "
                "update_in_backward never has that. Drop one of the two."
            )
    shapes: dict[str, jax.Array] = plan.trained  # type: ignore[assignment]
    data = StepData(shapes, spec.param_states, spec.shared)
    for group in filter(lambda group: group.has_group_rule, plan.active):
        SlicedGroup(plan, group, group.values(0, {}), data).require_elementwise()


def against_slices(spec: StateSpec, path: str, part: Slice) -> str | None:
    """Why that parameter cannot be updated in such slices, if it cannot."""
    leaf, param, state = spec.plan.leaves[path], spec.plan.trained[path], spec.param_states[path]
    group, slices = leaf.group, slices_of(spec, path, part)
    if not (leaf.layout and part.axis in leaf.layout.axes("s")):
        is_opaque = not leaf.takes_apart(part.axis) and leaf.starts_from_weights
        if group.has_matrix_rule or group.modifiers.over_layers or is_opaque:
            name = group.modifiers.over_layers or group.cls.__name__
            return f"{name} does not take its axis {part.axis} for layers. {_SAY_SO}"
    for name, arrays in state.items():
        pairs = jax.tree.map(
            lambda x, own: _is_shared(x, own, param, part), arrays, slices.state[name]
        )
        if any(jax.tree.leaves(pairs)):
            what = "blocks of its int8 buffer" if name.endswith(SCALE) else "its buffer"
            return f"{what} {name.removesuffix(SCALE)!r} would be shared by its layers"
    if leaf.takes_apart(part.axis) and not callable(group.modifiers.project):
        return None

    def sliced(x: jax.ShapeDtypeStruct, own: Slice) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(own.shape_in(x.shape), x.dtype)

    weights, buffers = jax.tree.map(sliced, (param, state), tuple(slices))
    update = functools.partial(leaves.update, leaf.on(slices), group.values(0, {}), gate=None)
    try:
        jax.eval_shape(
            lambda *x: update(*x)[:2], weights, buffers, weights.update(dtype=jnp.float32)
        )
    except MixesSlicesError:
        if leaf.takes_apart(part.axis):
            return "its function for project mixes its layers"
        return f"its update mixes the slices along axis {part.axis}. {_SAY_SO}"
    return None


def _is_shared(
    x: jax.ShapeDtypeStruct, own: Slice, param: jax.ShapeDtypeStruct, part: Slice
) -> bool:
    """Whether it is an array that has no entry of its own for each slice of the parameter."""
    if own.axis is None or part.axis is None:
        return x.ndim > 0
    return x.shape[own.axis] != param.shape[part.axis]
