"""One of the two hosts of train/test_hosts.py.

    python -m tests.support.host_worker INDEX PORT FOLDER

It trains on its half of each batch, and leaves what it saw in `FOLDER/host_INDEX.npz`.
"""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.lib import _jax
from jax.experimental import multihost_utils

import nfopt

HOSTS, DEVICES_EACH = 2, 2
SAVED_AT, STEPS = 3, 6  # saved in the middle of a window, and between two syncs
CONFIG = {
    "opt": "Adam",
    "lr": 0.05,
    "accumulate": 2,
    "clip_norm": 0.5,
    "ema": {"decay": 0.5},
    "lookahead": {"k": 2},
}


def connect(index, port):
    """Joins the other host. JAX has no setting that keeps gloo on the loopback interface."""
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    jax.config.update("jax_disable_most_optimizations", True)  # compiles sooner
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        HOSTS,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def by_path(tree):
    """Whole NumPy arrays, by path. Only one that is split over the hosts is communicated."""

    def whole(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        return np.array(leaf)

    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): whole(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def train(step, state, batches):
    for batch in batches:
        state, metrics = step(state, batch)
    return state, metrics


def train_and_resume(step, fresh, batches, checkpoints):
    state, _ = train(step, fresh(), batches[:SAVED_AT])
    seen = {"saved": step.gather(state)}
    with checkpoints() as writer:
        writer.save(state, background=True)
        state, seen["metrics"] = train(step, state, batches[SAVED_AT:])
    seen |= {"last": step.gather(state), "eval": step.eval_variables(state)}
    with checkpoints() as reader:
        resumed, _ = train(step, reader.restore(fresh()), batches[SAVED_AT:])
        seen["adopted"] = step.gather(reader.restore(fresh(), adopt=True))
        seen["no_template"] = reader.restore()
    placed, _ = train(step, step.place(seen["saved"]), batches[SAVED_AT:])
    return seen | {"resumed": step.gather(resumed), "placed": step.gather(placed)}


def own_loop():
    """Two steps of a hand-written pmap loop, in which a device's gradient is its number."""
    params = nfopt.broadcast({"w": np.ones(3, np.float32)})
    opt = nfopt.SGD(params, lr=0.1, momentum=0.5)

    @functools.partial(jax.pmap, axis_name="devices")
    def step(params, states):
        grads = {"w": np.ones(3, np.float32) * jax.lax.axis_index("devices")}
        return opt.step(params, nfopt.pmean(grads, "devices"), states)

    for _ in range(2):
        params, states = step(params, opt.broadcast())
        opt.plugin(states)
    return {"params": nfopt.gather(params), "states": opt.gather()}


def main(index, port, folder):
    connect(index, port)
    from tests.support.train_models import RNG, make_batch, noisy, variables  # starts the back end

    opt = nfopt.from_config(variables(noisy)[0], CONFIG)
    batches = [
        {name: np.split(array, HOSTS)[index] for name, array in make_batch(seed).items()}
        for seed in range(STEPS)
    ]
    mesh = jax.make_mesh((HOSTS * DEVICES_EACH,), ("data",))
    launches = {"pmap": {"devices": DEVICES_EACH}, "zero": {"mesh": mesh, "shard_states": True}}
    seen, starts = {"own_loop": own_loop()}, {}
    for name, options in launches.items():
        step = nfopt.make_train_step(noisy, opt, **options)
        starts[name] = functools.partial(step.init, RNG, *variables(noisy))
        checkpoints = functools.partial(nfopt.Checkpoints, folder / name, opt)
        seen[name] = train_and_resume(step, starts[name], batches, checkpoints)

    # Each host has every other device, so the first example of one follows that of the other.
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[0, 2, 1, 3]], ("data",))
    step = nfopt.make_train_step(noisy, opt, mesh=mesh)
    own = [
        {name: np.concatenate(np.split(x, 4)[index::HOSTS]) for name, x in make_batch(i).items()}
        for i in range(SAVED_AT)
    ]
    seen["interleaved"] = step.gather(train(step, step.init(RNG, *variables(noisy)), own)[0])
    with pytest.raises(nfopt.NfoptError, match="pass devices=2"):
        nfopt.make_train_step(noisy, opt, devices=1)

    with nfopt.Checkpoints(folder / "pmap", opt) as reader:
        state = reader.restore(starts["zero"]())
    seen["pmap_on_mesh"] = state._replace(opt_states=opt.unpack(state.opt_states))
    shards = state.opt_states["body"]["w"]["exp_avg"].addressable_shards
    seen["held"] = np.concatenate([shard.data for shard in shards], axis=1)
    np.savez(folder / f"host_{index}.npz", **by_path(seen))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
