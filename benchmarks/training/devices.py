"""How far a run on several devices ends from the same run on one, with examples of uneven length.

    uv run benchmarks/trained.py devices

The loss is a mean over the words that are not padding. A hand-written pmap step that averages the
devices' gradients weighs them alike, however many words each has, and so trains on another loss.
"""

import argparse
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import nfopt
from common.report import count, describe_machine, print_cells, print_header

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import gpt2
import text

DEVICES, BATCH_SIZE, RATE = 8, 16, 1e-3
CONFIG = gpt2.Config(vocab_size=1000, n_positions=32, n_embd=64, n_layer=2, n_head=4)
net = gpt2.gpt2(CONFIG)


def loss(params: Any, rng: Any, batch: dict[str, jax.Array]) -> jax.Array:
    logits = net.apply(params, batch["ids"][:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["ids"][:, 1:])
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def padded_batches(ids: np.ndarray, steps: int, size: int) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    windows = text.windows(np.where(ids < CONFIG.vocab_size, ids, 0), CONFIG.n_positions + 1)
    for _, ids in zip(range(steps), text.batches(windows, size, 0), strict=False):
        lengths = rng.integers(1, CONFIG.n_positions + 1, (size, 1))
        yield {"ids": ids, "mask": np.float32(np.arange(CONFIG.n_positions) < lengths)}


def with_nfopt(params: Any, batches: list[Any], **options: Any) -> Any:
    step = nfopt.make_train_step(loss, nfopt.Adam(params, RATE), **options)
    state = step.init(jax.random.key(0), params)
    for batch in batches:
        state = jax.block_until_ready(step(state, batch)[0])
    return step.eval_variables(state)[0]


def by_hand(params: Any, batches: list[Any]) -> Any:
    tx = optax.adam(RATE)

    @functools.partial(jax.pmap, axis_name="devices")
    def step(params: Any, states: Any, batch: Any) -> Any:
        grads = jax.lax.pmean(jax.grad(loss)(params, None, batch), "devices")
        updates, states = tx.update(grads, states)
        return optax.apply_updates(params, updates), states

    state = nfopt.broadcast((params, tx.init(params)))
    for batch in batches:
        slices = {key: x.reshape(jax.device_count(), -1, x.shape[1]) for key, x in batch.items()}
        state = jax.block_until_ready(step(*state, slices))
    return nfopt.gather(state[0])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=count, default=200)
    corpus = text.load(None)
    batches = list(padded_batches(corpus.train, parser.parse_args(argv).steps, BATCH_SIZE))
    (held_out,) = padded_batches(corpus.valid, 1, 256)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    params = jax.jit(net.init)(jax.random.key(0), gpt2.probe(CONFIG))
    params = params | {x: jax.tree.map(lambda table: table / 10, params[x]) for x in ("wte", "wpe")}
    run = functools.partial(with_nfopt, params, batches)
    ways = {
        "One device": run,
        "pmap": functools.partial(run, devices=mesh.size),
        "a mesh with ZeRO-1": functools.partial(run, mesh=mesh, shard_states=True),
        "FSDP": functools.partial(run, mesh=mesh, fsdp=True),
        "4 micro-batches on one device": functools.partial(run, micro_batches=4),
        "optax, with pmean by hand": functools.partial(by_hand, params, batches),
    }
    print_header([f"On {mesh.size} devices", "Validation loss", "Gap to one device's"])
    losses = []
    for title, way in ways.items():
        losses.append(float(jax.jit(loss)(jax.device_get(way()), None, held_out)))
        print_cells([title, f"{losses[-1]:.6f}", f"{abs(losses[-1] - losses[0]):.0e}"])
    print(f"\n{describe_machine()}")
