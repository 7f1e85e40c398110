"""The algebra of what is computed from a batch: sums over examples, means, ratios and extremes."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from nfopt.jaxprs.walk import Place


class Over(enum.Enum):
    """What a term does over the examples."""

    NOTHING = enum.auto()  # It is the same for any batch, or has a value for each example.
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    OTHER = enum.auto()


class Source(enum.IntFlag):
    """What a value depends on."""

    NONE = 0
    BATCH = enum.auto()
    PARAMS = enum.auto()
    GRADIENT = enum.auto()  # the params, in a way that has a derivative
    KEY = enum.auto()
    COLLECTIVE = enum.auto()
    RATIO = enum.auto()  # a division by one number of the batch's


@dataclass(frozen=True)
class Count:
    """One number that is a sum over the examples, such as that of a mask.

    Attributes:
        number: The same for all that are computed in the same way.
        place, index: The equation that makes it, and which of its results it is.
        power: That of the batch's size, by which it has been multiplied.
        least: What it is kept above, or `None` once it has been scaled.
    """

    number: int
    place: Place = field(compare=False)
    index: int = field(compare=False)
    sources: Source = field(compare=False)
    power: int = field(compare=False)
    least: float | None = field(default=0, compare=False)


class Term(NamedTuple):
    """Something `over` the examples, times a power of their number, over a divisor if any."""

    over: Over
    power: int = 0
    divisor: Count | None = None


Terms = frozenset[Term]  # A value is their sum, so 0 has none.
PLAIN, SIZE, UNKNOWN = Term(Over.NOTHING), Term(Over.NOTHING, 1), Term(Over.OTHER)
TOTAL, MEAN = Term(Over.SUM), Term(Over.SUM, -1)
GROWING = Term(Over.OTHER, 1)  # a function of a sum
ZERO: Terms = frozenset()
CONSTANT: Terms = frozenset({PLAIN})
_MOST_POWER = 2  # so that a loop comes to rest


def only(term: Term) -> Terms:
    return frozenset({term})


def is_constant(terms: Terms) -> bool:
    return terms <= CONSTANT


def obscured(terms: Iterable[Term]) -> Terms:
    """After a function that is not linear. Only the divisors are known, and what still grows."""
    terms = frozenset(terms)
    if is_constant(terms):
        return CONSTANT
    return frozenset(
        Term(Over.OTHER, int(x in (TOTAL, GROWING)), x.divisor) for x in terms - CONSTANT
    )


def added(operands: Iterable[Terms]) -> Terms:
    """Extremes do not add up: two may be at different examples."""
    operands = list(operands)
    terms = ZERO.union(*operands)
    has_extreme = any(x.over in (Over.MAX, Over.MIN) for x in terms)
    return (
        obscured(terms) if has_extreme and sum(not is_constant(x) for x in operands) > 1 else terms
    )


def summed(terms: Terms) -> Terms:
    """The sum over the examples of a value that each has."""
    return frozenset(x._replace(over=Over.SUM) for x in terms)


def multiplied(ours: Terms, theirs: Terms) -> Terms:
    def product(a: Term, b: Term) -> Term:
        if {a, b} == {GROWING, PLAIN}:
            return GROWING
        over, power = b.over if a.over is Over.NOTHING else a.over, a.power + b.power
        is_linear = Over.NOTHING in (a.over, b.over) and not (a.divisor and b.divisor)
        is_known = is_linear and over in (Over.NOTHING, Over.SUM) and abs(power) <= _MOST_POWER
        return Term(*((over, power) if is_known else (Over.OTHER, 0)), a.divisor or b.divisor)

    return frozenset(product(a, b) for a in ours for b in theirs)


def single(terms: Terms) -> Term | None:
    return next(iter(terms)) if len(terms) == 1 else None


def per_example(terms: Terms) -> Terms:
    """A statistic that is spread back over the examples, as in BatchNorm, is the model's affair."""
    return terms if all(x.over is Over.NOTHING for x in terms) else CONSTANT


def extreme(terms: Terms) -> Over | None:
    """`MAX` or `MIN`, if that of the parts' values is the whole batch's."""
    term = single(terms - CONSTANT)
    return term.over if term and term.over in (Over.MAX, Over.MIN) else None
