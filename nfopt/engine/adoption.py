"""Carrying one optimizer's states over to another."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from nfopt.arrays import checksums, devices, shardings
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.engine import joint
from nfopt.engine.layout import Layout, States, device_axis, placements
from nfopt.errors import NfoptError, some
from nfopt.storage.precision import COMPENSATION, SCALE
from nfopt.storage.store import ERROR, EXACT
from nfopt.wrappers import WRAPPERS
from nfopt.wrappers.run import Entry

logger = logging.getLogger("nfopt")


def adopt_along(layout: Layout, params: Mapping[str, Any], old: Mapping[str, Any]) -> States:
    """`adopt`, where the params, the states or both may have pmap's or vmap's leading axis."""
    has_axis = (
        any(x.ndim > layout.plan.trained[path].ndim for path, x in params.items()),
        bool(device_axis(old)),
    )
    if not any(has_axis):
        return adopt(layout, params, old)
    carriers = [tree for tree, has in zip((params, old), has_axis, strict=True) if has]
    guide = old[RESERVED]["count"] if has_axis[1] else next(iter(params.values()))
    length = guide.shape[0]
    for path, leaf in Flat.of(old).leaves.items() if has_axis[1] else ():
        if leaf is not None and jnp.shape(leaf)[:1] != (length,):
            raise NfoptError(
                f"The old states have a leading axis of {length}, but the one at {path!r} has "
                f"shape {jnp.shape(leaf)}. Give all of them the axis, or none."
            )
    leaves = jax.tree.leaves(carriers)
    mesh = next((devices.mesh_along(x) for x in (guide, leaves[0]) if devices.is_pmaps(x)), None)
    if all(map(checksums.same_rows, leaves)):
        pairs = zip((params, old), has_axis, strict=True)
        states = adopt(layout, *(devices.gather(tree) if has else tree for tree, has in pairs))
        is_fetched = isinstance(guide, np.ndarray) and length <= jax.local_device_count()
        if mesh is not None or is_fetched:  # One device may have no room for all the copies.
            return devices.replicate(states, mesh or devices.mesh_along(guide))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape)), states)
    if len(lengths := {x.shape[0] for x in leaves}) > 1:
        raise NfoptError(
            f"The params and the old states have leading axes of {sorted(lengths)}, whose entries "
            "differ. Pass as many of each."
        )
    each = jax.vmap(functools.partial(adopt, layout), [0 if has else None for has in has_axis])
    if mesh is not None:
        by_device = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
        return jax.jit(each, out_shardings=by_device)(params, old)
    return each(params, old)


def adopt(layout: Layout, params: Mapping[str, Any], old: Mapping[str, Any]) -> States:
    """States of that layout, with all of `old` that still fits."""
    found = {path: _carried(layout, path, layout.entry_in(old, path)) for path in layout.entries}
    old_shared = {n: x for n, x in old[RESERVED].items() if _fits(x, layout.shared.get(n))}
    for group in filter(joint.is_joint, layout.plan.active):
        # Its parameters share values such as a count, so they go on or start afresh together.
        if joint.shared_key(group) not in old_shared or not all(found[p] for p in group.paths):
            old_shared.pop(joint.shared_key(group), None)
            found.update({path: {} for path in group.paths})
    carried = {path: entry for path, entry in found.items() if entry}

    entries, shared = layout.split(layout.fresh(params))
    for path, entry in entries.items():
        entry.update(layout.wrapper_buffers(path, params[path]), **found[path])
    states = jax.tree.map(_retyped, layout.join(entries, {**shared, **old_shared}), layout.tree)

    kept, made = list(carried), [path for path in entries if path not in carried]
    made += [f"{path}/{n}" for path in kept for n in entries[path] if n not in carried[path]]
    left = Flat.of(layout.join(carried, old_shared)).leaves
    dropped = [path for path in Flat.of(old).leaves if path not in left]
    for verb, paths in (("kept", kept), ("made", made), ("dropped", dropped)):
        logger.info("adopt %s %d: %s", verb, len(paths), some(paths, most=20))
    return jax.tree.map(shardings.put, states, layout.shardings(placements(params)))


def _carried(layout: Layout, path: str, old: Entry) -> Entry:
    """What a parameter keeps of its old state: nothing, unless all its rule's buffers fit."""
    shapes, compensation = layout.entries[path], (COMPENSATION, COMPENSATION + SCALE)
    in_use = {name for layer in layout.plan.layers for name in layer.wrapper.buffers}
    any_wrappers = {name for wrapper in WRAPPERS.values() for name in wrapper.buffers}
    own = {n: shape for n, shape in shapes.items() if n not in in_use and n not in compensation}
    spare = {n for n in old if n in any_wrappers or n in compensation or n.endswith((EXACT, ERROR))}
    if not _fits({n: x for n, x in old.items() if n in own or n not in spare}, own):
        return {}
    same_format = all((name in old) == (name in shapes) for name in compensation)
    usable = [n for n in shapes if n in old and (same_format or n not in compensation)]
    return {name: old[name] for name in usable if _fits(old[name], shapes[name])}


def _fits(entry: PyTree, shapes: PyTree) -> bool:
    return jax.tree.map(jnp.shape, entry) == jax.tree.map(jnp.shape, shapes)


def _retyped(array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    return array if getattr(array, "dtype", None) == like.dtype else jnp.asarray(array, like.dtype)
