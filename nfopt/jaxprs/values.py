"""What is known of an array that is computed from a batch, and what primitives make of that."""

import math
from dataclasses import replace
from typing import NamedTuple

from nfopt.jaxprs import terms as algebra
from nfopt.jaxprs.terms import CONSTANT, ZERO, Count, Over, Source, Term, Terms, only
from nfopt.jaxprs.walk import Equation

_MOVES = """
    broadcast_in_dim convert_element_type copy device_put layout_constraint name pvary reshape
    reduce_precision reshard rev sharding_constraint slice split squeeze stop_gradient tile
    transpose unstack
"""
MOVES = frozenset(_MOVES.split())  # Each element of a result is one of the first operand's.
EXTREMES = {"max": Over.MAX, "or": Over.MAX, "min": Over.MIN, "and": Over.MIN}
_JOINS = ("concatenate", "stack", "pad", "dynamic_update_slice", "scatter", "scatter-add")
_RISING = ("sqrt", "exp", "exp2", "log", "log1p", "tanh", "logistic", "ceil", "floor", "round")
_LARGEST_GUARD = 1e-3  # of what is added to a count so that it is not 0


class Value(NamedTuple):
    """What is known of an array.

    Attributes:
        axes: Those that have examples along them.
        through: A step that runs from one example to the next, if it comes after one.
        number: The same for arrays that are computed in the same way.
        tally: The count that it is, if any, perhaps scaled or kept from 0.
        fill: The number that all its elements are, if that is known.
    """

    terms: Terms = CONSTANT
    axes: tuple[int, ...] = ()
    sources: Source = Source.NONE
    through: str | None = None
    number: int = -1
    tally: Count | None = None
    fill: float | None = None


def terms_of(name: str, inputs: list[Value], has_examples: bool) -> Terms:
    """Those of a primitive's result, where that takes no sum or extreme over the examples."""
    if has_examples and name != "div":
        inputs = [x._replace(terms=algebra.per_example(x.terms)) for x in inputs]
    for rule in (_linear, _monotone):
        if (found := rule(name, inputs)) is not None:
            return found
    return CONSTANT if has_examples else algebra.obscured(ZERO.union(*(x.terms for x in inputs)))


def _linear(name: str, inputs: list[Value]) -> Terms | None:
    """The terms of a result that is linear in each operand, or `None`."""
    terms = [x.terms for x in inputs]
    if name in MOVES:
        return terms[0]
    cases = [x for x in inputs[1:] if x.fill is None or not math.isnan(x.fill)]
    if name == "select_n" and len(cases) == 1:  # as at the end of nanmax
        return cases[0].terms
    if any(map(algebra.extreme, terms)):
        return None
    if name in ("neg", "reduce_sum", "cumsum"):
        return terms[0]
    if name in ("add", "add_any", "sub") or name in _JOINS:
        return algebra.added(terms)
    if name in ("mul", "dot_general"):
        return algebra.multiplied(*terms)
    if name == "div":
        return algebra.multiplied(terms[0], _inverted(inputs[1]))
    if name in ("gather", "dynamic_slice") and all(map(algebra.is_constant, terms[1:])):
        return terms[0]
    if name == "select_n":  # A choice that goes by the batch may keep a ratio from 0 / 0.
        found = ZERO.union(*(x.terms for x in cases))
        is_guard = bool(found) and all(x.divisor for x in found)
        return found if is_guard or algebra.is_constant(terms[0]) else None
    return None


def _inverted(value: Value) -> Terms:
    """A function of counts that is none itself gets a divisor that cannot be found."""
    if value.tally is not None:
        return only(Term(Over.NOTHING, -value.tally.power, value.tally))
    term = algebra.single(value.terms)
    if term and term.over is Over.NOTHING and not term.divisor:
        return only(term._replace(power=-term.power))
    is_of_data = (
        value.sources & (Source.BATCH | Source.GRADIENT | Source.COLLECTIVE) == Source.BATCH
    )
    if is_of_data and not algebra.is_constant(value.terms):
        return only(Term(Over.OTHER, 0, Count(value.number, (), 0, value.sources, 0)))
    return frozenset(x._replace(power=0) for x in algebra.obscured(value.terms))


def _monotone(name: str, inputs: list[Value]) -> Terms | None:
    """The terms of a function that rises or falls with one extreme, or `None`."""
    varying = [x for x in inputs if not algebra.is_constant(x.terms)]
    kinds = {algebra.extreme(x.terms) for x in varying}
    if len(kinds) != 1 or (over := kinds.pop()) is None:
        return None
    same, opposite = only(Term(over)), only(Term(Over.MIN if over is Over.MAX else Over.MAX))
    if EXTREMES.get(name.removeprefix("reduce_")) is over or name in _JOINS[:-1]:
        return same
    if len(varying) > 1:
        return None
    is_first, fills = varying[0] is inputs[0], [x.fill for x in inputs if x.fill is not None]
    if name in (*_RISING, "add", "max", "min") or (name == "sub" and is_first):
        return same
    if name in ("neg", "not", "sub"):
        return opposite
    if fills and (name == "mul" or (name == "div" and is_first)):
        return same if fills[0] > 0 else opposite
    return None


def same_count(name: str, inputs: list[Value]) -> Count | None:
    """The count that a result still is: moved, scaled, or kept from 0."""
    operands = inputs[1:] if name == "select_n" else inputs
    counts, others = [x.tally for x in operands if x.tally], [x for x in operands if not x.tally]
    if len(counts) != 1:
        return None
    if name == "mul" or (name == "div" and inputs[0].tally):
        factor = algebra.single(others[0].terms)
        if factor is None or factor.over is not Over.NOTHING or factor.divisor:
            return None
        power = counts[0].power + (factor.power if name == "mul" else -factor.power)
        return replace(counts[0], power=power, least=None)
    most = {"max": 1, "select_n": 1, "add": _LARGEST_GUARD}.get(name)
    is_guard = most and all(x.fill is not None and 0 <= x.fill <= most for x in others)
    if is_guard and name == "max" and counts[0].least is not None:
        return replace(counts[0], least=max(counts[0].least, others[0].fill or 0))
    return counts[0] if name in MOVES or is_guard else None


def runs_along(equation: Equation, inputs: list[Value]) -> bool:
    """Whether it is a cumulative sum, a convolution or a pooling along the examples."""
    name, params = equation.primitive.name, equation.params
    if name.startswith("cum"):
        return params["axis"] in inputs[0].axes
    if name.startswith("reduce_window"):
        return any(params["window_dimensions"][axis] > 1 for axis in inputs[0].axes)
    if name != "conv_general_dilated":
        return False
    (_, _, *spatial), (_, _, *window), _ = params["dimension_numbers"]
    lengths = dict(zip(spatial, (equation.invars[1].aval.shape[x] for x in window), strict=True))
    return any(lengths.get(axis, 1) > 1 for axis in inputs[0].axes)
