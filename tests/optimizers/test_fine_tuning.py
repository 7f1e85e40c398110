"""`adopt`'s `count` and `reset`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from omegaconf import OmegaConf

import nfopt
from tests.support.train_models import assert_close, assert_same

PARAMS = {name: {"w": np.full((2, 2), 2, np.float32)} for name in ("body", "head")}
SHORT = nfopt.CosineDecay(0, 0.1, 60)


def tuner(lr=SHORT, **settings):
    return nfopt.from_config(PARAMS, {"opt": "Adam", "lr": lr, "ema": 0.9, **settings})


@pytest.fixture(scope="module")
def old():
    """The states after 200 steps."""
    opt = tuner(0.001)
    run = jax.lax.scan(
        lambda x, _: (opt.step(x[0], x[0], x[1]), 0), (PARAMS, opt.states()), length=200
    )
    return run[0][1]


def test_count_restarts_the_schedules_and_nothing_else(old):
    opt = tuner()
    with pytest.raises(nfopt.NfoptError, match=r"200 updates.*'lr/default' has ended.*count=0"):
        opt.adopt(PARAMS, old)
    states = opt.adopt(PARAMS, old, count=0)
    assert opt.metrics(states)["lr/default"] == pytest.approx(0.1)
    assert_same(states, old | {"_nfopt": {"count": np.int32(0)}})
    assert_same(opt.adopt(PARAMS, old, count=200), old)
    assert_same(jax.jit(opt.adopt)(PARAMS, old, count=0), states)


@pytest.mark.parametrize(
    ("settings", "has_ended"),
    [
        ({"lr": nfopt.CosineDecay(0, 0.1, 200)}, True),
        ({"lr": nfopt.CosineDecay(0, 0.1, 201)}, False),
        ({"lr": nfopt.WarmupStableDecay(0, 0, 1, 10**9, 10, 100)}, False),
        ({"lr": nfopt.WarmupRsqrtDecay(0, 1, 10, 10, num_steps=60)}, False),
        ({"lr": optax.warmup_cosine_decay_schedule(0, 0.1, 5, 60)}, True),
        ({"lr": optax.linear_schedule(0, 0.1, 60)}, False),  # a warm-up alone
        ({"lr": lambda itr: jnp.where(itr < 1, 0.1, 0)}, True),
        ({"lr": lambda itr: 0.1}, False),
        ({"lr": 0.1, "ema": {"decay": nfopt.CosineDecay(0.99, 0.9, 60)}}, True),
    ],
)
def test_any_schedule_that_has_ended_is_refused(old, settings, has_ended):
    refusal = pytest.raises(nfopt.NfoptError, match="has ended")
    with refusal if has_ended else contextlib.nullcontext():
        assert_same(tuner(**settings).adopt(PARAMS, old), old)


def test_a_head_that_is_reset_steps_as_in_a_new_run(old):
    params = PARAMS | {"head": {"w": np.full((2, 2), -1, np.float32)}}
    opt = tuner(groups=[{"match": "head/*", "hyperball": True}])
    states = opt.adopt(params, old, reset="head/*", count=0)
    assert_same(states["body"], old["body"])
    assert_same(opt.eval_params(params, states)["head"], params["head"])
    got, fresh = (opt.step(params, PARAMS, x) for x in (states, opt.states()))
    assert_close([x["head"] for x in got], [x["head"] for x in fresh])


def test_both_work_along_a_device_axis_and_on_packed_states(old):
    opt, options = tuner(), {"reset": OmegaConf.create(["head/w"]), "count": 7}
    expected = opt.adopt(PARAMS, old, **options)
    assert_same(opt.adopt(PARAMS, opt.pack(old), **options), expected)
    assert_same(opt.adopt(*nfopt.broadcast((PARAMS, old)), **options), nfopt.broadcast(expected))
    runs = jax.tree.map(lambda x: np.stack([x, x + 1]), old)
    assert_same(jax.tree.map(lambda x: x[0], opt.adopt(PARAMS, runs, **options)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reset": "head"}, "reset 'head' picks nothing.*'head/w'"),
        ({"reset": True}, "reset takes text or a list"),
        ({"count": -1}, r"count must be a finite number in \[0, 2147483647\]"),
        ({"count": 2**31}, "count must be a finite number"),
        ({"count": False}, "count must be one number"),
        ({"count": 0.5}, "give an integer"),
    ],
)
def test_a_bad_option_is_named(old, options, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        tuner().adopt(PARAMS, old, **options)


def test_spikes_are_judged_anew_once_more_is_trained():
    head_only = tuner(0.1, skip_spikes=True, groups=[{"match": "body/*", "frozen": True}])
    old = head_only.step(PARAMS, PARAMS, head_only.states())[1]
    kept, new = (opt.adopt(PARAMS, old) for opt in (head_only, tuner(0.1, skip_spikes=True)))
    assert [x["_nfopt"]["recent_norms"].max() for x in (kept, new)] == [4, 0]
