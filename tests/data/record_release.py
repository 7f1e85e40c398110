"""The run in `release_0.1/`, which has every rule, wrapper and storage of that release."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import nfopt

HERE = Path(__file__).parent / "release_0.1"
CONFIG, FOLDER, EXPECTED = HERE / "optimizer.yaml", HERE / "run", HERE / "params.json"
SAVED_AT, ENDS_AT = 7, 12
NAMES = ("frozen", "agc", "amsgrad", "adamax", "rmsprop", "adagrad", "fromage", "muon", "soap")
SHAPES = {
    **dict.fromkeys((*NAMES, "bfloat16", "compensated", "stochastic", "optax"), (3, 3)),
    **{"int8_long": (1, 260), "int8_kernel": (2, 2, 3), "sketched": (12, 2)},
}


def arrays(seed, shapes=SHAPES):
    """Irregular numbers that no library's generator decides."""
    return {
        name: np.sin((np.arange(np.prod(shape)) + seed) ** 2).reshape(shape).astype(np.float32)
        for name, shape in shapes.items()
    }


PARAMS = arrays(1)
PARAMS |= {name: PARAMS[name].astype(jnp.bfloat16) for name in ("compensated", "stochastic")}


def first(opt):
    return nfopt.TrainState(PARAMS, None, opt.init(PARAMS), None, 0)


def train(opt, state, until):
    params, states = state.params, state.opt_states
    shapes = {name: x.shape for name, x in params.items()}
    for step in range(int(state.step), until):
        grads = arrays(10 * step + 2, shapes)
        params, states = opt.step(params, grads, states, grad_fn=lambda _, grads=grads: grads)
    return nfopt.TrainState(params, None, states, None, until)


if __name__ == "__main__":
    opt = nfopt.from_config(PARAMS, CONFIG)
    state = train(opt, first(opt), SAVED_AT)
    with nfopt.Checkpoints(FOLDER, opt) as checkpoints:
        checkpoints.save(state)
    params = train(opt, state, ENDS_AT).params
    EXPECTED.write_text(json.dumps({name: np.float32(x).tolist() for name, x in params.items()}))
