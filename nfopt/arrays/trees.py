"""Pytrees as flat dicts keyed by path, and back."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.sparse import is_sparse
from nfopt.errors import NfoptError

PyTree = Any
Keys = tuple[str, ...]
RESERVED = "_nfopt"  # the key of what belongs to no one parameter, so no path can be it


@dataclass(frozen=True)
class Flat:
    """A pytree's leaves by path. `None` and `SparseGrad` count as leaves."""

    leaves: dict[str, Any]
    keys: list[Keys]
    treedef: Any

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_leaf)
        keys = [tuple(map(key_name, key_path)) for key_path, _ in pairs]
        if any(leaf_keys[-1:] == ("value",) for leaf_keys in keys):
            keys = _without_variables(tree, keys)
        leaves: dict[str, Any] = {}
        for leaf_keys, (_, leaf) in zip(keys, pairs, strict=True):
            path = "/".join(leaf_keys)
            if path in leaves:
                first = keys[list(leaves).index(path)]
                raise NfoptError(
                    f"Two leaves have the path {path!r}: {first} and {leaf_keys}. Rename one."
                )
            leaves[path] = leaf
        return cls(leaves, keys, treedef)

    def rebuild(self, changed: Mapping[str, Any]) -> PyTree:
        """The tree in its own containers, with the leaves of `changed` swapped in."""
        return self.treedef.unflatten(changed.get(path, leaf) for path, leaf in self.leaves.items())


def _is_leaf(node: object) -> bool:
    return node is None or is_sparse(node)


def _without_variables(tree: PyTree, keys: list[Keys]) -> list[Keys]:
    """Flax NNX passes a tree now with its `Variable` boxes and now without, so paths skip them."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    boxed = jax.tree.leaves_with_path(tree, lambda x: _is_leaf(x) or isinstance(x, variable))
    return [tuple(map(key_name, path)) for path, _ in boxed] if len(boxed) == len(keys) else keys


def key_name(key: Any) -> str:
    if type(key) is jax.tree_util.DictKey:
        return str(key.key)
    return jax.tree_util.keystr((key,), simple=True)


def nest(
    entries: Iterable[tuple[Keys, Mapping[str, Any]]], into: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Nested dicts with the items of each entry under its keys."""
    root = {} if into is None else into
    for keys, entry in entries:
        node = root
        for key in keys:
            node = node.setdefault(key, {})
        node.update(entry)
    return root


def lookup(tree: Any, keys: Keys) -> Any:
    """What nested mappings hold under `keys`, or `None`."""
    for key in keys:
        if not isinstance(tree, Mapping):
            return None
        tree = tree.get(key)
    return tree


def is_bias(path: str) -> bool:
    """Whether Haiku, Flax, Equinox or PyTorch would call a bias so, also in a metadata box."""
    return re.split("[/.]", path.removesuffix("/value"))[-1] in ("b", "bias", "offset")


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_trainable(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def map_floats(function: Callable[..., Any], tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map`, but leaves of `tree` that are not floating-point stay as they are."""
    return jax.tree.map(lambda x, *ys: function(x, *ys) if is_trainable(x) else x, tree, *rest)


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
