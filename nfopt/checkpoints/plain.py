"""The leaves of a state that are not arrays: plain data, functions and other objects."""

import base64
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from nfopt.arrays.trees import Keys, is_array
from nfopt.errors import NfoptError, brief

# By the name in the manifest: the type, to text, and from text.
_KINDS: dict[str, tuple[Any, Any, Any]] = {
    "none": (type(None), lambda _: "", lambda _: None),
    "str": (str, str.__str__, str),
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, float.hex, float.fromhex),
    "complex": (complex, complex.__repr__, complex),
    "bytes": (bytes, lambda x: base64.b64encode(x).decode(), base64.b64decode),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
}
_UNSTORABLE = "gGm"  # NumPy's long doubles, and its spans of time


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is stored as an array."""
    if isinstance(leaf, np.ndarray) and type(leaf) not in (np.ndarray, np.memmap):
        return False  # It has more than its numbers, such as a mask.
    if isinstance(leaf, np.ndarray | np.generic):
        is_number = leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
        return is_number and leaf.dtype.isnative and leaf.dtype.char not in _UNSTORABLE
    return is_array(leaf) or isinstance(leaf, float) or _is_int64(leaf)


def _is_int64(leaf: Any) -> bool:
    return isinstance(leaf, int) and -(2**63) <= leaf < 2**63


def is_plain(leaf: Any) -> bool:
    """Whether a leaf is of a type that the manifest holds for a state, whose floats are arrays."""
    kinds = (kind for kind, _, _ in _KINDS.values() if kind is not float)
    return any(isinstance(leaf, kind) for kind in kinds)


def entries(leaves: Mapping[Keys, Any]) -> list[dict[str, Any]]:
    """The plain data that is not stored as arrays. Outside a model state, `None` is no data."""
    return [
        {"keys": list(keys), **as_text(leaf)}
        for keys, leaf in leaves.items()
        if is_plain(leaf)
        and not is_numeric(leaf)
        and (leaf is not None or keys[:-1][:1] == ("model_state",))
    ]


def as_text(leaf: Any) -> dict[str, str]:
    return next(
        {"type": name, "text": to_text(leaf)}
        for name, (kind, to_text, _) in _KINDS.items()
        if isinstance(leaf, kind)
    )


def value_of(entry: dict[str, Any]) -> Any:
    return _KINDS[entry["type"]][2](entry["text"])


def values(listed: list[dict[str, Any]]) -> dict[Keys, Any]:
    return {tuple(entry["keys"]): value_of(entry) for entry in listed}


def typed_like(value: Any, like: Any) -> Any:
    """A saved value in the template's type where that is a variant of its own, such as an enum."""
    is_variant = isinstance(like, bytearray if isinstance(value, bytes) else type(value))
    keeps_type = value is None or isinstance(like, bool)
    return type(like)(value) if is_variant and not keeps_type else value


def is_code(leaf: Any) -> bool:
    """Whether it is a function, class or dtype. An instance with `__call__` may have a state."""
    owner = getattr(leaf, "__self__", None)
    if not (owner is None or isinstance(owner, ModuleType | type)):
        return False  # A method's object may have a state too.
    is_named = callable(leaf) and hasattr(leaf, "__name__")
    return is_named or isinstance(leaf, functools.partial | np.dtype)


def was_omitted(leaf: Any, omits: str | None) -> bool:
    """Whether an earlier release left such a leaf out of a checkpoint. See `older.upgraded`."""
    if omits is None or leaf is None or is_numeric(leaf) or is_code(leaf):
        return False
    return omits == "data" or not is_plain(leaf)


def refusal(keys: Keys, leaf: Any) -> NfoptError:
    """The error for a leaf that a checkpoint cannot hold."""
    what, fix = type(leaf).__name__, "Make it arrays, numbers or strings, in dicts and lists."
    if isinstance(leaf, np.random.Generator):
        fix = "Save its bit_generator.state, and assign that again after a restore."
    elif isinstance(leaf, np.ma.MaskedArray):
        fix = "Save its data and its mask as two arrays."
    elif type(leaf) is np.ndarray:
        what += f" of dtype {leaf.dtype}"
        fix = fix if leaf.dtype.isnative else "Convert it with x.astype(x.dtype.newbyteorder('='))."
    return NfoptError(f"A checkpoint cannot hold the {what} at {brief('/'.join(keys))}. {fix}")
