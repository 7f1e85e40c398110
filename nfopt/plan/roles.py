"""From the uses of a model's weights to their layouts and roles."""

from collections.abc import Sequence
from typing import NamedTuple

from nfopt.jaxprs.axes import Label
from nfopt.jaxprs.uses import Found, Uses

ROLES = ("vector", "embedding", "head", "input", "hidden")


class Verdict(NamedTuple):
    """What a model says of one parameter.

    Attributes:
        letters: Its layout, or `None` if that is not known.
        role: Without a layout, the role that it has if it is a matrix.
        doubt: Why the layout is not known.
        guess: Then, what is known of its stack, with Haiku's order for the rest.
        looped: The axes whose layers the model takes in turn, by a scan or by their indices.
            It is `None` if no loop takes the parameter, and empty if a scan takes it otherwise.
    """

    letters: str | None
    role: str
    doubt: str = ""
    guess: str = ""
    looped: Sequence[int] | None = None


def judge(found: Found) -> list[Verdict]:
    """For each weight in turn."""
    weights = found.uses
    _order_factors(weights)
    _find_ensembles(weights, found.batched)
    doubts = list(map(_doubt, weights))
    matrices = sum(1 << i for i, x in enumerate(weights) if x.summed or (doubts[i] and x.is_used))
    tables = sum(1 << i for i, x in enumerate(weights) if _rows(x))
    followed = 0  # the weights that have another matrix after them
    for index, uses in enumerate(weights):
        if matrices >> index & 1:
            followed |= uses.before & ~(1 << index)

    def role(index: int, uses: Uses) -> str:
        if not doubts[index] and (_rows(uses) or not uses.summed):
            return "embedding" if _rows(uses) else "vector"
        follows_itself = "s" in _letters(uses) and uses.before >> index & 1
        if not (followed >> index & 1 or follows_itself):
            return "head"
        return "hidden" if uses.before & (matrices | tables) else "input"

    return [
        Verdict(None, role(index, uses), doubt, _guess(uses), _looped(uses, _guess(uses)))
        if doubt
        else Verdict(_letters(uses), role(index, uses), looped=_looped(uses, _letters(uses)))
        for index, (uses, doubt) in enumerate(zip(weights, doubts, strict=True))
    ]


def _order_factors(weights: Sequence[Uses]) -> None:
    """Of two factors, the one whose other axis is summed over comes first, as in LoRA."""
    waiting = [index for index, uses in enumerate(weights) if uses.summed]
    for index in waiting:
        first = weights[index]
        for ours, other, theirs in first.partners:
            second = weights[other]
            if other != index and not ours & first.summed and not theirs <= second.summed:
                first.free |= ours
                second.summed |= theirs
                second.before |= first.before | 1 << index
                waiting.append(other)


def _find_ensembles(weights: Sequence[Uses], batched: set[Label]) -> None:
    """An axis that looks like an output is a stack's, if a later product is batched over it."""

    def add(uses: Uses, axis: int) -> None:
        others = set(range(len(uses.shape))) - uses.summed - uses.stacked - _rows(uses) - {axis}
        if others and axis not in uses.summed:  # A router's one output axis stays that.
            uses.stacked.add(axis)
            uses.free.discard(axis)

    for x in batched:
        if x.source >= 0 and x.size == weights[x.source].shape[x.axis]:
            add(weights[x.source], x.axis)
    for uses in weights:
        for axis, labels in uses.beside.items():
            if any(x.source >= 0 and x.axis in weights[x.source].stacked for x in labels):
                add(uses, axis)


def _rows(uses: Uses) -> set[int]:
    """The axes by which a table is read. What is looked up and then multiplied is an expert."""
    if not uses.summed:
        return (uses.indexed or uses.along_data) - uses.stacked
    return uses.indexed & (uses.summed | uses.free)


def _letters(uses: Uses) -> str:
    inputs = _rows(uses) or uses.summed
    stack = uses.stacked | ((uses.picked | uses.indexed) - inputs - uses.free)
    return "".join(
        "s" if i in stack else "i" if i in inputs else "o" for i in range(len(uses.shape))
    )


def _looped(uses: Uses, letters: str) -> list[int] | None:
    picked = () if uses.indexed else uses.picked  # What is picked from a table's rows is data.
    axes = sorted({*(uses.scanned or ()), *(i for i in picked if letters[i] == "s")})
    return axes if axes or uses.scanned is not None else None


def _guess(uses: Uses) -> str:
    stack = uses.stacked | (uses.picked - uses.summed - uses.free)
    last = max(set(range(len(uses.shape))) - stack, default=None)
    return "".join("s" if i in stack else "o" if i == last else "i" for i in range(len(uses.shape)))


def _doubt(uses: Uses) -> str:
    if sum(length > 1 for length in uses.shape) <= 1 and not (uses.summed or uses.indexed):
        return ""  # It is a vector, whatever is done with it.
    if not uses.is_used:
        return "the model does not use it"
    if uses.lost:
        return f"it cannot be followed through {uses.lost}"
    if uses.partners and not (uses.summed or uses.indexed):
        return "it is only multiplied with another weight"
    apart = uses.summed & (uses.free | uses.picked) | uses.stacked & (uses.summed | uses.free)
    if apart and not _rows(uses):
        return f"its uses disagree about axis {min(apart)}"
    return ""
