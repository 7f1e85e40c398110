"""The leading device axis that pmap expects: adding it, removing it and recognising it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from nfopt.arrays.trees import PyTree, is_array
from nfopt.errors import NfoptError

AXIS_NAME = "devices"


def broadcast(
    tree: PyTree, devices: Sequence[Any] | None = None, *, axis_name: Hashable = AXIS_NAME
) -> PyTree:
    """Copies every array and number to each device, under a new leading axis, for pmap.

    Args:
        tree: Any pytree. The result shares no memory with it, so it is safe to donate.
        devices: By default, all the local devices.
        axis_name: That of the pmap that takes the result. Any other works too, but JAX then
            compiles that pmap a second time when its own outputs come back in.
    """
    return replicate(tree, line(jax.local_devices() if devices is None else devices, axis_name))


def is_local(device: object) -> bool:
    """Whether it is one of this process's devices, even one that can only be compiled for."""
    return isinstance(device, jax.Device) and device.process_index == jax.process_index()


def line(devices: Sequence[Any], axis_name: Hashable) -> Mesh:
    """The mesh that pmap runs on."""
    return Mesh(np.array(list(devices)), (axis_name,))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """`broadcast`, over the one axis of `mesh`."""
    devices = list(mesh.devices.flat)
    sharding = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))

    def spread(leaf: Any) -> Any:
        if not (is_array(leaf) or isinstance(leaf, int | float)):
            return leaf
        shape = (len(devices), *np.shape(leaf))
        row = jnp.asarray(leaf[None]) if isinstance(leaf, np.ndarray) else jnp.asarray(leaf)[None]
        if isinstance(row, jax.core.Tracer):
            return jnp.broadcast_to(row, shape)
        copies = [jax.device_put(row, device, may_alias=False) for device in devices]
        return jax.make_array_from_single_device_arrays(shape, sharding, copies)

    return jax.tree.map(spread, tree)


def gather(tree: PyTree) -> PyTree:
    """Removes the leading device axis of every array, keeping the first local device's copy."""

    def first(key_path: Any, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        if leaf.ndim == 0 or leaf.shape[0] == 0:
            path = jax.tree_util.keystr(key_path, simple=True, separator="/")
            raise NfoptError(
                f"The array at {path!r} has shape {leaf.shape}, so it has no device axis to "
                "remove. Was the tree gathered already?"
            )
        if not _holds_whole_entries(leaf):
            return leaf[0]
        # leaf[0] would communicate between the devices, and fail across hosts.
        return _uncommitted(first_shard(leaf)[0])

    return jax.tree_util.tree_map_with_path(first, tree)


def first_shard(array: jax.Array) -> jax.Array:
    """The first local device's part of an array that is split along its leading axis."""
    return min(array.addressable_shards, key=lambda shard: shard.index[0].start or 0).data


def first_number(array: Any) -> Any:
    """A scalar, with or without a device axis, as a Python number; `None` while it is traced."""
    if isinstance(array, jax.core.Tracer):
        return None
    return np.ravel(array.addressable_data(0) if _is_concrete(array) else np.asarray(array))[
        0
    ].item()


def _uncommitted(array: jax.Array) -> jax.Array:
    """The array, free to follow whatever it is next used with."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jnp.array(np.asarray(array))


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_deleted(leaf: Any) -> bool:
    """Whether the array has been donated."""
    return _is_concrete(leaf) and leaf.is_deleted()


def sharding_of(leaf: Any) -> Sharding | None:
    """The sharding of an array that was placed on purpose."""
    if isinstance(leaf, Sharding):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        is_abstract = isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh)
        return None if is_abstract else leaf.sharding
    return leaf.sharding if _is_concrete(leaf) and leaf.committed else None


def _holds_whole_entries(leaf: Any) -> bool:
    """Whether the leading axis is spread over devices, and no other is."""
    sharding = sharding_of(leaf)
    return (
        isinstance(sharding, NamedSharding)
        and any(sharding.spec[:1])
        and sharding.shard_shape(leaf.shape)[1:] == leaf.shape[1:]
    )


def _is_split(leaf: Any) -> bool:
    """Whether each device holds one whole entry of the leading axis, as pmap returns it."""
    return _holds_whole_entries(leaf) and leaf.sharding.shard_shape(leaf.shape)[0] == 1


def is_pmaps(leaf: Any) -> bool:
    """Whether an array lies as pmap leaves it: one entry on each of some local devices."""
    is_line = _is_split(leaf) and len(leaf.sharding.mesh.axis_names) == 1
    return is_line and leaf.sharding.is_fully_addressable


def mesh_along(leaf: Any) -> Mesh:
    """The devices that hold, or would hold, the entries of an array's leading axis."""
    if _is_split(leaf) and len(leaf.sharding.mesh.axis_names) == 1:
        return leaf.sharding.mesh.local_mesh
    return line(jax.local_devices()[: leaf.shape[0]], AXIS_NAME)


def replicas_of(arrays: Mapping[str, Any], replicated: bool | None) -> Mesh | None:
    """The devices along the params' leading axis, if they carry such an axis."""
    count = jax.local_device_count()
    if replicated is None:
        replicated = all(x.shape[:1] == (count,) and _is_split(x) for x in arrays.values())
    if not replicated:
        return None
    first = next(iter(arrays.values()))
    for path, leaf in arrays.items():
        if not (leaf.ndim and leaf.shape[0] == first.shape[0] and 1 <= leaf.shape[0] <= count):
            raise NfoptError(
                f"replicated=True, but {path!r} has shape {leaf.shape}. Every parameter needs the "
                f"same leading device axis, at most {count} long: see nfopt.broadcast."
            )
    return mesh_along(first)
