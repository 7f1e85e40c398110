"""Trains a small word-level transformer with the optimizer of any config.

uv run examples/transformer.py --config configs/muon.yaml --text FILE
uv run examples/transformer.py --parallel fsdp --devices 8 --checkpoint DIR
"""

import argparse
import functools
import math
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import cluster
import curves
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import resuming
import run_length
import text

import nfopt

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "muon.yaml"
LENGTH = 32
HEAD_SIZE = 16
BATCH_SIZE = 16


class Size(NamedTuple):
    vocabulary: int = 1000  # the most common words; all others count as one
    width: int = 64
    layers: int = 2


SIZE = Size()


class Block(hk.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        qkv = hk.Linear(3 * width, name="qkv")(hk.RMSNorm(-1)(x))
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, min(width, HEAD_SIZE)), 3, axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + hk.Linear(width, name="out")(attended.reshape(x.shape))
        hidden = jax.nn.relu(hk.Linear(4 * width, name="up")(hk.RMSNorm(-1)(x)))
        return x + hk.Linear(width, name="down")(hidden)


def loss(windows: jax.Array, scanned: bool = True, size: Size = SIZE) -> jax.Array:
    """The mean loss of predicting each word of a window from those before it."""
    vocabulary, width, layers = size
    ids = jnp.where(windows < vocabulary, windows, text.UNKNOWN)
    init = hk.initializers.TruncatedNormal(0.1)
    x = hk.Embed(vocabulary, width, w_init=init, name="words")(ids[:, :-1])
    x = x + hk.Embed(LENGTH, width, w_init=init, name="places").embeddings[None]
    if scanned:
        x = hk.layer_stack(layers, name="layers")(lambda x: Block()(x))(x)
    else:
        for layer in range(layers):
            x = Block(name=f"block_{layer}")(x)
    logits = hk.Linear(vocabulary, name="head")(hk.RMSNorm(-1)(x)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


model = hk.transform(loss)
unrolled = hk.transform(functools.partial(loss, scanned=False))  # with an array for each layer


def init_params(key: jax.Array, model: hk.Transformed = model) -> hk.Params:
    return model.init(key, np.zeros((1, LENGTH + 1), np.int32))


def read_model(model: hk.Transformed = model) -> nfopt.Model:
    """What each parameter is, from shapes alone."""
    key, windows = jax.random.key(0), np.zeros((1, LENGTH + 1), np.int32)
    return nfopt.read_model(model.apply, jax.eval_shape(model.init, key, windows), key, windows)


def validation_loss(params: hk.Params, ids: np.ndarray, model: hk.Transformed = model) -> float:
    return text.mean_loss(model.apply, params, text.cut(ids, LENGTH), 64)


def parse_args() -> argparse.Namespace:
    parser = text.make_parser(__doc__, DEFAULT_CONFIG)
    add = parser.add_argument
    add("--batch-size", type=int, default=BATCH_SIZE, help="over all devices; default: 16")
    add("--parallel", choices=("none", "fsdp"), default="none", help="fsdp: split it over devices")
    cluster.add_options(parser)
    args = parser.parse_args()
    cluster.check_options(parser, args)
    if args.parallel == "none" and (args.devices or args.distributed):
        parser.error("--devices and --distributed need --parallel fsdp")
    return args


def train(args: argparse.Namespace, devices: list[jax.Device], stop: threading.Event) -> float:
    """On one device if `devices` is empty. Returns the validation loss."""
    corpus, key = text.load(args.text), jax.random.key(args.seed)
    opt = run_length.optimizer_for(read_model(), args.config, args.steps)
    log = curves.Curves(args.plot, args.log)
    opt = log.watching(opt)
    print(opt.describe(), flush=True)
    mesh = jax.sharding.Mesh(np.array(devices), ("data",)) if devices else None
    step = nfopt.make_train_step(model, opt, mesh=mesh, fsdp=bool(devices))
    batches = text.batches(text.windows(corpus.train, LENGTH + 1), args.batch_size, args.seed)
    with resuming.checkpoints_in(args.checkpoint, opt) as checkpoints, log:
        state = step.init(key, init_params)  # Made in place, so never whole on one device.
        stream = map(cluster.own_share, batches)
        state = resuming.run(
            step, state, stream, args.steps, checkpoints, args.save_every, log, stop
        )
    return validation_loss(step.eval_variables(state)[0], corpus.valid)


def main() -> None:
    try:
        with resuming.stop_requests() as stop:
            args = parse_args()
            value = train(args, cluster.find_devices(args) if args.parallel == "fsdp" else [], stop)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"validation loss: {value:.3f} (perplexity {math.exp(min(value, 700)):.1f})")


if __name__ == "__main__":
    main()
