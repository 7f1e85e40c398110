"""Fine-tunes DistilGPT2 with three recipes, each with the same search for its rate.

    uv run benchmarks/trained.py finetune --train TRAIN.txt --valid VALID.txt --results FILE

The runs are those of examples/finetune_lm.py, at its defaults. With the gpu-compiler group, it also
gives each step's peak as compiled for an H100: for 8 tokens, which leaves out the activations but
not the gradients, and for the run's batch.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import nfopt
from common.report import count, describe_machine, judged, print_cells, print_header
from cost import offline
from training import saved
from training.tuning import search

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import finetune_lm
import pretrained
import text

MOST_BYTES, MOST_LOSS = 5, 0.02  # for a small recipe; the loss is over that of float32 AdamW
FIRST_RATE = 2e-4


class Recipe(NamedTuple):
    config: dict[str, Any]
    dtype: str = "bfloat16"
    update_in_backward: bool = True


RECIPES = {
    "float32": Recipe({"opt": "AdamW"}, "float32", update_in_backward=False),
    "int8": Recipe({"opt": "AdamW", "rounding": "stochastic", "state_dtype": "int8"}),
    "adafactor": Recipe(
        {"opt": "Adafactor", "rounding": "stochastic", "multiply_by_parameter_scale": False}
    ),
}


class Trainer:
    """One recipe's runs, which share a compiled step."""

    def __init__(
        self,
        args: argparse.Namespace,
        original: pretrained.Pretrained,
        ids: list[np.ndarray],
        name: str,
    ) -> None:
        self.recipe, self.steps, self.config = RECIPES[name], args.steps, original.config
        self.params = jax.tree.map(lambda x: x.astype(self.recipe.dtype), original.params)
        self.length = min(finetune_lm.LENGTH, self.config.n_positions)
        self.train, self.valid = (text.cut(x, self.length) for x in ids)
        common = {"model": args.model, "data": saved.fingerprint(*ids), "steps": args.steps}
        self.saved = saved.Saved(args.results, recipe=self.recipe._asdict(), **common)
        self.step = self.make_step(self.params)

    def make_step(self, params: Any) -> nfopt.TrainStep:
        rate = nfopt.WarmupStableDecay(0, 0, 1, self.steps, self.steps / 10, self.steps / 2)
        model = finetune_lm.read_model(self.config, params)
        opt = nfopt.from_config(model, self.recipe.config | {"lr": rate})
        loss = finetune_lm.loss_of(self.config)
        return nfopt.make_train_step(loss, opt, update_in_backward=self.recipe.update_in_backward)

    def run(self, lr: float, seed: int = 0) -> dict[str, float]:
        def compute() -> dict[str, float]:
            stream = text.batches(self.train, finetune_lm.BATCH_SIZE, seed)
            overrides = {"lr_scale": lr}
            state, mean = finetune_lm.train(self.step, self.params, stream, self.steps, overrides)
            loss = functools.partial(finetune_lm.validation_loss, self.config, windows=self.valid)
            held = finetune_lm.bytes_each(state)
            return {"loss": loss(mean), "last": loss(state.params), "held": held}

        return self.saved.result({"lr": lr, "seed": seed}, compute)

    def peak(self, examples: int, length: int) -> float:
        """Bytes for each parameter."""
        params = offline.shapes_on(offline.one_h100(), self.params)
        step = self.make_step(params)
        batch = jax.ShapeDtypeStruct((examples, length + 1), np.int32)
        peak = offline.cost(step.lower(step.abstract(params), batch).compile()).peak
        return peak / sum(x.size for x in jax.tree.leaves(params))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=Path, required=True, help="a UTF-8 file")
    parser.add_argument("--valid", type=Path, required=True, help="another")
    parser.add_argument("--model", default=finetune_lm.MODEL)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=count, default=finetune_lm.STEPS)
    saved.add_option(parser)
    args = parser.parse_args(argv)
    if offline.is_installed():
        jax.config.update("jax_platforms", "cpu")
    original, most = pretrained.load(args.model), np.inf
    ids = [original.encode(text.read(file)) for file in (args.train, args.valid)]

    print_header(["Recipe", "Rate", "Loss", "Without averaging", "Bytes held", "Peak"])
    for name in args.recipes:
        trainer = Trainer(args, original, ids, name)
        best, loss = search(lambda x, run=trainer.run: run(x["lr"])["loss"], {"lr": FIRST_RATE})
        run, peak = trainer.run(best["lr"]), ""
        most = loss + MOST_LOSS if name == "float32" else most
        if offline.is_installed():
            peaks = trainer.peak(1, 8), trainer.peak(finetune_lm.BATCH_SIZE, trainer.length)
            peak = " / ".join(
                judged(f"{x:.2f}", name == "float32" or x < MOST_BYTES) for x in peaks
            )
        cells = [name, f"{best['lr']:g}", judged(f"{loss:.3f}", loss <= most), f"{run['last']:.3f}"]
        print_cells([*cells, f"{run['held']:.2f}", peak])
    before = finetune_lm.validation_loss(original.config, original.params, trainer.valid)
    print(f"\nBefore, the loss is {before:.3f}. {describe_machine()}")
