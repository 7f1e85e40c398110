"""Steps that rounding or overflow could swallow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt import NfoptError, nfnets

RNG = np.random.default_rng(0)
W, G = RNG.normal(size=(2, 6, 4)).astype(np.float32)


def run(opt, params, grads, steps):
    def one(_, carry):
        return opt.step(carry[0], grads, carry[1])

    return jax.jit(lambda *x: jax.lax.fori_loop(0, steps, one, x))(params, opt.init(params))


def test_a_slow_ema_follows_a_small_move():
    start, moved = jnp.array([1.0, -1.0, 2.0]), np.float32([1.0005, -0.9998, 1.9995])
    opt = nfopt.EMA(nfopt.SGD(start, lr=lambda itr: jnp.where(itr == 0, 1.0, 0.0)), 0.9999)
    found = opt.eval_params(*run(opt, start, start - moved, 10_000))
    expected = moved + (np.float64(start) - moved) * 0.9999**10_000
    np.testing.assert_allclose(found, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", ["SGD_AGC", "LARS", "Fromage", "Muon", "NorMuon"])
def test_a_huge_gradient_gives_the_usual_step(name):
    opt = getattr(nfopt, name)(W, lr=0.1)
    usual = opt.step(W, 100 * G, opt.states())[0] - W
    for size in (1e20, 1e30):
        found = opt.step(W, np.float32(size) * G, opt.states())[0] - W
        np.testing.assert_allclose(found, usual, rtol=2e-3, atol=3e-7)


@pytest.mark.parametrize("name", ["Adam", "LAMB", "RMSProp", "Adagrad", "ScheduleFreeAdamW"])
def test_a_second_moment_does_not_overflow(name):
    opt = getattr(nfopt, name)(
        W, 0.1, **{"decay": 0.9, "momentum": 0.9} if name == "RMSProp" else {}
    )
    usual = opt.step(W, 1e6 * G, opt.states())[0]
    found, states = opt.step(W, np.float32(1e25) * G, opt.states())
    np.testing.assert_allclose(found, usual, atol=1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(states))


def test_int8_adam_moves_the_rest_beside_a_large_column():
    params = jnp.zeros((16, 256))
    grads = jnp.full_like(params, 1e-6).at[:, 3].set(0.5)
    opt = nfopt.Adam(params, lr=1.0, eps=1e-16, state_dtype="int8")
    moved = jax.vmap(lambda scale: run(opt, params, scale * grads, 200)[0])(
        jnp.array([1e-3, 1, 1e3])
    )
    np.testing.assert_allclose(-moved[:, :, 4:].mean((1, 2)) / 200, 1, rtol=0.2)


def test_sam_goes_its_distance_in_bfloat16():
    params = jnp.asarray(RNG.normal(0, 0.02, 2**18), jnp.bfloat16)
    grads, rho, seen = RNG.normal(size=2**18).astype(np.float32), 0.05 / 4, []
    opt = nfopt.SAM(nfopt.SGD(params, lr=0.1), rho)
    opt.step(params, grads, opt.states(), grad_fn=lambda x: seen.append(x) or grads)
    move = np.float64(seen[0]) - np.float64(params)
    assert move @ grads / np.linalg.norm(grads) == pytest.approx(rho, rel=0.02)


def test_a_python_float_with_a_gradient_is_refused():
    params = {"w": W, "temperature": 1.0}
    with pytest.warns(UserWarning, match="Python numbers"):
        opt = nfopt.SGD(params, lr=0.1)
    grads = jax.grad(lambda p: p["temperature"] * p["w"].sum())(params)
    with pytest.raises(NfoptError, match=r"'temperature'.*jnp\.asarray"):
        opt.step(params, grads, opt.states())


@pytest.mark.parametrize("start", [2**25, 2**31 - 21])
def test_a_late_phase_is_exact(start):
    steps = start + np.arange(12, dtype=np.int32)
    expected = np.maximum(1 - np.arange(12) / 10, 0)
    for schedule in (
        nfopt.WarmupStableDecay(0, 0, 1, start + 10, 5, 10),
        nfopt.Piecewise([start, start + 10], [1, 0]),
    ):
        np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(steps), expected, atol=1e-6)
        assert schedule(start + 3) == pytest.approx(0.7)


def test_scaled_updates_move_bfloat16_params():
    params, grads = jnp.full(64, 1.75, jnp.bfloat16), jnp.linspace(0.8, 1.2, 64)

    def moved(scale):
        tx = optax.chain(nfopt.to_optax(nfopt.SGD(params, lr=1e-3)), optax.scale(scale))

        def one(_, carry):
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return 1.75 - np.float32(jax.lax.fori_loop(0, 600, one, (params, tx.init(params)))[0])

    np.testing.assert_allclose(moved(1.0), 0.6 * grads, atol=0.004)
    np.testing.assert_allclose(moved(0.5).mean(), 0.3, rtol=0.03)


def test_an_optax_group_gives_its_schedule_free_average():
    params, grads = {"w": W}, {"w": G}
    config = {"opt": "optax.contrib.schedule_free_adamw", "lr": 0.1}
    opt, tx = nfopt.from_config(params, config), optax.contrib.schedule_free_adamw(0.1)
    np.testing.assert_array_equal(opt.eval_params(params, opt.states())["w"], W)
    theirs, state, update = params, tx.init(params), jax.jit(tx.update)
    for _ in range(5):
        updates, state = update(grads, state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    expected = optax.contrib.schedule_free_eval_params(state, theirs)["w"]
    found = opt.eval_params(*run(opt, params, grads, 5))["w"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(NfoptError, match="takes no project"):
        nfopt.from_config(params, config | {"project": {"clip": 1}})


def test_an_optax_group_refuses_some_gradients_of_none():
    params = {"a": W, "b": W}
    opt = nfopt.from_config(params, {"opt": "optax.adam", "lr": 0.1})
    with pytest.raises(NfoptError, match="'b' is None"):
        opt.step(params, {"a": G, "b": None}, opt.states())


def test_a_schedule_free_optax_group_refuses_lr_scales():
    config = {"opt": "optax.contrib.schedule_free_adamw", "lr": 0.1, "lr_scales": {"w": 0.1}}
    with pytest.raises(NfoptError, match="lr_scales would scale the steps of 'w'"):
        nfopt.from_config({"w": W, "b": G}, config)


def test_a_rate_whose_only_phase_has_no_length_is_refused():
    with pytest.raises(NfoptError, match="0 at every step"):
        nfopt.SGD(W, nfopt.CosineDecay(0, 0.1, num_steps=0))


def test_nfnets_flags_are_checked_when_they_are_set():
    opt = nfnets.SGD(W, 0.1, momentum=0.9)
    with pytest.raises(NfoptError, match="reads nesterov=False as on"):
        opt.nesterov = False
