"""The run in `release_0.2/`, which has every rule, modifier and wrapper that is new in it."""

import json
from pathlib import Path

import numpy as np

import nfopt
from nfopt.arrays.trees import Flat
from tests.data.record_release import ENDS_AT, SAVED_AT, arrays, train

HERE = Path(__file__).parent / "release_0.2"
CONFIG, FOLDER, EXPECTED = HERE / "optimizer.yaml", HERE / "run", HERE / "params.json"
STATES = HERE / "states.npz"  # by path, as a user might keep them without `Checkpoints`
NAMES = ("nadamw", "cautious", "hyperball", "adafactor", "lion", "lamb", "lars", "normuon", "soap")
PARAMS = arrays(1, {**dict.fromkeys((*NAMES, "schedule_free"), (2, 3, 3)), "gains": (2, 3)})
LOSS_SCALE = {"scale": np.float32(512), "good_steps": np.int32(3)}
LOADER = {"epoch": 2, "files": ["a.txt", "b.txt"]}


def first(opt):
    return nfopt.TrainState(PARAMS, None, opt.init(PARAMS), None, 0)


if __name__ == "__main__":
    opt = nfopt.from_config(PARAMS, CONFIG)
    state = train(opt, first(opt), SAVED_AT)
    np.savez(STATES, **Flat.of(state.opt_states).leaves)
    with nfopt.Checkpoints(FOLDER, opt) as checkpoints:
        checkpoints.save({"model": state._replace(loss_scale=LOSS_SCALE), "loader": LOADER})
    params = train(opt, state, ENDS_AT).params
    EXPECTED.write_text(json.dumps({name: np.float32(x).tolist() for name, x in params.items()}))
