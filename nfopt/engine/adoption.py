"""Carrying one optimizer's states over to another."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import shardings
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.engine import joint
from nfopt.engine.layout import Layout, States, placements
from nfopt.errors import some
from nfopt.storage.precision import COMPENSATION, SCALE
from nfopt.storage.store import ERROR, EXACT
from nfopt.wrappers import WRAPPERS
from nfopt.wrappers.run import Entry

logger = logging.getLogger("nfopt")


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
