"""Times rival updates fairly on a noisy machine.

Peers run in turns and are compared round by round, so a slow spell hits them all alike.
"""

import abc
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common.report import judged, print_cells

TURN_SECONDS = 0.1  # a turn repeats a quick step until it lasts about this long
ROUND_SECONDS = 1.0  # where rounds take longer on average, there are fewer
LEAST_ROUNDS = 3
COMPARISON = ("First / second", "ms", "First over second (quartiles)", "Target (bold: missed)")
STALL_SIZE, STALL_PRODUCTS = 8192, 12  # a unit of other work: about 15 ms on an H100

Init = Callable[[Any], Any]  # params -> states
Update = Callable[[Any, Any, Any], tuple[Any, Any]]  # (params, grads, states) -> (params, states)


def lower(update: Update, params: Any, grads: Any, states: Any) -> jax.stages.Lowered:
    return jax.jit(update, donate_argnums=(0, 2)).lower(params, grads, states)


class Runner(abc.ABC):
    """Steps that are queued on a device, and then waited for."""

    @abc.abstractmethod
    def launch(self, steps: int) -> None: ...

    @abc.abstractmethod
    def wait(self) -> None: ...

    def run(self, steps: int) -> float:
        """Makes this many steps, and returns the seconds that each took."""
        start = time.perf_counter()
        self.launch(steps)
        self.wait()
        return (time.perf_counter() - start) / steps

    def stall(self, units: int) -> Any:
        """Queues other work. The result has `is_ready()` and `block_until_ready()`."""
        return [_stall(_stall_input()) for _ in range(units)][-1]

    def run_queued(self, steps: int, units: int) -> float:
        """The seconds of each step on the device alone, or NaN if the host cannot run ahead.

        The steps are queued behind other work, as a training loop's are behind the model's.
        """
        other_work = self.stall(units)
        self.launch(steps)
        was_ahead = not other_work.is_ready()
        other_work.block_until_ready()
        start = time.perf_counter()
        self.wait()
        return (time.perf_counter() - start) / steps if was_ahead else math.nan


@functools.cache
def _stall_input() -> jax.Array:
    return jnp.eye(STALL_SIZE if jax.default_backend() != "cpu" else 8, dtype=jnp.bfloat16)


@jax.jit
def _stall(x: jax.Array) -> jax.Array:
    return functools.reduce(jnp.matmul, [x] * STALL_PRODUCTS).max()


class Peer(Runner):
    """One update, compiled with its params and states donated, and the arrays it works on."""

    def __init__(self, init: Init, update: Update, params: Any, grads: Any) -> None:
        """`update` may have been compiled already."""
        self.params = jax.tree.map(jnp.copy, params)
        self.grads = grads
        self.states = jax.block_until_ready(init(self.params))
        self.compiled: Any = update
        if not isinstance(update, jax.stages.Compiled):
            jax.clear_caches()  # so that no peer gains from what an earlier one traced
            start = time.perf_counter()
            self.compiled = lower(update, self.params, grads, self.states).compile()
            self.compile_seconds = time.perf_counter() - start
        self.temp_bytes: int = self.compiled.memory_analysis().temp_size_in_bytes

    def launch(self, steps: int) -> None:
        for _ in range(steps):
            self.params, self.states = self.compiled(self.params, self.grads, self.states)

    def wait(self) -> None:
        # A program's results are all ready at once.
        jax.block_until_ready(jax.tree.leaves(self.params)[-1])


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


def print_comparison(
    title: str, pair: Sequence[Any], rounds: int, most: float | None = None
) -> None:
    """A line under `COMPARISON`: the first one's time over the second's, which should be `most`."""
    seconds = take_turns(pair, rounds, equal_time=True)
    ratio = Spread.of(seconds[0] / seconds[1])
    times = " / ".join(f"{1000 * np.median(own):.3g}" for own in seconds)
    target = judged(f"at most {most:.3g}", ratio.median <= most) if most else ""
    print_cells((title, times, str(ratio), target))
