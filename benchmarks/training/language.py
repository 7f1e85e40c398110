"""Training and tuning one recipe on the example transformer, as the language benchmarks do.

Every run, short or long, has a whole schedule of its own length. The first seed and the first half
of the validation text choose the rate. The second half gives the figures.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np

import nfopt
from common.report import count
from training import saved
from training.recipes import Recipe
from training.tuning import search

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import text
import transformer

SIZES = {"0.23M": transformer.Size(), "2.1M": transformer.Size(5000, 128, 4)}


def make_parser(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    add = parser.add_argument
    add("--train", type=Path, required=True)
    add("--valid", type=Path, required=True)
    add("--plot", type=Path)
    add("--size", choices=SIZES, default="0.23M", help="the model's parameters (default 0.23M)")
    add("--steps", type=count, default=480, help="of a full run (default 480)")
    add("--seeds", type=count, default=3)
    saved.add_option(parser)
    return parser


class Task:
    """The model and the text that all recipes share, and their finished runs."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.corpus = text.load(args.train, args.valid)
        words = saved.fingerprint(*self.corpus[:2])
        self.saved = saved.Saved(args.results, size=args.size, text=words)
        self.steps, self.seeds = args.steps, args.seeds
        loss = functools.partial(transformer.loss, scanned=False, size=SIZES[args.size])
        self.model = hk.transform(loss)
        self.init = jax.jit(lambda seed: transformer.init_params(jax.random.key(seed), self.model))


class Trainer:
    """Runs of one recipe, all through one compiled step."""

    def __init__(self, task: Task, recipe: Recipe, state_dtype: str = "float32") -> None:
        self.task, self.recipe, self.config = task, recipe, recipe.config(state_dtype)
        shapes = jax.eval_shape(task.init, 0)
        self.opt = nfopt.from_config(shapes, self.config)
        states = jax.tree.leaves(jax.eval_shape(self.opt.init, shapes))
        self.state_bytes = sum(x.size * x.dtype.itemsize for x in states)

    @functools.cached_property
    def _step(self) -> nfopt.TrainStep:
        step = nfopt.make_train_step(self.task.model, self.opt)
        self._train(step, 0, self.recipe.rate, 1)  # compiles
        return step

    def _train(
        self, step: nfopt.TrainStep, seed: int, rate: float, steps: int
    ) -> tuple[Any, float]:
        decay = 0.4 * steps * self.recipe.decays
        rates = nfopt.WarmupStableDecay(0, 0, rate, steps, 0.05 * steps, decay)(np.arange(steps))
        windows = text.windows(self.task.corpus.train, transformer.LENGTH + 1)
        stream, rates = text.batches(windows, transformer.BATCH_SIZE, seed), np.asarray(rates)
        params, start = jax.block_until_ready(self.task.init(seed)), time.process_time()
        state = text.train(step, params, stream, seed, range(steps), lambda i: {"lr": rates[i]})
        seconds = jax.block_until_ready(state) and time.process_time() - start
        return self.opt.eval_params(state.params, state.opt_states), seconds

    def run(self, seed: int, rate: float, steps: int) -> dict[str, float]:
        """The `loss`, the processor's `seconds` and, if the run tunes, its `tuning_loss`."""

        def compute() -> dict[str, float]:
            params, seconds = self._train(self._step, seed, rate, steps)
            tuning, held_out = np.array_split(self.task.corpus.valid, 2)
            texts = {"loss": held_out} | ({} if seed else {"tuning_loss": tuning})
            model = self.task.model
            losses = {
                name: transformer.validation_loss(params, x, model) for name, x in texts.items()
            }
            return {"seconds": round(seconds, 2), **{k: round(x, 5) for k, x in losses.items()}}

        run = {"config": self.config, "seed": seed, "rate": rate, "steps": steps}
        return self.task.saved.result(run, compute)

    def tuned(self) -> tuple[float, float]:
        """The best rate for a full run, and its loss on the text that chose it."""
        steps, start = self.task.steps, {"lr": self.recipe.rate}
        best, loss = search(lambda x: self.run(0, x["lr"], steps)["tuning_loss"], start)
        return best["lr"], loss

    def seeds(self, rate: float, steps: int) -> np.ndarray:
        """The losses and the seconds, each by seed."""
        runs = [self.run(seed, rate, steps) for seed in range(self.task.seeds)]
        return np.array([[run[name] for run in runs] for name in ("loss", "seconds")])


def spread(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ± {values.std():.3f}"
