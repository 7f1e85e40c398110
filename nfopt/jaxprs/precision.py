"""Running a model that was traced in 16 bits, without rounding its data before a product needs it.

The trace has the model's own casts, and its products and activations in 16 bits. An argument may
still be passed in float32. What is computed from it then stays *wide*, until it reaches a product,
or meets a rounded array on its way to one.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from nfopt.jaxprs import axes
from nfopt.jaxprs.evaluate import Evaluator, as_declared, differs
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import Call, Equation, Flow, Place, apply

_DTYPES = ("new_dtype", "dtype", "preferred_element_type")  # the params that name a result's
_PRODUCTS = ("conv_general_dilated", "ragged_dot_general")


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


def _is_product(equation: Equation, least: int = 2) -> bool:
    """Whether it has a matrix, and sums over `least` values. A user's own kernel may have."""
    name = equation.primitive.name
    if name != "dot_general":
        return name in (*_PRODUCTS, "pallas_call", "ffi_call", "while")
    (left, _), (shape, _) = axes.product_axes(equation), axes.shapes_of(equation.invars)
    is_inner = equation.outvars[0].aval.ndim == len(left.batched)  # as in a weighted sum of losses
    return bool(left.summed) and not is_inner and math.prod(shape[i] for i in left.summed) >= least


def find_exact_numbers(rounded: Trace, exact: Trace, dtype: Any) -> dict[tuple[Place, int], float]:
    """By equation and operand, the numbers in a model's code, from its trace in float32.

    Those that are the same in that dtype, and go into the same primitive, are paired in order.
    """
    ours, theirs = (_Numbers(dtype).of(trace) for trace in (rounded, exact))
    found: dict[tuple[Place, int], float] = {}
    for key, sites in ours.items():
        numbers = list(theirs.get(key, {}).values())
        if len(set(numbers)) == 1:
            found |= dict.fromkeys(sites, numbers[0])
        elif len(numbers) == len(sites):
            found |= zip(sites, numbers, strict=True)
    return found


class _Numbers(Flow[None]):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.found: dict[tuple[str, float], dict[tuple[Place, int], float]] = {}

    def of(self, trace: Trace) -> dict[tuple[str, float], dict[tuple[Place, int], float]]:
        trace.walk(self, [None] * len(trace.types))
        return self.found

    def constant(self, array: Any) -> None:
        return None

    def join(self, one: None, other: None) -> None:
        return None

    def primitive(self, equation: Equation, inputs: list[None]) -> list[None]:
        for i, var in enumerate(equation.invars):
            if _is_float(var) and hasattr(var, "val") and var.aval.ndim == 0:
                with np.errstate(over="ignore"):
                    key = equation.primitive.name, float(np.asarray(var.val).astype(self.dtype))
                self.found.setdefault(key, {})[self.place, i] = float(var.val)
        return [None] * len(equation.outvars)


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
        if _is_product(equation, least=1):
            self.fed |= sources
        return [sources if _is_float(var) else 0 for var in equation.outvars]


def _is_float(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def _is_narrow(variable: Any) -> bool:
    return _is_float(variable) and variable.aval.dtype.itemsize == 2


class Widener(Evaluator):
    """Evaluates a trace on arguments of which some are wide.

    Args:
        feeding: The places of the equations whose results go on to a product.
        exact: Gives `find_exact_numbers`, if they are needed.
    """

    def __init__(
        self, feeding: Collection[Place], exact: Callable[[], Mapping[Any, float]]
    ) -> None:
        self.feeding, self.exact = feeding, exact

    def enters(self, call: Call, inputs: list[Any]) -> bool:
        return any(map(differs, inputs, call.equation.invars))

    def primitive(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        if not self._stays_wide(equation, inputs):
            return apply(equation, as_declared(inputs, equation.invars))
        wide, has_data = list(inputs), any(map(_is_array, equation.invars))
        for i, var in enumerate(equation.invars):
            if _is_narrow(var):
                number = (
                    self.exact().get((self.place, i)) if has_data and hasattr(var, "val") else None
                )
                wide[i] = jnp.asarray(inputs[i] if number is None else number).astype(jnp.float32)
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
