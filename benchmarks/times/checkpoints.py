"""Times saving and restoring a checkpoint, beside plain Orbax on the same arrays.

    python benchmarks/timed.py checkpoints --gigabytes 1

The state is Adam's, of random numbers. Restores read from the page cache, where the disk hides
the least of what the checksums cost.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

import nfopt
from common import report
from common.timing import Spread
from nfopt.arrays.trees import count_bytes

TARGET = 1.15
FIRST_TARGET = 3  # for the first save of arrays of distinct shapes, over that of equal ones
LAYERS = 32
WIDTH = 1024


def make_run(gigabytes: float) -> tuple[nfopt.Optimizer, nfopt.TrainState]:
    """Params and Adam's two buffers take a third each."""
    rows = math.ceil(gigabytes * 1e9 / (3 * 4 * LAYERS * WIDTH))
    layer = {"w": (rows, WIDTH), "b": (WIDTH,)}
    shapes = {
        f"layer_{index}": {name: jax.ShapeDtypeStruct(x, np.float32) for name, x in layer.items()}
        for index in range(LAYERS)
    }
    opt, random = nfopt.Adam(shapes, lr=1e-3), np.random.default_rng(0)

    def fill(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put(random.standard_normal(leaf.shape, np.float32).astype(leaf.dtype))

    params, states = jax.tree.map(fill, (shapes, jax.eval_shape(opt.init, shapes)))
    return opt, nfopt.TrainState(params, None, states, jax.random.PRNGKey(0), 0)


class PlainOrbax:
    """A `CheckpointManager` behind the calls of `nfopt.Checkpoints`."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1)
        self.manager = ocp.CheckpointManager(folder, options=options)

    def save(self, state: nfopt.TrainState) -> None:
        self.manager.save(state.step, args=ocp.args.StandardSave(state))
        self.manager.wait_until_finished()

    def restore(self, like: nfopt.TrainState) -> nfopt.TrainState:
        return self.manager.restore(like.step, args=ocp.args.StandardRestore(like))

    def close(self) -> None:
        self.manager.close()


def seconds_of(call: Callable[[nfopt.TrainState], Any], state: nfopt.TrainState) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call(state))
    return time.perf_counter() - start


def measure(opt: nfopt.Optimizer, state: nfopt.TrainState, folder: Path, rounds: int) -> np.ndarray:
    """Seconds by peer, task and round, after a round that compiles. The peers take turns."""
    peers = [nfopt.Checkpoints(folder / "nfopt", opt, keep=1), PlainOrbax(folder / "orbax")]
    seconds = np.empty((len(peers), 2, rounds + 1))
    for round_ in range(rounds + 1):
        state = state._replace(step=round_)
        for index in np.roll(range(len(peers)), round_):
            calls = (peers[index].save, peers[index].restore)
            seconds[index, :, round_] = [seconds_of(call, state) for call in calls]
    for peer in peers:
        peer.close()
    return seconds[:, :, 1:]


def first_save(rows: list[int], folder: Path) -> float:
    """Seconds for Adam's state on matrices with those numbers of rows, with nothing compiled."""
    params = {f"w{index}": np.ones((n, 16), np.float32) for index, n in enumerate(rows)}
    opt = nfopt.Adam(params, lr=1e-3)
    states = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(opt.init, params))
    state = nfopt.TrainState(jax.device_put(params), None, jax.device_put(states), None, 0)
    jax.clear_caches()
    return seconds_of(nfopt.Checkpoints(folder, opt).save, state)


def verdict(ratio: float, target: float) -> str:
    return f"at most {target}: {'met' if ratio <= target else '**missed**'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--gigabytes", type=float, default=1.0, help="the size of the state (default 1)")
    add("--rounds", type=report.count, default=7, help="turns for each peer (default 7)")
    add("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    if not 0 < args.gigabytes < math.inf:
        parser.error(f"--gigabytes must be above 0, got {args.gigabytes}")
    if args.folder and not args.folder.is_dir():
        parser.error(f"--folder must exist, got {args.folder}")

    opt, state = make_run(args.gigabytes)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        ours, theirs = measure(opt, state, Path(folder).resolve(), args.rounds)
        equal = first_save([66] * 100, Path(folder) / "equal")
        distinct = first_save(list(range(16, 116)), Path(folder) / "distinct")

    arrays = jax.tree.leaves((state.params, state.opt_states))
    print(f"{report.describe_machine()} Orbax {version('orbax-checkpoint')}.")
    print(f"{count_bytes(arrays) / 1e9:.2f} GB in {len(arrays)} arrays. Medians (quartiles).\n")
    report.print_header(["Task", "nfopt, s", "Plain Orbax, s", "Ratio", "Target"])
    for task, mine, plain in zip(("save", "restore"), ours, theirs, strict=True):
        ratio = Spread.of(mine / plain)
        cells = map(str, (Spread.of(mine), Spread.of(plain), ratio))
        report.print_cells([task, *cells, verdict(ratio.median, TARGET)])
    print(
        f"\nThe first save of 100 params takes {distinct:.2f} s with distinct shapes, and "
        f"{equal:.2f} s with equal ones: {distinct / equal:.2f} times, "
        f"{verdict(distinct / equal, FIRST_TARGET)}."
    )
