"""Times sparse embedding updates beside optax's dense Adam and PyTorch's SparseAdam.

    uv run benchmarks/timed.py sparse

The PyTorch row needs `torch` to be installed. The run takes about 12 GB of memory.
"""

import argparse
import importlib.util
import itertools
import time
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import nfopt
from common.report import count, describe_machine, print_header
from common.timing import COMPARISON, print_comparison

IDS, WIDTH, LR = 4096, 64, 1e-3
BATCHES = 64  # Steps cycle through these, so that the touched rows are not already in the cache.


class Loop:
    """Carries a state through `advance(state, batch)`."""

    def __init__(self, advance: Callable[[Any, Any], Any], state: Any, batches: list[Any]) -> None:
        self.advance, self.state, self.batches = advance, state, itertools.cycle(batches)

    def run(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self.state = self.advance(self.state, next(self.batches))
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / steps


def id_batches(rows: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(rows, size=(BATCHES, IDS), dtype=np.int32))


def compiled_loop(advance: Callable[[Any, Any], Any], state: Any, batches: list[Any]) -> Loop:
    batches = jax.device_put(batches)
    return Loop(
        jax.jit(advance, donate_argnums=0).lower(state, batches[0]).compile(), state, batches
    )


def train_loop(rows: int, sparse: bool) -> Loop:
    """Whole steps of one Haiku model: forward, backward and Adam."""

    @hk.without_apply_rng
    @hk.transform
    def model(ids: jax.Array) -> jax.Array:
        x = hk.Embed(rows, WIDTH, w_init=hk.initializers.Constant(0.1))(ids)
        return jnp.mean((hk.nets.MLP([WIDTH, 1])(x)[:, 0] - ids % 2) ** 2)

    batches = id_batches(rows)
    params = jax.jit(model.init)(jax.random.key(0), batches[0])
    ours, theirs = nfopt.Adam(params, LR), optax.adam(LR)

    def with_nfopt(state: Any, ids: jax.Array) -> Any:
        _, grads = nfopt.value_and_grad(model.apply, sparse="*/embeddings")(state[0], ids)
        return ours.step(state[0], grads, state[1])

    def with_optax(state: Any, ids: jax.Array) -> Any:
        updates, states = theirs.update(jax.grad(model.apply)(state[0], ids), state[1])
        return optax.apply_updates(state[0], updates), states

    advance, init = (with_nfopt, ours.init) if sparse else (with_optax, theirs.init)
    return compiled_loop(advance, (params, init(params)), batches)


def update_loops(rows: int) -> tuple[Loop, Loop]:
    """The update alone, from gradients whose repeated ids are not yet summed."""
    import torch

    values = np.random.default_rng(1).normal(size=(IDS, WIDTH)).astype(np.float32)
    table = jnp.zeros((rows, WIDTH))
    opt = nfopt.Adam(table, LR, eps=1e-12)
    grads = [nfopt.SparseGrad(ids, values) for ids in id_batches(rows)]
    ours = compiled_loop(
        lambda s, grad: opt.step(s[0], grad, s[1]), (table, opt.init(table)), grads
    )

    weights = torch.zeros(rows, WIDTH, requires_grad=True)
    sparse_adam = torch.optim.SparseAdam([weights], LR, eps=1e-12)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def with_torch(_: None, grad: Any) -> None:
        weights.grad = grad
        sparse_adam.step()

    tensors = [torch.sparse_coo_tensor(g.indices[None], values, weights.shape) for g in grads]
    theirs = Loop(with_torch, None, tensors)
    for loop in (ours, theirs):
        loop.run(3)
    np.testing.assert_allclose(np.array(ours.state[0]), weights.detach().numpy(), atol=LR / 100)
    return ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=count, default=1_000_000)
    parser.add_argument("--rounds", type=count, default=20)
    args = parser.parse_args()
    rows, rounds = args.rows, args.rounds

    print_header(COMPARISON)
    ours = train_loop(rows, sparse=True)
    print_comparison("Train step: nfopt / optax", (ours, train_loop(rows, False)), rounds, 1 / 30)
    if importlib.util.find_spec("torch"):
        print_comparison("Update alone: nfopt / PyTorch", update_loops(rows), rounds, 1)
    large = train_loop(10 * rows, sparse=True)
    print_comparison(f"Train step: {10 * rows:,} / {rows:,} rows", (large, ours), rounds, 1.5)
    temp = [loop.advance.memory_analysis().temp_size_in_bytes / 1e6 for loop in (ours, large)]
    print(
        f"\n{IDS:,} ids in a table of {rows:,} x {WIDTH} ({rows * WIDTH * 4 / 1e6:.0f} MB). XLA's "
        f"temporary memory for the train step is {temp[0]:.1f} MB, and {temp[1]:.1f} MB with ten "
        f"times the rows.\n\n{describe_machine()}"
    )
