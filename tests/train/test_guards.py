"""Bad batches cost a run only themselves, and a state can leave its mesh."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.train_models import (
    RNG,
    assert_same,
    host,
    make_batch,
    mesh_of,
    mlp,
    noisy,
    start,
    variables,
)

HALF = {"compute_dtype": jnp.float16}


def test_nan_batches_leave_the_scale_as_it_is():
    step, state = start(mlp, nfopt.SGD(variables(mlp)[0], 0.1), loss_scale=1024, **HALF)
    bad = make_batch(0) | {"y": np.full(16, np.nan, "f")}
    for _ in range(40):
        state, _ = step(state, bad)
    state, metrics = step(state, make_batch(0))
    assert metrics["loss_scale"] == 1024
    assert (state.params["body"]["w"] != variables(mlp)[0]["body"]["w"]).all()


@pytest.mark.parametrize(
    ("config", "options"),
    [({}, {"loss_scale": 8, **HALF}), ({"skip_nonfinite": True}, {"devices": 2})],
    ids=["loss_scale", "skip_nonfinite"],
)
def test_a_step_whose_model_state_is_not_finite_is_skipped(config, options):
    @hk.transform_with_state
    def loss(x):
        hk.set_state(
            "least", jnp.minimum(hk.get_state("least", (), init=lambda *_: jnp.inf), jnp.inf)
        )
        x = hk.Linear(2, w_init=jnp.ones)(x).astype(jnp.float16)
        hk.set_state("square", jnp.mean(x * x).astype(jnp.float32))
        return jnp.mean(hk.Linear(2)(jnp.tanh(x / 300)))

    good = np.float32([[1], [-2], [3], [1]])
    params, model_state = jax.jit(loss.init)(RNG, good)
    step = nfopt.make_train_step(
        loss, nfopt.from_config(params, {"opt": "SGD", "lr": 1, **config}), **options
    )
    state, metrics = step(step.init(RNG, params, model_state), 300 * good)
    assert_same(host(step.gather(state)[:2]), host((params, model_state)))
    assert metrics.get("skipped_steps", 1) == 1
    assert metrics.get("loss_scale", 8) == 8
    state, _ = step(state, 2 * good)
    assert step.gather(state).model_state["~"]["square"] == 15


@functools.cache
def accumulating(devices):
    config = {"opt": "SGD", "lr": 0.01, "accumulate": 2, "skip_spikes": {"limit": 100}}
    return start(noisy, opt := nfopt.from_config(variables(noisy)[0], config), devices=devices)[
        0
    ], opt


@pytest.mark.parametrize("devices", [None, 2])
def test_a_skipped_window_takes_its_model_state_along_also_across_a_checkpoint(tmp_path, devices):
    step, opt = accumulating(devices)
    state = step.init(RNG, *variables(noisy))
    for call in range(2):
        state, _ = step(state, make_batch(call))
    expected = host(step.gather(state)[:2])
    state, _ = step(state, make_batch(2) | {"y": np.full(16, 1e6, "f")})
    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        checkpoints.save(state)
        state = checkpoints.restore(step.init(RNG, *variables(noisy)))
        assert (
            checkpoints.restore(state._replace(window_model_state=None)).window_model_state is None
        )
    state, metrics = step(state, make_batch(3))
    assert metrics["skipped_spikes"] == 1
    assert_same(host(step.gather(state)[:2]), expected)


def test_a_state_that_was_saved_without_the_windows_start_goes_on(tmp_path):
    step, opt = accumulating(None)
    first = step.init(RNG, *variables(noisy))
    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        checkpoints.save(first._replace(window_model_state=None))
        state, _ = step(checkpoints.restore(first), make_batch(0))
    assert_same(host(state.window_model_state), variables(noisy)[1])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_an_fsdp_state_on_explicit_axes_evaluates_and_moves_to_one_device():
    def loss(params, key, ids):
        return jnp.mean(jnp.tanh(params["table"][ids] @ params["w"]) ** 2)

    rng, ids = np.random.default_rng(0), np.arange(8)
    params = {"table": rng.normal(size=(128, 64)).astype("f"), "w": np.full((64, 128), 0.01, "f")}
    opt = nfopt.Adam(params, 1e-3)
    step = nfopt.make_train_step(loss, opt, mesh=mesh_of("Explicit", data=4), fsdp=True)
    state = step.init(RNG, params)
    assert loss(step.eval_variables(state)[0], None, ids) == pytest.approx(
        float(loss(params, None, ids)), 1e-5
    )
    state, _ = step(state, ids)
    weights, _ = step.eval_variables(state)
    assert not weights["table"].is_fully_replicated
    value = jax.jit(loss)(weights, None, ids)
    alone = nfopt.make_train_step(loss, opt)
    for moved in (alone.adopt(state), alone.place(step.gather(state))):
        assert alone(moved, ids)[1]["loss"] == pytest.approx(float(value), 1e-5)
