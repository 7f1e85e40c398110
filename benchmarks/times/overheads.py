"""Times what is not the compiled update: eager steps, many arrays and shapes, and the import.

uv run benchmarks/timed.py overheads
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

import nfopt
from common.models import linear, params_and_grads, resnet50
from common.report import describe_machine, judged, print_cells, print_header
from common.rows import ROWS
from common.timing import COMPARISON, lower, print_comparison

ROUNDS = 7
GROUPS = 100
IMPORT = """
import time, jax
start = time.perf_counter()
import nfopt
print(time.perf_counter() - start)
"""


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


def eager() -> None:
    params, grads = params_and_grads(resnet50())
    for row in (ROWS["sgd"], ROWS["adamw"], ROWS["clip"]):
        opt = nfopt.from_config(params, row.config)
        ours = Repeated(opt.step, params, grads, opt.states())
        theirs = Repeated(row.optax_step, params, grads, row.equivalent.init(params))
        print_comparison(f"Eager {row.title}: nfopt / optax", (ours, theirs), ROUNDS, 0.5)


def distinct_shapes() -> None:
    def matrices(rows: Iterable[int]) -> dict[str, jax.Array]:
        return {f"w{i}": jax.device_put(np.ones((n, 8), np.float32)) for i, n in enumerate(rows)}

    def compiling(init: Any, update: Any) -> Repeated:
        args = (distinct, distinct, jax.eval_shape(init, distinct))
        return Repeated(lambda: lower(update, *args).compile(), cold=True)

    distinct, equal = matrices(range(2, 102)), matrices([52] * 100)
    pair = [compiling(*update) for update in ROWS["adamw"].updates(distinct).values()]
    print_comparison("Tracing and compiling 100 shapes: nfopt / optax", pair, ROUNDS, 1.3)
    opts = [(nfopt.AdamW(params, 1e-3), params) for params in (distinct, equal)]
    pair = [Repeated(opt.init, params, cold=True) for opt, params in opts]
    print_comparison("init: 100 shapes / one", pair, ROUNDS, 3)
    pair = [Repeated(opt.adopt, params, opt.states(), cold=True) for opt, params in opts]
    print_comparison("adopt: 100 shapes / one", pair, ROUNDS, 3)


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


def scaling() -> None:
    few, many = tasks(1000), tasks(10_000)
    for name in few:
        title = f"{name}: 10,000 / 1,000 arrays in {GROUPS} groups"
        print_comparison(title, (many[name], few[name]), ROUNDS, 12)


def importing() -> None:
    with tempfile.TemporaryDirectory() as folder:  # With bytecode, as an installed package has.
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORT]
        runs = [float(subprocess.check_output(command, env=env)) for _ in range(1 + ROUNDS)]
    ms = 1000 * np.median(runs[1:])
    print_cells(("import nfopt, after jax", f"{ms:.0f}", "", judged("at most 150 ms", ms <= 150)))


def main() -> None:
    print_header(COMPARISON)
    for print_lines in (eager, distinct_shapes, scaling, importing):
        print_lines()
    print(f"\n{describe_machine()}")
