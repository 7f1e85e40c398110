"""Walking through a jaxpr, and through the jaxprs inside it.

`jax.extend` is imported where it is used, as it would add half to nfopt's import time.
"""

import abc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Literal, NamedTuple, TypeVar

V = TypeVar("V")
Jaxpr = Any  # a `jax.extend.core.Jaxpr`, or a closed one
Equation = Any  # a `jax.extend.core.JaxprEqn`
Place = tuple[int, ...]  # the numbers of the equations and bodies that lead to an equation
Kind = Literal["jit", "remat", "custom", "shard_map", "scan", "cond"]

_KINDS: dict[str, Kind] = {
    "jit": "jit",
    "closed_call": "jit",
    "remat2": "remat",
    "checkpoint": "remat",
    "custom_jvp_call": "custom",
    "custom_vjp_call": "custom",
    "shard_map": "shard_map",
    "scan": "scan",
    "cond": "cond",
}


class Call(NamedTuple):
    """An equation that runs other jaxprs on its operands.

    Attributes:
        bodies: One; or for a `cond`, one for each value of its first operand, which they lack.
        constants, carries: How many of a scan's operands are each, in that order. It takes the
            rest apart along their first axis.
    """

    kind: Kind
    equation: Equation
    bodies: tuple[Jaxpr, ...]
    constants: int = 0
    carries: int = 0

    @property
    def remat_options(self) -> dict[str, Any]:
        """The keywords of `jax.checkpoint` that make a remat again."""
        params = getattr(self.equation.params.get("_prim"), "params", self.equation.params)
        return {"policy": params["policy"], "prevent_cse": bool(params.get("prevent_cse", True))}


def as_call(equation: Equation) -> Call | None:
    kind, params = _KINDS.get(equation.primitive.name), equation.params
    if type(params.get("_prim")).__name__ == "RematTraced":  # with `jax_remat3`
        return Call("remat", equation, (params["_prim"].jaxpr,))
    if kind is None:
        return None
    if kind == "cond":
        return Call(kind, equation, tuple(params["branches"]))
    body = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
    if kind != "scan":
        return Call(kind, equation, (body,))
    # Only the scanned operands and the stacked results have an axis that the body lacks.
    carries = _count_same_ranks(equation.outvars, opened(body).outvars)
    whole = _count_same_ranks(equation.invars, opened(body).invars)
    return Call(kind, equation, (body,), whole - carries, carries)


class Walker(abc.ABC, Generic[V]):
    """Gives each variable of a jaxpr a value: an array, or whatever is known of one."""

    place: Place = ()  # that of the equation or the body that it is `at`

    def run(self, jaxpr: Jaxpr, args: Sequence[V]) -> list[V]:
        """The values of its results, from those of its arguments."""
        from jax.extend.core import Literal

        inner, constants = opened(jaxpr), map(self.constant, getattr(jaxpr, "consts", ()))
        values = dict(zip((*inner.constvars, *inner.invars), (*constants, *args), strict=True))

        def read(var: Any) -> V:
            return self.constant(var.val) if isinstance(var, Literal) else values[var]

        for index, equation in enumerate(inner.eqns):
            results = self.visit(equation, list(map(read, equation.invars)), index)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, inner.outvars))

    def run_body(self, call: Call, number: int, args: Sequence[V]) -> list[V]:
        with self.at(number):
            return self.run(call.bodies[number], args)

    @contextmanager
    def at(self, number: int) -> Iterator[None]:
        outer, self.place = self.place, (*self.place, number)
        try:
            yield
        finally:
            self.place = outer

    @abc.abstractmethod
    def constant(self, array: Any) -> V:
        """The value of a number or an array that is built into the jaxpr."""

    @abc.abstractmethod
    def visit(self, equation: Equation, inputs: list[V], index: int) -> list[V]:
        """The values of the results of a jaxpr's equation number `index`."""


class Flow(Walker[V]):
    """Follows facts about arrays into every call, and runs nothing."""

    @abc.abstractmethod
    def primitive(self, equation: Equation, inputs: list[V]) -> list[V]:
        """The facts about the results of an equation that is no `Call`."""

    @abc.abstractmethod
    def join(self, one: V, other: V) -> V:
        """What holds for an array that may be either. Repeated joins must come to rest."""

    def take_apart(self, value: V) -> V:
        """What holds for the slices that a scan takes of an array."""
        return value

    def put_together(self, value: V) -> V:
        """What holds for the stack that a scan makes of such slices."""
        return value

    def visit(self, equation: Equation, inputs: list[V], index: int) -> list[V]:
        call = as_call(equation)
        with self.at(index):
            return self.primitive(equation, inputs) if call is None else self.call(call, inputs)

    def call(self, call: Call, inputs: list[V]) -> list[V]:
        if call.kind == "scan":
            return self._scan(call, inputs)
        if call.kind != "cond":
            return self.run_body(call, 0, inputs)
        results, *others = (self.run_body(call, i, inputs[1:]) for i in range(len(call.bodies)))
        for other in others:
            results = list(map(self.join, results, other))
        return results

    def _scan(self, call: Call, inputs: list[V]) -> list[V]:
        carried = slice(call.constants, call.constants + call.carries)
        inputs = [*inputs[: carried.stop], *map(self.take_apart, inputs[carried.stop :])]
        while True:
            results = self.run_body(call, 0, inputs)
            carries = list(map(self.join, inputs[carried], results))
            if carries == inputs[carried]:
                return [*carries, *map(self.put_together, results[call.carries :])]
            inputs[carried] = carries


def apply(equation: Equation, inputs: Sequence[Any]) -> list[Any]:
    """The results of one equation on other arrays."""
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


@contextmanager
def context_of(equation: Equation) -> Iterator[None]:
    """Gives what is traced inside the equation's source line, name scopes and settings."""
    from jax.extend import source_info_util as util

    source = equation.source_info
    names = util.current_name_stack() + source.name_stack
    with util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def source_of(equation: Equation) -> str:
    from jax.extend import source_info_util as util

    return util.summarize(equation.source_info) or "an unknown line"


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """Without its constants' values."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _count_same_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
