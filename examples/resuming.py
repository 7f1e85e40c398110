"""A training loop that can be stopped at any moment, and goes on where it was."""

import contextlib
import itertools
import math
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax
from curves import Curves
from jax.experimental import multihost_utils
from tqdm import tqdm

import nfopt

LOG_EVERY = 10  # reading the loss waits for the devices


def checkpoints_in(folder: str | None, opt: nfopt.Optimizer) -> Any:
    """A context that gives the run's checkpoints, or `None` without a folder."""
    return nfopt.Checkpoints(folder, opt, keep=3) if folder else contextlib.nullcontext()


def run(
    train_step: nfopt.TrainStep,
    state: nfopt.TrainState,
    stream: Iterator[Any],
    steps: int,
    checkpoints: nfopt.Checkpoints | None,
    save_every: int,
    curves: Curves,
    stop: threading.Event,
) -> nfopt.TrainState:
    """Trains up to step `steps`, on one batch of the stream for each. Logs into `curves`.

    Once `stop` is set, it saves and exits.
    """
    start = 0
    if checkpoints and (restored := checkpoints.restore(state)):
        state, start = restored, int(train_step.gather(restored).step)
    if checkpoints:
        print(f"starting from step {start}", flush=True)
    if on_any_host(stop.is_set()):
        sys.exit(f"stopped at step {start}, before training")
    remaining = enumerate(itertools.islice(stream, min(start, steps), steps), start + 1)

    with tqdm(total=steps, initial=start, unit="step") as bar:
        for step, batch in remaining:
            state, metrics = train_step(state, batch)
            bar.update()
            curves.add(step, metrics)
            saving = checkpoints and (step % save_every == 0 or step == steps)
            if not (saving or step % LOG_EVERY == 0 or step == steps):
                continue
            loss = float(jax.device_get(metrics["loss"]))
            if not math.isfinite(loss):
                sys.exit(f"error: the loss is {loss} at step {step}; try a lower lr")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            stopping = on_any_host(stop.is_set())
            if checkpoints and (saving or stopping):
                checkpoints.save(state, background=not stopping)
            if stopping:
                sys.exit(f"stopped at step {step}" + (", and saved it" if checkpoints else ""))
    return state


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that SIGTERM and Ctrl-C set. A second signal has its usual effect.

    Enter it before `jax.distributed.initialize`, and leave it once the last save has finished.
    """
    # Or that call would set a handler of its own, which takes the signal and goes on.
    jax.config.update("jax_enable_preemption_service", False)
    stop = threading.Event()
    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def request(number: int, frame: object) -> None:
        stop.set()
        signal.signal(number, usual[number])

    for number in usual:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def on_any_host(flag: bool) -> bool:
    """All hosts must save together, whichever of them got the signal."""
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(flag).any())
