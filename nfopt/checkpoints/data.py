"""The plain data of a dict checkpoint, as JSON that keeps its containers and types.

Unlike a model state, it may change its form during a run, as a list does that grows. So it is
rebuilt from the manifest, and a template only places its arrays and supplies its classes.

`None`, bools, strings, lists, finite floats and small ints are JSON's own. All else has a `type`:

    dict, tuple   `items`: pairs of key and value, or values
    node          `items`: any other pytree's children, by name; `class`, for one of `_CLASSES`
    array         `name`: that of its entry among the manifest's arrays; `kind`: see `_kind_of`
    the rest      `text`, as in `plain.py`
"""

import collections
import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from nfopt.arrays import devices
from nfopt.arrays.trees import Keys, is_array, key_name
from nfopt.checkpoints import manifest, plain
from nfopt.checkpoints.manifest import Json
from nfopt.errors import NfoptError, brief, some
from nfopt.train.state import TrainState

_LARGEST = 2**53  # of the ints that every reader of JSON keeps exactly
_CLASSES = {cls.__name__: cls for cls in (collections.Counter, collections.OrderedDict)}
_DICTS = (dict, collections.defaultdict, *_CLASSES.values())
_HOST_KINDS = {"numpy": np.zeros(0), "scalar": np.float32(0)}  # a template for each


def encode(value: Any, keys: Keys, store: Callable[[Keys, Any], str]) -> Any:
    """The JSON of the value at `keys`. `store` takes each array, and returns its name."""

    def child(name: Any, value: Any) -> Any:
        return encode(value, (*keys, str(name)), store)

    if isinstance(value, jax.Array | np.ndarray | np.generic) and plain.is_numeric(value):
        if devices.is_deleted(value):
            raise NfoptError(f"The array at {_path(keys)} was donated. Save a live one.")
        return {"type": "array", "name": store(keys, value), "kind": _kind_of(value)}
    if _is_scalar(value):
        return _scalar(value)
    if type(value) is dict:
        return {"type": "dict", "items": [[_key(k, keys), child(k, x)] for k, x in value.items()]}
    if type(value) in (list, tuple):
        items = [child(index, x) for index, x in enumerate(value)]
        return items if type(value) is list else {"type": "tuple", "items": items}
    if isinstance(value, TrainState):
        raise NfoptError(f"The TrainState at {_path(keys)} must be at the top of the dict.")
    node, cls = children(value), type(value)
    if node is None:
        raise plain.refusal(keys, value)
    # The keys of a dict keep their types, so that it may grow.
    pairs = value.items() if isinstance(value, dict) else node[0].items()
    encoded = {"type": "node", "items": [[_key(k, keys), child(k, x)] for k, x in pairs]}
    return encoded | ({"class": cls.__name__} if cls in _CLASSES.values() else {})


def decode(saved: Any, like: Any, keys: Keys, load: Callable[[Json, Any], Any]) -> Any:
    """The value that was saved. `load` takes an array's JSON, and the leaf that it is to be like.

    `like` is what the template has at `keys`, or `None`. Raises if that asks for what is not there.
    """
    kind = saved["type"] if isinstance(saved, dict) else type(saved).__name__
    if kind == "array":
        return load(saved, like if _has_a_place(like) else _HOST_KINDS.get(saved["kind"]))
    if _has_a_place(like):
        raise _misfit(f"{_path(keys)} is of type {kind}, and an array in the template", keys)
    if kind not in ("list", "tuple", "dict", "node"):
        return plain.typed_like(plain.value_of(saved) if isinstance(saved, dict) else saved, like)

    likes, treedef = children(like) or ({}, None)
    items = saved if kind == "list" else saved["items"]
    if kind in ("list", "tuple"):
        given = [*likes.values()]
        given += [_class_of(given[-1] if given else None, x) for x in items[len(given) :]]
        values = [decode(x, given[i], (*keys, str(i)), load) for i, x in enumerate(items)]
        return values if kind == "list" else tuple(values)
    names = (decode(name, None, keys, load) for name, _ in items)
    found = {
        name: decode(x, likes.get(str(name)), (*keys, str(name)), load)
        for name, (_, x) in zip(names, items, strict=True)
    }
    saved_names = {str(name) for name in found}
    if lacking := ["/".join((*keys, name)) for name in likes if name not in saved_names]:
        raise _misfit(f"it lacks {some(lacking)}", keys)
    if "class" in saved:
        return _CLASSES[saved["class"]](found)
    if kind == "node" and isinstance(like, dict):  # such as a defaultdict, which may have grown
        grown = copy.copy(like)
        grown.clear()
        grown.update(found)
        return grown
    if kind == "dict" or treedef is None:
        return found
    if extra := ["/".join((*keys, name)) for name in found if name not in likes]:
        raise _misfit(f"the template lacks {some(extra)}", keys)
    return treedef.unflatten(found[name] for name in likes)


def wanted(saved: Any, like: Any, name: str, entries: Mapping[str, Json]) -> dict[str, Any]:
    """By name, the arrays of a value, each with the leaf that it is to be like."""
    likes = {}

    def note(array: Json, like: Any) -> Any:
        entry, likes[array["name"]] = entries[array["name"]], like
        if _has_a_place(like) and (problem := manifest.misfit(entry, like)):
            raise _misfit(problem, tuple(entry["keys"]))
        return like

    decode(saved, like, (name,), note)
    return likes


def _class_of(last: Any, saved: Any) -> Any:
    """The template for a list's new entry: an empty twin of its `last`, if that has its fields."""
    fields, treedef = children(last) or ({}, None)
    is_node = isinstance(saved, dict) and saved["type"] == "node"
    if treedef is None or not is_node or [name for name, _ in saved["items"]] != [*fields]:
        return None
    return treedef.unflatten([None] * len(fields))


def _key(key: Any, keys: Keys) -> Any:
    """The JSON of a key of the dict at `keys`."""
    if type(key) is tuple:
        return {"type": "tuple", "items": [_key(part, keys) for part in key]}
    if not _is_scalar(number := key.item() if isinstance(key, np.generic) else key):
        raise NfoptError(
            f"A checkpoint cannot hold the key {brief(key)} of the dict at {_path(keys)}. Use "
            "numbers, strings or tuples of them."
        )
    return _scalar(number)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or plain.is_plain(value)


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and abs(value) <= _LARGEST:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return plain.as_text(value)


def _kind_of(array: Any) -> str:
    if isinstance(array, jax.Array):
        return "jax"
    return "numpy" if isinstance(array, np.ndarray) else "scalar"


def _has_a_place(like: Any) -> bool:
    """Whether a template's leaf says where an array goes: a JAX array or a shape does."""
    return is_array(like) and not isinstance(like, np.ndarray | np.generic)


def children(value: Any) -> tuple[dict[str, Any], Any] | None:
    """A container's children by name, and the treedef that rebuilds it. `None` for a leaf."""
    if type(value) in _DICTS:  # JAX would sort its keys, which may be of several types.
        return {str(name): x for name, x in value.items()}, None
    # Asking `x is not value` would go on for ever in one that holds itself.
    is_child = iter([False])
    pairs, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda _: next(is_child, True))
    if value is None or (pairs and not pairs[0][0]):
        return None
    return {key_name(path[0]): x for path, x in pairs}, treedef


def _path(keys: Keys) -> str:
    return brief("/".join(keys))


def _misfit(problem: str, keys: Keys) -> NfoptError:
    return NfoptError(
        f"It does not fit the template: {problem}. To get {brief(keys[0])} as it was saved, put "
        "None there in the template."
    )
