"""Times rival updates fairly on a noisy machine.

Peers run in turns and are compared round by round, so a slow spell hits them all alike.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TURN_SECONDS = 0.1  # a turn repeats a quick step until it lasts about this long
ROUND_SECONDS = 1.0  # where rounds take longer on average, there are fewer
LEAST_ROUNDS = 3

Update = Callable[[Any, Any, Any], tuple[Any, Any]]  # (params, grads, states) -> (params, states)


class Peer:
    """One update, compiled with its params and states donated, and the arrays it works on."""

    def __init__(self, init: Callable[[Any], Any], update: Update, params: Any, grads: Any) -> None:
        self.params = jax.tree.map(jnp.copy, params)
        self.grads = grads
        self.states = jax.block_until_ready(init(self.params))

        jax.clear_caches()  # so that no peer gains from what an earlier one traced
        start = time.perf_counter()
        jitted = jax.jit(update, donate_argnums=(0, 2))
        self.compiled = jitted.lower(self.params, grads, self.states).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temp_bytes: int = self.compiled.memory_analysis().temp_size_in_bytes

    def run(self, steps: int) -> float:
        """Makes this many updates, and returns the seconds that each took."""
        start = time.perf_counter()
        for _ in range(steps):
            self.params, self.states = self.compiled(self.params, self.grads, self.states)
        jax.block_until_ready((self.params, self.states))
        return (time.perf_counter() - start) / steps


class Spread(NamedTuple):
    """The quartiles of repeated measurements."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Spread":
        return cls(*np.percentile(values, [25, 50, 75]).tolist())

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def take_turns(
    peers: Sequence[Any], rounds: int, equal_time: bool = False, period: int = 1
) -> np.ndarray:
    """Returns seconds per step, by peer and round. Each round another peer goes first.

    Turns have equally many steps or, for peers that are far apart, take about equally long.
    Otherwise the quick one would be timed on a single step, with the caches that the other left.
    They are whole multiples of `period`, for updates that do extra work at every such step.
    """
    paces = [peer.run(2) for peer in peers]
    turns = [period * (pace if equal_time else max(paces)) for pace in paces]
    steps = [period * math.ceil(TURN_SECONDS / turn) for turn in turns]
    seconds: list[np.ndarray] = []
    start = time.perf_counter()
    for round_ in range(rounds):
        if round_ >= LEAST_ROUNDS and time.perf_counter() - start > ROUND_SECONDS * rounds:
            break
        seconds.append(np.empty(len(peers)))
        for index in np.roll(range(len(peers)), round_):
            seconds[-1][index] = peers[index].run(steps[index])
    return np.array(seconds).T
