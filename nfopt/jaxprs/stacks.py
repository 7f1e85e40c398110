"""Finding the scans that read stacks of weights, and those that make their gradients."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from nfopt.arrays.slices import Slice
from nfopt.jaxprs.graph import Graph, Node, Value
from nfopt.jaxprs.slicing import Cut, Route
from nfopt.jaxprs.walk import as_call, source_of


class Stack(NamedTuple):
    """A gradient of which each trip of `scan` gives one slice, by that `route`."""

    scan: Node
    slice: Slice
    route: Route


def find_stack(graph: Graph, gradient: Any, forward: Collection[Node]) -> Stack | None:
    """The last scan, of those that are not `forward`, which completes the gradient in slices."""
    for axis, length in enumerate(gradient.shape if isinstance(gradient, Value) else ()):
        scans = (x for x in reversed(graph.nodes) if x.name == "scan" and x not in forward)
        for scan in scans:
            count, stacked = scan.equation.params["length"], _stacked(scan)
            if count < 2 or length % count:
                continue
            route = Route(Cut(gradient, axis), count)
            others = [x.value for x in route.ends if x.value not in stacked or x.axis != 0]
            if len(others) < len(route.ends) and graph.made_from(scan.outputs).isdisjoint(others):
                return Stack(scan, Slice(0, count, axis), route)
    return None


def reads_of_stacks(graph: Graph, weights: Collection[Value]) -> dict[Node, dict[int, Route]]:
    """For each scan, by number, the routes to those scanned operands that come from the weights."""
    found: dict[Node, dict[int, Route]] = {}
    for scan in (node for node in graph.nodes if node.name == "scan"):
        call: Any = as_call(scan.equation)
        count = scan.equation.params["length"]
        for i in (
            range(call.constants + call.carries, len(scan.inputs)) if count and weights else ()
        ):
            route = Route(Cut(scan.inputs[i], 0), count)
            if any(end.value in weights and end.axis is not None for end in route.ends):
                found.setdefault(scan, {})[i] = route
    return found


def why_stored(
    gradient: Value,
    axis: int,
    stack: Stack | None,
    later: Collection[Value],
    live: Collection[Value],
) -> str | None:
    """Why a gradient whose layers lie along that axis is made whole, or a part of it is.

    Args:
        later, live: The values of the backward pass, and those that are needed whole.
    """
    route = stack.route if stack else Route(Cut(gradient, axis), gradient.shape[axis])
    sources = [end.value for end in route.ends if end.value in later and end.value in live]
    source = max(sources, key=lambda value: math.prod(value.shape), default=None)
    if source is None or source.node is None or not source.shape:
        return None
    node, line = source.node, source_of(source.node.equation)
    if stack and node is stack.scan:
        return f"what the scan at {line} makes for it is needed whole, for another gradient"
    if stack:
        is_whole = math.prod(source.shape) >= math.prod(gradient.shape)
        return f"it is also used at {line}, outside its last scan" if is_whole else None
    if node.name == "scan" and source not in _stacked(node):
        return f"the loop at {line} adds it up, as it indexes the stack or encloses its scan"
    return f"it comes from the {node.name} at {line}, and not layer by layer from a scan"


def scan_behind(graph: Graph, gradient: Value, later: Collection[Value]) -> Node | None:
    """A backward scan with a stacked result that has the gradient's shape, and leads to it."""
    for scan in (x for x in graph.nodes if x.name == "scan"):
        alike = [x for x in _stacked(scan) if x.shape == gradient.shape and x in later]
        if alike and gradient in graph.made_from(alike):
            return scan
    return None


def _stacked(scan: Node) -> list[Value]:
    call: Any = as_call(scan.equation)
    return scan.outputs[call.carries :]
