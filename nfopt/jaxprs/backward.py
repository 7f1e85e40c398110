"""A backward pass that hands over each gradient as soon as it is complete, and keeps none.

A scan over layers makes a stack's gradient as one of its stacked results, which XLA must store
whole. Here that scan is built anew: it carries whatever the gradients are to change, and hands over
one layer's gradient at each trip. What lies between a scan and a stack, such as a cast or a
transpose, moves into the scan.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.slices import WHOLE, Slice
from nfopt.arrays.trees import PyTree
from nfopt.jaxprs import axes
from nfopt.jaxprs.graph import Arrays, Graph, Node, Value, needed_for
from nfopt.jaxprs.slicing import Cut
from nfopt.jaxprs.stacks import Stack, find_stack, reads_of_stacks
from nfopt.jaxprs.takers import Adder, ByPath, Report, Taker
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import as_call, context_of


class Backward:
    """The gradients of a function, for any number of passes after one forward pass.

    Args:
        function: From the weights and a factor on the gradients, which is always 1, to the
            gradients by path and some other results.
        may_slice: Whether the gradient at a path can be taken in slices along an axis.

    Attributes:
        stacks: By path, the gradients that are handed over in a scan.
        gradients: By path, their `Value`s.
        later: The values that depend on the factor.
    """

    def __init__(
        self,
        function: Callable[[ByPath, jax.Array], tuple[ByPath, PyTree]],
        weights: ByPath,
        may_slice: Callable[[str, Slice], bool],
    ) -> None:
        trace = Trace(function, weights, jnp.ones(()))
        self.graph = graph = Graph(trace)
        self.gradients, self._results = trace.as_results(graph.results)
        *arguments, self._factor = graph.arguments
        self._weights = dict(zip(sorted(weights), arguments, strict=True))
        self._arrays = graph.constants | {self._weights[path]: x for path, x in weights.items()}
        self.later = graph.made_from([self._factor])
        first = next((x.position for x in graph.nodes if self._factor in x.inputs), 0)
        self._forward = {*graph.nodes[:first], *needed_for(_nodes(self._results))}

        found = {path: find_stack(graph, x, self._forward) for path, x in self.gradients.items()}
        self.stacks = {p: x for p, x in found.items() if x and may_slice(p, x.slice)}
        self._by_scan: dict[Node, dict[str, Stack]] = collections.defaultdict(dict)
        for path, stack in self.stacks.items():
            self._by_scan[stack.scan][path] = stack
        self._routes = reads_of_stacks(graph, set(self._weights.values()))
        self._whole = {p: x for p, x in self.gradients.items() if p not in self.stacks}
        self.live = self._find_live()

    def find_write(self) -> Node | None:
        """A node of the backward pass that changes a `jax.Ref`."""
        for node in (x for x in self.graph.with_effects if x not in self._forward):
            if {"WriteEffect", "AccumEffect"} & {type(x).__name__ for x in node.equation.effects}:
                return node
        return None

    def forward(self) -> PyTree:
        """The other results. It is called once, and first."""
        self._done: set[Node] = set()
        self._run((x for x in self._forward if self._is_live(x)), self._arrays, self._done)
        return jax.tree.map(self._arrays.__getitem__, self._results)

    def __call__(self, taker: Taker, held: ByPath, one: jax.Array) -> tuple[ByPath, list[Report]]:
        """One backward pass, which starts once `one` is known. Returns what is held after it."""
        arrays, done, held = self._arrays | {self._factor: one}, set(self._done), dict(held)
        reports = []

        def on_scan(node: Node) -> None:
            own = {path: held[path] for path in self._by_scan[node]}
            own, found = self._scan(node, arrays, taker, own)
            held.update(own)
            reports.append(Report({p: x.slice for p, x in self._by_scan[node].items()}, found))

        def hand_over(paths: Collection[str], before: Value | None) -> None:
            grads, parts = {p: self._whole[p] for p in paths}, dict.fromkeys(paths, WHOLE)
            self._run(_nodes(grads), arrays, done, on_scan)
            grads = jax.tree.map(arrays.__getitem__, grads)
            own = {path: held[path] for path in paths}
            slices, found = taker.take(grads, parts, taker.read(own, parts))
            own, found = taker.write(own, parts, slices, found)
            if before is not None:
                (own, found), arrays[before] = taker.before((own, found), arrays[before])
            held.update(own)
            reports.append(Report(parts, jax.tree.map(lambda x: x[None], found)))

        waiting = self._last_needs()
        for node in (x for x in self.graph.nodes if self._is_live(x) and _is_costly(x)):
            inputs = [x for x in self._reads(node) if x in self.later and x.shape]
            ready = [path for path, position in waiting.items() if position < node.position]
            if ready and inputs and node not in done:
                self._run(_nodes(inputs), arrays, done, on_scan)
                hand_over(ready, min(inputs, key=lambda value: math.prod(value.shape)))
                waiting = {path: x for path, x in waiting.items() if path not in ready}
            self._run([node], arrays, done, on_scan)
        if waiting:
            hand_over(waiting, None)
        return held, reports

    def _find_live(self) -> set[Value]:
        """The values that are needed whole."""
        self.live, waiting = set(), jax.tree.leaves((self._results, self._whole))
        seen = {*self._by_scan, *self.graph.with_effects}
        waiting += [value for node in seen for value in self._reads(node)]
        while waiting:
            if (value := waiting.pop()) in self.live:
                continue
            self.live.add(value)
            if (node := value.node) and node.is_barrier:
                waiting.append(node.inputs[node.outputs.index(value)])
            elif node and node not in seen:
                seen.add(node)
                waiting += self._reads(node)
        return self.live

    def _is_live(self, node: Node) -> bool:
        is_root = node in self._by_scan or bool(node.equation.effects and not node.is_barrier)
        return is_root or not self.live.isdisjoint(node.outputs)

    def _reads(self, node: Node) -> list[Value]:
        if node.is_barrier:
            return [x for x, out in zip(node.inputs, node.outputs, strict=True) if out in self.live]
        moved = self._routes.get(node, {})
        routes = [*moved.values(), *(x.route for x in self._by_scan.get(node, {}).values())]
        ends = [end.value for route in routes for end in route.ends if end.value.node is not node]
        return [x for i, x in enumerate(node.inputs) if i not in moved] + ends

    def _last_needs(self) -> dict[str, int]:
        """For each whole gradient, the last costly node that it needs or that reads its weights."""
        last: dict[Value, int] = {}
        weights = {value: {path} for path, value in self._weights.items()}
        found = dict.fromkeys(self._whole, -1)
        for node in filter(self._is_live, self.graph.nodes):
            inputs = self._reads(node)
            paths = {path for value in inputs for path in weights.get(value, ())}
            if _is_costly(node):
                last |= dict.fromkeys(node.outputs, node.position)
                found |= dict.fromkeys(paths & found.keys(), node.position)
                continue
            last |= dict.fromkeys(node.outputs, max((last.get(x, -1) for x in inputs), default=-1))
            if node.is_barrier:
                pairs = zip(node.inputs, node.outputs, strict=True)
                weights |= {after: weights[x] for x, after in pairs if x in weights}
            elif all(x in weights or not x.shape for x in inputs):
                weights |= dict.fromkeys(node.outputs, paths)
        return {
            path: max(position, *(last.get(x, -1) for x in jax.tree.leaves(self._whole[path])))
            for path, position in found.items()
        }

    def _run(
        self,
        nodes: Iterable[Node | None],
        arrays: Arrays,
        done: set[Node],
        on_scan: Callable[[Node], None] | None = None,
    ) -> None:
        """Adds the results of these nodes, and of those that they need, to `arrays`."""
        for node in (x for x in needed_for(nodes, done, self._reads) if x not in done):
            done.add(node)
            inputs = self._reads(node)
            self._run(_nodes(inputs), arrays, done, on_scan)  # A scan may need later nodes.
            if on_scan and node in self._by_scan:
                on_scan(node)
            elif any(route.steps for route in self._routes.get(node, {}).values()):
                self._scan(node, arrays, Adder(), {})
            elif node.is_barrier:
                outputs = [x for x in node.outputs if x in self.live]
                arrays.update(zip(outputs, node.apply([arrays[x] for x in inputs]), strict=True))
            else:
                made = node.apply([arrays[x] for x in node.inputs])
                arrays.update(zip(node.outputs, made, strict=True))

    def _scan(
        self, node: Node, arrays: Arrays, taker: Taker, held: ByPath
    ) -> tuple[ByPath, PyTree]:
        """Runs it with `held` in its carry."""
        from jax.extend.core import jaxpr_as_fun

        call: Any = as_call(node.equation)
        options = {name: node.equation.params[name] for name in ("length", "reverse", "unroll")}
        stacks, routes = self._by_scan.get(node, {}), self._routes.get(node, {})
        end = call.constants + call.carries
        stacked = [x for x in node.outputs[call.carries :] if x in self.live]

        def step(carry: tuple[list[Any], ByPath], scanned: tuple[Any, Any]) -> Any:
            (carries, held), (index, inputs) = carry, scanned
            part = Slice(index, options["length"])
            parts = {path: part.along(stack.slice.axis) for path, stack in stacks.items()}
            slices = taker.read(held, parts)
            weights = taker.weights_in(slices).items()
            current = {Cut(self._weights[path], parts[path].axis): x for path, x in weights}

            def read(cut: Cut) -> Any:
                if cut.value.node is node:
                    return outputs[cut.value][None]
                return (
                    current[cut] if cut in current else part.along(cut.axis).take(arrays[cut.value])
                )

            inputs = inputs | {i: route(read)[0] for i, route in routes.items()}
            constants = [arrays[x] for x in node.inputs[: call.constants]]
            made = jaxpr_as_fun(call.bodies[0])(
                *constants, *carries, *map(inputs.get, sorted(inputs))
            )
            outputs = dict(zip(node.outputs, made, strict=True))
            grads = {path: stack.route(read) for path, stack in stacks.items()}
            slices, found = taker.take(grads, parts, slices)
            others = made[: call.carries], ([outputs[x] for x in stacked], found)
            held, (carries, results) = taker.write(held, parts, slices, others)
            return (carries, held), results

        first = [arrays[x] for x in node.inputs[call.constants : end]]
        inputs = {i: arrays[x] for i, x in enumerate(node.inputs) if i >= end and i not in routes}
        with context_of(node.equation):
            indices = jnp.arange(options["length"], dtype=jnp.int32)
            (last, held), (made, found) = jax.lax.scan(
                step, (first, held), (indices, inputs), **options
            )
        arrays.update(zip((*node.outputs[: call.carries], *stacked), (*last, *made), strict=True))
        return held, found


def _nodes(values: PyTree) -> list[Node | None]:
    return [value.node for value in jax.tree.leaves(values)]


def _is_costly(node: Node) -> bool:
    is_product = "dot_general" in node.name or node.name == "conv_general_dilated"
    return is_product or not (node.is_barrier or axes.is_plain(node.name))
