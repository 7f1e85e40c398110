"""Trains a small normalizer-free conv net across devices, with an optimizer read from a config.

uv run examples/train.py --config configs/hybrid.yaml --devices 4
"""

import argparse
import sys
import threading
from pathlib import Path

import cluster
import curves
import haiku as hk
import jax
import numpy as np
import optax
import resuming
import run_length
from convnet import convnet
from images import Split, batches, load

import nfopt

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "hybrid.yaml"
LABEL_SMOOTHING = 0.1
EVAL_BATCH_SIZE = 512


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--config", type=Path, default=DEFAULT_CONFIG, help="default: configs/hybrid.yaml")
    add("--data", type=Path, help="an .npz, or a folder of IDX files; default: the digits")
    add("--steps", type=int, default=600, help="default: 600, as the schedules in configs/ last")
    add("--batch-size", type=int, default=48, help="over all devices; default: 48")
    add("--seed", type=int, default=0, help="for the weights and the batches; default: 0")
    add("--parallel", choices=("pmap", "mesh", "zero"), default="pmap", help="zero: sharded state")
    cluster.add_options(parser)
    curves.add_options(parser)
    args = parser.parse_args()
    cluster.check_options(parser, args)
    return args


def make_step(
    net: hk.Transformed, opt: nfopt.Optimizer, devices: list[jax.Device], parallel: str
) -> nfopt.TrainStep:
    def loss_fn(params: hk.Params, rng: jax.Array, batch: Split) -> jax.Array:
        logits = net.apply(params, batch.images)
        targets = jax.nn.one_hot(batch.labels, logits.shape[-1])
        targets = optax.smooth_labels(targets, LABEL_SMOOTHING)
        return optax.softmax_cross_entropy(logits, targets).mean()

    if parallel == "pmap":
        return nfopt.make_train_step(loss_fn, opt, devices=len(devices) // jax.process_count())
    mesh = jax.sharding.Mesh(np.array(devices), ("data",))
    return nfopt.make_train_step(loss_fn, opt, mesh=mesh, shard_states=parallel == "zero")


def accuracy(net: hk.Transformed, params: hk.Params, split: Split) -> float:
    apply = jax.jit(net.apply)
    starts = range(0, len(split.labels), EVAL_BATCH_SIZE)
    logits = [apply(params, split.images[start : start + EVAL_BATCH_SIZE]) for start in starts]
    return float(np.mean(np.concatenate(logits).argmax(-1) == split.labels))


def train(args: argparse.Namespace, stop: threading.Event) -> float:
    devices = cluster.find_devices(args)
    data = load(args.data)
    net = convnet(data.num_classes)
    key = jax.random.key(args.seed, impl="rbg")  # compiles much sooner than the default
    params = jax.jit(net.init)(key, data.train.images[:1])
    model = nfopt.read_model(net.apply, params, data.train.images[:1])
    log = curves.Curves(args.plot, args.log)
    opt = log.watching(run_length.optimizer_for(model, args.config, args.steps))

    print(opt.describe())
    print(
        f"{len(data.train.labels)} training and {len(data.test.labels)} test images, "
        f"{data.num_classes} classes, on {len(devices)} x {devices[0].device_kind}",
        flush=True,
    )
    step = make_step(net, opt, devices, args.parallel)
    stream = (
        Split(*map(cluster.own_share, x)) for x in batches(data.train, args.batch_size, args.seed)
    )
    with resuming.checkpoints_in(args.checkpoint, opt) as checkpoints, log:
        state = step.init(key, params)
        state = resuming.run(
            step, state, stream, args.steps, checkpoints, args.save_every, log, stop
        )
    params, _ = step.eval_variables(state)
    return accuracy(net, jax.device_get(params), data.test)


def main() -> None:
    try:
        with resuming.stop_requests() as stop:
            print(f"test accuracy: {train(parse_args(), stop):.3f}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
