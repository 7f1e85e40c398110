"""Showing a rule one layer of a parameter at a time, and putting the results back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax

from nfopt.arrays.layouts import Layout, Shape
from nfopt.arrays.shardings import Axes
from nfopt.arrays.trees import PyTree
from nfopt.rules.base import Buffers, Rule


@dataclass(frozen=True, eq=False)
class Layers:
    """Moves arrays between their stored axes and the layers'. Without a layout, it does nothing.

    Attributes:
        like_param: For each buffer, whether it has the parameter's axes. Any other is stored once
            for each layer, behind the stack's axes.
    """

    layout: Layout | None
    like_param: PyTree = None

    def map(
        self, function: Callable[..., PyTree], arrays: PyTree, buffers: PyTree, *numbers: PyTree
    ) -> PyTree:
        """`function(arrays, buffers, *numbers)` for each layer. It returns arrays and buffers.

        `arrays` have the parameter's axes, or fewer rows. `numbers` have one for each layer.
        """
        if self.layout is None:
            return function(arrays, buffers, *numbers)
        for _ in self.layout.axes("s"):
            function = jax.vmap(function)
        made, new = function(*self.split(arrays, buffers), *numbers)
        return self.join(made, new, jax.tree.leaves(arrays)[0].shape)

    def init(self, init_layer: Callable[[jax.Array], Buffers], weights: jax.Array) -> Buffers:
        return self.map(lambda layer, _: (None, init_layer(layer)), weights, {})[1]

    def split(self, arrays: PyTree, buffers: PyTree) -> tuple[PyTree, PyTree]:
        """Arrays with the parameter's axes, and some buffers, with the stack's axes first."""
        if self.layout is None:
            return arrays, buffers
        return self._convert(self.layout.to_layers, arrays, buffers)

    def join(self, arrays: PyTree, buffers: PyTree, shape: Shape) -> tuple[PyTree, PyTree]:
        """The inverse of `split`, for a parameter of that shape."""
        if (layout := self.layout) is None:
            return arrays, buffers
        return self._convert(lambda x: layout.from_layers(x, shape), arrays, buffers)

    def is_like_param(self, name: str) -> PyTree:
        return self.layout is None or self.like_param[name]

    def _convert(self, change: Callable[..., jax.Array], arrays: PyTree, buffers: PyTree) -> PyTree:
        marks = {name: self.is_like_param(name) for name in buffers}
        buffers = jax.tree.map(lambda x, like: change(x) if like else x, buffers, marks)
        return jax.tree.map(change, arrays), buffers


def view_layers(
    rule: Rule,
    layout: Layout | None,
    weights: jax.ShapeDtypeStruct,
    init_layer: Callable[[jax.Array], Buffers],
) -> tuple[Layers, dict[str, PyTree]]:
    """How the rule sees such weights; and their axes, for the buffers that have not all of them."""
    if layout is None or rule.elementwise or layout.is_as_stored(weights.shape):
        return Layers(None), dict(rule.buffer_axes(weights.shape))
    layer = weights.update(shape=layout.layer_shape(weights.shape))
    buffers, declared = jax.eval_shape(init_layer, layer), rule.buffer_axes(layer.shape)
    like_param = jax.tree.map(lambda x: x.shape == layer.shape, buffers)
    like_param |= dict.fromkeys(like_param.keys() & declared.keys(), False)
    # A layer's axis stands for the first of the axes that it joins.
    major: dict[int | None, int] = {i: x[0] for i, x in enumerate(map(layout.axes, "io")) if x}

    def axes_of(name: str, x: jax.ShapeDtypeStruct, is_like_param: bool) -> Axes:
        own = map(major.get, declared.get(name, [None] * x.ndim))
        return tuple(range(weights.ndim)) if is_like_param else (*layout.axes("s"), *own)

    axes = {
        name: jax.tree.map(functools.partial(axes_of, name), buffers[name], like)
        for name, like in like_param.items()
        if like is not True
    }
    return Layers(layout, like_param), axes
