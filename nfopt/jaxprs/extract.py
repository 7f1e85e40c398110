"""Parts of what a traced function computes: an inner value, or its results without their sums."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nfopt.arrays import varying
from nfopt.jaxprs.evaluate import prefixes
from nfopt.jaxprs.precision import Widener
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import Call, Equation, Place


def value_at(trace: Trace, plain: Widener, place: Place, index: int, args: Sequence[Any]) -> Any:
    """That result of the equation at `place`. It is `None` in a loop or a branch.

    Arguments may be `None`, and then nothing that needs them is computed.
    """
    tap = _Tap(plain, place)
    trace.walk(tap, args)
    return tap.found and tap.found[index]


def without_sums(
    trace: Trace,
    plain: Widener,
    summands: Mapping[Place, Collection[int]],
    args: Sequence[Any],
) -> list[Any]:
    """The results, with zeros in place of those operands of the equations at those places."""
    return trace.walk(_Zeroing(plain, summands), args)


class _Tap(Widener):
    def __init__(self, plain: Widener, wanted: Place) -> None:
        super().__init__(plain.feeding, plain.exact)
        self.wanted, self.found = wanted, None

    def enters(self, call: Call, inputs: list[Any]) -> bool:
        return call.kind in ("jit", "remat")

    def call(self, call: Call, inputs: list[Any]) -> list[Any]:
        return self.run_body(call, 0, inputs)

    def primitive(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        if self.found or equation.effects or any(x is None for x in inputs):
            return [None] * len(equation.outvars)
        results: Any = super().primitive(equation, inputs)
        self.found = results if self.place == self.wanted else None
        return results


class _Zeroing(Widener):
    def __init__(self, plain: Widener, summands: Mapping[Place, Collection[int]]) -> None:
        super().__init__(plain.feeding, plain.exact)
        self.summands, self.calls = summands, prefixes(summands)

    def enters(self, call: Call, inputs: list[Any]) -> bool:
        return self.place in self.calls or super().enters(call, inputs)

    def visit(self, equation: Equation, inputs: list[Any], index: int) -> list[Any]:
        zeroed = self.summands.get((*self.place, index), ())
        inputs = [varying.full_like(x, 0) if i in zeroed else x for i, x in enumerate(inputs)]
        return super().visit(equation, inputs, index)
