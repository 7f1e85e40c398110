"""Training and tuning one recipe on the example transformer, as the language benchmarks do.

Every run, short or long, has a whole schedule of its own length. Seed 0 and the first half of the
validation text choose the settings. Other seeds and the second half give the figures.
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
from training.recipes import Recipe, Setting
from training.tuning import descend

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import text
import transformer
from transformer import Size

SIZES = {"0.23M": Size(), "2.1M": Size(5000, 128, 4)}
STEPS = {512: 480, 4096: 60}  # by the words in a batch: as many words in all


def make_parser(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    add = parser.add_argument
    add("--train", type=Path, required=True)
    add("--valid", type=Path, required=True)
    add("--words", type=int, choices=STEPS, default=512, help="in a batch (default 512)")
    add("--steps", type=count, help="of a full run (default 480, or 60 with 4096 words)")
    add("--runs", type=count, default=25, help="in each recipe's search (default 25)")
    add("--seeds", type=count, default=3)
    saved.add_option(parser)
    return parser


class Task:
    """The text and the budget that all recipes share, and their finished runs."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.corpus, self.words = text.load(args.train, args.valid), args.words
        fingerprint = saved.fingerprint(*self.corpus[:2])
        self.saved = saved.Saved(args.results, words=args.words, text=fingerprint)
        self.steps, self.runs, self.seeds = args.steps or STEPS[args.words], args.runs, args.seeds


@functools.cache
def model_of(size: Size) -> hk.Transformed:
    return hk.transform(functools.partial(transformer.loss, scanned=False, size=size))


class Trainer:
    """Runs of one recipe on one model, all through one compiled step."""

    def __init__(
        self, task: Task, recipe: Recipe, size: Size | None = None, tuned_on: Size | None = None
    ) -> None:
        self.task, self.recipe, self.size = task, recipe, size or SIZES["0.23M"]
        self.model, self.tuned_on = model_of(self.size), None if tuned_on == size else tuned_on
        read = transformer.read_model(self.model)
        small = self.tuned_on and transformer.read_model(model_of(self.tuned_on))
        self.opt = nfopt.from_config(read, recipe.config(recipe.start), tuned_on=small)
        states = jax.tree.leaves(jax.eval_shape(self.opt.init, read.params))
        self.state_bytes = sum(x.size * x.dtype.itemsize for x in states)
        self._init = jax.jit(lambda seed: transformer.init_params(jax.random.key(seed), self.model))

    @functools.cached_property
    def _step(self) -> nfopt.TrainStep:
        step = nfopt.make_train_step(self.model, self.opt)
        self._train(step, 0, self.recipe.start, 1)  # compiles
        return step

    def _train(
        self, step: nfopt.TrainStep, seed: int, setting: Setting, steps: int
    ) -> tuple[Any, float]:
        decay = 0.4 * steps * self.recipe.decays
        shape = nfopt.WarmupStableDecay(0, 0, 1, steps, 0.05 * steps, decay)(np.arange(steps))
        numbers = {
            name: {key: x for key, x in own.items() if isinstance(x, float)}
            for name, own in self.recipe.groups(Setting(*map(float, setting))).items()
        }
        overrides = [numbers | {"lr_scale": x} for x in shape.tolist()]
        windows = text.windows(self.task.corpus.train, transformer.LENGTH + 1)
        stream = text.batches(windows, self.task.words // transformer.LENGTH, seed)
        params, start = jax.block_until_ready(self._init(seed)), time.process_time()
        state = text.train(step, params, stream, seed, range(steps), overrides.__getitem__)
        seconds = jax.block_until_ready(state) and time.process_time() - start
        return self.opt.eval_params(state.params, state.opt_states), seconds

    def run(self, seed: int, setting: Setting, steps: int) -> dict[str, float]:
        """The `loss`, which for seed 0 is on the half that tunes; and the processor's `seconds`."""

        def compute() -> dict[str, float]:
            params, seconds = self._train(self._step, seed, setting, steps)
            half = np.array_split(self.task.corpus.valid, 2)[seed > 0]
            loss = transformer.validation_loss(params, half, self.model)
            return {"seconds": round(seconds, 2), "loss": round(loss, 5)}

        run = {"groups": self.recipe.groups(setting), "seed": seed, "steps": steps}
        return self.task.saved.result(run | {"size": self.size, "tuned_on": self.tuned_on}, compute)

    def tuned(self) -> Setting:
        """The best setting for a full run that the search finds."""
        steps, start = self.task.steps, self.recipe.start
        return descend(lambda x: self.run(0, x, steps)["loss"], start, moved, self.task.runs)

    def seeds(self, setting: Setting, steps: int) -> np.ndarray:
        """The losses and the seconds, each by seed."""
        runs = [self.run(seed + 1, setting, steps) for seed in range(self.task.seeds)]
        return np.array([[run[name] for run in runs] for name in ("loss", "seconds")])


def moved(setting: Setting, axis: int, steps: float) -> Setting:
    """A step doubles a rate or 1 - momentum, and triples the decay or 1 - beta2."""
    name, value = Setting._fields[axis], setting[axis]
    factor = (3 if name in ("beta2", "decay") else 2) ** steps
    if name in ("momentum", "beta2"):
        rest = float(f"{(1 - value) * factor:.2g}")
        return setting._replace(**{name: round(1 - min(rest, 0.95), 8)})
    return setting._replace(**{name: float(f"{value * factor:.3g}")})


def spread(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ± {values.std():.3f}"
