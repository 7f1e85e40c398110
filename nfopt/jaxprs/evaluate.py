"""Evaluating a jaxpr with changes to some of its equations, however deep in calls they are."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.jaxprs.walk import Call, Equation, Place, Walker, apply, as_call, context_of


class Evaluator(Walker[Any]):
    """Builds anew each call that it `enters`, and passes its other equations to `primitive`."""

    def constant(self, array: Any) -> Any:
        return array

    def enters(self, call: Call, inputs: list[Any]) -> bool:
        return False

    def primitive(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        return apply(equation, as_declared(inputs, equation.invars))

    def visit(self, equation: Equation, inputs: list[Any], index: int) -> list[Any]:
        call = as_call(equation)
        with context_of(equation), self.at(index):
            is_rebuilt = call and call.kind in ("jit", "remat", "scan", "cond")
            is_rebuilt = is_rebuilt and not equation.params.get("branches_platforms")
            if call and is_rebuilt and self.enters(call, inputs):
                return self.call(call, inputs)
            return self.primitive(equation, inputs)

    def call(self, call: Call, inputs: list[Any]) -> list[Any]:
        params, results = call.equation.params, call.equation.outvars

        def typed(number: int, *args: Any) -> list[Any]:
            return as_declared(self.run_body(call, number, args), results)

        if call.kind == "jit":
            return self.run_body(call, 0, inputs)
        if call.kind == "remat":
            return jax.checkpoint(functools.partial(typed, 0), **call.remat_options)(*inputs)
        if call.kind == "cond":
            branches = [functools.partial(typed, number) for number in range(len(call.bodies))]
            return jax.lax.switch(inputs[0], branches, *inputs[1:])

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = typed(0, *inputs[: call.constants], *carry, *slices)
            return outputs[: call.carries], outputs[call.carries :]

        end = call.constants + call.carries
        first = as_declared(inputs[call.constants : end], results[: call.carries])
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = jax.lax.scan(step, first, inputs[end:], **options)
        return [*carry, *stacked]


def as_declared(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """The values in the dtypes of these variables."""
    return [
        jnp.asarray(x).astype(var.aval.dtype) if differs(x, var) else x
        for x, var in zip(values, variables, strict=True)
    ]


def differs(value: Any, variable: Any) -> bool:
    """Whether it is a float of another dtype than its variable's."""
    dtype = getattr(variable.aval, "dtype", None)
    is_float = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    return is_float and jax.typeof(value).dtype != dtype


def prefixes(places: Iterable[Place]) -> Collection[Place]:
    """The places of the calls that lead to these."""
    return {place[:end] for place in places for end in range(len(place))}
