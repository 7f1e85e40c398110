"""The run in `release_0.3/`, from a train step, with every key and stored form that is new in it.

It is saved in the middle of Accumulate's window, with a model state, and with a bfloat16 head.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import nfopt
from nfopt.arrays.trees import Flat
from tests.data.record_release import ENDS_AT, SAVED_AT, arrays

HERE = Path(__file__).parent / "release_0.3"
CONFIG, FOLDER, EXPECTED = HERE / "optimizer.yaml", HERE / "run", HERE / "params.json"
STATES = HERE / "states.npz"  # by path, as a user might keep them without `Checkpoints`
MODEL_STATE = {"mean": np.float32(0)}


def params_of(width):
    shapes = {"table": (5, width), "stack": (2, width, width), "gains": (2, width)}
    return arrays(1, shapes) | {"head": arrays(2, {"w": (3, width)})["w"].astype(jnp.bfloat16)}


def loss(params, state, rng, ids):
    def layer(x, weights):
        return jnp.tanh(x @ weights[0] * weights[1]), None

    x, _ = jax.lax.scan(layer, params["table"][ids], (params["stack"], params["gains"]))
    return jnp.mean((x @ params["head"].T - 1) ** 2), {"mean": (state["mean"] + x.mean()) / 2}


def read(width):
    return nfopt.read_model(loss, params_of(width), MODEL_STATE, None, np.arange(5))


def start():
    """The optimizer, its train step, and the first state."""
    opt = nfopt.from_config(read(4), CONFIG, tuned_on=read(2))
    step = nfopt.make_train_step(loss, opt)
    return opt, step, step.init(jax.random.key(0), params_of(4), MODEL_STATE)


def train(step, state, until):
    for itr in range(int(state.step), until):
        state, _ = step(state, (np.arange(3) + itr) % 5)
    return state


def results(step, state):
    averaged, model_state = step.eval_variables(state)
    return {name: np.float32(x) for name, x in (averaged | model_state).items()}


if __name__ == "__main__":
    opt, step, state = start()
    state = train(step, state, SAVED_AT)
    leaves = Flat.of(step.gather(state).opt_states).leaves
    np.savez(STATES, **leaves)
    with nfopt.Checkpoints(FOLDER, opt) as checkpoints:
        checkpoints.save(state)
    last = results(step, train(step, state, ENDS_AT))
    EXPECTED.write_text(json.dumps({name: x.tolist() for name, x in last.items()}))
