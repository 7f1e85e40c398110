"""The example transformer with a few corrupt batches, with and without SkipSpikes.

    uv run benchmarks/trained.py spikes --train TRAIN.txt --valid VALID.txt

A corrupt batch is one word, repeated. The optimizer is AdamW, at the rate that suits the clean run.
"""

import argparse
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import nfopt
from common.report import count, describe_machine, print_cells, print_header

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import text
import transformer

CORRUPT_AT = (0.3, 0.31, 0.45, 0.6, 0.61, 0.75)  # as shares of the run
GUARDS = {
    "None": {},
    "SkipSpikes": {"skip_spikes": True},
    "Clipping": {"clip_norm": 1.0},
    "Both": {"clip_norm": 1.0, "skip_spikes": True},
}


def stream(ids: np.ndarray, seed: int, corrupt: set[int]) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    windows = text.windows(ids, transformer.LENGTH + 1)
    for step, batch in enumerate(text.batches(windows, transformer.BATCH_SIZE, seed)):
        yield (
            np.full_like(batch, rng.integers(transformer.SIZE.vocabulary))
            if step in corrupt
            else batch
        )


def runner(corpus: text.Corpus, guards: dict[str, Any], steps: int) -> Any:
    """From a seed and the corrupt steps to the validation loss, and the number of skipped steps."""
    init = jax.jit(functools.partial(transformer.init_params, model=transformer.unrolled))
    lr = nfopt.WarmupStableDecay(0, 0, 1e-2, steps, 0.05 * steps, 0.4 * steps)
    config = {"opt": "AdamW", "lr": lr, "beta2": 0.95, "weight_decay": 0.1, **guards}
    groups = [{"kind": "vector", "weight_decay": None}]
    opt = nfopt.from_config(init(jax.random.key(0)), config | {"groups": groups})
    step = nfopt.make_train_step(transformer.unrolled, opt)

    def run(seed: int, corrupt: set[int]) -> tuple[float, int]:
        batches = stream(corpus.train, seed, corrupt)
        state = text.train(step, init(jax.random.key(seed)), batches, seed, range(steps))
        loss = transformer.validation_loss(state.params, corpus.valid, transformer.unrolled)
        return loss, int(opt.metrics(state.opt_states).get("skipped_spikes", 0))

    return run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--valid", type=Path, required=True)
    parser.add_argument("--steps", type=count, default=480)
    parser.add_argument("--seeds", type=count, default=3)
    parser.add_argument("--guards", nargs="+", choices=GUARDS, default=list(GUARDS))
    args = parser.parse_args(argv)
    corpus, corrupt = text.load(args.train, args.valid), {int(x * args.steps) for x in CORRUPT_AT}

    print_header(["Guard", "Clean: loss", "Skipped", f"{len(corrupt)} corrupt: loss", "Skipped"])
    for name in args.guards:
        run, cells = runner(corpus, GUARDS[name], args.steps), [name]
        for bad in (set(), corrupt):
            losses, skipped = np.transpose([run(seed, bad) for seed in range(args.seeds)])
            cells += [f"{losses.mean():.3f} ± {losses.std():.3f}", f"{skipped.mean():.1f}"]
        print_cells(cells)
    print(f"\nMeans and standard deviations over {args.seeds} seeds. {describe_machine()}")
