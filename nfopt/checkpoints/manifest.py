"""The manifest: what a checkpoint holds, as JSON.

    format     1
    step       the number of train steps
    arrays     for each: its name in Orbax, keys, shape, dtype, checksum, and a key's key_impl
    empty      the fields of the state that are empty mappings
    optimizer  see `record.py`
    crc32      of all the above

Every later format must keep this item's place, `format` and the recipe for `crc32`. Otherwise this
release would take a newer checkpoint for a damaged one.

Arrays are named by number, since Orbax confuses the paths `a.b/c` and `a/b.c`.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nfopt.arrays.trees import Flat, is_array
from nfopt.checkpoints import arrays
from nfopt.errors import NfoptError, some
from nfopt.train.body import TrainState

FORMAT = 1

Json = dict[str, Any]


class DamageError(NfoptError):
    """A checkpoint is not as it was written."""


def leaves_of(state: TrainState) -> dict[tuple[str, ...], Any]:
    """The arrays and numbers of a state, by their keys from its field on."""
    flat = Flat.of(state)
    pairs = zip(flat.keys, flat.leaves.values(), strict=True)
    return {keys: x for keys, x in pairs if is_array(x) or isinstance(x, bool | int | float)}


def type_of(leaf: Any) -> Json:
    """The shape and dtype in which a leaf is stored."""
    if not is_array(leaf):
        leaf = np.asarray(leaf)
    impl = None
    if arrays.is_key(leaf):
        impl = arrays.key_impl(leaf)
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    return {"shape": list(leaf.shape), "dtype": leaf.dtype.name, "key_impl": impl}


def build(state: TrainState, step: int, optimizer: Json) -> tuple[Json, dict[str, Any]]:
    """The manifest of a state without a device axis, and the arrays to store by name."""
    leaves = leaves_of(state)
    stored = {f"a{i}": arrays.storable(arrays.raw(x)) for i, x in enumerate(leaves.values())}
    sums = checksums(stored)
    listed = [
        {"name": name, "keys": list(keys), **type_of(leaf), "checksum": sums[name]}
        for name, (keys, leaf) in zip(stored, leaves.items(), strict=True)
    ]
    manifest = {
        "format": FORMAT,
        "step": step,
        "arrays": listed,
        "empty": [
            name for name, tree in state._asdict().items() if isinstance(tree, Mapping) and not tree
        ],
        "optimizer": optimizer,
    }
    # Orbax refuses arrays of size zero, which the manifest describes in full.
    return {**manifest, "crc32": _crc(manifest)}, {n: x for n, x in stored.items() if x.size}


def checksums(stored: Mapping[str, Any]) -> dict[str, int]:
    sums = {}
    for name, array in stored.items():
        sums[name] = arrays.checksum(array)
        if sums[name].sharding.num_devices > 1:
            sums[name].block_until_ready()  # On simulated CPU devices, queued collectives deadlock.
    return {name: int(total) for name, total in sums.items()}


def _crc(manifest: Json) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def verified(manifest: Any, step: int) -> Json:
    """The manifest of that step, if it is whole and of a format that we read."""
    if not isinstance(manifest, dict):
        raise DamageError("its manifest is not a mapping")
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    if manifest.get("crc32") != _crc(content):
        raise DamageError("its manifest does not match its checksum")
    if manifest["format"] != FORMAT:
        raise NfoptError(
            f"It has format {manifest['format']}, and this version of nfopt reads format {FORMAT}. "
            "Upgrade nfopt."
        )
    if manifest["step"] != step:
        raise DamageError(f"it holds step {manifest['step']}, so its folder has been renamed")
    return manifest


def path_of(entry: Json) -> str:
    return "/".join(entry["keys"])


def check_fit(entries: list[Json], like: Mapping[tuple[str, ...], Any]) -> None:
    """Raises unless the stored arrays are exactly those of the template."""
    stored = {tuple(entry["keys"]): entry for entry in entries}
    problems = []
    if missing := ["/".join(keys) for keys in like if keys not in stored]:
        problems.append(f"it lacks {some(missing)}")
    if extra := ["/".join(keys) for keys in stored if keys not in like]:
        problems.append(f"the template lacks {some(extra)}")
    for keys, entry in stored.items():
        if keys in like and not _fits(entry, like[keys]):
            wanted = _show(type_of(like[keys]))
            problems.append(f"{path_of(entry)!r} is {_show(entry)}, and {wanted} in the template")
    if problems:
        raise NfoptError(
            f"It does not fit the template: {'; '.join(problems[:5])}. Nothing is cast or "
            "reshaped. To carry a run into a changed model, call restore() without a template, and "
            "pass the optimizer states to adopt."
        )


def _fits(entry: Json, leaf: Any) -> bool:
    return all(entry[key] == value for key, value in type_of(leaf).items())


def _show(entry: Json) -> str:
    return f"{entry['key_impl'] or entry['dtype']}{entry['shape']}"
