"""States that NFNets' optimizer module has saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.trees import RESERVED, is_trainable, lookup
from nfopt.engine.state_spec import StateSpec
from nfopt.storage.precision import COMPENSATION


def upgrade_states(spec: StateSpec, states: Any) -> Any:
    """NFNets' saved states, with a float `step` per device, in our form. Others are unchanged."""
    if not isinstance(states, Mapping) or RESERVED in states:
        return states
    upgraded = jax.tree.map(lambda x: x, dict(states))
    entries = list(_saved_entries(upgraded))
    if not entries:
        return states

    # Their `step` has an axis for the devices even where the buffers have none.
    lead: tuple[int, ...] = ()
    missing = []
    for path, shapes in spec.param_states.items():
        entry = lookup(upgraded, spec.plan.tree.keys[path]) or {}
        if entry and COMPENSATION in shapes:
            missing.append((entry, shapes[COMPENSATION]))
        for name, shape in shapes.items():
            if name != "step" and hasattr(shape, "shape") and name in entry:
                entry[name] = jnp.asarray(entry[name], shape.dtype)
                lead = entry[name].shape[:1] if entry[name].shape[1:] == shape.shape else lead
    for entry, shape in missing:
        entry[COMPENSATION] = jnp.zeros(lead + shape.shape, shape.dtype)
    for entry in entries:
        entry["step"] = jnp.broadcast_to(jnp.max(entry["step"]).astype(jnp.int32), lead)
    count = jnp.max(jnp.stack([entry["step"] for entry in entries]), axis=0)
    shared = jax.tree.map(lambda x: jnp.zeros(lead + x.shape, x.dtype), spec.shared)
    return {**upgraded, RESERVED: {**shared, "count": count}}


def _saved_entries(node: Any) -> Iterator[dict[str, Any]]:
    if is_trainable(node.get("step")):
        yield node
    else:
        for child in node.values():
            yield from _saved_entries(child) if isinstance(child, dict) else ()
