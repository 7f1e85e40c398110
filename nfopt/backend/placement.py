"""Telling XLA's partitioner where work goes, without knowing how the arrays are sharded."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from nfopt.arrays import offload
from nfopt.arrays.shardings import axes_in, spread_over
from nfopt.arrays.trees import PyTree


def shard_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """The array, which on Auto axes XLA then splits at least as it does `model`, of its shape.

    XLA passes shardings along an element-wise operation before it finds that this one does nothing.
    """
    is_number = jnp.issubdtype(array.dtype, jnp.number) and not offload.is_on_host(array)
    if not (array.ndim and is_number and spread_over(model)):
        return array
    return jnp.where(True, array, jax.lax.stop_gradient(model).astype(array.dtype))


def fetch_after(arrays: PyTree, first: PyTree) -> PyTree:
    """The arrays on the device. XLA would fetch those on the host long before `first` is ready."""
    leaves, structure = jax.tree.flatten(arrays)
    waiting = {i: x for i, x in enumerate(leaves) if offload.is_on_host(x)}
    waiting = jax.lax.optimization_barrier((waiting, first))[0] if waiting else {}
    return offload.fetch(
        jax.tree.unflatten(structure, (dict(enumerate(leaves)) | waiting).values())
    )


def count_devices(array: jax.Array, replicas: Hashable) -> int:
    """How many devices can share work on it: those along pmap's axis, or else those of its mesh."""
    if replicas is not None:
        return jax.lax.axis_size(replicas)
    return getattr(spread_over(array), "size", 1)


def constrain(array: jax.Array, spec: PartitionSpec | None, model: jax.Array) -> jax.Array:
    """The array with that spec on the mesh of `model`; or, if it is not known, `shard_like` it."""
    if spec is None or offload.is_on_host(array) or not (mesh := spread_over(model)):
        return shard_like(array, model)
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def map_over_devices(
    function: Callable[..., Any], stack: PyTree, specs: PyTree, replicas: Hashable, batch: int
) -> Any:
    """`jax.lax.map(function, stack)`, of which each device does its share, on whole entries.

    Args:
        function: Its results are like its first arguments.
        specs: On a mesh, how each array of the stack is sharded, if that is known.
        replicas: pmap's axis, along which all devices have the same stack; or `None` on a mesh.
        batch: The most entries that a device works on at once.
    """
    first = jax.tree.leaves(stack)[0]
    devices = count_devices(first, replicas)
    share = math.ceil(len(first) / devices)
    batch = max(n for n in range(1, min(batch, share) + 1) if share % n == 0)

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, share * devices - len(x))] + [(0, 0)] * (x.ndim - 1))

    def on_one_device(own: PyTree) -> PyTree:
        return jax.lax.map(function, own, batch_size=batch if batch > 1 else None)

    if devices == 1:
        return on_one_device(stack)
    stack = jax.tree.map(padded, stack)
    if replicas is None:
        results = _on_a_mesh(on_one_device, stack, specs, spread_over(first))
    else:
        start = jax.lax.axis_index(replicas) * share
        own = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, share), stack)
        results = jax.lax.all_gather(on_one_device(own), replicas, tiled=True)
    return jax.tree.map(lambda x: x[: len(first)], results)


def _on_a_mesh(function: Callable[..., Any], stack: PyTree, specs: PyTree, mesh: Any) -> Any:
    """The mesh's axes move to the stack's one dimension at a time, and then back.

    XLA makes each such move one all-to-all. For several at once, it would gather the whole stack.
    """
    main = specs[0] or PartitionSpec()
    unused = tuple(name for name in mesh.axis_names if name not in axes_in(main))
    order = axes_in(jax.P(*main[:1])) + unused + axes_in(jax.P(*main[1:]))

    def moved(direction: int, x: jax.Array, spec: PartitionSpec | None) -> jax.Array:
        if spec is None:
            return x
        route, parts = [spec], [axes_in(jax.P(axes)) for axes in spec]
        for lead in (order[:n] for n in range(1, len(order) + 1)):
            is_whole = all(set(x) <= set(lead) or set(x).isdisjoint(lead) for x in parts)
            if is_whole and set(axes_in(jax.P(*spec[:1]))) <= set(lead):
                route.append(jax.P(lead, *(None if set(x) <= set(lead) else x for x in parts[1:])))
        for stop in route[::direction]:
            x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, stop))
        return x

    options: Any = {"in_specs": jax.P(order), "out_specs": jax.P(order), "check_vma": False}
    results = jax.shard_map(function, mesh=mesh, **options)(
        jax.tree.map(functools.partial(moved, 1), stack, specs)
    )
    return jax.tree.map(functools.partial(moved, -1), results, specs[: len(results)])
