"""Checks nfopt's numbers on this machine's accelerator, and times it beside optax and PyTorch.

    python benchmarks/on_device.py results.json
    python benchmarks/on_device.py results.json --quick

It needs only nfopt and JAX, and leaves out a peer that is not installed. The file is written again
after each result. The exit status is 1 if a check fails.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common import models, networks
from common.decoder import Model
from common.models import Params, Shapes
from common.report import count, describe_machine
from common.rows import ROWS, Row
from common.timing import Peer, Runner, lower
from common.torch_peer import TorchPeer, torch_device
from times import in_backward, updates as step_benchmark
from times.checks import CHECKS
from times.loops import Task, with_nfopt, with_optax

QUEUED_STEPS = 12  # a multiple of the rows' periods, and under JAX's limit of 32 queued programs
STALL_SECONDS, MOST_STALLS = 0.015, 16
SLOW_TO_COMPILE = ("int8", "soap", "bfloat16")  # so they start first
MOST_SECONDS = 5  # after which a comparison starts no further round
QUICK_ROWS, QUICK_DECODER = ["adamw"], Model(128, 2, 256, 128, words=100, length=8)
Programs = dict[str, tuple[Future[Any], Future[Any]]]  # by peer: its init and its update


def timed(peers: Mapping[str, Runner], rounds: int, steps: int = QUEUED_STEPS) -> dict[str, Any]:
    """For each peer, median ms for a step: as a `call` in a loop, and on the `device` alone.

    The second is `None` on a CPU, for a step that makes the host wait, and for a slow one.
    """
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in peers}
    start = time.perf_counter()
    for round_ in range(rounds):
        if time.perf_counter() - start > MOST_SECONDS:
            break
        for name in np.roll(list(peers), round_):
            call = peers[name].run(steps)
            stalls = math.ceil(1.5 * steps * call / STALL_SECONDS) + 1
            can_queue = jax.default_backend() != "cpu" and stalls <= MOST_STALLS
            queued = peers[name].run_queued(steps, stalls) if can_queue else math.nan
            seconds[name].append((call, queued))

    def median_ms(values: Any) -> float | None:
        known = [x for x in values if not math.isnan(x)]
        return round(1000 * float(np.median(known)), 4) if 2 * len(known) > len(values) else None

    return {
        name: dict(zip(("call", "device"), map(median_ms, zip(*pairs, strict=True)), strict=True))
        for name, pairs in seconds.items()
    }


def over_nfopt(ms: Mapping[str, Any]) -> dict[str, Any]:
    """Each other peer's time over nfopt's."""
    ours = ms["nfopt"]
    return {
        name: {key: x and ours[key] and round(x / ours[key], 3) for key, x in times.items()}
        for name, times in ms.items()
        if name != "nfopt"
    }


def compile_row(pool: Executor, row: Row, shapes: Shapes) -> Programs:
    params, programs = models.abstract(shapes), {}
    for name, (init, update) in row.updates(params).items():
        start = jax.jit(init).lower(params)
        step = lower(update, params, params, start.out_info)
        programs[name] = pool.submit(start.compile), pool.submit(step.compile)
    return programs


def time_row(row: Row, programs: Programs, arrays: tuple[Params, Params], rounds: int) -> Any:
    peers: dict[str, Any] = {
        name: Peer(init.result(), update.result(), *arrays)
        for name, (init, update) in programs.items()
    }
    if row.torch and torch_device():
        peers["PyTorch"] = TorchPeer(row.torch, *arrays)
    try:
        row.check(arrays[0], peers)
    except SystemExit as disagreement:
        return {"passed": False, "why": str(disagreement)}
    steps = row.period * (QUEUED_STEPS // row.period)
    ms = timed(peers | {"stream": step_benchmark.stream()}, rounds, steps)
    stream = ms.pop("stream")
    moved = step_benchmark.least_bytes(row, arrays[0], peers["nfopt"].states)
    limit = (stream["device"] or stream["call"]) * moved / (3 * step_benchmark.STREAM_BYTES)
    return {"ms": ms, "over_nfopt": over_nfopt(ms), "limit_ms": round(limit, 4)}


def tasks(shapes: Mapping[str, Shapes], quick: bool) -> Iterator[tuple[str, Task]]:
    rng = np.random.default_rng(0)
    texts, length, images, side = (2, 8, 4, 16) if quick else (8, 1024, 64, 224)
    words = shapes["gpt"]["tokens"]["embeddings"][0]
    tokens = rng.integers(words, size=(texts, length + 1))
    pictures = rng.standard_normal((images, side, side, 3), np.float32)
    for model, loss, batch, row in (
        ("gpt", networks.gpt_loss, tokens, "clip-skip"),
        ("resnet50", networks.resnet_loss, (pictures, rng.integers(1000, size=images)), "nfnet"),
    ):
        params = models.random_arrays(shapes[model], 0, std=0.02)
        params = jax.tree.map_with_path(lambda keys, x: x + (keys[-1].key == "scale"), params)
        yield model, Task(loss, params, jax.tree.map(jnp.asarray, batch), ROWS[row])


def after_two_steps(make: Callable[..., Any], task: Task) -> Any:
    loop = make(task, None)
    loop.run(2)
    return loop


def time_task(loops: Mapping[str, Any], rounds: int) -> dict[str, Any]:
    losses = {name: float(loop.metrics["loss"]) for name, loop in loops.items()}
    if not np.ptp(list(losses.values())) <= 0.01 * losses["nfopt"]:
        return {"passed": False, "why": f"The steps reach different losses: {losses}"}
    ms = timed(loops, rounds, steps=6)
    return {"second_loss": losses, "ms": ms, "over_nfopt": over_nfopt(ms)}


def measure(rows: list[str], rounds: int, quick: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each result, with the name of its list."""
    decoder = QUICK_DECODER if quick else in_backward.default_model()
    yield from (("in_backward", result) for result in in_backward.measure(decoder))
    shapes = {"gpt": models.gpt(), "resnet50": models.resnet50()}
    if quick:
        shapes = {"gpt": models.gpt(64, 1, 100), "resnet50": models.resnet50(4, depths=(1,))}
    # All is compiled first, on every core, so that nothing runs beside what is timed.
    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_rows(names: Iterable[str]) -> dict[tuple[str, str], Programs]:
            return {(m, r): compile_row(pool, ROWS[r], shapes[m]) for r in names for m in shapes}

        programs = compile_rows(name for name in SLOW_TO_COMPILE if name in rows)
        makers = {"nfopt": with_nfopt, "optax": with_optax}
        loops = {
            (model, task.row.title): {
                name: pool.submit(after_two_steps, makers[name], task)
                for name in task.row.updates(task.params)
            }
            for model, task in tasks(shapes, quick)
        }
        errors = {name: pool.submit(check.error) for name, check in CHECKS.items()}
        programs |= compile_rows(name for name in rows if name not in SLOW_TO_COMPILE)
    for name, future in errors.items():
        error, most = future.result(), CHECKS[name].tolerance
        shown = float(f"{error:.2g}") if math.isfinite(error) else None
        yield "checks", {"name": name, "error": shown, "at_most": most, "passed": error <= most}
    for model, title in list(loops):
        ready = {name: future.result() for name, future in loops.pop((model, title)).items()}
        yield "train_steps", {"model": model, "update": title, **time_task(ready, rounds)}
    for model in shapes:
        arrays = models.params_and_grads(shapes[model])
        for name in rows:
            result = time_row(ROWS[name], programs.pop((model, name)), arrays, rounds)
            yield "updates", {"model": model, "row": name, **result}


def main(argv: list[str] | None = None) -> int:
    every_row = [name for name, row in ROWS.items() if not row.only_on]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--quick", action="store_true", help="small models and one row, for a CPU")
    parser.add_argument("--rows", nargs="+", choices=every_row)
    parser.add_argument("--rounds", type=count, default=5, help="turns for each peer (default 5)")
    args = parser.parse_args(argv)
    rows = args.rows or (QUICK_ROWS if args.quick else every_row)

    start = time.perf_counter()
    results: dict[str, Any] = {"in_backward": [], "checks": [], "train_steps": [], "updates": []}
    for kind, result in measure(rows, 1 if args.quick else args.rounds, args.quick):
        results[kind].append(result)
        about = {"machine": describe_machine(), "seconds": round(time.perf_counter() - start)}
        args.output.write_text(json.dumps(about | results, indent=1) + "\n")
        print(f"{about['seconds']:4} s", json.dumps(result), flush=True)
    every = (result for kind in results.values() for result in kind)
    failed = [x.get("name") or x["why"] for x in every if not x.get("passed", True)]
    print(f"{describe_machine()}\nFailed checks: {', '.join(failed) or 'none'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
