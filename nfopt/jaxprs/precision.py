"""Running a model that was traced in 16 bits, without rounding its data before a product needs it.

The trace has the model's own casts, and its products and activations in 16 bits. An argument may
still be passed in float32. What is computed from it then stays *wide*, until it reaches a product,
or meets a rounded array on its way to one.
"""

import functools
import math
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp

from nfopt.jaxprs import axes
from nfopt.jaxprs.evaluate import Evaluator, as_declared, differs
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import Call, Equation, Flow, Place, apply

_DTYPES = ("new_dtype", "dtype", "preferred_element_type")  # the params that name a result's
_PRODUCTS = ("conv_general_dilated", "dot_general", "ragged_dot_general")


class Feeding(NamedTuple):
    """What has a product after it: for each argument whether it has, and the equations that do."""

    arguments: list[bool]
    places: Collection[Place]


def find_feeding(trace: Trace) -> Feeding:
    count = len(trace.types)
    flow = _Upstream(count)
    trace.walk(flow, [1 << i for i in range(count)])
    places = {place for place, bit in flow.bits.items() if flow.fed & bit}
    return Feeding([bool(flow.fed >> i & 1) for i in range(count)], places)


def _is_product(equation: Equation) -> bool:
    """An outer product is none. A kernel of the user's own is taken for one."""
    name = equation.primitive.name
    if name != "dot_general":
        return name in _PRODUCTS or name in ("pallas_call", "ffi_call", "while")
    shape = equation.invars[0].aval.shape
    return math.prod(shape[axis] for axis in axes.product_axes(equation)[0].summed) > 1


class _Upstream(Flow[int]):
    """A value has a bit for each argument and equation that it comes from by way of floats."""

    def __init__(self, arguments: int) -> None:
        self.first, self.fed = arguments, 0
        self.bits: dict[Place, int] = {}

    def constant(self, array: Any) -> int:
        return 0

    def join(self, one: int, other: int) -> int:
        return one | other

    def primitive(self, equation: Equation, inputs: list[int]) -> list[int]:
        own = self.bits.setdefault(self.place, 1 << (self.first + len(self.bits)))
        sources = functools.reduce(operator.or_, inputs, own)
        if _is_product(equation) or (
            equation.primitive.name in _PRODUCTS and _has_matrix(equation)
        ):
            self.fed |= sources
        return [sources if _is_float(var) else 0 for var in equation.outvars]


def _has_matrix(equation: Equation) -> bool:
    """Whether a product sums over an axis at all, if only one of length 1."""
    return bool(axes.product_axes(equation)[0].summed)


def _is_float(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def _is_narrow(variable: Any) -> bool:
    return _is_float(variable) and variable.aval.dtype.itemsize == 2


class Widener(Evaluator):
    """`feeding` has the places of the equations whose results go on to a product."""

    def __init__(self, feeding: Collection[Place] = ()) -> None:
        self.feeding = feeding

    def enters(self, call: Call, inputs: list[Any]) -> bool:
        return any(map(differs, inputs, call.equation.invars))

    def primitive(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        if not self._stays_wide(equation, inputs):
            return apply(equation, as_declared(inputs, equation.invars))
        pairs = zip(inputs, equation.invars, strict=True)
        wide = [jnp.asarray(x).astype(jnp.float32) if _is_narrow(var) else x for x, var in pairs]
        params = dict(equation.params)
        for name in (
            name for name in _DTYPES if name in params and _is_narrow(equation.outvars[0])
        ):
            params[name] = jnp.dtype(jnp.float32)
        return apply(equation.replace(params=params), wide)

    def _stays_wide(self, equation: Equation, inputs: list[Any]) -> bool:
        name, variables = equation.primitive.name, equation.invars
        if not (axes.is_plain(name) or name == "iota") or _is_product(equation):
            return False
        arrays = [(x, var) for x, var in zip(inputs, variables, strict=True) if _is_array(var)]
        is_rounded = any(not differs(x, var) for x, var in arrays if _is_narrow(var))
        if any(differs(x, var) for x, var in arrays):
            return not (is_rounded and self.place in self.feeding)
        # Counts and constants start wide. So does a cast that no product needs, as that of a mean.
        is_spared = not is_rounded and self.place not in self.feeding
        return (not arrays or is_spared) and any(map(_is_narrow, equation.outvars))


def _is_array(variable: Any) -> bool:
    """Whether it holds floats that are no number in the model's code."""
    return _is_float(variable) and not hasattr(variable, "val") and not variable.aval.weak_type
