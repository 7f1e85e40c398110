"""A state's leading axis, which is pmap's or vmap's. It is dropped where it holds copies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import checksums, devices
from nfopt.arrays.trees import RESERVED, Keys, is_array
from nfopt.checkpoints import arrays, hosts, manifest, plain
from nfopt.checkpoints.manifest import Json
from nfopt.engine.forms import device_axis
from nfopt.errors import NfoptError, some
from nfopt.train.state import TrainState

MODEL_STATES = ("model_state", "ema_model_state", "window_model_state")


def marker(like: TrainState, content: Json) -> Any:
    """An array that has a template's axis and shows how that lies, or `None` if it has no axis.

    Without optimizer states, the axis is the one that all params have beyond the saved ones.
    """
    if like.opt_states is not None:
        return like.opt_states[RESERVED]["count"] if device_axis(like.opt_states) else None
    kept = content["axis"]["arrays"] if "axis" in content else []
    ranks = {tuple(x["keys"]): len(x["shape"]) - (x["keys"] in kept) for x in content["arrays"]}
    leaves = manifest.leaves_of(like).items()
    params = {k: x for k, x in leaves if k[0] == "params" and k in ranks and is_array(x)}
    have_axis = all(len(manifest.type_of(x)["shape"]) == ranks[k] + 1 for k, x in params.items())
    if have_axis and len({x.shape[:1] for x in params.values()}) == 1:
        return next(iter(params.values()))
    return like.step if is_array(like.step) and like.step.ndim == 1 else None


def carriers(state: TrainState, lead: tuple[int, ...]) -> dict[Keys, Any]:
    """The arrays that have the axis. A hand-written loop may keep some on the host, without."""

    def has_axis(keys: Keys, leaf: Any) -> bool:
        if keys == ("rng",):
            return len(manifest.type_of(leaf)["shape"]) > 1
        return leaf.shape[:1] == lead

    leaves = manifest.leaves_of(state).items() if lead else ()
    return {k: x for k, x in leaves if is_array(x) and plain.is_numeric(x) and has_axis(k, x)}


def to_save(state: TrainState) -> tuple[TrainState, Json | None]:
    """The state as it is stored, and the manifest's note on the axis if that is kept."""
    lead = device_axis(state.opt_states)
    with_axis = carriers(state, lead)
    if not with_axis:
        return state, None
    (length,) = lead
    under_pmap = devices.is_pmaps(state.opt_states[RESERVED]["count"])
    differ = [keys for keys, leaf in with_axis.items() if not checksums.same_rows(leaf)]
    # Under pmap, each device may have its own model state. A sweep with a run on each looks alike.
    own = [k for k, leaf in with_axis.items() if k[0] in MODEL_STATES and devices.is_pmaps(leaf)]
    # An array that pmap did not shard has no device axis, even if its first length fits.
    whole = {keys for keys in differ if under_pmap and keys[0] in MODEL_STATES and keys not in own}
    apart = [keys for keys in differ if keys not in (*whole, *own)]
    hosts.each(_check_entries, apart, under_pmap)
    if apart:
        if ("step",) in with_axis:
            state = state._replace(step=_first(state.step))
        fields = {keys[0] for keys in apart}
        note = {
            "length": length,
            "replicas": "rng" not in fields and (under_pmap or fields <= set(MODEL_STATES)),
            "arrays": [list(keys) for keys in carriers(state, lead) if keys not in whole],
        }
        return state, note
    kept = _on_every_device({keys: with_axis[keys] for keys in own}, differ)
    firsts = {k: _first(leaf) for k, leaf in with_axis.items() if k not in (*whole, *kept)}
    length *= jax.process_count()
    note = {"length": length, "replicas": True, "arrays": list(map(list, kept))}
    return manifest.with_leaves(state, firsts | kept), note if kept else None


def _check_entries(apart: list[Keys], under_pmap: bool) -> None:
    """Raises unless a checkpoint can hold a state whose entries differ in those arrays."""
    fields = {keys[0] for keys in apart}
    if "step" in fields:
        raise NfoptError(
            "The entries of the state's leading axis are at different steps, and a checkpoint "
            "has one. Save each in a folder of its own."
        )
    if under_pmap and fields == {"rng"}:
        raise NfoptError(
            "The devices have different keys, and a checkpoint holds one. Save the key that they "
            "come from, and derive theirs with jax.random.fold_in."
        )
    if apart and under_pmap and jax.process_count() > 1:
        raise NfoptError(
            f"The devices differ at {some(map('/'.join, apart))}, and under pmap on several hosts "
            "only a model state may. Average the gradients over all devices, or run on a mesh with "
            "that axis sharded over it."
        )


def _on_every_device(own: dict[Keys, Any], differ: list[Keys]) -> dict[Keys, Any]:
    """Those of pmap's arrays that any two devices differ in, with the entries of all hosts."""
    if jax.process_count() == 1:
        return {keys: leaf for keys, leaf in own.items() if keys in differ}
    numbers = {"/".join(keys): arrays.storable(leaf) for keys, leaf in own.items()}
    hosts.agree({path: x.shape for path, x in numbers.items()}, "Save the same on all.")
    marks = {"/".join(keys): f"host {jax.process_index()}" for keys in own if keys in differ}
    unlike, kept = hosts.differing(checksums.checksums(numbers) | marks), {}
    for keys, leaf in own.items():
        if (path := "/".join(keys)) in unlike:
            rows = np.concatenate(hosts.all_gather(numbers[path]))
            kept[keys] = arrays.shaped_like(rows, None, manifest.type_of(leaf)["key_impl"])
    return kept


def rows_of_this_host(note: Json | None, marked: Any) -> slice | None:
    """Its part of the model states of all hosts, if the template is pmap's on as many devices."""
    if not (
        note and only_model_states(note) and jax.process_count() > 1 and devices.is_pmaps(marked)
    ):
        return None
    count, host = marked.shape[0], jax.process_index()
    fits = note["length"] == count * jax.process_count()
    return slice(host * count, (host + 1) * count) if fits else None


def only_model_states(note: Json | None) -> set[Keys]:
    """The arrays that have kept the axis, if the rest of the state is stored without it."""
    kept = set(map(tuple, note["arrays"])) if note else set()
    return kept if all(keys[0] in MODEL_STATES for keys in kept) else set()


def _first(leaf: Any) -> Any:
    """The first entry. Pmap's goes to the host, as its device may have no room for a copy."""
    if devices.is_pmaps(leaf) and not arrays.is_key(leaf):
        return np.asarray(devices.first_shard(leaf))[0, ...]
    return devices.gather(leaf)


def one_entry(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)


def spread(value: Any, like: Any, marked: Any) -> Any:
    """Copies of a value, laid out like the template's array. `marked` is from `marker`."""
    is_unplaced = isinstance(marked, jax.ShapeDtypeStruct) and devices.sharding_of(marked) is None
    if isinstance(like, np.ndarray):
        return np.array(np.broadcast_to(value, like.shape))
    if devices.is_pmaps(like):
        return jax.block_until_ready(devices.replicate(value, devices.mesh_along(like)))
    if is_unplaced and marked.shape[0] <= jax.local_device_count():
        return jax.block_until_ready(devices.replicate(value, devices.mesh_along(marked)))
    library = jnp if arrays.is_key(like) else np
    return arrays.shaped_like(library.broadcast_to(value, like.shape), like, None)
