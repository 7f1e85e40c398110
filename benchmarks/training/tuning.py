"""The search that every side of a comparison gets."""

import itertools
import math
import sys
from collections.abc import Callable, Mapping

MOST_VALUES = 9  # on one axis

Setting = dict[str, float]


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
