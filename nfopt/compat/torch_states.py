"""PyTorch's per-parameter state, nested like the params, read as states that `adopt` takes."""

from typing import Any

import jax
import numpy as np

from nfopt.arrays.trees import RESERVED, is_array, nest
from nfopt.compat.nfnets_states import upgrade_states
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import some
from nfopt.rules.sgd import SGD


def read(spec: StateSpec, states: Any, count: Any) -> tuple[Any, list[str]]:
    """The states in our form, and a sentence for each likely slip. Others are unchanged.

    PyTorch and NFNets name their buffers as nfopt does, but for the momentum of PyTorch's SGD.
    """
    plan, entries, remarks, swapped, has_count = spec.plan, {}, [], [], False
    for path, param in plan.trained.items():
        entry = {name: x for name, x in spec.state_in(states, path).items() if x is not None}
        if not entry.keys() & {"step", "momentum_buffer"}:
            continue
        has_count = has_count or "step" in entry
        if "momentum_buffer" in entry and issubclass(plan.group_of[path].rule or object, SGD):
            entry["momentum"] = entry.pop("momentum_buffer")
        entry = jax.tree.map(lambda x: x if is_array(x) else np.asarray(x), entry)
        entry["step"] = entry.get("step", np.array(0)).astype(np.float32)
        shapes = [x.shape for x in jax.tree.leaves(entry)]
        if any(x != param.shape and sorted(x) == sorted(param.shape) for x in shapes):
            swapped.append(path)
        entries[plan.model.keys[path]] = entry
    if swapped:
        remarks.append(
            f"The buffers of {some(swapped)} have their axes in another order, and start afresh. "
            "Transpose them as you did the weights."
        )
    if entries and not has_count and count is None and plan.schedules:
        remarks.append("It has no count, so the schedules start at 0. Pass count=.")
    converted = upgrade_states(spec, nest(entries.items()) if entries else states)
    return (converted, remarks) if entries or RESERVED in converted else (states, [])
