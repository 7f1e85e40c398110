"""Hyperparameters that change in a run do so everywhere, or are refused."""

import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt import NfoptError, nfnets

PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
ONES = jax.tree.map(jnp.ones_like, PARAMS)
BATCH = np.ones((4, 2), np.float32)


@pytest.mark.parametrize("where", ["one", "pmap", "mesh"])
def test_a_train_step_follows_what_is_set(where):
    traces = []

    def loss(params, rng, batch):
        traces.append(None)
        return jnp.mean(batch @ params["a"])

    mesh = jax.make_mesh((2,), ("data",))
    options = {"one": {}, "pmap": {"devices": 2}, "mesh": {"mesh": mesh}}[where]
    opt = nfopt.SGD(PARAMS, lr=1.0)
    step = nfopt.make_train_step(loss, opt, **options)
    state, _ = step(step.init(jax.random.key(0), PARAMS), BATCH)
    counts = []
    for rate in (0.5, 0.25, lambda itr: 0.125):
        opt.lr = rate
        state, metrics = step(state, BATCH)
        counts.append(len(traces))
    assert counts[0] == counts[1]  # A number is an argument of the compiled step.
    assert metrics["lr/default"] == 0.125
    np.testing.assert_array_equal(step.gather(state).params["a"], [-1.875] * 2)


def test_what_a_jit_or_a_wrapper_holds_cannot_be_set():
    opt = nfopt.SGD(PARAMS, lr=1.0)
    jax.jit(opt.step)(PARAMS, ONES, opt.states())
    opt.lr = 1.0
    with pytest.raises(NfoptError, match="overrides"):
        opt.lr = 0.1
    assert opt.to_config()["lr"] == 1.0

    inner = copy.copy(opt)
    nfopt.EMA(inner, 0.9)
    with pytest.raises(NfoptError, match="Set it on the wrapper"):
        inner.lr = 0.1

    own = copy.copy(opt)
    step = nfopt.make_train_step(lambda p, rng, x: jnp.mean(x @ p["a"]), own)
    jax.jit(lambda state: step(state, BATCH))(step.init(jax.random.key(0), PARAMS))
    with pytest.raises(NfoptError, match="overrides"):
        own.lr = 0.1


def test_one_override_does_not_level_groups_that_differ():
    opt = nfopt.SGD(PARAMS, lr=0.02, groups={"adam": {"match": "b", "opt": "Adam", "lr": 1e-3}})
    with pytest.raises(NfoptError, match="lr_scale"):
        opt.step(PARAMS, ONES, opt.states(), overrides={"lr": 0.01})
    for overrides in ({"lr_scale": 0.5}, {"lr": 0.01, "adam": {"lr": 5e-4}}):
        new, _ = opt.step(PARAMS, ONES, opt.states(), overrides=overrides)
        np.testing.assert_allclose([new["a"][0], new["b"][0]], [-0.01, -5e-4], rtol=1e-5)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (nfopt.ClipGlobalNorm, nfopt.SAM),
        (nfopt.Accumulate, nfopt.SAM),
        (nfopt.ClipGlobalNorm, nfopt.SkipSpikes),
    ],
)
def test_wrappers_in_a_misleading_order_are_refused(outer, inner):
    with pytest.raises(NfoptError, match=rf"Write {inner.__name__}\({outer.__name__}\(opt"):
        outer(nfopt.SkipNonFinite(inner(nfopt.SGD(PARAMS, lr=1.0))), 1)


def test_a_rate_that_is_always_zero_is_refused():
    values = {"init_value": 0, "peak_value": 1e-3, "warmup_steps": 0}
    spelled = {"schedule": "optax.warmup_constant_schedule", **values}
    for lr in (spelled, optax.warmup_constant_schedule(**values), nfopt.CosineDecay(0, 0, 9)):
        with pytest.raises(NfoptError, match="0 at every step"):
            nfopt.from_config(PARAMS, {"opt": "SGD", "lr": lr})
    late = nfopt.SGD(PARAMS, lambda itr: jnp.where((itr > 5000) & (itr < 5200), 1.0, 0.0))
    assert late.get_opt_params("a", 5100)["lr"] == 1


def test_groups_may_be_any_sequence_and_other_names_get_a_hint():
    opt = nfopt.SGD(PARAMS, 1.0, groups=collections.UserList([{"match": "a", "lr": 2.0}]))
    assert opt.get_hyper("a", "lr") == 2
    with pytest.raises(NfoptError, match="Did you mean 'accumulate'"):
        nfopt.from_config(PARAMS, {"opt": "SGD", "lr": 1, "grad_accum_steps": 4})


def test_nfnets_refuses_what_it_would_read_otherwise():
    with pytest.raises(NfoptError, match="NFNets reads nesterov=False as on"):
        nfnets.SGD_AGC(PARAMS, 0.1, momentum=0.9, nesterov=False)
    with pytest.raises(NfoptError, match="use_adamw=False"):
        nfnets.Adam(PARAMS, 0.1, weight_decay=0.1, use_adamw=False)
    groups = [
        {"params": {"a": PARAMS["a"]}, "opt": nfnets.SGD_AGC, "lr": 0.1},
        {"params": {"b": PARAMS["b"]}, "opt": nfnets.Adam, "lr": 0.1},
    ]
    with pytest.raises(NfoptError, match=r"SGD_AGC's eps=0\.001"):
        nfnets.Hybrid(groups)
    assert nfnets.Hybrid([groups[0], groups[1] | {"eps": 1e-8}]).get_hyper("b", "eps") == 1e-8
