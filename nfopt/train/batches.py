"""Splitting a host batch over devices and micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import shardings
from nfopt.arrays.trees import Flat, PyTree
from nfopt.errors import NfoptError, brief

WHOLE = "_nfopt"  # the key in `shared` for the leaves of a batch that every part sees whole


@dataclass(frozen=True)
class BatchAxes:
    """The step's `batch_axis`: for the whole batch or for its subtrees, an axis or `None`."""

    given: PyTree = 0

    def __post_init__(self) -> None:
        axes = jax.tree.leaves(self.given)
        if not axes or not all(isinstance(x, Integral) and not isinstance(x, bool) for x in axes):
            raise NfoptError(
                "batch_axis must be the axis of the examples, or a tree of such axes like the "
                f"batch, with None for what every part sees whole; got {brief(self.given)}."
            )

    def take_apart(self, batch: PyTree) -> tuple[PyTree, PyTree]:
        """Its arrays with the examples first, and the others. Each has `None` for the other's."""
        if isinstance(self.given, int) and self.given == 0:
            return batch, None

        def examples_first(axis: int | None, tree: PyTree) -> PyTree:
            return None if axis is None else jax.tree.map(lambda x: _moved(x, axis, 0), tree)

        try:
            whole = self._map(lambda axis, tree: tree if axis is None else None, batch)
        except ValueError as error:
            raise NfoptError(
                f"batch_axis {brief(self.given)} does not fit the batch: {error}"
            ) from None
        return self._map(examples_first, batch), whole if jax.tree.leaves(whole) else None

    def put_together(self, examples: PyTree, whole: PyTree) -> PyTree:
        def as_given(axis: int | None, own: PyTree, other: PyTree) -> PyTree:
            return other if axis is None else jax.tree.map(lambda x: _moved(x, 0, axis), own)

        return self._map(as_given, examples, examples if whole is None else whole)

    def _map(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        return jax.tree.map(function, self.given, *trees, is_leaf=lambda x: x is None)


def _moved(array: Any, source: int, target: int) -> Any:
    shape = list(np.shape(array))
    if not all(-len(shape) <= axis < len(shape) for axis in (source, target)):
        raise NfoptError(
            f"batch_axis is {source}, and an array of the batch has shape {tuple(shape)}. Give a "
            "tree like the batch, with an axis or None for each array."
        )
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((shape.pop(source), *shape), array.dtype)
    if source == target:
        return array
    return (jnp if isinstance(array, jax.Array) else np).moveaxis(array, source, target)


def check_batch(batch: PyTree, devices: int, micro_batches: int) -> None:
    """Raises unless the arrays share a leading axis that divides evenly."""
    leaves = {path: leaf for path, leaf in Flat.of(batch).leaves.items() if leaf is not None}
    sizes = {path: np.shape(leaf)[:1] for path, leaf in leaves.items()}
    if len(set(sizes.values())) != 1 or () in sizes.values():
        shapes = {path: np.shape(leaf) for path, leaf in leaves.items()}
        raise NfoptError(
            f"A batch's arrays must share a leading axis of examples; their shapes are {shapes}. "
            "For another axis, or for arrays without one, pass batch_axis to make_train_step."
        )
    (size,), parts = next(iter(sizes.values())), devices * micro_batches
    if size == 0 or size % parts:
        below = size // parts * parts
        near = f"{below} or {below + parts}" if below else parts
        raise NfoptError(
            f"A batch of {size} examples does not divide over {devices} device(s) with "
            f"{micro_batches} micro-batch(es) each. Use a multiple of {parts}, such as {near}, or "
            "pad it and give make_train_step a weight function."
        )


def split(batch: PyTree, parts: int, over: Any = None) -> PyTree:
    """The batch with a new leading axis of `parts` consecutive slices.

    On a mesh, each slice is spread `over` those of its axes.
    """

    def reshape(leaf: Any) -> Any:
        shape = (parts, leaf.shape[0] // parts, *leaf.shape[1:])
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, leaf.dtype)
        if over is None:
            return leaf.reshape(shape)
        spec, explicit = jax.P(None, over), jax.sharding.get_abstract_mesh().explicit_axes
        if explicit:
            return jax.lax.reshape(leaf, shape, out_sharding=shardings.restricted(spec, explicit))
        return shardings.constrained(leaf.reshape(shape), spec)

    return jax.tree.map(reshape, batch)


def size_of(batch: PyTree) -> int:
    return jax.tree.leaves(batch)[0].shape[0]
