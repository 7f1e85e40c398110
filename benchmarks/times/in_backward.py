"""Runs a scanned transformer with and without update_in_backward, for its time and true peak.

uv run benchmarks/timed.py in_backward

On a CPU the peak is the process's resident memory, less what it held before the state was made.
"""

import argparse
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import nfopt
from common import decoder
from common.decoder import MODEL_1B, Model
from common.report import describe_machine, print_cells, print_header

FOR_A_CPU = Model(1024, 24, 2816, 1024, words=4096, length=32)
FOR_AN_ACCELERATOR = MODEL_1B._replace(length=1024)
STEPS = 5


def peak_bytes() -> int:
    """The most that this process has ever held on its first device."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(model: Model) -> Iterator[dict[str, Any]]:
    """A peak never falls, so the smaller step runs first, and before all else in the process."""
    shapes, tokens = model.shapes(), np.arange(model.length + 1)[None] % model.words

    def make(key: jax.Array) -> dict[str, jax.Array]:
        """Cheap values, which need no temporaries."""
        ramp = jax.lax.broadcasted_iota
        return {
            path: 0.02 * jax.lax.sin(ramp(x.dtype, x.shape, 0) + ramp(x.dtype, x.shape, x.ndim - 1))
            for path, x in shapes.items()
        }

    opt = nfopt.AdamW(shapes, lr=1e-3)
    steps = {
        x: nfopt.make_train_step(decoder.loss, opt, update_in_backward=x) for x in (True, False)
    }
    for step in steps.values():  # What the compiler takes is no part of a run's peak.
        step.lower(step.abstract(shapes), tokens).compile()
    before = peak_bytes()
    for in_backward, step in steps.items():
        state, seconds = step.init(jax.random.key(0), make), []
        for _ in range(1 + STEPS):
            start = time.perf_counter()
            state, metrics = jax.block_until_ready(step(state, tokens))
            seconds.append(time.perf_counter() - start)
        del state
        yield {
            "update_in_backward": in_backward,
            "parameters": model.size,
            "last_loss": float(metrics["loss"]),
            "ms": round(1000 * float(np.median(seconds[1:])), 1),
            "peak_bytes_each": round((peak_bytes() - before) / model.size, 2),
        }


def default_model() -> Model:
    return FOR_A_CPU if jax.default_backend() == "cpu" else FOR_AN_ACCELERATOR


def main(argv: list[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args(argv)
    print_header(["update_in_backward", "Parameters", "Last loss", "Step, ms", "Peak, bytes each"])
    for result in measure(default_model()):
        print_cells(map(str, result.values()))
    print(f"\nfloat32 and AdamW. {describe_machine()}")
