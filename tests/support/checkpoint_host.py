"""One of the two hosts of checkpoints/test_hosts.py.

    python -m tests.support.checkpoint_host INDEX PORT FOLDER

It meets faults that only one host has, and leaves what it saw in `FOLDER/host_INDEX.json`.
"""

import contextlib
import json
import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec
from orbax.checkpoint._src.serialization import jax_array_handlers

import nfopt
from nfopt.checkpoints import faults
from nfopt.checkpoints.folder import Folder
from tests.support.host_worker import connect

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import resuming

PARAMS = {"w": np.arange(4, dtype=np.float32)}


def state_at(step, opt):
    split = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    w = jax.make_array_from_callback((4,), split, lambda index: PARAMS["w"][index] + step)
    return nfopt.TrainState({"w": w}, None, opt.states(), None, step)


def broken_on(host, owner, name):
    broken = mock.patch.object(owner, name, side_effect=OSError("broken"))
    return broken if jax.process_index() == host else contextlib.nullcontext()


def outcome(call):
    try:
        with warnings.catch_warnings(action="ignore"):
            return call()
    except (nfopt.NfoptError, SystemExit) as error:
        return str(error)


def meet_faults(folder):
    opt, seen = nfopt.SGD(PARAMS, lr=0.1), {}
    checkpoints = nfopt.Checkpoints(folder, opt, keep=2)
    arrays = ocp.type_handlers.ArrayHandler

    def save(step):
        checkpoints.save(state_at(step, opt), background=True)
        checkpoints.wait()
        return checkpoints.steps()

    def restore():
        return checkpoints.restore(state_at(0, opt)).step

    save(1)
    for name, fault in {
        "claim": broken_on(0, Folder, "claim"),
        "first_write": broken_on(0, arrays, "serialize"),
        "late_write": broken_on(1, jax_array_handlers, "_async_serialize_replica_slices"),
        "merge": broken_on(0, ocp.PyTreeCheckpointHandler, "finalize"),
        "write": broken_on(1, arrays, "serialize"),
        "publish": broken_on(0, Folder, "publish"),
    }.items():
        with fault:
            seen[name] = outcome(lambda: save(2))
    seen["apart"] = outcome(lambda: save(2 + jax.process_index()))
    seen["saved"] = save(2)
    with broken_on(1, arrays, "deserialize"):
        seen["read"] = outcome(restore)
    if jax.process_index() == 0:
        (folder / "2/arrays/manifest.ocdbt").unlink()
    seen["older"] = outcome(restore)
    with broken_on(0, Folder, "set_aside"):
        seen["aside"] = outcome(lambda: save(3))
    return seen | {"last": save(3)}


def save_dicts_and_roll_back(folder):
    opt, index = nfopt.SGD(PARAMS, lr=0.1), jax.process_index()
    checkpoints = nfopt.Checkpoints(folder, {"g": opt, "d": opt})

    def both(step, **data):
        state = state_at(step, opt)
        data = {"pool": state.params, "order": np.arange(step), "epoch": step} | data
        return {"g": state, "d": state_at(2 * step, opt), **data}

    def own_part(tree):
        return tree["w"].addressable_data(0).tolist()

    checkpoints.save(both(1))
    checkpoints.save(both(2), background=True)
    seen = {
        "other_number": outcome(lambda: checkpoints.save(both(3, epoch=index))),
        "other_array": outcome(lambda: checkpoints.save(both(3, order=np.full(2, index)))),
        "other_keys": outcome(lambda: checkpoints.save(both(3, **{f"host_{index}": 0}))),
        "other_step": outcome(lambda: checkpoints.rollback(3 + 3 * index)),
    }
    with broken_on(0, Folder, "roll_back"):
        seen["rollback"] = outcome(lambda: checkpoints.rollback(3))
    checkpoints.rollback(3)
    like = both(0)
    got = checkpoints.restore(like | {"d": like["d"]._replace(opt_states=None)})
    parts = [own_part(tree) for tree in (got["g"].params, got["d"].params, got["pool"])]
    return seen | {"dict": [checkpoints.steps(), got["epoch"], got["order"].tolist(), parts]}


def save_under_pmap(folder):
    opt, index = nfopt.SGD(PARAMS, lr=0.1), jax.process_index()
    checkpoints = nfopt.Checkpoints(folder, opt)

    def state(step, **rows):
        keys = jax.pmap(jax.random.key)(np.int32(rows.pop("seeds", [0, 0])))
        own = {name: jax.pmap(lambda x: x)(np.float32(x)) for name, x in rows.items()}
        whole = nfopt.broadcast(nfopt.TrainState(PARAMS, None, opt.states(), None, step))
        return whole._replace(model_state=own | {"keys": keys})

    rows = {
        "by_device": [index, 5],
        "by_host": [index] * 2,
        "on_one": [7, 7 + index],
        "same": [3, 3],
    }
    checkpoints.save(state(1, seeds=[index, 9], **rows))
    like = state(0, **dict.fromkeys(rows, (0, 0)))
    got, first = checkpoints.restore(like).model_state, checkpoints.restore().model_state
    seeds = jax.random.key_data(got.pop("keys"))[:, 1].tolist()
    by_host = nfopt.broadcast({"w": PARAMS["w"] + index})
    on_one = {"w": jax.pmap(lambda x: PARAMS["w"] + x)(np.float32([0, index]))}
    return {
        "rows": [{name: x.tolist() for name, x in got.items()} == rows, seeds == [index, 9]],
        "first_row": [first[name].tolist() for name in rows],
        "params_by_host": outcome(lambda: checkpoints.save(state(2)._replace(params=by_host))),
        "params_on_one": outcome(lambda: checkpoints.save(state(2)._replace(params=on_one))),
        "own_key": outcome(lambda: checkpoints.save(state(2)._replace(rng=jax.random.key(index)))),
    }


def main(index, port, folder):
    faults.PAUSES = (0,)
    with resuming.stop_requests() as stop:
        connect(index, port)
        if index == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        seen = meet_faults(folder / "run") | save_dicts_and_roll_back(folder / "dicts")
        seen |= save_under_pmap(folder / "pmap")
        seen["signal"] = outcome(lambda: resuming.run(None, None, iter([]), 9, None, 1, {}, stop))
    (folder / f"host_{index}.json").write_text(json.dumps(seen))
    opt = nfopt.SGD(PARAMS, lr=0.1)
    nfopt.Checkpoints(folder / "at_exit", opt).save(state_at(1, opt), background=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
