"""The searches that every side of a comparison gets."""

import itertools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

MOST_VALUES = 9  # on one axis

Setting = dict[str, float]
T = TypeVar("T", bound=tuple[Any, ...])


def search(
    loss: Callable[[Setting], float], start: Mapping[str, float], factor: float = 2
) -> tuple[Setting, float]:
    """The best of a grid of 3 values around each start, and its loss.

    Along an axis on whose edge the best lies, the grid grows. `loss` should cache its results.
    """

    def at(powers: tuple[int, ...]) -> Setting:
        return {name: x * factor**n for (name, x), n in zip(start.items(), powers, strict=True)}

    def rank(powers: tuple[int, ...]) -> tuple[float, int]:
        """Among equals, the nearest to the start."""
        value = loss(at(powers))
        return value if math.isfinite(value) else math.inf, sum(map(abs, powers))

    axes = [range(-1, 2) for _ in start]
    while True:
        best = min(itertools.product(*axes), key=rank)
        pairs = zip(axes, best, strict=True)
        grown = [range(min(x.start, n - 1), max(x.stop, n + 2)) for x, n in pairs]
        if grown == axes:
            return at(best), rank(best)[0]
        if max(map(len, axes := grown)) > MOST_VALUES:
            sys.exit(f"The best setting, {at(best)}, is still on the edge. Start from another.")


def descend(
    loss: Callable[[T], float], start: T, moved: Callable[[T, int, float], T], runs: int
) -> T:
    """The best of exactly that many points, from a search along each axis of a tuple in turn.

    It goes on in a direction while that helps. After a round that gains nothing, or after the
    second, its steps are half as long.

    Args:
        moved: A point, after some steps along an axis.
    """
    seen, best, step = {}, start, 1.0

    def is_better(point: T) -> bool:
        if point not in seen and len(seen) < runs:
            seen[point] = value if math.isfinite(value := loss(point)) else math.inf
        return seen.get(point, math.inf) < seen[best]

    is_better(start)
    for round_ in itertools.count(1):
        before = best
        for axis in range(len(start)):
            for direction in (step, -step):
                first = best
                while is_better(point := moved(best, axis, direction)):
                    best = point
                if best != first:
                    break
        if len(seen) == runs or step < 2**-8:
            break
        step /= 2 if best == before or round_ >= 2 else 1
    return best
