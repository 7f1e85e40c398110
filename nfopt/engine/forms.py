"""The outer forms of the states, which the engine takes off at its entrance and puts back on.

States may have pmap's leading axis, they may be packed, and they may have an observer's numbers
or lack them. All three show in the states themselves, so nothing here needs a plan.

In *packed* states, the scalars of one name that the parameters have, such as their counts, are one
vector, and `None` stands in the place of each. A call costs the host a few microseconds for each
array that goes in or out.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices, shardings
from nfopt.arrays.layouts import Shape
from nfopt.arrays.trees import RESERVED, Keys, PyTree, lookup, nest
from nfopt.wrappers.data import OBSERVED

States = dict[str, Any]
Places = Mapping[str, list[Keys]]  # for each name, the keys of the states that have such a scalar
PACKED = "packed"  # the key of the vectors among the whole-tree values
_MOST_OPERANDS = 32  # The time to compile a concatenation grows faster than their number.


class Form(NamedTuple):
    """What `as_stored` takes off: the packing, and the shapes of an observer's numbers."""

    places: Places
    observed: Mapping[str, jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, states: PyTree) -> Self:
        numbers, lead = lookup(states, (RESERVED, OBSERVED)) or {}, len(device_axis(states))
        shapes = {n: jax.ShapeDtypeStruct(x.shape[lead:], x.dtype) for n, x in numbers.items()}
        return cls(packed_places(states), shapes)

    def put_on(self, stored: States) -> States:
        return pack(with_observed(stored, self.observed), self.places)


def device_axis(states: PyTree) -> Shape:
    """The leading axis that `states` carry, as a shape: `(n,)` or `()`."""
    return getattr(lookup(states, (RESERVED, "count")), "shape", ())[:1]


def first_replica(tree: PyTree, states: States) -> PyTree:
    """A tree that has the device axis if `states` do, without it."""
    return devices.gather(tree) if device_axis(states) else tree


def is_packed(states: PyTree) -> bool:
    return lookup(states, (RESERVED, PACKED)) is not None


def packed_places(states: PyTree) -> Places:
    """Where the scalars are missing, in the order of the vectors. Empty unless they are packed."""
    if not is_packed(states):
        return {}
    places: dict[str, list[Keys]] = {name: [] for name in states[RESERVED][PACKED]}
    for *keys, name in _gaps({key: x for key, x in states.items() if key != RESERVED}, ()):
        places.get(name, []).append(tuple(keys))
    return places


def pack(states: States, places: Places) -> States:
    """Plain states, with the scalars at those places in vectors. The other arrays are shared."""
    if not places:
        return states
    count = states[RESERVED]["count"]
    vectors = {
        name: _stack([lookup(states, (*keys, name)) for keys in each], count)
        for name, each in places.items()
    }
    gaps = [(keys, {name: None}) for name, each in places.items() for keys in each]
    return nest([*gaps, ((RESERVED,), {PACKED: vectors})], into=_copy_dicts(states))


def unpack(states: PyTree) -> States:
    """`states` in the documented form. Those that are not packed come back as they are."""
    if not is_packed(states):
        return states
    plain = _copy_dicts(states)
    vectors, count = plain[RESERVED].pop(PACKED), states[RESERVED]["count"]
    entries = (
        (keys, {name: scalar})
        for name, each in packed_places(states).items()
        for keys, scalar in zip(each, _unstack(vectors[name], count), strict=True)
    )
    return nest(entries, into=plain)


def with_observed(states: PyTree, like: Mapping[str, Any]) -> PyTree:
    """`states`, with an observer's numbers of those shapes and dtypes: their own, or else zeros."""
    count, own = (lookup(states, (RESERVED, name)) for name in ("count", OBSERVED))
    shapes = {name: device_axis(states) + x.shape for name, x in like.items()}
    if count is None or shapes == {name: jnp.shape(x) for name, x in (own or {}).items()}:
        return states
    shared = {name: x for name, x in states[RESERVED].items() if name != OBSERVED}
    numbers = {n: _place_beside(np.zeros(shapes[n], x.dtype), count) for n, x in like.items()}
    return {**states, RESERVED: shared | {OBSERVED: numbers} if like else shared}


def as_stored(states: PyTree) -> PyTree:
    """The states as they are saved and adopted: unpacked, and without an observer's numbers."""
    return with_observed(unpack(states), {})


def _gaps(node: Mapping[str, Any], at: Keys) -> Iterator[Keys]:
    for key in sorted(node):
        if node[key] is None:
            yield (*at, key)
        elif isinstance(node[key], Mapping):
            yield from _gaps(node[key], (*at, key))


def _copy_dicts(node: Any) -> Any:
    return {key: _copy_dicts(x) for key, x in node.items()} if type(node) is dict else node


def _stack(scalars: list[Any], count: Any) -> Any:
    if isinstance(count, jax.sharding.Sharding):
        return count
    if isinstance(count, jax.ShapeDtypeStruct):
        return count.update(shape=(*count.shape, len(scalars)), dtype=scalars[0].dtype)
    if all(map(_can_be_read, scalars)):
        return _place_beside(np.stack(jax.device_get(scalars), -1), count)
    starts = range(0, len(scalars), _MOST_OPERANDS)
    return jnp.concatenate([jnp.stack(scalars[i : i + _MOST_OPERANDS], -1) for i in starts], -1)


def _unstack(vector: Any, count: Any) -> list[Any]:
    if isinstance(vector, jax.ShapeDtypeStruct):
        return [count.update(dtype=vector.dtype)] * vector.shape[-1]
    if not _can_be_read(vector):
        return list(jnp.unstack(vector, axis=-1))
    host = jax.device_get(vector)
    return [_place_beside(host[..., i], count) for i in range(host.shape[-1])]


def _can_be_read(array: Any) -> bool:
    """Whether this host can do the work. For each scalar, XLA would compile a kernel."""
    if isinstance(array, jax.core.Tracer):
        return False
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def _place_beside(array: np.ndarray, count: Any) -> Any:
    """A new array where the count of the states is, or its shape if that is one."""
    if isinstance(count, jax.ShapeDtypeStruct):
        return count.update(shape=array.shape, dtype=array.dtype)
    is_on_device = isinstance(count, jax.Array)
    return shardings.put(array, devices.sharding_of(count)) if is_on_device else array
