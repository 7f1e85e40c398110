"""Times nfopt's jitted, donated update beside optax's equivalent, and prints a Markdown table.

    uv run benchmarks/step.py
    uv run benchmarks/step.py --rows sgd agc --models resnet50 --rounds 30

To add a row, add to ROWS; to add a column, add to COLUMNS.
"""

import argparse
import os
import platform
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from models import MODELS, Params, random_arrays
from timing import Peer, Spread, take_turns

import nfopt

MODELS_WITH_TARGETS = ("resnet50", "gpt")
CHECKED_STEPS = 3
TOLERANCE = 1e-3  # of the distance that an array moves in those steps


@dataclass(frozen=True)
class Row:
    """One update, spelled for both libraries, and nfopt's targets for it."""

    title: str
    config: dict[str, Any]
    equivalent: optax.GradientTransformation
    min_speedup: float
    max_temp_share: float = 0.02  # of the params' size


# Weight decay is large, so that the check would notice a peer that left it out.
NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
OPTAX_NESTEROV = (optax.add_decayed_weights(0.01), optax.sgd(0.1, momentum=0.9, nesterov=True))

ROWS = {
    "sgd": Row(
        "Nesterov SGD with weight decay",
        {"opt": "SGD", **NESTEROV},
        optax.chain(*OPTAX_NESTEROV),
        min_speedup=2,
    ),
    "agc": Row(
        "The same with AGC",
        {"opt": "SGD_AGC", **NESTEROV, "clipping": 0.01, "eps": 1e-3},
        optax.chain(optax.adaptive_grad_clip(0.01, eps=1e-3), *OPTAX_NESTEROV),
        min_speedup=2,
    ),
    "adamw": Row(
        "AdamW",
        {"opt": "AdamW", "lr": 0.01, "weight_decay": 0.1},
        optax.adamw(0.01, weight_decay=0.1),
        min_speedup=0.95,
    ),
}


@dataclass(frozen=True)
class Cost:
    step_seconds: float
    compile_seconds: float
    temp_share: float


@dataclass(frozen=True)
class Result:
    row: Row
    model: str
    ours: Cost
    theirs: Cost
    speedup: Spread

    def both(self, show: Callable[[Cost], str]) -> str:
        return f"{show(self.ours)} / {show(self.theirs)}"

    def verdict(self, target: str, met: bool) -> str:
        if self.model not in MODELS_WITH_TARGETS:
            return "none"
        return f"{target}: {'met' if met else '**missed**'}"


COLUMNS: dict[str, Callable[[Result], str]] = {
    "Model": lambda r: r.model,
    "Update": lambda r: r.row.title,
    "Step, ms": lambda r: r.both(lambda cost: f"{1000 * cost.step_seconds:.2f}"),
    "Speed-up": lambda r: f"{r.speedup.median:.2f} ({r.speedup.low:.2f} to {r.speedup.high:.2f})",
    "Speed target": lambda r: r.verdict(
        f"at least {r.row.min_speedup}", r.speedup.median >= r.row.min_speedup
    ),
    "Temporary memory": lambda r: r.both(lambda cost: f"{cost.temp_share:.1%}"),
    "Memory target": lambda r: r.verdict(
        f"at most {r.row.max_temp_share:.0%}", r.ours.temp_share <= r.row.max_temp_share
    ),
    "Compile, s": lambda r: r.both(lambda cost: f"{cost.compile_seconds:.1f}"),
}
LEGEND = (
    "Pairs are nfopt / optax. The speed-up is the median, over {rounds} rounds, of optax's time\n"
    "over nfopt's, with its quartiles. Temporary memory is XLA's, as a share of the params' size.\n"
    "Compile time includes tracing."
)


def make_peers(row: Row, params: Params, grads: Params) -> tuple[Peer, Peer]:
    def optax_update(params: Params, grads: Params, states: Any) -> tuple[Any, Any]:
        updates, states = row.equivalent.update(grads, states, params)
        return optax.apply_updates(params, updates), states

    opt = nfopt.from_config(params, row.config)
    return (
        Peer(opt.init, opt.step, params, grads),
        Peer(row.equivalent.init, optax_update, params, grads),
    )


def check_agreement(title: str, start: Params, ours: Peer, theirs: Peer) -> None:
    """Stops the run unless both peers move every array alike."""
    ours.run(CHECKED_STEPS)
    theirs.run(CHECKED_STEPS)
    for module, arrays in start.items():
        for name, before in arrays.items():
            got, expected = (np.array(peer.params[module][name]) for peer in (ours, theirs))
            error = np.abs(got - expected).max() / np.abs(expected - np.asarray(before)).max()
            if not error <= TOLERANCE:
                raise SystemExit(
                    f"{title}: nfopt and optax differ by {error:.1e} in {module}/{name}"
                )


def measure(row: Row, model: str, params: Params, grads: Params, rounds: int) -> Result:
    peers = make_peers(row, params, grads)
    check_agreement(row.title, params, *peers)
    seconds = take_turns(peers, rounds)
    size = sum(array.nbytes for array in jax.tree.leaves(params))
    ours, theirs = (
        Cost(Spread.of(times).median, peer.compile_seconds, peer.temp_bytes / size)
        for peer, times in zip(peers, seconds, strict=True)
    )
    return Result(row, model, ours, theirs, Spread.of(seconds[1] / seconds[0]))


def describe_machine() -> str:
    device = jax.local_devices()[0]
    hardware = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = f"{name[1] if name else platform.machine()}, {cores} cores"
    packages = ", ".join(f"{name} {version(name)}" for name in ("nfopt", "jax", "optax"))
    return f"{hardware}; {platform.system()}, Python {platform.python_version()}, {packages}."


def print_cells(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=20, help="turns for each peer (default 20)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")

    print_cells(COLUMNS)
    print_cells("---" for _ in COLUMNS)
    for model in args.models:
        shapes = MODELS[model]()
        params, grads = random_arrays(shapes, 0, std=1), random_arrays(shapes, 1, std=0.1)
        for name in args.rows:
            result = measure(ROWS[name], model, params, grads, args.rounds)
            print_cells(show(result) for show in COLUMNS.values())
    print(f"\n{LEGEND.format(rounds=args.rounds)}\n\n{describe_machine()}")


if __name__ == "__main__":
    main()
