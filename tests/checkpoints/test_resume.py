"""A resumed run ends where an unbroken one does: in a new process, and on other devices."""

import functools
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt.engine.forms import as_stored
from tests.data import (
    record_checkpoint as recorded,
    record_release as released,
    record_release_0_2,
    record_release_0_3,
)
from tests.support import recordings, resumed_runs
from tests.support.checkpoint_states import assert_identical, saved
from tests.support.paths import DATA, ROOT
from tests.support.reference import assert_close
from tests.support.resumed_runs import LAST, RUNS, SAVED_AT

# The releases' own recordings are from a CPU, where their rules read narrow buffers as rounded.
NARROW = json.loads((DATA / "narrow_state_resumed.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def quick_compiles():
    """In this process and the next alike, or their roundings would differ."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """For each run, its checkpoints once a new process has finished it, and its unbroken end."""
    folder, results = tmp_path_factory.mktemp("runs"), {}
    for name, make in RUNS.items():
        run = make()
        state = resumed_runs.train(run, run.first(), SAVED_AT[name])
        checkpoints = saved(folder / name, state, opt=run.opt)
        results[name] = checkpoints, resumed_runs.train(run, state, LAST)
    warnings = ["-W", "error", "-W", "ignore:jax.sharding.SingleDeviceSharding"]  # Orbax's own
    command = [sys.executable, *warnings, "-m", resumed_runs.__name__, folder]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines() == [f"{name} {step}" for name, step in SAVED_AT.items()]
    return results


@pytest.mark.slow
def test_a_new_process_resumes_bit_for_bit(finished):
    for checkpoints, unbroken in finished.values():
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(unbroken.params))
        unbroken = unbroken._replace(opt_states=as_stored(unbroken.opt_states))
        assert_identical(checkpoints.restore(unbroken), unbroken)


def numbers(state):
    fields = state._replace(rng=jax.random.key_data(state.rng))._asdict()
    assert fields.pop("loss_scale") is None
    return {name: x for name, x in fields.items() if name != "window_model_state"}


PARAMS = {"w": np.cos(np.arange(32, dtype=np.float32)).reshape(8, 4), "b": np.ones(4, np.float32)}
OPT = nfopt.from_config(
    PARAMS,
    {"opt": "Adam", "lr": 0.01, "accumulate": 2, "ema": {"decay": 0.9}, "lookahead": {"k": 2}},
)


def loss_fn(params, model_state, rng, batch):
    outputs = jnp.tanh(batch @ params["w"] + params["b"])
    return jnp.mean(outputs**2), {"mean": 0.9 * model_state["mean"] + 0.1 * outputs.mean(0)}


def mesh(axis_type):
    return jax.make_mesh((8,), ("data",), axis_types=(axis_type,))


LAUNCHES = {
    "jit": dict,
    "pmap_1": lambda: {"devices": 1},
    "pmap_2": lambda: {"devices": 2},
    "pmap_4": lambda: {"devices": 4},
    "pmap_8": lambda: {"devices": 8},
    "mesh": lambda: {"mesh": mesh(jax.sharding.AxisType.Auto)},
    "zero": lambda: {"mesh": mesh(jax.sharding.AxisType.Explicit), "shard_states": True},
}
needs_eight = pytest.mark.skipif("jax.local_device_count() < 8", reason="needs eight devices")


@functools.cache
def step_on(launch):
    return nfopt.make_train_step(loss_fn, OPT, **LAUNCHES[launch]())


def first_on(launch, seed=0):
    return step_on(launch).init(jax.random.key(seed), PARAMS, {"mean": np.zeros(4, np.float32)})


def train_on(launch, state, steps):
    for index in steps:
        batch = np.random.default_rng(index).normal(size=(16, 8)).astype(np.float32)
        state, _ = step_on(launch)(state, batch)
    return state


@needs_eight
@pytest.mark.parametrize(
    ("before", "after"),
    [*(("pmap_4", launch) for launch in LAUNCHES), ("zero", "pmap_2"), ("zero", "zero")],
)
@pytest.mark.sampled(3)
def test_a_run_resumes_on_other_devices(tmp_path, before, after):
    state = train_on(before, first_on(before), range(3))
    checkpoints = saved(tmp_path, state, opt=OPT)
    unbroken = step_on(before).gather(train_on(before, state, range(3, 9)))

    like = first_on(after, seed=1)
    state = checkpoints.restore(like)
    for got, want in zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True):
        assert got.shape == want.shape
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
    resumed = step_on(after).gather(train_on(after, state, range(3, 9)))
    assert_close(numbers(resumed), numbers(unbroken), atol=0 if before == after else 1e-5)


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    folder = shutil.copytree(recorded.FOLDER, tmp_path / "run")
    opt, step, first = recorded.start()
    with nfopt.Checkpoints(folder, opt) as checkpoints:
        state = checkpoints.restore(first)
        assert state.step == recorded.SAVED_AT
        resumed = recorded.train(step, state, 16)
        checkpoints.save(resumed)
        assert checkpoints.steps() == [recorded.SAVED_AT, 16]
    unbroken = recorded.train(step, first, 16)
    assert_close(numbers(step.gather(resumed)), numbers(step.gather(unbroken)), atol=1e-5)


def test_every_rule_and_storage_of_release_0_1_still_resumes(tmp_path):
    folder = shutil.copytree(released.FOLDER, tmp_path / "run")
    opt = nfopt.from_config(released.PARAMS, released.CONFIG)
    manifest = json.loads((folder / str(released.SAVED_AT) / "manifest" / "metadata").read_text())
    assert (
        nfopt.from_config(released.PARAMS, manifest["optimizer"]["config"]).describe()
        == opt.describe()
    )
    state = nfopt.Checkpoints(folder, opt).restore(released.first(opt))
    got = released.train(opt, state, released.ENDS_AT).params
    expected = json.loads(released.EXPECTED.read_text()) | NARROW["0.1"]
    # 0.1's Lookahead rounded these to nearest, so they may end on a neighbouring bfloat16.
    for name in ("compensated", "stochastic"):
        np.testing.assert_allclose(np.float32(got.pop(name)), expected.pop(name), rtol=2**-7)
    assert_close(
        {name: np.float32(x) for name, x in got.items()},
        jax.tree.map(np.float32, expected, is_leaf=lambda x: isinstance(x, list)),
        atol=1e-5,
    )


def states_in(file):
    """NumPy has no name for bfloat16, so it loads that as pairs of bytes."""
    states = {}
    with np.load(file) as arrays:
        for path, x in arrays.items():
            *keys, name = path.split("/")
            node = functools.reduce(lambda node, key: node.setdefault(key, {}), keys, states)
            node[name] = x.view(jax.numpy.bfloat16) if x.dtype.kind == "V" else x
    return states


def test_all_that_is_new_in_release_0_3_still_resumes(tmp_path):
    run = record_release_0_3
    opt, step, like = run.start()
    folder = shutil.copytree(run.FOLDER, tmp_path / "run")
    manifest = json.loads((folder / str(run.SAVED_AT) / "manifest" / "metadata").read_text())
    stored = nfopt.from_config(run.params_of(4), manifest["optimizer"]["config"])
    saved = step.gather(nfopt.Checkpoints(folder, opt).restore(like))
    assert_identical(step.gather(nfopt.Checkpoints(folder, stored).restore(like)), saved)
    expected = recordings.arrays(json.loads(run.EXPECTED.read_text()), "float32")
    for state in (saved, saved._replace(opt_states=states_in(run.STATES))):
        last = run.train(step, step.place(state), run.ENDS_AT)
        assert_close(run.results(step, last), expected, atol=1e-5)


def test_all_that_is_new_in_release_0_2_still_resumes(tmp_path):
    run = record_release_0_2
    opt = nfopt.from_config(run.PARAMS, run.CONFIG)
    like = run.first(opt)._replace(loss_scale=jax.tree.map(np.zeros_like, run.LOSS_SCALE))
    checkpoints = nfopt.Checkpoints(shutil.copytree(run.FOLDER, tmp_path / "run"), opt)
    saved = checkpoints.restore({"model": like, "loader": None})
    assert (saved["loader"], saved["model"].loss_scale) == (run.LOADER, run.LOSS_SCALE)
    states = states_in(run.STATES)
    expected = recordings.arrays(json.loads(run.EXPECTED.read_text()) | NARROW["0.2"], "float32")
    for state in (saved["model"], saved["model"]._replace(opt_states=states)):
        assert_close(released.train(opt, state, released.ENDS_AT).params, expected, atol=1e-5)
