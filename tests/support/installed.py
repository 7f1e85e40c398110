"""Trains a Haiku model from a config with an installed nfopt. `.ci/package` runs it."""

import sys
from importlib import resources

import haiku as hk
import jax
import numpy as np

import nfopt

X = np.linspace(-2, 2, 32, dtype=np.float32)[:, None]


@hk.transform
def loss(x):
    net = hk.nets.MLP([16, 16, 1], activation=jax.nn.tanh)  # The middle weight is the one matrix.
    return ((net(x) - jax.numpy.sin(x)) ** 2).mean()


def init():
    return jax.jit(loss.init)(jax.random.key(0, impl="rbg"), X)


if __name__ == "__main__":
    assert nfopt.__file__.startswith(sys.prefix)
    for name in ("py.typed", "optimizers/classes.pyi"):
        assert (resources.files(nfopt) / name).is_file()
    params = init()
    step = nfopt.make_train_step(loss, nfopt.from_config(params, sys.argv[1]))
    state, losses = step.init(jax.random.key(0), params), []
    for _ in range(600):
        state, metrics = step(state, X)
        losses.append(float(metrics["loss"]))
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
    assert losses[-1] < losses[0] / 10
