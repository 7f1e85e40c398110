"""A traced function, and what its results are made from."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nfopt.arrays.trees import PyTree
from nfopt.jaxprs.walk import Call, Equation, Flow, V, Walker

_COSTLY = ("dot_general", "conv_general_dilated", "sort", "while", "scan")
_KEEPS_A_FILL = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy")


class Trace:
    """A function, traced once on some arguments or their shapes.

    `axes` has the names and sizes of any further axes that it may use in collectives.
    """

    def __init__(self, function: Callable[..., PyTree], *args: PyTree, axes: Any = None) -> None:
        # In a new function, as JAX would else reuse the trace of one whose closure has changed.
        make = jax.make_jaxpr(lambda *x: function(*x), axis_env=axes, return_shape=True)
        self.jaxpr, self.shapes = make(*args)
        self.constants, self.types = self.jaxpr.consts, list(self.jaxpr.in_avals)
        self._count = len(self.types)
        self._arguments = jax.tree.structure(args)

    def __call__(self, *args: PyTree) -> PyTree:
        """Its results for such arguments."""
        return self.with_constants(self.constants, *args)

    def with_constants(self, constants: Sequence[Any], *args: PyTree) -> PyTree:
        """Its results, with other arrays in place of those that it has closed over."""
        from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

        function = jaxpr_as_fun(ClosedJaxpr(self.jaxpr.jaxpr, constants))
        return self.as_results(function(*jax.tree.leaves(args)))

    def as_results(self, leaves: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def walk(self, walker: Walker[V], args: Sequence[V]) -> list[V]:
        """The walker's values for the leaves of the results, from those for the arguments'."""
        return walker.run(self.jaxpr, args)

    def dependent_results(self, index: int | None = None) -> PyTree:
        """For each result, whether it depends on the arguments' values, or on that one leaf's."""
        asked = -1 if index is None else 1 << index
        return self.as_results([sources & asked != 0 for sources in self._sources()])

    def used_arguments(self) -> PyTree:
        """For each argument, whether any result depends on its value."""
        used = functools.reduce(operator.or_, self._sources(), 0)
        return jax.tree.unflatten(
            self._arguments, [bool(used >> i & 1) for i in range(self._count)]
        )

    def arguments_of(self, *primitives: str) -> PyTree:
        """For each argument, whether an equation of these primitives depends on it."""
        flow = _Sources(primitives)
        self.walk(flow, [1 << i for i in range(self._count)])
        reached = [bool(flow.reached >> i & 1) for i in range(self._count)]
        return jax.tree.unflatten(self._arguments, reached)

    def count_equations(self) -> int:
        search = _Primitives()
        self.walk(search, [None] * self._count)
        return search.names.total()

    def fills(self) -> list[np.ndarray | None]:
        """For each result in turn, the number that all its elements are, if that is known."""
        return self.walk(_Fills(), [None] * self._count)

    def is_costly(self) -> bool:
        """Whether it has a matrix product, a sort or a loop."""
        search = _Primitives()
        self.walk(search, [None] * self._count)
        return not search.names.keys().isdisjoint(_COSTLY)

    def _sources(self) -> list[int]:
        return self.walk(_Sources(), [1 << i for i in range(self._count)])


class _Sources(Flow[int]):
    """A value has a bit for each argument that it depends on."""

    def __init__(self, watched: Sequence[str] = ()) -> None:
        self.watched, self.reached = watched, 0  # the sources of those primitives' operands

    def constant(self, array: Any) -> int:
        return 0

    def primitive(self, equation: Equation, inputs: list[int]) -> list[int]:
        sources = functools.reduce(operator.or_, inputs, 0)
        self.reached |= sources if equation.primitive.name in self.watched else 0
        return [sources] * len(equation.outvars)

    def join(self, one: int, other: int) -> int:
        return one | other

    def call(self, call: Call, inputs: list[int]) -> list[int]:
        if call.equation.primitive.name in self.watched:
            self.primitive(call.equation, inputs)
        choice = inputs[0] if call.kind == "cond" else 0
        return [sources | choice for sources in super().call(call, inputs)]


class _Fills(Flow[np.ndarray | None]):
    """A value is the number that fills an array, or `None`."""

    def constant(self, array: Any) -> np.ndarray | None:
        is_number = not isinstance(array, jax.Array) and np.ndim(array) == 0
        return np.asarray(array, jax.typeof(array).dtype) if is_number else None

    def primitive(self, equation: Equation, inputs: list[Any]) -> list[np.ndarray | None]:
        name, fill = equation.primitive.name, inputs[0] if inputs else None
        if fill is not None and name == "convert_element_type":
            return [fill.astype(equation.params["new_dtype"])]
        return [fill if name in _KEEPS_A_FILL else None] * len(equation.outvars)

    def join(self, one: np.ndarray | None, other: np.ndarray | None) -> None:
        return None

    def call(self, call: Call, inputs: list[Any]) -> list[np.ndarray | None]:
        is_plain = call.kind == "jit"
        return super().call(call, inputs) if is_plain else [None] * len(call.equation.outvars)


class _Primitives(Flow[None]):
    """Counts the primitives by name."""

    def __init__(self) -> None:
        self.names: collections.Counter[str] = collections.Counter()

    def constant(self, array: Any) -> None:
        return None

    def visit(self, equation: Equation, inputs: list[None], index: int) -> list[None]:
        self.names[equation.primitive.name] += 1
        return super().visit(equation, inputs, index)

    def primitive(self, equation: Equation, inputs: list[None]) -> list[None]:
        return [None] * len(equation.outvars)

    def join(self, one: None, other: None) -> None:
        return None
