"""Trains a small normalizer-free conv net across devices, with an optimizer read from a config.

uv run examples/train.py --config configs/hybrid.yaml --devices 4
"""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import haiku as hk
import jax
import numpy as np
import optax
from convnet import convnet
from images import Split, batches, load
from tqdm import trange

import nfopt

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "hybrid.yaml"
LABEL_SMOOTHING = 0.1
EVAL_BATCH_SIZE = 512
LOG_EVERY = 10  # reading the loss waits for the devices


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--config", type=Path, default=DEFAULT_CONFIG, help="default: configs/hybrid.yaml")
    add("--data", type=Path, help="an .npz of images and labels; default: scikit-learn's digits")
    add("--devices", type=int, help="at most this many accelerators, or else simulated CPUs")
    add("--steps", type=int, default=600, help="default: 600, as the schedules in configs/ last")
    add("--batch-size", type=int, default=48, help="over all devices; default: 48")
    add("--seed", type=int, default=0, help="for the weights and the batches; default: 0")
    args = parser.parse_args()
    for name, least in {"devices": 1, "steps": 1, "batch_size": 1, "seed": 0}.items():
        value = getattr(args, name)
        if value is not None and not least <= value < 2**31:
            parser.error(f"--{name.replace('_', '-')} must be in [{least}, 2^31), got {value}")
    return args


def find_devices(count: int | None, batch_size: int) -> list[jax.Device]:
    """The machine's accelerators, up to `count`; without any, `count` simulated CPU devices."""
    jax.config.update("jax_num_cpu_devices", count or 1)
    devices = jax.local_devices()[:count]
    if batch_size % len(devices):
        raise ValueError(f"--batch-size {batch_size} must be a multiple of {len(devices)} devices")
    return devices


def train(
    net: hk.Transformed,
    key: jax.Array,
    params: hk.Params,
    opt: nfopt.Optimizer,
    stream: Iterator[Split],
    devices: list[jax.Device],
    steps: int,
) -> hk.Params:
    """Takes one batch from the stream for each step, and returns the weights to evaluate."""

    def loss_fn(params: hk.Params, rng: jax.Array, batch: Split) -> jax.Array:
        logits = net.apply(params, batch.images)
        targets = jax.nn.one_hot(batch.labels, logits.shape[-1])
        targets = optax.smooth_labels(targets, LABEL_SMOOTHING)
        return optax.softmax_cross_entropy(logits, targets).mean()

    train_step = nfopt.make_train_step(loss_fn, opt, devices=devices)
    state = train_step.init(key, params)
    with trange(1, steps + 1, unit="step") as bar:
        for step in bar:
            state, metrics = train_step(state, next(stream))
            if step % LOG_EVERY == 0 or step == steps:
                loss = float(metrics["loss"])
                if not math.isfinite(loss):
                    sys.exit(f"error: the loss is {loss} at step {step}; try a lower lr")
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    params, _ = train_step.eval_variables(state)
    return params


def accuracy(net: hk.Transformed, params: hk.Params, split: Split) -> float:
    apply = jax.jit(net.apply)
    starts = range(0, len(split.labels), EVAL_BATCH_SIZE)
    logits = [apply(params, split.images[start : start + EVAL_BATCH_SIZE]) for start in starts]
    return float(np.mean(np.concatenate(logits).argmax(-1) == split.labels))


def warn_if_schedules_end_early(opt: nfopt.Optimizer, steps: int) -> None:
    late = math.ceil(0.9 * steps)
    metrics = opt.metrics(opt.states(), late)
    if not any(value > 0 for name, value in metrics.items() if name.startswith("lr/")):
        print(
            f"warning: every lr is 0 at step {late}; set the config's num_steps to match --steps",
            file=sys.stderr,
        )


def main() -> None:
    args = parse_args()
    try:
        devices = find_devices(args.devices, args.batch_size)
        data = load(args.data)
        net = convnet(data.num_classes)
        key = jax.random.key(args.seed, impl="rbg")  # compiles much sooner than the default
        params = jax.jit(net.init)(key, data.train.images[:1])
        opt = nfopt.from_config(params, args.config)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    print(opt.describe())
    print(
        f"{len(data.train.labels)} training and {len(data.test.labels)} test images, "
        f"{data.num_classes} classes, on {len(devices)} x {devices[0].device_kind}",
        flush=True,
    )
    warn_if_schedules_end_early(opt, args.steps)
    stream = batches(data.train, args.batch_size, args.seed)
    params = train(net, key, params, opt, stream, devices, args.steps)
    print(f"test accuracy: {accuracy(net, params, data.test):.3f}")


if __name__ == "__main__":
    main()
