"""The outer forms of the states, which the engine takes off at its entrance and puts back on.

States may have pmap's leading axis, they may be packed, and they may have an observer's numbers
or lack them. All three show in the states themselves, so nothing here needs a plan.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices
from nfopt.arrays.layouts import Shape
from nfopt.arrays.trees import RESERVED, PyTree, lookup
from nfopt.engine.packing import (
    Packing,
    States,
    pack,
    packing_of,
    place_beside,
    unpack,
    with_shared,
)
from nfopt.wrappers.data import OBSERVED

Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Form(NamedTuple):
    """What `as_stored` takes off: the packing, and the shapes of an observer's numbers."""

    packing: Packing | None
    observed: Shapes

    @classmethod
    def of(cls, states: PyTree) -> Self:
        numbers, lead = lookup(states, (RESERVED, OBSERVED)) or {}, len(device_axis(states))
        shapes = {n: jax.ShapeDtypeStruct(x.shape[lead:], x.dtype) for n, x in numbers.items()}
        return cls(packing_of(states), shapes)

    def put_on(self, stored: States) -> States:
        return pack(with_observed(stored, self.observed), self.packing)


def as_stored(states: PyTree) -> PyTree:
    """The states as they are saved and adopted: unpacked, and without an observer's numbers."""
    return with_observed(unpack(states), {})


def device_axis(states: PyTree) -> Shape:
    """The leading axis that `states` carry, as a shape: `(n,)` or `()`."""
    return getattr(lookup(states, (RESERVED, "count")), "shape", ())[:1]


def first_replica(tree: PyTree, states: States) -> PyTree:
    """A tree that has the device axis if `states` do, without it."""
    return devices.gather(tree) if device_axis(states) else tree


def with_observed(states: PyTree, like: Shapes) -> PyTree:
    """`states`, with an observer's numbers of those shapes and dtypes: their own, or else zeros."""
    shared = lookup(states, (RESERVED,))
    if not isinstance(shared, Mapping) or "count" not in shared:
        return states
    shapes = {name: jnp.shape(shared["count"]) + x.shape for name, x in like.items()}
    if shapes == {name: jnp.shape(x) for name, x in shared.get(OBSERVED, {}).items()}:
        return states
    zeros = {
        n: place_beside(np.zeros(shapes[n], x.dtype), shared["count"]) for n, x in like.items()
    }
    rest = {name: x for name, x in shared.items() if name != OBSERVED}
    return with_shared(states, rest | {OBSERVED: zeros} if like else rest)
