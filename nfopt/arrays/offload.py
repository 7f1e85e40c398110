"""Arrays in pinned host memory, which a compiled step brings to the device and sends back."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from nfopt.arrays.trees import PyTree

_HOST = "pinned_host"


def on_host(sharding: Sharding) -> Sharding:
    there = sharding.with_memory_kind(_HOST)
    # Devices that can only be compiled for have no memories, and JAX drops the kind.
    return there if there.memory_kind == _HOST else _without_devices(sharding)


def for_lowering(leaf: Any) -> Any:
    """JAX takes a shape to be in the host's memory only if its sharding has a mesh."""
    own = getattr(leaf, "sharding", None)
    if isinstance(leaf, jax.ShapeDtypeStruct) and own and own.memory_kind == _HOST:
        return (
            leaf if isinstance(own, NamedSharding) else leaf.update(sharding=_without_devices(own))
        )
    return leaf


def _without_devices(sharding: Sharding) -> NamedSharding:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=_HOST)
    return NamedSharding(AbstractMesh((1,), ("device",)), jax.P(), memory_kind=_HOST)


def is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def fetch(tree: PyTree) -> PyTree:
    """The tree, with all its arrays in the devices' own memory."""
    return jax.tree.map(lambda x: _fetch(x) if is_on_host(x) else x, tree)


@jax.jit(inline=True)
def _fetch(array: jax.Array) -> jax.Array:
    return jax.device_put(array, jax.memory.Space.Device)


def typed_for(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    """A jit's result with that sharding. On one device, JAX leaves the host out of its type."""
    is_host = sharding is not None and sharding.memory_kind == _HOST
    return jax.device_put(array, jax.memory.Space.Host) if is_host else array


def send_back(new: PyTree, old: PyTree) -> PyTree:
    """Under jit, `new` in the memory that `old` is in."""

    def send(x: Any, like: Any) -> Any:
        moves = is_on_host(like) and not is_on_host(x)
        return jax.device_put(x, jax.memory.Space.Host) if moves else x

    return jax.tree.map(send, new, old)
