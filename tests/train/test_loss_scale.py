"""Dynamic loss scaling, against a plain loop of the rule of PyTorch's GradScaler."""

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
    host,
    make_batch,
    mlp,
    moved,
    noisy,
    start,
    tokens,
    variables,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
HALF = {"compute_dtype": jnp.float16}


def sgd(model, **config):
    return nfopt.from_config(variables(model)[0], {"opt": "SGD", "lr": 0.1, **config})


def at(step, state, scale, good_steps):
    given = {"scale": np.float32(scale), "good_steps": np.int32(good_steps)}
    return step.place(step.gather(state)._replace(loss_scale=given))


@jax.jit
@jax.grad
def scaled_gradient(params, batch, scale):
    """What has a product after it is in float16."""
    half, x = jax.tree.map(lambda x: x.astype(jnp.float16), (params, batch["x"]))
    half["head"]["b"] = params["head"]["b"]
    return mlp.apply(half, None, batch | {"x": x})[0] * scale


def test_it_follows_gradscaler():
    step, state = start(mlp, sgd(mlp), loss_scale=True, **HALF)
    params, scale, tracker, scales = variables(mlp)[0], 2.0**16, 0, []
    for call in range(14):
        if call == 6:
            state = at(step, state, scale, tracker := 1998)
        batch = make_batch(call)
        batch["y"] *= 30 if call in (0, 10) else 1
        grads = host(scaled_gradient(params, batch, scale))
        if all(np.isfinite(x).all() for x in jax.tree.leaves(grads)):
            params, tracker = moved(params, grads, -0.1 / scale), tracker + 1
            scale, tracker = (scale * 2, 0) if tracker == 2000 else (scale, tracker)
        else:
            scale, tracker = scale / 2, 0
        state, metrics = step(state, batch)
        assert host(state.loss_scale) == {"scale": scale, "good_steps": tracker}
        scales.append(float(metrics["loss_scale"]))
        assert scales[-1] == scale
    assert (scales[0], scales[7] / scales[6], scales[10] / scales[9]) == (2**15, 2, 0.5)
    assert_close(state.params, params)


def test_it_keeps_a_gradient_that_float16_would_lose():
    def loss(params, rng, batch):
        return params.astype(jnp.float32) * 2.0**-30, {"loss_scale": 7}

    params = np.float32(0)
    step = nfopt.make_train_step(loss, nfopt.SGD(params, 1.0), loss_scale=1024, **HALF)
    state, metrics = step(step.init(RNG, params), np.ones(1))
    assert (state.params, state.loss_scale["scale"]) == (-(2.0**-30), 1024)
    assert metrics["loss_scale"] == 7  # The user's own wins.
    assert step(at(step, state, 1, 0), np.ones(1))[0].params == -(2.0**-30)


def test_the_scale_reaches_neither_infinity_nor_zero():
    params = np.float32(0)
    opt = nfopt.SGD(params, 1.0)
    step = nfopt.make_train_step(lambda p, rng, x: p * x[0], opt, loss_scale=True)
    state, _ = step(at(step, step.init(RNG, params), 2.0**127, 1999), np.float32([0.5]))
    assert (state.params, host(state.loss_scale)) == (-0.5, {"scale": 2.0**127, "good_steps": 0})
    state, _ = step(at(step, state, 2.0**-126, 0), np.float32([np.nan]))
    state, _ = step(state, np.float32([2]))
    assert (state.params, state.loss_scale["scale"]) == (-2.5, 2.0**-126)


def test_an_overflow_changes_only_the_scale_and_a_bad_loss_counts_as_a_skip():
    opt = sgd(noisy, momentum=0.9, skip_nonfinite=True, ema=0.5)
    step, state = start(noisy, opt, devices=2, weight=tokens, loss_scale=2**12, **HALF)
    state, _ = step(state, make_batch(0))
    expected = host(step.gather(state)._replace(rng=None))
    for name, where, value, scale, good_steps, skipped in [
        ("mask", slice(None), 0, 2**12, 1, 0),
        ("y", -1, 200, 2**11, 0, 0),  # Only the last device overflows.
        ("y", -1, np.nan, 2**11, 0, 1),
    ]:
        batch = make_batch(1)
        batch[name][where] = value
        state, metrics = step(state, batch)
        expected.step[...] += 1
        expected.opt_states["_nfopt"]["skipped_steps"][...] = skipped
        expected.loss_scale.update(scale=np.float32(scale), good_steps=np.int32(good_steps))
        assert_same(host(step.gather(state)._replace(rng=None)), expected)
        assert (metrics["loss_scale"], metrics["skipped_steps"]) == (scale, skipped)
    assert_replicas_agree(state)


def test_wrappers_see_unscaled_gradients_and_a_bad_batch_leaves_their_window_alone():
    """In float32, so that only the bad batch tells the two runs apart."""
    opt, bad = sgd(mlp, sam={"rho": 0.1}, accumulate=2, clip_norm=2.0), make_batch(9)
    bad["y"][0] = 1e37
    plain, expected = start(mlp, opt)
    step, state = start(mlp, opt, loss_scale=True)
    for call in range(4):
        expected, _ = plain(expected, make_batch(call))
        state, _ = step(state, make_batch(call))
        state, metrics = step(state, bad)
    assert metrics["loss_scale"] == 2**16  # That batch's loss is not finite.
    assert_close(
        host((state.params, state.opt_states)), host((expected.params, expected.opt_states))
    )


def test_it_is_absent_while_off_and_a_state_must_fit_its_step():
    (plain, without), (step, state) = (start(mlp, sgd(mlp), loss_scale=x) for x in (False, 8))
    assert without.loss_scale is None
    assert "loss_scale" not in plain.lower(without, make_batch(0)).out_info[1]
    with pytest.raises(nfopt.NfoptError, match="state has no loss scale"):
        step(without, make_batch(0))
    with pytest.raises(nfopt.NfoptError, match="does not scale its loss"):
        plain(state, make_batch(0))
    assert plain.place(state).loss_scale is None
    assert host(step.place(without).loss_scale) == {"scale": 8, "good_steps": 0}


def test_a_checkpoint_keeps_the_scale(tmp_path):
    opt = sgd(mlp)
    step, state = start(mlp, opt, devices=2, loss_scale=True)
    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        checkpoints.save(at(step, state, 32, 5))
        restored = checkpoints.restore(step.abstract(variables(mlp)[0]))
    assert host(step.gather(restored).loss_scale) == {"scale": 32, "good_steps": 5}


@pytest.mark.parametrize("value", [0, -1.0, 1e39, 1e-50, float("nan"), "dynamic", np.ones(2)])
def test_a_bad_scale_is_refused(value):
    with pytest.raises(nfopt.NfoptError, match="loss_scale must be True, or the scale"):
        nfopt.make_train_step(mlp, sgd(mlp), loss_scale=value)
