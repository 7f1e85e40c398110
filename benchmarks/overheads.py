"""Times what is not the compiled update: eager steps, many arrays and groups, and the import.

uv run benchmarks/overheads.py
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from models import linear, params_and_grads, resnet50
from report import describe_machine, print_cells, print_header
from rows import ROWS
from timing import Spread, take_turns

import nfopt

ROUNDS = 7
GROUPS = 100
IMPORT = """
import time, jax
start = time.perf_counter()
import nfopt
print(time.perf_counter() - start)
"""
Line = tuple[str, str, str, str, bool]  # the measure, its times, its figure, the target, if met


class Repeated:
    """A function, as `take_turns` times it."""

    def __init__(self, function: Callable[..., Any], *args: Any, cold: bool = False) -> None:
        self.function, self.args, self.cold = function, args, cold

    def run(self, steps: int) -> float:
        seconds = 0.0
        for _ in range(steps):
            if self.cold:
                jax.clear_caches()
            start = time.perf_counter()
            jax.block_until_ready(self.function(*self.args))
            seconds += time.perf_counter() - start
        return seconds / steps


def compared(first: Repeated, second: Repeated) -> tuple[str, Spread]:
    """Their times, and the second's over the first's."""
    seconds = take_turns([first, second], ROUNDS, equal_time=True)
    times = " / ".join(f"{1000 * np.median(own):.1f}" for own in seconds)
    return times, Spread.of(seconds[1] / seconds[0])


def eager() -> Iterator[Line]:
    params, grads = params_and_grads(resnet50())
    for row in (ROWS["sgd"], ROWS["adamw"], ROWS["clip"]):
        opt = nfopt.from_config(params, row.config)
        times, ratio = compared(
            Repeated(opt.step, params, grads, opt.states()),
            Repeated(row.optax_step, params, grads, row.equivalent.init(params)),
        )
        title = f"Eager {row.title}, nfopt / optax"
        yield title, times, str(ratio), "at least 2", ratio.median >= 2


def tasks(arrays: int) -> dict[str, Repeated]:
    params = {
        f"block_{index % GROUPS}/linear_{index}": {
            name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in linear(8, 8).items()
        }
        for index in range(arrays // 2)
    }
    groups = [{"match": f"block_{index}/*", "lr": 1e-3 / (1 + index)} for index in range(GROUPS)]

    def build() -> nfopt.Optimizer:
        return nfopt.AdamW(params, 1e-3, groups=groups)

    def trace(built: nfopt.Optimizer) -> None:
        jax.jit(built.step).trace(params, params, states)

    opt = build()
    states = opt.states()
    return {
        "Building": Repeated(build),
        "Tracing": Repeated(trace, opt, cold=True),
        "plugin": Repeated(opt.plugin, states),
    }


def scaling() -> Iterator[Line]:
    few, many = tasks(1000), tasks(10_000)
    for name in few:
        times, ratio = compared(few[name], many[name])
        title = f"{name}, 1,000 / 10,000 arrays in {GROUPS} groups"
        yield title, times, str(ratio), "at most 12", ratio.median <= 12


def importing() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:  # With bytecode, as an installed package has.
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORT]
        runs = [float(subprocess.check_output(command, env=env)) for _ in range(1 + ROUNDS)]
    seconds = np.median(runs[1:])
    yield "import nfopt, after jax", f"{1000 * seconds:.0f}", "", "at most 150 ms", seconds <= 0.15


def main() -> None:
    print_header(("Measure", "ms", "Ratio", "Target"))
    for lines in (eager, scaling, importing):
        for *cells, target, met in lines():
            print_cells((*cells, f"{target}: {'met' if met else '**missed**'}"))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
