"""Carrying one optimizer's states over to another."""

import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from nfopt.arrays import checksums, devices, offload, shardings
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.engine import group_rules
from nfopt.engine.forms import device_axis
from nfopt.engine.fresh import make_states
from nfopt.engine.packing import States
from nfopt.engine.state_shardings import shardings_by_path
from nfopt.engine.state_spec import StateSpec, wrapper_buffers
from nfopt.errors import NfoptError, some
from nfopt.modifiers.hyperball import RADIUS
from nfopt.plan.group import Group, in_group
from nfopt.storage.precision import COMPENSATION, SCALE, Format, Int8, half_way
from nfopt.storage.sketch_store import ERROR, EXACT
from nfopt.wrappers.base import WRAPPERS
from nfopt.wrappers.data import ParamState

logger = logging.getLogger("nfopt")


class Options(NamedTuple):
    reset: Collection[str]  # the paths that start afresh
    count: Any  # of updates, or None for the old one
    checks_schedules: bool = True  # whether one may have ended by the old count
    checks_origin: bool = False  # whether a buffer may be another array's, or another rule's
    places: States | None = None  # shardings. By default, buffers follow their parameters.


def adopt_along(
    spec: StateSpec, params: Mapping[str, Any], old: Mapping[str, Any], options: Options
) -> States:
    """`adopt`, where the params, the states or both may have pmap's or vmap's leading axis."""
    adopt = functools.partial(_adopt, spec, options)
    is_longer = (x.ndim > spec.plan.trained[path].ndim for path, x in params.items())
    has_axis = any(is_longer), bool(device_axis(old))
    if not any(has_axis):
        return adopt(params, old)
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
        states = adopt(*(devices.gather(tree) if has else tree for tree, has in pairs))
        is_fetched = isinstance(guide, np.ndarray) and length <= jax.local_device_count()
        if mesh is not None or is_fetched:  # One device may have no room for all the copies.
            return devices.replicate(states, mesh or devices.mesh_along(guide))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape)), states)
    if len(lengths := {x.shape[0] for x in leaves}) > 1:
        raise NfoptError(
            f"The params and the old states have leading axes of {sorted(lengths)}, whose entries "
            "differ. Pass as many of each."
        )
    each = jax.vmap(adopt, [0 if has else None for has in has_axis])
    if mesh is not None:
        by_device = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
        return jax.jit(each, out_shardings=by_device)(params, old)
    return each(params, old)


def _adopt(
    spec: StateSpec, options: Options, params: Mapping[str, Any], old: Mapping[str, Any]
) -> States:
    """States that fit `spec`, with all of `old` that still fits."""
    found = {
        path: {} if path in options.reset else _carried(spec, path, spec.state_in(old, path))
        for path in spec.param_states
    }
    old_shared = {n: x for n, x in old[RESERVED].items() if _fits(x, spec.shared.get(n))}
    for group in filter(lambda group: group.has_group_rule, spec.plan.active):
        old_shared.pop(key := group_rules.shared_key(group), None)
        if (own := _of_group(spec, group, found, old[RESERVED])) is None:
            found.update({path: {} for path in group.paths})
        else:
            old_shared[key] = own
    if not all(found.values()):
        stale = {name for wrapper in spec.plan.wrappers for name in wrapper.cls.reset_on_adopt}
        old_shared = {name: x for name, x in old_shared.items() if name not in stale}
    kept = {path: state for path, state in found.items() if state}

    places = options.places
    fresh = make_states(spec, params) if places is None else make_states(spec, places=places)
    param_states, shared = spec.split(fresh)
    del fresh  # so that each array goes when an old one takes its place
    for path, state in param_states.items():
        state.update(wrapper_buffers(spec.plan, path, params[path]), **found[path])
    shared |= old_shared | ({} if options.count is None else {"count": options.count})

    made = [path for path in param_states if path not in kept]
    made += [f"{path}/{n}" for path in kept for n in param_states[path] if n not in kept[path]]
    left = Flat.of(spec.join(kept, old_shared)).leaves
    dropped = [path for path in Flat.of(old).leaves if path not in left]
    for verb, paths in (("kept", list(kept)), ("made", made), ("dropped", dropped)):
        logger.info("adopt %s %d: %s", verb, len(paths), some(paths, most=20))
    places = spec.shardings(shardings_by_path(params)) if places is None else places
    return jax.tree.map(_put, spec.join(param_states, shared), spec.tree, places)


def _of_group(
    spec: StateSpec, group: Group, found: Mapping[str, ParamState], old_shared: ParamState
) -> ParamState | None:
    """The old values that an optax group's parameters share, if any of those go on."""
    going = [path for path in group.paths if found[path]]
    shapes = spec.shared[group_rules.shared_key(group)]
    candidates = {
        key: x
        for key, x in sorted(old_shared.items())
        if group_rules.is_own(key) and _fits(x, shapes) and going
        if key <= group_rules.key_at(min(going))
    }
    if not candidates:
        return None
    fresh = [path for path in group.paths if not found[path]]
    if fresh and shapes and not group_rules.counts_apart(spec.plan, group):
        with in_group(group):
            raise NfoptError(
                f"{some(fresh)} would start afresh in the middle of {group.cls.__name__}'s run, "
                "whose state is for the whole group. Give them a group of their own; or, to start "
                "the whole group again, name all of it in reset."
            )
    # A group's key is its first path, so that of the group which these came from is the nearest.
    return candidates[max(candidates)]


def fits(spec: StateSpec, path: str, old: ParamState, lead: tuple[int, ...]) -> bool:
    """Whether the parameter would keep that state, whose buffers have the leading axes `lead`."""
    dtype = jnp.result_type(float)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[len(lead) :], dtype), old)
    return bool(jax.eval_shape(functools.partial(_carried, spec, path), shapes | {"step": 0}))


def _carried(spec: StateSpec, path: str, old: ParamState) -> ParamState:
    """What a parameter keeps of its old state: nothing, unless all its rule's buffers fit."""
    shapes, compensation = spec.param_states[path], (COMPENSATION, COMPENSATION + SCALE)
    old = _converted(spec, path, old)
    in_use = {name for wrapper in spec.plan.wrappers for name in wrapper.cls.buffers}
    any_wrappers = {name for wrapper in WRAPPERS.values() for name in wrapper.buffers}
    if spec.plan.group_of[path].modifiers.hyperball:
        in_use.add(RADIUS)
    any_wrappers.add(RADIUS)  # It comes and goes as their buffers do.
    own = {n: shape for n, shape in shapes.items() if n not in in_use and n not in compensation}
    spare = {n for n in old if n in any_wrappers or n in compensation or n.endswith((EXACT, ERROR))}
    if not _fits({n: x for n, x in old.items() if n in own or n not in spare}, own):
        return {}
    same_format = all((name in old) == (name in shapes) for name in compensation)
    usable = [n for n in shapes if n in old and (same_format or n not in compensation)]
    return {name: old[name] for name in usable if _fits(old[name], shapes[name])}


def _converted(spec: StateSpec, path: str, old: ParamState) -> ParamState:
    """The state with the rule's optional buffers as they are now, and in or out of int8."""
    leaf, shapes, state = spec.plan.leaves[path], spec.param_states[path], dict(old)
    for name, source in leaf.group.cls.optional_buffers.items():
        for end in ("", SCALE):
            if name not in shapes:
                state.pop(name + end, None)
            elif name not in old and source + end in old:
                state[name + end] = old[source + end]
    for name, form in leaf.store.formats.items():
        was_int8 = name + SCALE in state
        if was_int8 != isinstance(form, Int8) and _fits(state.get(name), shapes[name]):
            before = (Int8 if was_int8 else Format)(name, form.signed, form.dtype)
            state |= _recoded(before, form, offload.fetch({k: state.pop(k) for k in before.keys}))
    return state


@jax.jit(static_argnums=(0, 1))
def _recoded(before: Format, after: Format, stored: ParamState) -> ParamState:
    return after.encode(before.decode(stored), half_way)


def _fits(state: PyTree, shapes: PyTree) -> bool:
    return jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, shapes)


def _put(array: Any, like: jax.ShapeDtypeStruct, place: Any) -> jax.Array:
    """A copy in that dtype and place. Offloaded buffers pass through the device one at a time."""
    array = offload.fetch(array)
    is_typed = getattr(array, "dtype", None) == like.dtype
    return shardings.put(array if is_typed else jnp.asarray(array, like.dtype), place)
