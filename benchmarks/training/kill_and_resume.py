"""Kills the example trainer at random moments, and checks that nothing is lost.

    uv run benchmarks/trained.py kill_and_resume --kills 50

Until its last restart, the trainer saves every second step, so that many kills fall inside a save.
Each restart must go on from the newest finished checkpoint, and the last state must equal an
unbroken run's bit for bit.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import nfopt

TRAIN = Path(__file__).parents[2] / "examples" / "train.py"
STEPS_PER_KILL = 12
PATIENCE = 600  # seconds


class Trainer:
    """The example in a process of its own."""

    def __init__(self, folder: Path, name: str, args: list[str]) -> None:
        self.checkpoints, self.log = folder / name, folder / f"{name}.log"
        self.command = [sys.executable, str(TRAIN), "--checkpoint", str(self.checkpoints), *args]
        # Restarts load what the unbroken run compiled, and add nothing that a kill could cut short.
        self.env = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0" if name == "unbroken" else "1e9",
        }

    def newest(self) -> int:
        return max(nfopt.Checkpoints(self.checkpoints).steps(), default=0)

    def live(self, end_with: int | None = None, delay: float = 0, save_first: bool = True) -> None:
        """Runs to the end, or until a signal `delay` seconds after its first new checkpoint."""
        before = self.newest()
        often = [] if end_with is None else ["--save-every", "2"]
        with self.log.open("w") as log:
            process = subprocess.Popen(self.command + often, stdout=log, stderr=log, env=self.env)
            try:
                if end_with is not None:
                    deadline = time.monotonic() + PATIENCE
                    while save_first and self.newest() == before and process.poll() is None:
                        self.require(time.monotonic() < deadline, "it made no progress")
                        time.sleep(0.02)
                    time.sleep(delay)
                    self.require(process.poll() is None, "it ended before the signal")
                    process.send_signal(end_with)
                status = process.wait(PATIENCE)
            finally:
                process.kill()
        output = self.log.read_text()
        self.require("damaged" not in output, "it found a damaged checkpoint")
        if save_first or "starting from" in output:
            self.require(
                f"starting from step {before}\n" in output, f"it did not resume at {before}"
            )
        if end_with is None:
            self.require(status == 0, f"it exited with {status}")
        elif end_with != signal.SIGKILL:
            self.require(f"stopped at step {self.newest()}, and saved" in output, "it did not save")

    def require(self, condition: bool, failure: str) -> None:
        if not condition:
            sys.exit(f"FAILED: {failure}. The trainer said:\n{self.log.read_text()[-3000:]}")

    def final_bytes(self) -> list[bytes]:
        state = nfopt.Checkpoints(self.checkpoints).restore()
        state = state._replace(rng=jax.random.key_data(state.rng))
        return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--signals", nargs="*", default=["SIGTERM", "SIGINT"], help="sent first")
    parser.add_argument("--seed", type=int, default=0)
    args, passed_on = parser.parse_known_args()
    rng = random.Random(args.seed)
    steps = STEPS_PER_KILL * (args.kills + len(args.signals) + 3)
    passed_on += ["--steps", str(steps)]

    with tempfile.TemporaryDirectory() as folder:
        unbroken = Trainer(Path(folder), "unbroken", passed_on)
        unbroken.live()
        broken = Trainer(Path(folder), "broken", passed_on)
        for name in args.signals:
            broken.live(signal.Signals[name])
        inside_saves = 0
        for kill in range(args.kills):
            if kill % 5 == 4:  # while it starts up and restores
                broken.live(signal.SIGKILL, rng.uniform(0, 5), save_first=False)
            else:
                broken.live(signal.SIGKILL, rng.uniform(0, 0.4))
                inside_saves += any(broken.checkpoints.glob("*/nfopt_unfinished.txt"))
            print(f"kill {kill + 1}: the newest checkpoint is step {broken.newest()}", flush=True)
        broken.live()
        broken.require(broken.newest() == steps, "it did not save its last step")
        broken.require(broken.final_bytes() == unbroken.final_bytes(), "the final states differ")
    print(
        f"Survived {args.kills} kills, at least {inside_saves} of them inside a save. After "
        f"{steps} steps the state equals the unbroken run's bit for bit."
    )
