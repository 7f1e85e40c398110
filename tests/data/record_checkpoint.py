"""Writes `checkpoint_v1`: a run with every wrapper and a sketch, mid-window and between syncs."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import nfopt

FOLDER = Path(__file__).parent / "checkpoint_v1"
SAVED_AT = 7
CONFIG = {
    "opt": "SGD",
    "lr": {"schedule": "CosineDecay", "min_val": 0.01, "max_val": 0.1, "num_steps": 8},
    "momentum": 0.9,
    "groups": [{"match": "table", "opt": "Adam", "lr": 0.01, "sketch": 0.5}],
    "sam": {"rho": 0.05},
    "skip_nonfinite": True,
    "accumulate": 2,
    "clip_norm": 1.0,
    "ema": {"decay": 0.9},
    "lookahead": {"alpha": 0.5, "k": 2},
}


def loss_fn(params, model_state, rng, batch):
    outputs = jnp.tanh(params["table"] @ params["w"])
    mean = 0.9 * model_state["mean"] + 0.1 * outputs.mean()
    return jnp.mean((outputs - batch) ** 2), {"mean": mean}


def start():
    """The optimizer, its train step and the first state."""
    table = np.cos(np.arange(24, dtype=np.float32)).reshape(12, 2)
    params = {"table": table, "w": np.float32([0.5, -1])}
    opt = nfopt.from_config(params, CONFIG)
    step = nfopt.make_train_step(loss_fn, opt)
    return opt, step, step.init(jax.random.key(0), params, {"mean": np.float32(0)})


def train(step, state, until):
    for index in range(int(state.step), until):
        state, _ = step(state, np.sin(np.arange(48, dtype=np.float32) + index).reshape(4, 12))
    return state


def main():
    opt, step, state = start()
    with nfopt.Checkpoints(FOLDER, opt) as checkpoints:
        checkpoints.save(train(step, state, SAVED_AT))
    for note in FOLDER.rglob("commit_success.txt"):  # Orbax writes the absolute path in these.
        note.write_text(note.read_text().replace(f"{FOLDER.parent}/", ""))


if __name__ == "__main__":
    main()
