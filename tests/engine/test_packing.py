"""Packed states give the results of the usual ones, from fewer arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt.engine.forms import as_stored
from nfopt.wrappers.base import WRAPPERS
from tests.support.cases import numbers_on, wrapper_settings


def arrays(seed, layers=3, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = {f"layer_{i}": {"w": (4, 3), "b": (3,), "gain": ()} for i in range(layers)}
    shapes["head"] = {"w": (3, 2)}
    return {
        m: {n: jnp.asarray(rng.normal(size=s), dtype) for n, s in x.items()}
        for m, x in shapes.items()
    }


PARAMS = arrays(0)


def close(got, expected):
    def check(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(
            np.float64(a), np.float64(b), rtol=2e-5, atol=1e-6, equal_nan=False
        )

    jax.tree.map(check, got, expected)


def run(opt, params, states, steps=4, **keywords):
    for seed in range(1, steps + 1):
        draw = np.random.default_rng(seed).normal
        grads = jax.tree.map(lambda p, draw=draw: draw(size=p.shape).astype(p.dtype), params)
        params, states = opt.step(params, grads, states, **keywords)
    return params, states


def with_unequal_counts(opt, params=PARAMS):
    states = opt.init(params)
    states["layer_1"]["b"]["step"] += 5
    return states


def test_a_rule_with_scalars_of_its_own(strict):
    """States are unpacked at the entrance, so no rule sees a difference."""
    config = numbers_on("ScheduleFreeAdamW") | {"lr_scales": {"layer_0/*": 0.5, "layer_2/*": 3}}
    opt = nfopt.from_config(PARAMS, config)
    states = with_unequal_counts(opt)
    params, packed = run(opt, PARAMS, opt.pack(states))
    assert jax.tree.structure(packed) == jax.tree.structure(opt.pack(states))
    close((params, opt.unpack(packed)), run(opt, PARAMS, states))


def test_every_wrapper_together(strict):
    config = {"opt": "AdamW", "lr": 0.1} | {key: wrapper_settings(key) for key in WRAPPERS}
    params = {name: {"b": PARAMS[name]["b"]} for name in ("layer_0", "layer_1")}
    opt = nfopt.from_config(params, config)
    states = with_unequal_counts(opt, params)
    keywords = {"steps": 9, "grad_fn": lambda params: jax.tree.map(jnp.sin, params), "weight": 2}
    got, expected = (run(opt, params, start, **keywords) for start in (opt.pack(states), states))
    close((got[0], opt.unpack(got[1])), expected)
    close(opt.eval_params(*got), opt.eval_params(*expected))
    close(opt.metrics(got[1]), opt.metrics(expected[1]))
    close(opt.sync_lookahead(*got)[0], opt.sync_lookahead(*expected)[0])
    close(as_stored(opt.adopt(*got)), as_stored(expected[1]))


def test_narrow_storage_draws_the_same_random_bits():
    params = arrays(0, dtype=jnp.bfloat16)
    opt = nfopt.Adam(params, 0.1, state_dtype={"exp_avg": "bfloat16", "exp_avg_sq": "int8"})
    got, packed = run(opt, params, opt.pack(opt.states()), steps=2)
    close((got, opt.unpack(packed)), run(opt, params, opt.states(), steps=2))


@pytest.mark.parametrize("rule", ["Adam", "ScheduleFreeAdamW", "optax.lion"])
def test_no_scalar_is_left_but_the_buffers_of_scalar_parameters(rule):
    params = [np.ones(2, np.float32)] * 9
    opt = nfopt.from_config(params, {"opt": rule, "lr": 0.1, "accumulate": 2})
    packed = opt.pack(opt.states())
    assert {x.shape for x in packed.vectors.values()} == {(9,)}
    assert {x.shape for x in packed.buffers} == {(2,)}


def test_they_are_read_as_the_usual_ones_and_refuse_a_change_that_would_be_lost():
    states = with_unequal_counts(opt := nfopt.Adam(PARAMS, 0.1))
    packed = pickle.loads(pickle.dumps(opt.pack(states)))
    assert (set(packed), packed["layer_1"]["b"]["step"]) == (set(states), 5)
    close(jax.tree.leaves(packed["head"]), jax.tree.leaves(states["head"]))
    close(opt.step(PARAMS, PARAMS, dict(packed)), opt.step(PARAMS, PARAMS, states))
    with pytest.raises(TypeError, match=r"opt\.unpack"):
        packed["head"]["w"]["exp_avg"] = 0


def test_mapped_states_give_each_parameters_own_count_or_none():
    packed = (opt := nfopt.Adam(PARAMS, 0.1)).pack(with_unequal_counts(opt))
    assert jax.tree.map(lambda x: x.tolist(), packed)["layer_1"]["b"]["step"] == 5
    norms = jax.tree.map(jnp.linalg.norm, packed)["layer_1"]["b"]
    assert (norms["step"], norms["exp_avg"]) == (None, 0)


def test_a_parameter_without_a_gradient_keeps_its_count():
    opt = nfopt.Adam(PARAMS, 0.1)
    grads = arrays(1) | {"layer_1": None}
    params, packed = jax.jit(opt.step)(PARAMS, grads, opt.pack(opt.states()))
    assert jax.tree.structure(packed) == jax.tree.structure(opt.pack(opt.states()))
    close((params, opt.unpack(packed)), opt.step(PARAMS, grads, opt.states()))
    assert [opt.unpack(packed)[f"layer_{i}"]["w"]["step"] for i in range(3)] == [1, 0, 1]


def test_an_optimizer_with_other_groups_takes_them_and_one_with_other_params_does_not():
    states = with_unequal_counts(first := nfopt.Adam(PARAMS, 0.1))
    other = nfopt.Adam(PARAMS, 0.1, groups=[{"match": "layer_1/*", "lr": 0.2}])
    close(other.step(PARAMS, PARAMS, first.pack(states))[0], other.step(PARAMS, PARAMS, states)[0])
    smaller = nfopt.Adam(arrays(0, layers=2), 0.1)
    with pytest.raises(ValueError, match="Extra state at 'layer_2/"):
        smaller.step(arrays(0, layers=2), arrays(0, layers=2), first.pack(states))
    assert smaller.adopt(arrays(0, layers=2), first.pack(states))["layer_1"]["b"]["step"] == 5


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
@pytest.mark.parametrize("way", ["jit", "pmap", "fsdp"])
def test_a_train_step_packs_by_itself_and_gives_the_usual_form_back(way, tmp_path):
    def loss(params, rng, x):
        return sum(jnp.sum((p - x.mean()) ** 2) for p in jax.tree.leaves(params))

    opt, mesh = nfopt.Adam(PARAMS, 0.1), jax.sharding.Mesh(jax.devices()[:2], ("data",))
    on = {"jit": {}, "pmap": {"devices": 2}, "fsdp": {"mesh": mesh, "fsdp": True}}[way]
    step, states = nfopt.make_train_step(loss, opt, **on), with_unequal_counts(opt)
    batch = np.arange(4, dtype=np.float32)
    state, _ = step(step.init(jax.random.key(0), PARAMS, opt_states=states), batch)
    by_hand = (PARAMS, optax.adam(0.1).init(PARAMS))
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(by_hand)) + 3  # rng, step, counts
    assert jax.tree.structure(step.abstract(PARAMS)) == jax.tree.structure(state)
    expected = opt.step(PARAMS, jax.grad(loss)(PARAMS, None, batch), states)[1]
    close(step.gather(state).opt_states, expected)
    opt.plugin(state.opt_states)
    close(opt.gather(), expected)

    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        checkpoints.save(state)
        close(checkpoints.restore().opt_states, expected)
        resumed = checkpoints.restore(state)
    unpacked = state._replace(opt_states=opt.unpack(state.opt_states))
    close(*(step.gather(step(x, batch)[0]).opt_states for x in (resumed, unpacked)))


def test_a_buffer_may_be_a_random_key():
    class Noisy(nfopt.Rule):
        def init(self, param):
            return {"key": jax.random.key(0)}

        def update(self, param, grad, buffers, t):
            key, own = jax.random.split(buffers["key"])
            return param + jax.random.normal(own, param.shape), {"key": key}

    params = [np.ones(2, np.float32)] * 2
    opt = nfopt.from_config(params, {"opt": Noisy})
    got, packed = opt.step(params, params, opt.pack(opt.states()))
    close(got, opt.step(params, params, opt.states())[0])
    assert opt.unpack(packed)["1"]["key"] == jax.random.split(jax.random.key(0))[0]
