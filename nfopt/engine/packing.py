"""Packed states, in which small parameters that are alike share one array for each buffer.

A call costs a few microseconds for each array that goes in or out, and a kernel launch for each
that changes. On many small parameters, that is all of the step's time.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import shardings
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.sparse import is_sparse
from nfopt.arrays.trees import RESERVED, Keys, lookup, nest
from nfopt.backend import stacks as stacking
from nfopt.errors import some
from nfopt.plan.parts import Plan
from nfopt.wrappers.run import Entry, Run

States = dict[str, Any]
PACKS = "packs"  # their key among the whole-tree values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pack:
    """The states of several parameters, stacked along an axis that follows any device axis."""

    entry: Entry
    members: tuple[Keys, ...] = dataclasses.field(metadata={"static": True})


def packs_in(states: Any) -> list[Pack]:
    return lookup(states, (RESERVED, PACKS)) or []


def pack(states: States, stacks: Iterable[tuple[Keys, ...]]) -> States:
    """`states`, with the entries of each stack's parameters moved into one `Pack`."""
    count, packs, moved = states[RESERVED]["count"], [], {}

    def stack(*arrays: Any) -> Any:
        if isinstance(count, jax.ShapeDtypeStruct):
            shape = (*count.shape, len(arrays), *arrays[0].shape[count.ndim :])
            return jax.ShapeDtypeStruct(shape, arrays[0].dtype)
        return _placed(_library(arrays).stack(arrays, count.ndim), count)

    for members in stacks:
        packs.append(
            Pack(jax.tree.map(stack, *(lookup(states, keys) for keys in members)), members)
        )
        moved.update(dict.fromkeys(members))
    if not packs:
        return states
    return {**_without(states, moved, ()), RESERVED: {**states[RESERVED], PACKS: packs}}


def pack_like(states: States, like: States) -> States:
    return states if packs_in(states) else pack(states, [one.members for one in packs_in(like)])


def unpack(states: States) -> States:
    """`states` in the documented layout. Those that are not packed come back as they are."""
    if not packs_in(states):
        return states
    count = states[RESERVED]["count"]

    def rows(array: Any) -> list[Any]:
        if isinstance(array, jax.ShapeDtypeStruct):
            row = jax.ShapeDtypeStruct((*count.shape, *array.shape[count.ndim + 1 :]), array.dtype)
            return [row] * array.shape[count.ndim]
        library = _library([array])
        return [
            _placed(row, count) for row in library.moveaxis(library.asarray(array), count.ndim, 0)
        ]

    entries = []
    for one in packs_in(states):
        leaves, treedef = jax.tree.flatten(one.entry)
        for keys, *own in zip(one.members, *map(rows, leaves), strict=True):
            entries.append((keys, jax.tree.unflatten(treedef, own)))
    rest = {**states, RESERVED: whole_tree_values(states)}
    return nest(entries, into=jax.tree.map(lambda x: x, rest))


def whole_tree_values(states: States) -> Entry:
    return {name: value for name, value in states[RESERVED].items() if name != PACKS}


def _library(arrays: Sequence[Any]) -> Any:
    """NumPy, if it can: XLA would compile a kernel for every row."""
    is_key = jnp.issubdtype(arrays[0].dtype, jax.dtypes.extended)
    return jnp if is_key or any(isinstance(x, jax.core.Tracer) for x in arrays) else np


def _placed(array: Any, count: Any) -> Any:
    if isinstance(array, jax.core.Tracer) or not isinstance(count, jax.Array):
        return array
    return shardings.put(array, shardings.placement(count))


def _without(node: Mapping[str, Any], moved: Mapping[Keys, None], at: Keys) -> dict[str, Any]:
    rest = {}
    for key, child in node.items():
        if (*at, key) in moved:
            continue
        if not isinstance(child, Mapping) or not child:
            rest[key] = child
        elif kept := _without(child, moved, (*at, key)):
            rest[key] = kept
    return rest


def is_packed(plan: Plan, entries: Mapping[str, Entry], shared: Entry) -> bool:
    """Whether `entries` hold stacks, whose counts have an axis more than the whole tree's."""
    step = entries.get(next(iter(plan.stacks), RESERVED), {}).get("step")
    return getattr(step, "ndim", 0) > getattr(shared.get("count"), "ndim", 1)


def fit_for(plan: Plan, states: States, *trees: Mapping[str, Any]) -> States:
    """`states`, unpacked unless the params and gradients in `trees` can be stacked."""
    for paths in plan.stacks.values() if packs_in(states) else ():
        for tree in trees:
            arrays = [tree.get(path) for path in paths]
            if (
                any(x is None or is_sparse(x) for x in arrays)
                or len(set(map(jnp.result_type, arrays))) > 1
            ):
                warnings.warn(
                    f"Among {some(paths)}, a gradient is None or sparse, or the dtypes differ. So "
                    "this step unpacks the states and packs them again, which is slow. Freeze such "
                    "a parameter, or give it a group of its own.",
                    stacklevel=5,
                )
                return unpack(states)
    return states


def _stacked(plan: Plan, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Params or gradients, with each stack as one array under its first path."""
    members = {path for paths in plan.stacks.values() for path in paths}
    together = {
        first: stacking.stack([arrays[path] for path in paths])
        for first, paths in plan.stacks.items()
        if first in arrays
    }
    return {path: x for path, x in arrays.items() if path not in members} | together


def on_stacks(plan: Plan, function: Callable[[Run], Run], run: Run) -> Run:
    """`function(run)` for packed entries. To wrappers, each stack is then one parameter."""
    params = _stacked(plan, run.params)

    def widened(entry: Entry, ndim: int) -> Entry:
        """Each member's scalars get axes, so that they broadcast against the stack."""
        return entry | {
            name: jnp.expand_dims(entry[name], range(1, ndim)) for name in plan.counters
        }

    entries = {path: widened(run.entries[path], params[path].ndim) for path in plan.stacks}
    grads, nearby_grads = _stacked(plan, run.grads), _stacked(plan, run.nearby_grads)
    new = function(Run(params, grads, run.entries | entries, run.shared, nearby_grads, run.gate))
    params, entries = dict(new.params), dict(new.entries)
    for first, paths in plan.stacks.items():
        rows = stacking.unstack(new.params[first], new.shared["count"])
        for path, row in zip(paths, rows, strict=True):
            params[path] = cast_like(row, run.params[path])
        entries[first] = jax.tree.map(
            lambda x, old: x.reshape(old.shape), entries[first], run.entries[first]
        )
    return Run(params, {}, entries, new.shared)
