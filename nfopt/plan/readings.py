"""What is known of a parameter's axes, from where, and whether that is enough for a rule."""

import enum
from typing import Literal, NamedTuple

from nfopt.arrays.layouts import Layout, Shape


class Need(enum.IntEnum):
    """How much of a layout a step depends on. Each takes in those before it."""

    NOTHING = 0  # It works element by element.
    STACK = 1  # It takes sums over a whole layer.
    ORDER = 2  # It has its own reading of any shape whose outputs come last.
    MATRIX = 3  # It sees a layer as inputs by outputs.


class Reading(NamedTuple):
    """One parameter's.

    Attributes:
        layout: `None` leaves the shape to the rule. Where there is a `doubt`, it is a guess.
        source: "assumed" is Haiku's order. With "shape", nothing was looked into.
        is_vector: For the selector `kind`, if that is known.
        role: That which a `Model` gives it, if any.
        suffices: The greatest need that it meets.
        doubt: Why it does not meet the others.
    """

    layout: Layout | None
    source: Literal["layouts", "model", "tree", "assumed", "shape"]
    is_vector: bool | None
    role: str | None = None
    suffices: Need = Need.MATRIX
    doubt: str = ""

    @property
    def kind(self) -> str | None:
        return None if self.is_vector is None else "vector" if self.is_vector else "matrix"

    @property
    def is_inferred(self) -> bool:
        """Whether it comes from the params' names and shapes alone."""
        return self.source in ("tree", "assumed")


def essence(layout: Layout | None, shape: Shape, need: Need) -> object:
    """What a step with that need makes of a layout, roughly. Axes of length 1 do not count."""
    letters = layout.without_ones(shape) if layout else ""
    stack = [axis for axis, letter in enumerate(letters) if letter == "s"]
    has_outputs_first = "oi" in letters.replace("s", "")
    return (stack, has_outputs_first, letters)[:need]


def is_unusual(layout: Layout | None, shape: Shape, need: Need = Need.ORDER) -> bool:
    """Whether it has a stack or, if that matters, outputs that come first."""
    need = min(need, Need.ORDER)
    return essence(layout, shape, need) != essence(None, shape, need)
