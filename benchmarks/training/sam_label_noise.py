"""Tests the claim that SAM resists label noise (Foret et al., arXiv:2010.01412).

    uv run benchmarks/trained.py sam_label_noise FOLDER --results sam.jsonl

FOLDER has Fashion-MNIST's four IDX files. An MLP learns a part of it, at half the resolution, with
40% of the labels replaced by wrong ones. SAM perturbs by parts of each batch, of several sizes.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import numpy as np
import optax

import nfopt
from common.report import count, describe_machine, judged, print_cells, print_header
from training import saved
from training.tuning import Setting, search

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import idx

WRONG, CLASSES, TARGET = 0.4, 10, 3
TRAIN_SIZE, VALIDATION_SIZE, BATCH_SIZE = 4096, 4096, 128
LAYERS = (128, 128, CLASSES)
WEIGHT_DECAY = 5e-4  # SAM's
STARTS = {"SGD": {"lr": 0.02, "weight_decay": 0.008}, "SAM": {"lr": 0.02, "rho": 0.4}}
LEGEND = """\
{wrong:.0%} of {size} training labels are wrong; validation and test labels are clean. A seed sets
the noise, the weights and the batches. All runs have momentum 0.9 and a cosine decay. SGD gets
twice the epochs, and so as many gradients. Each row searches two settings by validation accuracy on
the first seed: the rate, and SGD's weight decay or SAM's rho. Memorised is the share of the wrong
labels that end up predicted. Figures are over {seeds} seeds; bold gains are under {target}."""

net = hk.without_apply_rng(hk.transform(lambda images: hk.nets.MLP(LAYERS)(images)))


class Data(NamedTuple):
    train: idx.Part
    validation: idx.Part
    test: idx.Part


def load(folder: Path) -> Data:
    """Flat and standardized, with each 2 x 2 block of pixels averaged."""
    (images, labels), test = idx.read_folder(folder)
    ends = slice(TRAIN_SIZE), slice(TRAIN_SIZE, TRAIN_SIZE + VALIDATION_SIZE)
    parts = [(images[rows], labels[rows]) for rows in ends] + [test]
    pooled = [x.reshape(len(x), -1, 2, x.shape[2] // 2, 2).mean((2, 4)) for x, _ in parts]
    flat = (
        np.float32((x - pooled[0].mean(0)) / pooled[0].std()).reshape(len(x), -1) for x in pooled
    )
    return Data(*((x, np.int32(part[1])) for x, part in zip(flat, parts, strict=True)))


def noisy(labels: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    is_wrong = rng.permutation(len(labels)) < WRONG * len(labels)
    return np.int32((labels + is_wrong * rng.integers(1, CLASSES, len(labels))) % CLASSES)


def batch_order(size: int, seed: int, epochs: int) -> np.ndarray:
    """Rows of the training part, by step."""
    rows = np.random.default_rng(seed).permuted(np.tile(np.arange(size), (epochs, 1)), axis=1)
    return rows[:, : size // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE)


def loss_fn(params: hk.Params, key: Any, batch: idx.Part) -> jax.Array:
    logits = net.apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


class Method:
    """SGD, or SAM with perturbations from `part` examples. It compiles once for all its runs."""

    def __init__(self, data: Data, part: int | None, epochs: int, runs: saved.Saved) -> None:
        self.data, self.part, self.runs = data, part, runs
        self.epochs = epochs if part else 2 * epochs
        steps = len(batch_order(len(data.train[1]), 0, self.epochs))
        lr = nfopt.CosineDecay(min_val=0, max_val=1, num_steps=steps)
        opt = nfopt.SGD(self._start(0), lr, momentum=0.9, weight_decay=WEIGHT_DECAY)
        opt, parts = (nfopt.SAM(opt), BATCH_SIZE // part) if part else (opt, 1)
        self.step = nfopt.make_train_step(loss_fn, opt, micro_batches=parts)

    def _start(self, seed: int) -> hk.Params:
        return jax.jit(net.init)(jax.random.key(seed), self.data.train[0][:1])

    def _train(self, setting: Setting, seed: int) -> dict[str, float]:
        (images, clean), state = (
            self.data.train,
            self.step.init(jax.random.key(0), self._start(seed)),
        )
        labels, overrides = noisy(clean, seed), dict(setting)
        overrides["lr_scale"] = overrides.pop("lr")  # "lr" would replace the schedule
        for rows in batch_order(len(labels), seed, self.epochs):
            state, _ = self.step(state, (images[rows], labels[rows]), overrides=overrides)
        parts = self.data._replace(train=(images[labels != clean], labels[labels != clean]))
        return {
            name: round(100 * float(np.mean(net.apply(state.params, x).argmax(-1) == y)), 2)
            for name, (x, y) in zip(("memorised", "validation", "test"), parts, strict=True)
        }

    def run(self, setting: Setting, seed: int) -> dict[str, float]:
        run = {"part": self.part, "epochs": self.epochs, "seed": seed, **setting}
        return self.runs.result(run, functools.partial(self._train, setting, seed))

    def tuned(self) -> Setting:
        start = STARTS["SAM" if self.part else "SGD"]
        return search(lambda setting: -self.run(setting, 0)["validation"], start)[0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path)
    add("--epochs", type=count, default=100, help="of SAM (default 100)")
    add("--parts", type=int, nargs="+", choices=(128, 64, 32, 16, 8), default=[128, 32, 8])
    add("--seeds", type=count, default=3)
    saved.add_option(parser)
    args = parser.parse_args(argv)
    try:
        data = load(args.folder)
        runs = saved.Saved(args.results, labels=saved.fingerprint(*(x[1] for x in data)))
    except ValueError as error:
        sys.exit(f"error: {error}")

    print_header(["Method", "Chosen", "Test, %", "Gain", "Memorised, %"])
    for part in (None, *args.parts):
        method = Method(data, part, args.epochs, runs)
        setting = method.tuned()
        found = [method.run(setting, seed) for seed in range(args.seeds)]
        test, memorised = (np.array([x[name] for x in found]) for name in ("test", "memorised"))
        if not part:
            baseline = test.mean()
        gain = test.mean() - baseline
        cells = [
            f"SAM, by {part}" if part else "SGD",
            ", ".join(f"{k} {x:g}" for k, x in setting.items()),
        ]
        cells += [
            f"{test.mean():.1f} ± {test.std():.1f}",
            judged(f"{gain:+.1f}", gain >= TARGET) if part else "",
        ]
        print_cells([*cells, f"{memorised.mean():.0f}"])
    legend = LEGEND.format(wrong=WRONG, size=len(data.train[1]), seeds=args.seeds, target=TARGET)
    print(f"\n{legend}\n\n{describe_machine()}")
