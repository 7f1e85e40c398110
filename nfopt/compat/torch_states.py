"""PyTorch's per-parameter state, nested like the params, read as states that `adopt` takes.

NFNets' states are of that form too. Both name their buffers as nfopt does, but for the momentum of
PyTorch's SGD.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from nfopt.arrays.trees import is_array, nest
from nfopt.compat.nfnets_states import upgrade_states
from nfopt.engine import adoption
from nfopt.engine.forms import device_axis
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, some
from nfopt.plan.plan import Plan
from nfopt.rules.sgd import SGD

NO_COUNT = "The old state has no count for the schedules. Pass count=, the updates made so far."


def entries_of(node: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each parameter's state, with its path."""
    if isinstance(node, Mapping):
        if any(not isinstance(node.get(x, {}), Mapping) for x in ("step", "momentum_buffer")):
            yield "/".join(keys), node
        else:
            for key, child in node.items():
                yield from entries_of(child, (*keys, str(key)))


def read(spec: StateSpec, states: Any, options: adoption.Options) -> tuple[States, list[str]]:
    """The states in our form, and a sentence for each thing that does not carry over."""
    if "param_groups" in states:
        raise NfoptError(
            "This is PyTorch's state_dict, which numbers the parameters. Nest the values of its "
            "'state' like the params, each under its parameter's keys."
        )
    plan, given = spec.plan, dict(entries_of(states))
    ours = {plan.tree.whole_paths.get(path, path): entry for path, entry in given.items()}
    entries = {path: _renamed(plan, path, entry) for path, entry in ours.items()}
    keys = {path: plan.tree.keys.get(path, (path,)) for path in entries}
    converted = upgrade_states(spec, nest((keys[path], x) for path, x in entries.items()))

    def is_lost(path: str) -> bool:
        """Frozen and reset parameters need no state, and one of another size is plainly new."""
        if path not in plan.trained or path in options.reset:
            return path not in plan.tree.shapes
        lead, entry = device_axis(converted), spec.state_in(converted, path)
        sizes = {x.size for name, x in entry.items() if name != "step" and is_array(x)}
        is_new = sizes and math.prod(lead) * plan.trained[path].size not in sizes
        return not (is_new or adoption.fits(spec, path, entry, lead))

    remarks = []
    if lost := list(filter(is_lost, entries)):
        remarks.append(
            f"No parameter here has buffers that fit those at {some(lost)}: another path or rule, "
            "or a sketch, starts afresh. Rename and transpose them as you did the weights."
        )
    if options.count is None and plan.schedules and not any("step" in x for x in given.values()):
        raise NfoptError(NO_COUNT)
    return converted, remarks


def _as_array(x: Any) -> Any:
    if str(getattr(x, "dtype", "")) == "torch.bfloat16":  # which NumPy cannot take
        x = x.float()
    return x if is_array(x) else np.asarray(x)


def _renamed(plan: Plan, path: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """As NFNets has it: arrays, with a float `step`."""
    entry = {"step": 0} | {name: x for name, x in entry.items() if x is not None}
    entry = jax.tree.map(_as_array, entry)
    if path in plan.trained:
        if "momentum_buffer" in entry and issubclass(plan.group_of[path].rule or object, SGD):
            entry["momentum"] = entry.pop("momentum_buffer")
        shape = plan.trained[path].shape
        for name, x in entry.items():  # Haiku gives BatchNorm's (C,) the shape (1, 1, 1, C).
            if name != "step" and is_array(x) and x.shape == (math.prod(shape),) == shape[-1:]:
                entry[name] = x.reshape(shape)
    return entry | {"step": entry["step"].astype(np.float32)}
