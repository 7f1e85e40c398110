"""Repeats four published runs on Fashion-MNIST, and compares the test accuracies.

    uv run benchmarks/trained.py published FOLDER --results published.jsonl

FOLDER has the four IDX files (Xiao, Rasul and Vollgraf, 2017). The runs are DeepOBS's 2c2d, from
Schmidt, Schneider and Hennig, "Descending through a Crowded Valley", ICML 2021. Nothing is tuned.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
import optax

import nfopt
from common.report import count, describe_machine, judged, print_cells, print_header
from training import saved

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import idx

TRAIN_SIZE, BATCH_SIZE, MOST_APART = 50_000, 128, 1.0
MOMENTUM = {"opt": "SGD", "lr": 0.01, "momentum": 0.99}
ROWS = {  # the config, and the published accuracy by epoch
    "Adam, 1e-3": ({"opt": "Adam", "lr": 1e-3}, {1: 87.3, 5: 90.7, 10: 91.2}),
    "SGD, 0.01": ({"opt": "SGD", "lr": 0.01}, {1: 75.6, 5: 84.8, 10: 86.7}),
    "with momentum 0.99": (MOMENTUM, {1: 85.1, 5: 88.8, 10: 88.6}),
    "and Lookahead": (MOMENTUM | {"lookahead": {"k": 5, "alpha": 0.5}}, {1: 86.7, 5: 89.7, 10: 90}),
}


@hk.without_apply_rng
@hk.transform
def net(images: jax.Array) -> jax.Array:
    init = {
        "w_init": hk.initializers.TruncatedNormal(0.05),
        "b_init": hk.initializers.Constant(0.05),
    }
    x = images[..., None] / 255
    for channels in (32, 64):
        x = hk.Conv2D(channels, 5, **init)(x)
        n, height, width, _ = x.shape  # On a CPU, this is far quicker than hk.max_pool.
        x = jax.nn.relu(x.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4)))
    return hk.Linear(10, **init)(jax.nn.relu(hk.Linear(1024, **init)(x.reshape(n, -1))))


def loss(params: hk.Params, key: jax.Array, batch: idx.Part) -> jax.Array:
    logits = net.apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1].astype(int)).mean()


@jax.jit
def _predicted(params: hk.Params, images: jax.Array) -> jax.Array:
    return net.apply(params, images).argmax(-1)


def accuracy(params: hk.Params, images: np.ndarray, labels: np.ndarray) -> float:
    parts = [_predicted(params, images[i : i + 250]) for i in range(0, len(images), 250)]
    return 100 * float(np.mean(np.concatenate(parts) == labels))


def run(data: Any, config: dict[str, Any], seed: int, epochs: list[int]) -> list[float]:
    """The test accuracy after each of those epochs."""
    (images, labels), test = data
    key, rng, size = jax.random.key(seed), np.random.default_rng(seed), min(len(images), TRAIN_SIZE)
    params = jax.jit(net.init)(key, images[:1])
    step = nfopt.make_train_step(loss, nfopt.from_config(params, config))
    state, found = step.init(key, params), []
    for epoch in range(1, epochs[-1] + 1):
        for rows in rng.permutation(size)[: size // BATCH_SIZE * BATCH_SIZE].reshape(
            -1, BATCH_SIZE
        ):
            state, _ = step(state, (images[rows], labels[rows]))
        if epoch in epochs:
            found.append(accuracy(state.params, *test))  # the fast weights, under Lookahead
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, choices=(1, 5, 10), default=5)
    parser.add_argument("--seeds", type=count, default=3)
    saved.add_option(parser)
    args = parser.parse_args(argv)
    try:
        data = idx.read_folder(args.folder)
        runs = saved.Saved(args.results, labels=saved.fingerprint(*(x[1] for x in data)))
    except ValueError as error:
        sys.exit(f"error: {error}")
    epochs = [epoch for epoch in (1, 5, 10) if epoch <= args.epochs]

    print_header(["Optimizer", *(f"{x} {n}" for n in epochs for x in ("Epoch", "Published,"))])
    for title, (config, published) in ROWS.items():
        found = [
            runs.result(settings, functools.partial(run, data, **settings))
            for settings in (
                {"config": config, "seed": x, "epochs": epochs} for x in range(args.seeds)
            )
        ]
        cells = [title]
        for epoch, ours in zip(epochs, np.transpose(found), strict=True):
            is_near = abs(ours.mean() - published[epoch]) <= MOST_APART
            cells += [
                judged(f"{ours.mean():.1f} ± {ours.std():.1f}", is_near),
                str(published[epoch]),
            ]
        print_cells(cells)
    print(
        f"\nTest accuracy in %, over {args.seeds} seeds. Bold figures are over {MOST_APART:g} "
        f"point from the published mean. {describe_machine()}"
    )
