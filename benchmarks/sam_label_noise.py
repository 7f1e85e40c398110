"""Tests the claim that SAM resists label noise (Foret et al., arXiv:2010.01412).

    uv run benchmarks/sam_label_noise.py

An MLP learns scikit-learn's digits with 40% of the training labels shuffled, by SGD and by SAM
over SGD. Each method gets the same random search, and is chosen on a validation split.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from report import count, describe_machine, print_cells, print_header
from sklearn.datasets import load_digits

import nfopt

SHUFFLED = 0.4
SEEDS = (0, 1, 2)
TRAIN_SIZE, VALIDATION_SIZE = 1024, 300  # the other 473 images are the test
BATCH_SIZE = 128
LAYERS = (128, 128, 10)
CHECKPOINTS = 20  # evenly spaced over a run
RANGES = {"lr": (0.01, 0.3), "weight_decay": (1e-4, 1e-2), "rho": (0.02, 0.5)}

Trial = dict[str, float]

net = hk.without_apply_rng(hk.transform(lambda images: hk.nets.MLP(LAYERS)(images)))


class Split(NamedTuple):
    images: Any
    labels: Any


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split
    is_wrong: Any  # for each training label


class Scores(NamedTuple):
    """The share of labels predicted: of two splits, and of the wrong training labels."""

    validation: Any
    test: Any
    memorised: Any


class Method(NamedTuple):
    title: str
    sam: bool
    length: int  # in multiples of --epochs


METHODS = (Method("SGD", False, 1), Method("SGD", False, 2), Method("SAM over SGD", True, 1))
COLUMNS = (
    "Method",
    "Epochs",
    "Gradients",
    "Chosen trial",
    "Validation, %",
    "Test, %",
    "Test by seed, %",
    "Memorised, %",
    "Most memorised, %",
    "Test if stopped early, %",
)
LEGEND = """\
{shuffled:.0%} of {size} training labels are shuffled; validation and test labels are clean.
Each row had {trials} trials on {seeds} seeds. A seed sets the noise, the weights and the batches.
All rows try the same lr and weight_decay, with momentum 0.9 and a cosine decay; SAM also draws rho.
The chosen trial has the best mean validation accuracy at the end. The test chooses nothing.
SAM takes two gradients a step, so SGD is run twice: for as many steps, and for as many gradients.
Figures are means over seeds. Memorised is the share of wrong labels that the chosen trial ends up
predicting, and most memorised is the highest of any trial. The last column chooses the trial and
one of {checkpoints} checkpoints together, also on validation."""


def noisy_digits(seed: int) -> Data:
    """The same three splits for every seed, with some training labels shuffled among themselves."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(labels))
    parts = np.split(order, [TRAIN_SIZE, TRAIN_SIZE + VALIDATION_SIZE])
    images = ((images - images[parts[0]].mean(0)) / images[parts[0]].std()).astype(np.float32)
    train, validation, test = (Split(images[part], labels[part]) for part in parts)

    rng = np.random.RandomState(seed)
    chosen = rng.choice(TRAIN_SIZE, round(SHUFFLED * TRAIN_SIZE), replace=False)
    noisy = train.labels.copy()
    noisy[chosen] = rng.permutation(noisy[chosen])
    return Data(Split(train.images, noisy), validation, test, noisy != train.labels)


def batch_order(seed: int, epochs: int) -> np.ndarray:
    """Rows of the training split, by checkpoint, step and place in the batch."""
    rows = np.tile(np.arange(TRAIN_SIZE), (epochs, 1))
    return np.random.default_rng(seed).permuted(rows, axis=1).reshape(CHECKPOINTS, -1, BATCH_SIZE)


def draw_trials(number: int, sam: bool) -> list[Trial]:
    """A Latin hypercube over the logarithms of RANGES, the same for every method."""
    rng = np.random.RandomState(0)
    values = {name: rng.permutation(np.geomspace(*ends, number)) for name, ends in RANGES.items()}
    names = [name for name in RANGES if sam or name != "rho"]
    return [{name: float(values[name][index]) for name in names} for index in range(number)]


def loss_fn(params: hk.Params, batch: Split) -> jax.Array:
    logits = net.apply(params, batch.images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def score(params: hk.Params, data: Data) -> Scores:
    train, validation, test = (
        net.apply(params, split.images).argmax(-1) == split.labels
        for split in (data.train, data.validation, data.test)
    )
    return Scores(validation.mean(), test.mean(), jnp.mean(train, where=data.is_wrong))


def steps_in(epochs: int) -> int:
    return epochs * (TRAIN_SIZE // BATCH_SIZE)


def make_run(sam: bool, epochs: int) -> Callable[[int, Data, Any, Trial], Scores]:
    """A whole run, which returns each checkpoint's scores. It compiles once for all trials."""
    decay = nfopt.CosineDecay(min_val=0, max_val=1, num_steps=steps_in(epochs))

    @jax.jit
    def run(seed: int, data: Data, order: jax.Array, trial: Trial) -> Scores:
        params = net.init(jax.random.key(seed), data.train.images)
        opt = nfopt.SGD(params, lr=decay, momentum=0.9, weight_decay=RANGES["weight_decay"][0])
        opt = nfopt.SAM(opt) if sam else opt
        overrides = dict(trial)
        overrides["lr_scale"] = overrides.pop("lr")  # "lr" would replace the schedule

        def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
            params, states = carry
            batch = Split(data.train.images[rows], data.train.labels[rows])

            def grad_fn(params: hk.Params) -> hk.Params:
                return jax.grad(loss_fn)(params, batch)

            second = {"grad_fn": grad_fn} if sam else {}
            return opt.step(params, grad_fn(params), states, overrides=overrides, **second), None

        def to_checkpoint(carry: Any, batches: jax.Array) -> tuple[Any, Scores]:
            (params, states), _ = jax.lax.scan(step, carry, batches)
            return (params, states), score(params, data)

        return jax.lax.scan(to_checkpoint, (params, opt.init(params)), order)[1]

    return run


def search(sam: bool, epochs: int, trials: list[Trial]) -> Scores:
    """The scores as arrays by trial, seed and checkpoint."""
    run = make_run(sam, epochs)
    inputs = [(seed, noisy_digits(seed), batch_order(seed, epochs)) for seed in SEEDS]
    scores = [[run(*by_seed, trial) for by_seed in inputs] for trial in trials]
    return Scores(*np.moveaxis(np.array(scores), 2, 0))


def summarise(trials: list[Trial], scores: Scores) -> list[str]:
    """A row's cells from "Chosen trial" on."""
    validation, test, memorised = (100 * values.mean(axis=1) for values in scores)
    best = validation[:, -1].argmax()
    return [
        ", ".join(f"{name} {value:.2g}" for name, value in trials[best].items()),
        f"{validation[best, -1]:.1f}",
        f"{test[best, -1]:.1f}",
        ", ".join(f"{100 * value:.1f}" for value in scores.test[best, :, -1]),
        f"{memorised[best, -1]:.1f}",
        f"{memorised[:, -1].max():.1f}",
        f"{test.flat[validation.argmax()]:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=count, default=8, help="for each method (default 8)")
    parser.add_argument("--epochs", type=count, default=200, help="of SAM (default 200)")
    args = parser.parse_args()
    if args.epochs % CHECKPOINTS:
        parser.error(f"--epochs must be a multiple of {CHECKPOINTS}, got {args.epochs}")

    print_header(COLUMNS)
    for title, sam, length in METHODS:
        epochs, trials = length * args.epochs, draw_trials(args.trials, sam)
        gradients = steps_in(epochs) * (2 if sam else 1)
        cells = summarise(trials, search(sam, epochs, trials))
        print_cells([title, str(epochs), str(gradients), *cells])
    legend = LEGEND.format(
        shuffled=SHUFFLED,
        size=TRAIN_SIZE,
        trials=args.trials,
        seeds=len(SEEDS),
        checkpoints=CHECKPOINTS,
    )
    print(f"\n{legend}\n\n{describe_machine()}")


if __name__ == "__main__":
    main()
