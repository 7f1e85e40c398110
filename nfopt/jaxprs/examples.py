"""Following a batch's examples through a function, to see how they leave each of its results.

The function is traced for two sizes of the batch, and the two are walked together. An axis has
examples along it if its lengths differ, and a number in the code is their count if its values do.
"""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nfopt.jaxprs import axes, terms as algebra, values
from nfopt.jaxprs.terms import CONSTANT, UNKNOWN, ZERO, Count, Over, Source, Term, Terms, only
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.values import EXTREMES, MOVES, Value
from nfopt.jaxprs.walk import Call, Equation, Flow, Jaxpr, Place, as_call, opened, source_of

_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "ppermute", "reduce_scatter")


class MismatchError(Exception):
    """The two traces have other equations."""


def follow(
    trace: Trace, other: Trace, growth: float, sources: Sequence[Source]
) -> tuple[list[Value], dict[Place, tuple[int, ...]]]:
    """The results' values, and the operands without which all the sums over examples are 0.

    `other` is for a batch that is `growth` times as large. `sources` are the arguments'.
    """
    flow = _Follower(other.jaxpr, growth)
    arguments = [Value(sources=own, number=flow.number()) for own in sources]
    return trace.walk(flow, arguments), flow.summands


def _differing(ours: Any, theirs: Any) -> tuple[int, ...]:
    one, other = axes.shapes_of([ours, theirs])
    if len(one) != len(other):
        raise MismatchError
    return () if one == other else tuple(i for i in range(len(one)) if one[i] != other[i])


class _Follower(Flow[Value]):
    """`twins` has the other trace's jaxprs and equations that it is in, innermost last."""

    def __init__(self, twin: Jaxpr, growth: float) -> None:
        self.twins, self.growth = [opened(twin)], growth
        self.summands: dict[Place, tuple[int, ...]] = {}
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable = None) -> int:
        """The same for the same key, and a new one for none."""
        return self._numbers.setdefault(object() if key is None else key, len(self._numbers))

    def constant(self, array: Any) -> Value:
        if np.ndim(array) or not isinstance(array, np.ndarray | np.generic | int | float):
            return Value(number=self.number(("array", id(array))))
        fill = float(np.real(array))
        return Value(CONSTANT if fill else ZERO, number=self.number(("number", fill)), fill=fill)

    def join(self, one: Value, other: Value) -> Value:
        """Its number is that of no other array, once the loop or the branch has ended."""
        return Value(
            one.terms | other.terms,
            one.axes or other.axes,
            one.sources | other.sources,
            one.through or other.through,
            one.number,
            fill=one.fill if one.fill == other.fill else None,
        )

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        own, twin = opened(jaxpr), self.twins[-1]
        if [x.primitive for x in own.eqns] != [x.primitive for x in twin.eqns]:
            raise MismatchError
        return self._compared(super().run(jaxpr, args), own.outvars, twin.outvars)

    def run_body(self, call: Call, number: int, args: Sequence[Value]) -> list[Value]:
        twin: Any = as_call(self.twins[-1])
        self.twins.append(opened(twin.bodies[number]))
        results = super().run_body(call, number, args)
        self.twins.pop()
        return results

    def visit(self, equation: Equation, inputs: list[Value], index: int) -> list[Value]:
        twin, call, place = self.twins[-1].eqns[index], as_call(equation), (*self.place, index)
        inputs = self._compared(inputs, equation.invars, twin.invars)
        for i, var in enumerate(equation.invars if equation.primitive.name != "div" else ()):
            if hasattr(var, "val") and inputs[i].terms == {algebra.SIZE}:
                self.summands[place] = (i,)
        self.twins.append(twin)
        results = super().visit(equation, inputs, index)
        self.twins.pop()
        results = self._compared(results, equation.outvars, twin.outvars)
        if call and call.kind in ("jit", "remat"):
            return results
        if _keeps_values(equation):
            return [results[0]._replace(number=inputs[0].number)]
        settings = (item for item in equation.params.items() if not item[0].startswith("update_"))
        key = None if call else (equation.primitive, *settings, *(x.number for x in inputs))
        number = self.number(key)
        return [
            _counted(x, self.number((number, i)), None if call else x.tally, place, i)
            for i, x in enumerate(results)
        ]

    def _compared(self, given: Sequence[Value], ours: Any, theirs: Any) -> list[Value]:
        """The values, with what the other trace shows of their variables."""
        if len(ours) != len(theirs):
            raise MismatchError
        found = []
        for value, var, twin in zip(given, ours, theirs, strict=True):
            if value.fill is not None and hasattr(var, "val") and hasattr(twin, "val"):
                value = self._with_growth(value, value.fill, float(np.real(twin.val)))
            if (along := _differing(var, twin)) != value.axes:
                terms = algebra.per_example(value.terms) if along else value.terms
                value = value._replace(axes=along, terms=terms, tally=None)
            found.append(value)
        return found

    def _with_growth(self, value: Value, ours: float, theirs: float) -> Value:
        """A number in the code, which may be a multiple of the batch's size or of its inverse."""
        if ours == theirs or math.isnan(theirs):
            return value
        powers = (x for x in (1, -1) if math.isclose(ours * self.growth**x, theirs, rel_tol=1e-2))
        term = next((Term(Over.NOTHING, power) for power in powers), UNKNOWN)
        return Value(only(term), number=self.number(("size", ours)))

    def call(self, call: Call, inputs: list[Value]) -> list[Value]:
        length = call.equation.params.get("length")
        if call.kind == "scan" and length != self.twins[-1].params["length"]:
            return self._along_examples(call, inputs)
        results = super().call(call, inputs)
        if call.kind != "cond":
            return results
        choice = inputs[0]._replace(terms=ZERO, fill=None)
        if algebra.is_constant(inputs[0].terms):
            return [self.join(x, choice) for x in results]
        chosen = (values.terms_of("select_n", [inputs[0], x], bool(x.axes)) for x in results)
        return [
            self.join(x._replace(terms=own), choice) for x, own in zip(results, chosen, strict=True)
        ]

    def _along_examples(self, call: Call, inputs: list[Value]) -> list[Value]:
        """A scan over the examples. What it carries from each is a sum, or else a recurrence."""
        body, end = opened(call.bodies[0]), call.constants + call.carries
        totals = {i: x for i in range(call.carries) if (x := _addends(body, call.constants + i, i))}
        first, through = inputs[call.constants : end], f"a scan at {source_of(call.equation)}"
        carries, before = [Value(ZERO) if i in totals else x for i, x in enumerate(first)], None
        while carries != before:
            before = list(carries)
            results = self.run_body(call, 0, [*inputs[: call.constants], *carries, *inputs[end:]])
            for i in (i for i in range(call.carries) if i not in totals):
                new = results[i]
                new = new._replace(through=through) if new.sources & Source.BATCH else new
                carries[i] = self.join(carries[i], new)
        for i, addends in totals.items():
            self.summands |= {(*self.place, 0, index): (x,) for index, x in addends.items()}
            is_known = all(x.over is Over.NOTHING for x in results[i].terms)
            own = algebra.summed(results[i].terms) if is_known else only(UNKNOWN)
            carries[i] = self.join(first[i], results[i]._replace(terms=own))
        return [*carries, *results[call.carries :]]

    def primitive(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name in axes.ONE_FOR_EACH:
            return inputs
        sources = functools.reduce(operator.or_, (x.sources for x in inputs), Source.NONE)
        through = next(filter(None, (x.through for x in inputs)), None)
        if Source.BATCH in sources and not through and values.runs_along(equation, inputs):
            through = f"{name} at {source_of(equation)}"
        if is_collective := name.startswith(_COLLECTIVES) and Source.BATCH in sources:
            sources |= Source.COLLECTIVE
        is_of_data = (
            name == "div" and inputs[1].sources & (Source.BATCH | Source.GRADIENT) == Source.BATCH
        )
        if is_of_data and equation.invars[1].aval.size == 1:
            sources |= Source.RATIO
        fill, count = inputs[0].fill if name in MOVES else None, values.same_count(name, inputs)

        def result(var: Any, twin: Any) -> Value:
            along = _differing(var, twin)
            terms = only(UNKNOWN) if is_collective else self._terms(name, inputs, bool(along))
            is_whole = getattr(getattr(var.aval, "dtype", None), "kind", "i") in "biu"
            own = sources & ~Source.GRADIENT if is_whole or name == "stop_gradient" else sources
            if along:
                return Value(algebra.per_example(terms), along, own, through, fill=fill)
            return Value(terms, (), own, through, tally=count, fill=fill)

        return list(map(result, equation.outvars, self.twins[-1].outvars))

    def _terms(self, name: str, inputs: list[Value], has_examples: bool) -> Terms:
        """Those of a result, which may itself have a value for each example."""
        if has_examples or not any(x.axes for x in inputs):
            return values.terms_of(name, inputs, has_examples)
        family, _, kind = name.replace("-", "_").partition("_")
        start = inputs[0].terms if family == "scatter" else ZERO
        if family == "scatter" and inputs[0].axes:
            return only(UNKNOWN)
        if family in ("reduce", "scatter") and kind in EXTREMES:
            return algebra.added([start, only(Term(EXTREMES[kind]))])
        if name not in ("reduce_sum", "dot_general", "scatter-add"):  # as where one is picked
            return only(UNKNOWN)
        self.summands[self.place] = tuple(range(family == "scatter", len(inputs)))
        factors = (algebra.per_example(x.terms) for x in (inputs[2:] or inputs))
        return algebra.added([start, algebra.summed(functools.reduce(algebra.multiplied, factors))])


def _keeps_values(equation: Equation) -> bool:
    """Whether it is a cast to floats, or of booleans. A mask is the same in any dtype."""
    if equation.primitive.name != "convert_element_type":
        return False
    return equation.invars[0].aval.dtype == bool or equation.outvars[0].aval.dtype.kind not in "biu"


def _counted(value: Value, number: int, count: Count | None, place: Place, index: int) -> Value:
    """Notes a new count. One that has a derivative makes a ratio that is no weighted mean."""
    term = algebra.single(value.terms)
    is_sum = term and term.over is Over.SUM and not term.divisor
    if count is None and term and is_sum and Source.GRADIENT not in value.sources:
        count = Count(number, place, index, value.sources, term.power)
    return value._replace(number=number, tally=count)


def _addends(body: Jaxpr, argument: int, result: int) -> dict[int, int]:
    """By equation, the operands that a scan's body adds to a carry, if that is all it does."""
    carry = body.invars[argument]
    found: dict[int, int] = {}
    for index, equation in enumerate(body.eqns):
        if not any(var is carry for var in equation.invars):
            continue
        later = (*(var for x in body.eqns[index + 1 :] for var in x.invars), *body.outvars)
        if equation.primitive.name not in ("add", "convert_element_type") or any(
            x is carry for x in later
        ):
            return {}
        found |= {index: int(equation.invars[0] is carry)} if len(equation.invars) == 2 else {}
        carry = equation.outvars[0]
    return found if [i for i, var in enumerate(body.outvars) if var is carry] == [result] else {}
