"""Whether a traced update mixes the elements of an array, and so depends on what its axes mean."""

import enum
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from nfopt.jaxprs.axes import ELEMENTWISE
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import Call, Equation, Flow


class Mixing(enum.IntEnum):
    NONE = 0  # or only through a number for the whole tree, as in global clipping
    WHOLE_ARRAYS = 1  # through a number for each array, such as its norm
    ALONG_AXES = 2


class _Value(enum.IntEnum):
    OTHER = 0
    OFFSET = 1  # a constant that is not 0
    SUM = 2  # one number, made from all of one array
    ARRAY = 3


def mixing(trace: Trace, shapes: Collection[tuple[int, ...]]) -> Mixing:
    """How it treats its arguments that have one of these shapes."""
    flow, types = _Follower(), trace.jaxpr.in_avals
    arrays = [_Value.ARRAY if x.shape in shapes and x.size > 1 else _Value.OTHER for x in types]
    keeps_a_sum = _Value.SUM in trace.walk(flow, arrays)
    return max(flow.worst, Mixing.WHOLE_ARRAYS if keeps_a_sum else Mixing.NONE)


class _Follower(Flow[_Value]):
    def __init__(self) -> None:
        self.worst = Mixing.NONE

    def constant(self, array: Any) -> _Value:
        is_offset = not isinstance(array, jax.Array) and np.any(array)
        return _Value.OFFSET if is_offset else _Value.OTHER

    def join(self, one: _Value, other: _Value) -> _Value:
        return max(one, other)

    def call(self, call: Call, inputs: list[_Value]) -> list[_Value]:
        if call.kind == "scan":
            return self.primitive(call.equation, inputs)
        return super().call(call, inputs)

    def primitive(self, equation: Equation, inputs: list[_Value]) -> list[_Value]:
        name, sizes = equation.primitive.name, [var.aval.size for var in equation.outvars]
        if _Value.SUM in inputs:
            if name == "reduce_sum":
                return [_Value.SUM]
            if name != "add" or _Value.OFFSET in inputs:  # It is no term of a global norm.
                self.worst = max(self.worst, Mixing.WHOLE_ARRAYS)
        if _Value.ARRAY not in inputs:
            return [_Value.OTHER] * len(sizes)
        if name.startswith(("reduce_", "dot_general")) and sizes == [1]:
            return [_Value.OTHER if name in ("reduce_and", "reduce_or") else _Value.SUM]
        if name not in ELEMENTWISE and name != "reshape":  # as in the flattening of `vdot`
            self.worst = Mixing.ALONG_AXES
        return [_Value.ARRAY if size > 1 else _Value.OTHER for size in sizes]
