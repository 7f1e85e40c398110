"""A traced function as one list of equations, which can be run in part or in another order."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import Equation, Walker, apply, as_call, context_of


@dataclass(eq=False)
class Value:
    """An array: a result of `node`, or else an argument or a constant."""

    shape: tuple[int, ...]
    node: "Node | None" = None


@dataclass(eq=False)
class Node:
    """One equation.

    Attributes:
        name: That of its primitive. The start of a remat is an `optimization_barrier`.
        after: If it has effects, the last node before it that has some.
    """

    name: str
    equation: Equation
    position: int
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    after: "Node | None" = None

    @property
    def is_barrier(self) -> bool:
        return self.name == "optimization_barrier"

    def apply(self, inputs: Sequence[Any], **changes: Any) -> list[Any]:
        """Its results, maybe with other values for some of its primitive's parameters."""
        with context_of(self.equation):
            if self.is_barrier:
                return jax.lax.optimization_barrier(list(inputs))
            return apply(self.equation.replace(params=self.equation.params | changes), inputs)


Arrays = dict[Value, Any]


class Graph(Walker[Value]):
    """The equations in each jit and remat stand in place of its call.

    If it `opens_rules`, so do those of a function with a custom derivative, which is then lost.

    Attributes:
        arguments, results: Their leaves.
    """

    def __init__(self, trace: Trace, opens_rules: bool = False) -> None:
        self._opened = ("jit", "remat", "custom") if opens_rules else ("jit", "remat")
        self.nodes: list[Node] = []
        self.with_effects: list[Node] = []
        self.constants: Arrays = {}
        self.arguments = [Value(x.shape) for x in trace.types]
        self.results = trace.walk(self, self.arguments)

    def constant(self, array: Any) -> Value:
        self.constants[value := Value(getattr(array, "shape", ()))] = array
        return value

    def visit(self, equation: Equation, inputs: list[Value], index: int) -> list[Value]:
        call = as_call(equation)
        if call and call.kind == "remat" and call.remat_options["prevent_cse"]:
            pairs = zip(inputs, equation.invars, strict=True)
            arrays = {x: var for x, var in pairs if isinstance(var.aval, jax.core.ShapedArray)}
            barrier = self._add("optimization_barrier", equation, list(arrays), arrays.values())
            after = dict(zip(arrays, barrier.outputs, strict=True))
            inputs = [after.get(x, x) for x in inputs]  # A ref stays as it is.
        if call and call.kind in self._opened:
            return self.run_body(call, 0, inputs)
        node = self._add(equation.primitive.name, equation, inputs, equation.outvars)
        if equation.effects:
            node.after = self.with_effects[-1] if self.with_effects else None
            self.with_effects.append(node)
        return node.outputs

    def _add(self, name: str, equation: Equation, inputs: list[Value], like: Any) -> Node:
        self.nodes.append(node := Node(name, equation, len(self.nodes), inputs))
        node.outputs = [Value(getattr(var.aval, "shape", ()), node) for var in like]
        return node

    def made_from(self, values: Iterable[Value]) -> set[Value]:
        """These, and all that depend on them."""
        found = set(values)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found


def needed_for(
    nodes: Iterable[Node | None],
    done: Collection[Node] = (),
    reads: Callable[[Node], Iterable[Value]] = lambda node: node.inputs,
) -> list[Node]:
    """These nodes and those that they need, but for what is `done`, in their order."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in done:
            found.add(node)
            waiting += [node.after, *(value.node for value in reads(node))]
    return sorted(found, key=lambda node: node.position)
