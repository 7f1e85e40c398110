"""The train step with plain optimizers, against hand-written loops over Haiku models."""

import os
import subprocess
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.train_models import (
    RNG,
    assert_close,
    assert_replicas_agree,
    assert_same,
    compilations,
    gradient,
    host,
    make_batch,
    mean_gradient,
    mlp,
    moved,
    noisy,
    start,
    tokens,
    variables,
)

JIT_AND_PMAP = pytest.mark.parametrize("devices", [None, 2])


def sgd(model=mlp, **hypers):
    return nfopt.SGD(variables(model)[0], **{"lr": 0.1, **hypers})


def check_against_momentum_loop(model, parts, **options):
    step, state = start(model, sgd(model, momentum=0.9), **options)
    params, model_state = variables(model)
    velocity = jax.tree.map(np.zeros_like, params)
    for call in range(3):
        batch = make_batch(call)
        state, metrics = step(state, batch)
        grads, expected, model_state = mean_gradient(model, params, model_state, batch, call, parts)
        velocity = moved(grads, velocity, 0.9)
        params = moved(params, velocity, -0.1)
        assert_close({name: metrics[name] for name in expected}, expected)
    assert_close(step.eval_variables(state), (params, model_state))
    assert step.gather(state).step == 3
    return state


@pytest.mark.parametrize("devices", [None, 1, 2, 4, 8])
def test_any_number_of_devices_equals_a_loop_over_whole_batches(devices):
    state = check_against_momentum_loop(mlp, 1, devices=devices)
    if devices:
        assert_replicas_agree(state)


@pytest.mark.parametrize(("devices", "micro_batches"), [(None, 1), (2, 2)])
def test_model_state_is_the_mean_over_devices_and_micro_batches(devices, micro_batches):
    parts = (devices or 1) * micro_batches
    check_against_momentum_loop(noisy, parts, devices=devices, micro_batches=micro_batches)


def test_the_devices_given_are_the_ones_used():
    chosen = jax.local_devices()[5:2:-2]
    state = check_against_momentum_loop(mlp, 1, devices=chosen)
    assert state.params["head"]["w"].devices() == set(chosen)


def test_a_model_can_use_collectives():
    @hk.transform
    def centred(batch):
        return (hk.get_parameter("w", (), init=jnp.zeros) - jax.lax.pmean(batch.mean(), "i")) ** 2

    params = {"~": {"w": jnp.zeros(())}}
    step = nfopt.make_train_step(centred, nfopt.SGD(params, lr=0.5), devices=2, axis_name="i")
    _, metrics = step(step.init(RNG, params), np.float32([1, 3]))
    assert metrics["loss"] == 4


def test_each_step_device_and_micro_batch_has_its_own_key():
    def loss_fn(params, rng, batch):
        return params.sum(), {"draws": 4 * batch[0] * jax.random.uniform(rng)}

    params = jnp.zeros(1)
    step = nfopt.make_train_step(loss_fn, nfopt.SGD(params, lr=0), devices=2, micro_batches=2)

    def draws(seed):
        state, seen = step.init(jax.random.PRNGKey(seed), params), []
        for _ in range(3):
            state, metrics = step(state, np.eye(4, dtype=np.float32))
            seen += metrics["draws"].tolist()
        return seen

    assert len(set(draws(0) + draws(1))) == 24
    assert draws(0) == draws(0)


@JIT_AND_PMAP
def test_metrics_hold_the_rate_that_the_step_used(devices):
    opt = sgd(lr=lambda itr: 0.1 * (itr + 1))
    step, state = start(mlp, opt, devices=devices)
    params, _ = variables(mlp)
    (rate,) = opt.metrics(opt.states())
    for call, (scale, lr) in enumerate([(1.0, 0.1), (0.5, 0.1), (2.0, 0.6)]):
        state, metrics = step(state, make_batch(call), overrides={"lr_scale": scale})
        grads, expected, _ = gradient(mlp, params, None, make_batch(call))
        params = moved(params, grads, -lr)
        assert_close(metrics, {**expected, rate: lr})
        assert all(value.shape == () for value in metrics.values())
    assert_close(step.gather(state).params, params)


def test_a_groups_override_wins_and_frozen_parameters_stay():
    groups = [{"match": "body/w", "frozen": True}, {"name": "head", "match": "head/*"}]
    step, state = start(mlp, sgd(groups=groups), devices=2, micro_batches=2)
    state, _ = step(state, make_batch(0), overrides={"lr": 0.2, "head": {"lr": 0.5}})
    (params, _), (got, _) = variables(mlp), step.eval_variables(state)
    grads, _, _ = gradient(mlp, params, None, make_batch(0))
    assert_same(got["body"]["w"], params["body"]["w"])
    assert_close(got["body"]["b"], moved(params, grads, -0.2)["body"]["b"])
    assert_close(got["head"], moved(params, grads, -0.5)["head"])


def test_a_hyperparameter_that_is_set_after_compiling_is_followed():
    opt = sgd()
    step, state = start(mlp, opt)
    state, _ = step(state, make_batch(0))
    opt.lr = 0.5
    assert step(state, make_batch(0))[1]["lr/default"] == 0.5


@JIT_AND_PMAP
def test_the_state_is_donated_and_nothing_else_is(devices):
    params, batch = jax.tree.map(jnp.asarray, (variables(mlp)[0], make_batch(0)))
    opt = sgd(momentum=0.9)
    step = nfopt.make_train_step(mlp, opt, devices=devices)
    old = step.init(RNG, params, opt_states=opt.states())
    kept = (params, batch, RNG, opt.states(), step.gather(old), step.eval_variables(old))
    state, metrics = step(old, batch)
    step(state, batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((old.params, old.opt_states)))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((kept, metrics)))
    with pytest.raises(ValueError, match="donated"):
        step(old, batch)


@pytest.mark.parametrize(("devices", "micro_batches"), [(None, 2), (8, 1)])
def test_a_run_traces_and_compiles_once(devices, micro_batches):
    traces = []

    def loss_fn(params, model_state, rng, batch):
        traces.append(batch)
        return mlp.apply(params, rng, batch), {"mean": batch["x"].mean()}

    opt = nfopt.EMA(sgd(), 0.9)
    step = nfopt.make_train_step(loss_fn, opt, devices=devices, micro_batches=micro_batches)
    state = step.init(RNG, variables(mlp)[0], {"mean": np.float32(0)})
    with compilations() as first:
        state, _ = step(state, make_batch(0), overrides={"lr": 0.1})
    state = step.place(step.gather(state))
    with compilations() as later:
        for call in range(1, 4):
            state, _ = step(state, make_batch(call), overrides={"lr": 0.1 / call})
    assert first
    assert not later
    assert len(traces) == 2  # for a part, and for the whole batch


@pytest.mark.parametrize(("devices", "micro_batches"), [(None, 4), (2, 2)])
def test_weighted_parts_equal_the_full_batch_even_if_one_is_all_padding(devices, micro_batches):
    batch = make_batch(0)
    batch["mask"] = np.float32([0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1])
    step, state = start(mlp, sgd(), devices=devices, micro_batches=micro_batches, weight=tokens)
    state, metrics = step(state, batch)
    params, _ = variables(mlp)
    grads, expected, _ = gradient(mlp, params, None, batch)
    assert_close(step.gather(state).params, moved(params, grads, -0.1))
    assert_close({name: metrics[name] for name in expected}, expected)


def test_bfloat16_compute_keeps_float32_params_and_state():
    seen = []

    def loss_fn(params, model_state, rng, batch):
        seen.append((params["body"]["w"].dtype, batch["x"].dtype, batch["ids"].dtype))
        return noisy.apply(params, model_state, rng, batch)

    params, model_state = variables(noisy)
    batch = {**make_batch(0), "ids": np.arange(16, dtype=np.int32)}
    step = nfopt.make_train_step(loss_fn, sgd(noisy, lr=1e-3), compute_dtype=jnp.bfloat16)
    state, metrics = step(step.init(RNG, params, model_state), batch)
    assert seen[0] == (jnp.bfloat16, jnp.bfloat16, jnp.int32)
    assert metrics["loss"].dtype == jnp.float32
    types = [jax.tree.map(lambda x: x.dtype, tree) for tree in (state[:2], (params, model_state))]
    assert types[0] == types[1]
    # The update is too small for bfloat16 params to hold, so it shows that they stay wide.
    grads, _, _ = gradient(noisy, params, model_state, batch)
    used = jax.tree.map(lambda old, new: (old - np.array(new)) / 1e-3, params, state.params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.03), used, grads)


def test_a_run_moves_between_devices_with_gather_and_place():
    opt = sgd(momentum=0.9)
    wide, state = start(mlp, opt, devices=2)
    narrow = nfopt.make_train_step(mlp, opt)
    state, _ = wide(state, make_batch(0))
    saved = wide.gather(state)
    unbroken, _ = wide(state, make_batch(1))
    resumed, _ = wide(wide.place(saved), make_batch(1))
    elsewhere, _ = narrow(narrow.place(saved), make_batch(1))
    assert_same(host(resumed[:3]), host(unbroken[:3]))
    assert_close(narrow.gather(elsewhere)[:3], wide.gather(unbroken)[:3])
    with pytest.raises(ValueError, match="init or place"):
        wide(saved, make_batch(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 9}, "9 devices.*has 8"),
        ({"devices": 0}, "0 devices"),
        ({"devices": "all"}, "devices must be"),
        ({"devices": 2.0}, "devices must be"),
        ({"devices": [0, 1]}, "devices must be"),
        ({"micro_batches": 0}, "micro_batches"),
        ({"micro_batches": 1.5}, "micro_batches"),
        ({"micro_batches": None}, "micro_batches"),
        ({"weight": 3}, "function of the batch"),
        ({"compute_dtype": jnp.float16}, "loss scaling"),
        ({"compute_dtype": "bf16"}, "bfloat16 or float32"),
        ({"share_perturbation": True}, "SAM"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nfopt.make_train_step(mlp, sgd(), **options)


def test_swapped_arguments_are_refused():
    with pytest.raises(ValueError, match="loss function and then"):
        nfopt.make_train_step(sgd(), mlp)
    with pytest.raises(ValueError, match=r"\(rng, params\)"):
        nfopt.make_train_step(mlp, sgd()).init(variables(mlp)[0], RNG)


def test_a_haiku_model_and_its_state_must_agree():
    params, model_state = variables(noisy)
    with pytest.raises(ValueError, match=r"transform_with_state.*model_state"):
        nfopt.make_train_step(noisy, sgd(noisy)).init(RNG, params)
    with pytest.raises(ValueError, match=r"model_state.*transform_with_state"):
        nfopt.make_train_step(mlp, sgd()).init(RNG, variables(mlp)[0], model_state)


@pytest.mark.parametrize(
    ("batch", "overrides", "message"),
    [
        (make_batch(0, 10), None, r"10 examples.*2 device.*2 micro-batch.*8 or 12"),
        (make_batch(0, 0), None, "0 examples"),
        ({**make_batch(0), "y": np.zeros(8)}, None, r"leading axis.*'y': \(8,\)"),
        ({**make_batch(0), "epoch": 3}, None, "leading axis.*epoch"),
        (make_batch(0), {"learning_rate": 0.1}, "lr"),
        (make_batch(0), {"lr": -1.0}, "lr"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_state_usable(batch, overrides, message):
    step, state = start(mlp, sgd(), devices=2, micro_batches=2)
    with pytest.raises(ValueError, match=message):
        step(state, batch, overrides=overrides)
    assert_same(host(step.gather(state).params), variables(mlp)[0])


@pytest.mark.parametrize(
    ("loss_fn", "model_state", "weight", "message"),
    [
        (lambda p, rng, x: p * x, None, None, "one number"),
        (lambda p, rng, x: (p, x), None, None, "dict of metrics"),
        (lambda p, rng, x: (p, {"loss": p}), None, None, "Rename"),
        (lambda p, rng, x: p, None, lambda x: x, "weight function"),
        (lambda p, s, rng, x: p, {"n": 0.0}, None, "new_model_state"),
        (lambda p, s, rng, x: (p, {"mae": p}), {"n": 0.0}, None, "model state of shapes"),
    ],
)
def test_a_function_that_returns_the_wrong_thing_is_refused(loss_fn, model_state, weight, message):
    params = jnp.zeros(())
    opt = nfopt.SkipNonFinite(nfopt.SGD(params, lr=0.1))
    step = nfopt.make_train_step(loss_fn, opt, weight=weight)
    with pytest.raises(ValueError, match=message):
        step(step.init(RNG, params, model_state), np.ones(2, np.float32))


LONG_RUN = """
import jax, numpy as np, nfopt
params = np.zeros((32, 32), np.float32)
batch = np.tile(np.eye(32, dtype=np.float32), (4, 1))
loss_fn = lambda params, rng, batch: ((batch @ params - 1) ** 2).sum() / 8
step = nfopt.make_train_step(loss_fn, nfopt.SGD(params, lr=1e-3), devices=4)
state = step.init(jax.random.key(0), params)
for _ in range(3000):
    state, _ = step(state, batch)
print(np.float64(step.gather(state).params).mean())
"""


@pytest.mark.slow
def test_thousands_of_steps_on_simulated_devices_do_not_deadlock():
    # In a process of its own, so that a hang is a failure.
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    env.pop("PJRT_NPROC", None)
    done = subprocess.run(
        [sys.executable, "-c", LONG_RUN], env=env, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(1 - 0.999**3000, abs=1e-5)


@pytest.mark.parametrize(
    ("where", "fix"),
    [("", "devices=1 and axis_name='i'"), ("devices", "Pass axis_name='i'"), ("mesh", "axis, 'x'")],
)
def test_a_collective_over_another_axis_is_refused_with_the_fix(where, fix):
    def loss(params, rng, batch):
        return jax.lax.pmean(jnp.mean(params * batch), "i")

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    options = {where: mesh if where == "mesh" else 1} if where else {}
    step = nfopt.make_train_step(loss, nfopt.SGD(params := jnp.ones(()), lr=1), **options)
    with pytest.raises(nfopt.NfoptError, match=fix):
        step(step.init(jax.random.key(0), params), jnp.ones(4))
