"""Flax's boxes around arrays, such as `nn.Partitioned`, and the shardings that they ask for.

Flax is never imported here: a tree can only hold its boxes if the user has imported it.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import PartitionSpec

from nfopt.arrays.trees import PyTree, key_name


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Box:
    """Stands in for one of Flax's metadata boxes, where only the paths are known."""

    value: Any


def is_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def is_box(node: Any) -> bool:
    """Whether it is one of linen's metadata boxes, or a variable of NNX."""
    linen = getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ())
    return isinstance(node, (Box, linen)) or is_variable(node)


def _boxes(tree: PyTree) -> Iterator[tuple[str, str, Any]]:
    """The path of each box's one array, the box's own path, and the box."""
    for outer, node in jax.tree.leaves_with_path(tree, is_box):
        if is_box(node) and len(inside := jax.tree.leaves_with_path(node)) == 1:
            whole = outer if is_variable(node) else outer + inside[0][0]  # as in `Flat`
            yield "/".join(map(key_name, whole)), "/".join(map(key_name, outer)), node


def boxes(tree: PyTree) -> dict[str, Any]:
    """By the path of the array inside."""
    return {path: box for path, _, box in _boxes(tree)}


def unboxed_paths(tree: PyTree) -> dict[str, str]:
    """For each array whose path ends in a box's suffix, the path without."""
    return {path: short for path, short, _ in _boxes(tree) if path != short}


def unboxed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.tree.leaves(x)[0] if is_box(x) else x, tree, is_leaf=is_box)


def holding(box: Any, shape: tuple[int, ...], array: Any, axes: tuple[int | None, ...]) -> Any:
    """A box like this one, for an array that has those axes of the box's own, of that shape."""
    kept = [
        x if x is not None and shape[x] == n else None
        for x, n in zip(axes, array.shape, strict=True)
    ]
    if kept == list(range(len(shape))):
        return jax.tree.map(lambda _: array, box)
    if not hasattr(box, "names") or is_variable(box) or all(axis is None for axis in kept):
        return array
    names: dict[Any, Any] = dict(enumerate(box.names))
    return box.replace(value=array, names=tuple(map(names.get, kept)))


class Logical(tuple[Any, ...]):
    """linen's logical axis names, where no rules say what they stand for."""


def specs(tree: PyTree) -> dict[str, PartitionSpec | Logical]:
    """By path, for the boxes that ask for a sharding."""
    return {path: spec for path, box in boxes(tree).items() if any(spec := _spec_of(box))}


def on_mesh_axes(specs: Mapping[str, Any]) -> dict[str, PartitionSpec]:
    return {path: spec for path, spec in specs.items() if not isinstance(spec, Logical)}


def state_specs(tree: PyTree) -> dict[str, PartitionSpec]:
    """By path, for NNX's variables that have an `optimizer_sharding`."""
    return {
        path: _nnx_spec(box, "optimizer_sharding")
        for path, box in boxes(tree).items()
        if is_variable(box) and "optimizer_sharding" in box.get_metadata()
    }


def _spec_of(box: Any) -> PartitionSpec | Logical:
    """The mesh axes that a box names. Logical names go through Flax's rules."""
    if is_variable(box):
        return _nnx_spec(box, "out_sharding")
    if not hasattr(box, "rules"):
        return jax.P(*_once_each(getattr(box, "names", ())))
    linen, names = sys.modules["flax.linen"], _once_each(box.names)
    if not (box.rules or linen.get_logical_axis_rules()):
        return Logical(names)
    return linen.logical_to_mesh_axes(names, box.rules)


def _nnx_spec(variable: Any, key: str) -> PartitionSpec:
    metadata = variable.get_metadata()
    asked = getattr(metadata.get(key), "sharding", metadata.get(key))  # It may be a `Format`.
    names = tuple(getattr(asked, "spec", asked) or ())
    spec = sys.modules["flax.core.spmd"].get_pspec(names, metadata.get("sharding_rules"))
    return jax.P(*_once_each(spec))


def _once_each(names: Iterable[Any]) -> tuple[Any, ...]:
    """A mesh axis can split only one dimension, so a name that comes again is left out."""
    names = tuple(names)
    return tuple(None if name in names[:i] else name for i, name in enumerate(names))
