"""Writes `layouts_0.2`, when run with nfopt 0.2: checkpoints whose layouts that release guessed.

python -W ignore tests/data/record_layouts_0_2.py
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import nfopt

FOLDER = Path(__file__).parent / "layouts_0.2"
SHAPES = {
    "conv": {"w": (2, 2, 1, 3), "b": (3,)},
    "body": {"w": (2, 3, 3), "b": (2, 3)},
    "head": {"w": (3, 1)},
}
PARAMS = {
    module: {name: np.cos(np.arange(np.prod(x), dtype="f")).reshape(x) for name, x in own.items()}
    for module, own in SHAPES.items()
}
BODY = {"match": "body/w", "opt": "Muon", "lr": 0.1}
REST = {"match": ["body/b", "head/w"], "opt": "Adam", "lr": 0.1}
CONFIGS = {
    "as_guessed": {"opt": "SGD_AGC", "lr": 0.1, "momentum": 0.9, "groups": [BODY, REST]},
    "by_layer": {"opt": "LAMB", "lr": 0.1},
    "by_kind": {"opt": "AdamW", "lr": 0.1, "groups": [{"kind": "vector", "weight_decay": None}]},
}


def forward(params, images):
    order, conv = ("NHWC", "HWIO", "NHWC"), params["conv"]
    x = jax.lax.conv_general_dilated(images, conv["w"], (1, 1), "SAME", dimension_numbers=order)
    x = x + conv["b"]
    x, _ = jax.lax.scan(lambda x, p: (jnp.tanh(x @ p["w"] + p["b"]), None), x, params["body"])
    return x @ params["head"]["w"]


def advance(opt, state):
    grads = jax.tree.map(lambda x: np.sin(3 * np.asarray(x)), state.params)
    params, states = opt.step(state.params, grads, state.opt_states)
    return state._replace(params=params, opt_states=states, step=state.step + 1)


def first(opt):
    return nfopt.TrainState(PARAMS, None, opt.states(), jax.random.key(0), 0)


if __name__ == "__main__":
    ends = {}
    for name, config in CONFIGS.items():
        opt = nfopt.from_config(PARAMS, config)
        with nfopt.Checkpoints(FOLDER / name, opt) as checkpoints:
            checkpoints.save(state := advance(opt, first(opt)))
        ends[name] = jax.tree.map(lambda x: x.tolist(), advance(opt, state).params)
    (FOLDER / "resumed.json").write_text(json.dumps(ends))
