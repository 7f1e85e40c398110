"""Times whole train steps of the example models beside hand-written optax steps.

uv run benchmarks/timed.py train_steps
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
import optax

from common.models import Params, params_and_grads, resnet50
from common.peers import check_agreement
from common.report import count, describe_machine, print_header
from common.rows import ROWS
from common.timing import COMPARISON, print_comparison
from times.loops import Task, with_nfopt, with_optax

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import convnet
import transformer

DEVICES = 4
MOST_HOST_TIME = 1.05  # of optax's
LEGEND = """\
The models are the examples', as they are and widened, so that the update is a larger share of the
step. With tiny arrays, a step's time is the host's."""


def conv_task(widen: int) -> Task:
    net, rng = convnet.convnet(10, widen), np.random.default_rng(0)
    batch = rng.standard_normal((48 if widen == 1 else 8, 8, 8, 1), np.float32)

    def loss(params: Params, key: Any, batch: Any) -> jax.Array:
        logits = net.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    params = jax.jit(net.init)(jax.random.key(0), batch)
    return Task(loss, params, (batch, rng.integers(10, size=len(batch))), ROWS["sgd"])


def transformer_task(widen: int) -> Task:
    size = transformer.Size(width=64 * widen)
    model = hk.transform(functools.partial(transformer.loss, scanned=False, size=size))
    shape = (16 if widen == 1 else 4, transformer.LENGTH + 1)
    batch = np.random.default_rng(0).integers(size.vocabulary, size=shape)
    params = jax.jit(lambda key: model.init(key, batch))(jax.random.key(0))
    return Task(model.apply, params, batch, ROWS["clip"])


def host_task(row: str) -> Task:
    """ResNet-50's tree, with two elements along each axis."""

    def loss(params: Params, key: Any, batch: jax.Array) -> jax.Array:
        return batch.mean() * sum((x * x).sum() for x in jax.tree.leaves(params))

    shapes = {name: {k: (2,) * len(x) for k, x in own.items()} for name, own in resnet50().items()}
    return Task(loss, params_and_grads(shapes)[0], np.ones(DEVICES, np.float32), ROWS[row])


TASKS = {
    "conv net": functools.partial(conv_task, 1),
    "conv net, wide": functools.partial(conv_task, 12),
    "transformer": functools.partial(transformer_task, 1),
    "transformer, wide": functools.partial(transformer_task, 8),
    **{f"tiny {row}": functools.partial(host_task, row) for row in ("sgd", "adamw", "nfnet")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=count, default=15, help="turns for each (default 15)")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print_header(COMPARISON)
    for name in args.tasks:
        task = TASKS[name]()
        for devices in (None, math.gcd(DEVICES, jax.local_device_count())):
            ours, theirs = with_nfopt(task, devices), with_optax(task, devices)
            # One step only: after it, rounding errors flip ReLUs and grow.
            check_agreement(name, task.params, ours, {"optax": theirs}, steps=1)
            arrays = " / ".join(str(len(jax.tree.leaves(x.state))) for x in (ours, theirs))
            way = f"pmap on {devices}" if devices else "jit"
            title = f"{name}, {way}: nfopt / optax, with {arrays} arrays"
            most = MOST_HOST_TIME if name.startswith("tiny") else None
            print_comparison(title, (ours, theirs), args.rounds, most)
    print(f"\n{LEGEND}\n\n{describe_machine()}")
