"""Making a slice of a traced array from slices of what that is made from."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nfopt.arrays.slices import WHOLE, Slice
from nfopt.arrays.trees import PyTree
from nfopt.errors import NfoptError
from nfopt.jaxprs import axes
from nfopt.jaxprs.graph import Graph, Node, Value, needed_for
from nfopt.jaxprs.trace import Trace

# The parameter that has the shape of the result.
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}
# Each of these leaves an axis alone if it keeps its length.
_MOVES = {"broadcast_in_dim", "slice", "squeeze", "transpose"}
_MOVES |= {"concatenate", "split", "stack", "unstack"}


class MixesSlicesError(NfoptError):
    """A slice of a result needs more than the same slice of the arguments."""


class Cut(NamedTuple):
    """An array, and the axis along which it is sliced. With `None`, it is needed whole."""

    value: Value
    axis: int | None


class Route:
    """The equations that make a cut and work on each of `count` slices alone.

    Attributes:
        steps: For each cut that one of them makes, the cuts of its operands.
        ends: The cuts that they start from.
    """

    def __init__(self, cut: Cut, count: int) -> None:
        self.cut, self.count = cut, count
        self.steps: dict[Cut, list[Cut]] = {}
        self.ends: list[Cut] = []
        waiting, seen = [cut], set()
        while waiting:
            if (last := waiting.pop()) not in seen:
                seen.add(last)
                if (operands := _operands(last, count)) is None:
                    self.ends.append(last)
                else:
                    self.steps[last] = operands
                    waiting += operands

    def __call__(self, read: Callable[[Cut], Any]) -> Any:
        """The slice, from that of each end."""
        made = {cut: read(cut) for cut in self.ends}
        nodes: dict[Cut, Any] = {cut: cut.value.node for cut in self.steps}
        for cut in sorted(nodes, key=lambda cut: nodes[cut].position):
            node, operands = nodes[cut], self.steps[cut]
            inputs, shape = [made[x] for x in operands], Slice(0, self.count, cut.axis).shape_in
            name = _SHAPES.get(node.name)
            changes = {name: shape(node.equation.params[name])} if name else {}
            if node.is_barrier:
                (made[cut],) = inputs
            else:
                made[cut] = node.apply(inputs, **changes)[node.outputs.index(cut.value)]
        return made[self.cut]


def _operands(cut: Cut, count: int) -> list[Cut] | None:
    (value, axis), node = cut, cut.value.node
    if node is None or axis is None:
        return None
    index, length = node.outputs.index(value), value.shape[axis]
    if node.is_barrier:
        return [Cut(node.inputs[index], axis)]
    if node.name == "reshape" and not node.equation.params["dimensions"]:
        shape, before = node.inputs[0].shape, math.prod(value.shape[:axis])
        alike = (i for i, n in enumerate(shape) if math.prod(shape[:i]) == before and n > 1)
        return next(([Cut(node.inputs[0], i)] for i in alike if shape[i] % count == 0), None)
    if not _keeps_apart(node, axis):
        return None
    dims = axes.move(node.equation, [axes.labelled(i, x.shape) for i, x in enumerate(node.inputs)])
    if dims is None:
        return None
    own = dict(axes.origins([dims[index][axis]]))
    lengths = {x.shape[own[i]] for i, x in enumerate(node.inputs) if i in own}
    if lengths != {length} and node.name != "broadcast_in_dim":
        return None
    return [Cut(x, own.get(i)) for i, x in enumerate(node.inputs)]


def _keeps_apart(node: Node, axis: int) -> bool:
    """Whether it works on each slice alone, provided that it keeps the axis's length."""
    if node.name == "dot_general":
        return axis < len(axes.product_axes(node.equation)[0].batched)
    if node.name == "pad":
        return not any(node.equation.params["padding_config"][axis])
    is_reduction = node.name.startswith("reduce_") and "axes" in node.equation.params
    return node.name in axes.ELEMENTWISE or node.name in _MOVES or is_reduction


class Sliced:
    """A function that is traced on whole arrays, and then called on slices of some of them.

    Attributes:
        arguments, results: Their trees, of `Value`s.
    """

    def __init__(self, function: Callable[..., PyTree], *types: PyTree) -> None:
        trace = Trace(function, *types)
        self.graph = Graph(trace, opens_rules=True)
        self.arguments = jax.tree.unflatten(jax.tree.structure(types), self.graph.arguments)
        self.results = trace.as_results(self.graph.results)

    def __call__(self, given: tuple[PyTree, PyTree, PyTree], wanted: PyTree, of: PyTree) -> PyTree:
        """The slices `of` the `wanted` results. Raises if they need more than is given.

        Args:
            given: Three like trees: some arguments, a `Slice` of each, and its array.
        """
        slices: dict[Cut, Any] = {}
        jax.tree.map(lambda value, part, x: slices.update({Cut(value, part.axis): x}), *given)
        arrays = self.graph.constants | {x.value: slices[x] for x in slices if x.axis is None}

        def whole(value: Value) -> Any:
            for node in () if value in arrays else needed_for([value.node]):
                if node.outputs and node.outputs[0] not in arrays:
                    made = node.apply(list(map(whole, node.inputs)))
                    arrays.update(zip(node.outputs, made, strict=True))
            if value not in arrays:
                raise MixesSlicesError("It needs other slices, or other arrays.")
            return arrays[value]

        def make(value: Value, part: Slice) -> Any:
            return Route(Cut(value, part.axis), part.count)(
                lambda x: slices[x] if x in slices else part.along(x.axis).take(whole(x.value))
            )

        return jax.tree.map(make, wanted, of)


def on_slices(function: Callable[..., PyTree], args: PyTree, slices: PyTree, of: PyTree) -> PyTree:
    """The slices `of` what the function makes from whole arguments, given `slices` of those."""
    sliced = Sliced(function, *jax.tree.map(whole_type, args, slices))
    return sliced((sliced.arguments, slices, args), sliced.results, of)


def whole_type(array: Any, part: Slice = WHOLE) -> Any:
    """That of the array which this is a slice of, on a device."""
    kind = jax.typeof(array)
    return kind.update(shape=part.whole_shape(kind.shape), memory_space=jax.memory.Space.Device)
