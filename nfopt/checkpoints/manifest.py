"""The manifest: what a checkpoint holds, as JSON. For one state:

    format     1
    step       the number of train steps
    arrays     for each: its name in Orbax, keys, shape, dtype, checksum, and a key's key_impl
    non_finite how many arrays hold a NaN or an infinity: among the params, and among the rest
    plain      for each leaf of plain data that is not an array: keys, type and text
    axis       only where the state keeps a leading axis: its length, the keys of the arrays that
               have it, and whether its entries are replicas of one run
    empty      the fields of the state that are empty mappings
    optimizer  see `record.py`
    crc32      of all the above

For a dict of states and plain data:

    format     2
    step       the sum of the states' steps
    arrays     as above, of them all. The keys start with that in the dict
    non_finite as above
    states     by key: each one's step, plain, axis, empty and optimizer, as above
    data       by key: see `data.py`
    crc32      of all the above

Every later format must keep this item's place, `format` and the recipe for `crc32`. Otherwise this
release would take a newer checkpoint for a damaged one.

Arrays are named by number, since Orbax confuses the paths `a.b/c` and `a/b.c`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.trees import Flat, Keys, is_array
from nfopt.checkpoints import arrays, changes, plain
from nfopt.checkpoints.faults import DamageError, NewerFormatError
from nfopt.checkpoints.hosts import crc
from nfopt.errors import NfoptError, some
from nfopt.hypers import Hyper
from nfopt.train.state import TrainState

SINGLE, DICT = 1, 2  # the formats

STEP = re.compile(r"0|[1-9][0-9]*")  # the name of a step's folder, which holds these items
ARRAYS, MANIFEST, CLAIM = "arrays", "manifest", "nfopt_claim.txt"
NOTES, COMMIT = "_CHECKPOINT_METADATA", "commit_success.txt"  # as Orbax names them
ITEMS = (ARRAYS, MANIFEST, NOTES, CLAIM, COMMIT)

Json = dict[str, Any]


def leaves_of(state: TrainState) -> dict[Keys, Any]:
    """The leaves of a state, by their keys from its field on."""
    flat = Flat.of(state)
    return dict(zip(flat.keys, flat.leaves.values(), strict=True))


def with_leaves(state: TrainState, changed: Mapping[Keys, Any]) -> TrainState:
    return Flat.of(state).rebuild({"/".join(keys): leaf for keys, leaf in changed.items()})


def step_number(step: Any) -> int:
    """A step as an `int`, from a whole number of any type."""
    Hyper(within="[0, inf)", kind="whole").check("step", np.asarray(step).tolist())
    return int(step)


def type_of(leaf: Any) -> Json:
    """The shape and dtype in which a leaf is stored."""
    if not is_array(leaf):
        leaf = np.asarray(leaf if plain.is_numeric(leaf) else 0)  # 0 for an int of any size
    impl = None
    if arrays.is_key(leaf):
        impl = arrays.key_impl(leaf)
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    return {"shape": list(leaf.shape), "dtype": leaf.dtype.name, "key_impl": impl}


def notes_on(state: TrainState, optimizer: Json, axis: Json | None) -> Json:
    """All that a manifest says of a state besides its arrays."""
    return {
        "step": step_number(state.step),
        "plain": plain.entries(leaves_of(state)),
        **({"axis": axis} if axis else {}),
        "empty": [
            name for name, tree in state._asdict().items() if isinstance(tree, Mapping) and not tree
        ],
        "optimizer": optimizer,
    }


def states_in(manifest: Json) -> dict[str | None, Json]:
    """Each state's part of a manifest, as format 1 has it, by its key in the dict or by `None`."""
    if manifest["format"] == SINGLE:
        return {None: manifest}

    def arrays_of(name: str) -> list[Json]:
        return [x | {"keys": x["keys"][1:]} for x in manifest["arrays"] if x["keys"][0] == name]

    return {name: x | {"arrays": arrays_of(name)} for name, x in manifest["states"].items()}


def params_in(state: Json) -> dict[Keys, jax.ShapeDtypeStruct]:
    """The shapes of the model in a state's part of a manifest, without any leading axis."""
    with_axis = state["axis"]["arrays"] if "axis" in state else []
    return {
        tuple(x["keys"]): jax.ShapeDtypeStruct(
            x["shape"][x["keys"] in with_axis :], jnp.dtype(x["dtype"])
        )
        for x in state["arrays"]
        if x["keys"][0] == "params"
    }


def is_same_state(saved: Json, now: Json) -> bool:
    """Whether a manifest that was read describes the same state as a new one."""
    before, after = states_in(saved), states_in(now)
    if before.keys() != after.keys() or saved["arrays"] != now["arrays"]:
        return False
    return json.dumps(saved.get("data")) == json.dumps(now.get("data")) and all(
        all(old[key] == after[name][key] for key in ("step", "empty"))
        and (old["plain"] == after[name]["plain"] or old["omits"] == "data")
        and not changes.differences(old["optimizer"], after[name]["optimizer"])
        for name, old in before.items()
    )


def step_at_start(text: bytes | None) -> int | None:
    """The step that the first bytes of a manifest name, if they are a manifest's."""
    found = re.match(rb'\{"format": \d+, "step": (\d+), "arrays": \[', text or b"")
    return int(found[1]) if found else None


def sealed(content: Json) -> Json:
    return {**content, "crc32": crc(content)}


def verified(manifest: Any, step: int) -> Json:
    """The manifest of that step, if it is whole and of a format that we read."""
    if not isinstance(manifest, dict):
        raise DamageError("its manifest is not a mapping")
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    if manifest.get("crc32") != crc(content):
        raise DamageError("its manifest does not match its checksum")
    if manifest["format"] not in (SINGLE, DICT):
        raise NewerFormatError(
            f"It has format {manifest['format']}, and this version of nfopt reads formats "
            f"{SINGLE} and {DICT}. Upgrade nfopt."
        )
    if manifest["step"] != step:
        raise DamageError(f"it holds step {manifest['step']}, so its folder has been renamed")
    return manifest


def path_of(entry: Json) -> str:
    return "/".join(entry["keys"])


def check_fit(
    entries: list[Json], data: Mapping[Keys, Any], like: Mapping[Keys, Any], omits: str | None
) -> None:
    """Raises unless the stored arrays and plain data are exactly those of the template."""
    stored = {tuple(entry["keys"]): entry for entry in entries}
    needed = [
        keys
        for keys, leaf in like.items()
        if not (leaf is None or plain.is_code(leaf) or plain.was_omitted(leaf, omits))
    ]
    problems = []
    if missing := [keys for keys in needed if keys not in stored and keys not in data]:
        problems.append(f"it lacks {some(map('/'.join, missing))}")
    held = [*stored, *(keys for keys, value in data.items() if value is not None)]
    if extra := [k for k in held if k not in like or (k in stored and like[k] is None)]:
        problems.append(f"the template lacks {some(map('/'.join, extra))}")
    for keys, entry in stored.items():
        if like.get(keys) is not None and (problem := misfit(entry, like[keys])):
            problems.append(problem)
    for keys, value in data.items():
        if keys in like and not plain.is_plain(like[keys]):
            found, wanted = _show_leaf(value), _show_leaf(like[keys])
            problems.append(f"{'/'.join(keys)!r} is {found}, and {wanted} in the template")
    if problems:
        raise NfoptError(
            f"It does not fit the template: {'; '.join(problems[:5])}. Nothing is cast or "
            "reshaped. To carry a run into a changed model, call restore() without a template, and "
            "pass the optimizer states to adopt."
        )


def misfit(entry: Json, leaf: Any) -> str | None:
    """How a stored array differs from the template's leaf, if it does."""
    if _fits(entry, leaf):
        return None
    return f"{path_of(entry)!r} is {_show(entry)}, and {_show_leaf(leaf)} in the template"


def _fits(entry: Json, leaf: Any) -> bool:
    # Of a masked array or a matrix, earlier releases stored the numbers alone.
    leaf = np.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf
    if not (plain.is_numeric(leaf) or isinstance(leaf, int)):
        return False
    if type(leaf) is int and (entry["shape"], entry["dtype"]) == ([], "uint64"):
        return True  # as 0.1 stored those from 2^63 on
    return all(entry[key] == value for key, value in type_of(leaf).items())


def _show_leaf(leaf: Any) -> str:
    return _show(type_of(leaf)) if plain.is_numeric(leaf) else f"of type {type(leaf).__name__}"


def _show(entry: Json) -> str:
    return f"{entry['key_impl'] or entry['dtype']}{entry['shape']}"
