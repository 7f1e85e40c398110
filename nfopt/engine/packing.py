"""Packed states, which cost the host less at each call.

A call takes a few microseconds for each array and each dict that goes in or out. So the scalars of
one name that the parameters have, such as their counts, become one vector, and the other arrays
one list.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices, shardings
from nfopt.arrays.trees import RESERVED, PyTree, is_array
from nfopt.backend.scalars import unstack

States = dict[str, Any]  # or a `Packed`, where a function says that it takes one
_READ_ONLY = "Packed states cannot be changed. Change those that opt.unpack(states) returns."
_MOST_OPERANDS = 32  # The time to compile a concatenation grows faster than their number.


class Packing(NamedTuple):
    """The structure of the parameters' states, and for each array the vector it is in, if any."""

    treedef: Any
    vectors: tuple[str | None, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Packed(Mapping[str, Any]):
    """It can be read as the plain states are. Only the whole-tree values can be set."""

    buffers: list[jax.Array]
    vectors: dict[str, jax.Array]
    shared: dict[str, PyTree]
    packing: Packing = dataclasses.field(metadata={"static": True})

    def __getitem__(self, key: str) -> Any:
        return self.shared if key == RESERVED else _View(unpack(self))[key]

    def __setitem__(self, key: str, value: Any) -> None:
        raise TypeError(_READ_ONLY)

    def __iter__(self) -> Iterator[str]:
        return iter(without_scalars(self))

    def __len__(self) -> int:
        return len(without_scalars(self))


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class _View(Mapping[str, Any]):
    """Part of a copy of packed states. A change to it would be lost, so it allows none."""

    entries: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return _View(x) if isinstance(x := self.entries[key], dict) else x

    def __setitem__(self, key: str, value: Any) -> None:
        raise TypeError(_READ_ONLY)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        keys = tuple(sorted(self.entries))
        return [(jax.tree_util.DictKey(key), self.entries[key]) for key in keys], keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Any) -> dict[str, Any]:
        return dict(zip(keys, values, strict=True))


def packing_of(states: PyTree) -> Packing | None:
    return states.packing if isinstance(states, Packed) else None


def pack(states: States, packing: Packing | None) -> Any:
    """Plain states, or their shapes or shardings, packed so. The buffers are shared."""
    if packing is None:
        return states
    arrays = packing.treedef.flatten_up_to({k: x for k, x in states.items() if k != RESERVED})
    by_vector: dict[Any, list[Any]] = {None: []}
    for name, array in zip(packing.vectors, arrays, strict=True):
        by_vector.setdefault(name, []).append(array)
    buffers, shared = by_vector.pop(None), dict(states[RESERVED])
    vectors = {name: _stack(scalars, shared["count"]) for name, scalars in by_vector.items()}
    return Packed(buffers, vectors, shared, packing)


def unpack(states: PyTree) -> States:
    """`states` in the documented form. Those that are not packed come back as they are."""
    if not isinstance(states, Packed):
        return states
    count = states.shared["count"]
    return _nest(states, {name: _unstack(x, count) for name, x in states.vectors.items()})


def without_scalars(states: PyTree) -> States:
    """`unpack`, which takes no time as it leaves `None` for each packed scalar."""
    if not isinstance(states, Packed):
        return states
    return _nest(states, dict.fromkeys(states.vectors, itertools.repeat(None)))


def with_shared(states: PyTree, shared: dict[str, PyTree]) -> PyTree:
    """Plain or packed states, with other whole-tree values."""
    if isinstance(states, Packed):
        return dataclasses.replace(states, shared=shared)
    return {**states, RESERVED: shared}


def place_beside(array: np.ndarray, count: Any) -> Any:
    """A new array where the count of the states is, or its shape if that is one."""
    if isinstance(count, jax.ShapeDtypeStruct):
        return count.update(shape=array.shape, dtype=array.dtype)
    is_on_device = isinstance(count, jax.Array)
    return shardings.put(array, devices.sharding_of(count)) if is_on_device else array


def _nest(states: Packed, scalars: Mapping[str, Iterable[Any]]) -> States:
    sources: dict[str | None, Iterator[Any]] = {name: iter(x) for name, x in scalars.items()}
    sources[None] = iter(states.buffers)
    nested = states.packing.treedef.unflatten(next(sources[x]) for x in states.packing.vectors)
    return {**nested, RESERVED: dict(states.shared)}


def _stack(scalars: list[Any], count: Any) -> Any:
    if isinstance(count, jax.sharding.Sharding):
        return count
    if isinstance(count, jax.ShapeDtypeStruct):
        return count.update(shape=(*count.shape, len(scalars)), dtype=scalars[0].dtype)
    if all(map(_can_be_read, scalars)):
        return place_beside(np.stack(jax.device_get(scalars), -1), count)
    starts = range(0, len(scalars), _MOST_OPERANDS)
    return jnp.concatenate([jnp.stack(scalars[i : i + _MOST_OPERANDS], -1) for i in starts], -1)


def _unstack(vector: Any, count: Any) -> Iterable[Any]:
    """The states may have been mapped. Of a norm of the vector, say, no scalar's own is known."""
    if isinstance(count, jax.sharding.Sharding | jax.sharding.PartitionSpec):
        return itertools.repeat(count)
    if isinstance(vector, list):
        return np.moveaxis(np.array(vector, object), -1, 0).tolist()
    if not is_array(vector) or vector.ndim == 0:
        return itertools.repeat(None)
    if isinstance(vector, jax.ShapeDtypeStruct):
        return [count.update(dtype=vector.dtype)] * vector.shape[-1]
    if not _can_be_read(vector):
        return unstack(vector, count)
    host = jax.device_get(vector)
    return [place_beside(host[..., i], count) for i in range(host.shape[-1])]


def _can_be_read(array: Any) -> bool:
    """Whether this host can do the work. For each scalar, XLA would compile a kernel."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return not isinstance(array, jax.core.Tracer)
    return array.is_fully_addressable or array.is_fully_replicated
