"""`step.adopt` carries a whole state over, from and to every way of running."""

import functools

import jax
import numpy as np
import pytest

import nfopt
from tests.support.train_models import (
    RNG,
    assert_close,
    assert_same,
    host,
    make_batch,
    mesh_of,
    noisy,
    start,
    variables,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
MODES = {
    "jit": dict,
    "pmap": lambda: {"devices": 4},  # as many as the model's width
    "zero": lambda: {"mesh": mesh_of("Explicit", data=2), "shard_states": True},
    "fsdp, offload": lambda: {"mesh": mesh_of(data=4), "fsdp": True, "offload": True},
    "offload": lambda: {"offload": True},
}
ALL = {"opt": "Adam", "lr": nfopt.CosineDecay(0, 0.1, 2), "ema": 0.5}
HEAD_ONLY = ALL | {"groups": [{"match": "body/*", "frozen": True}]}


def optimizer(config):
    return nfopt.from_config(variables(noisy)[0], config)


@functools.cache
def first_stage(mode):
    step, state = start(noisy, optimizer(HEAD_ONLY), loss_scale=8, **MODES[mode]())
    for seed in range(2):
        state, _ = step(state, make_batch(seed))
    return state, on_host(step, state)


def on_host(step, state):
    state = step.gather(state)
    return host(state._replace(rng=jax.random.key_data(state.rng)))


@pytest.mark.parametrize(("first", "then"), [(a, b) for a in MODES for b in MODES])
@pytest.mark.sampled(7)
def test_unfreezing_keeps_all_else(first, then):
    old, before = first_stage(first)
    step = nfopt.make_train_step(noisy, optimizer(ALL), loss_scale=True, **MODES[then]())
    head = {"w": np.ones((4, 1), np.float32), "b": np.ones(1, np.float32)}
    head = jax.device_put(head)  # without any device axis
    state = step.adopt(old._replace(params=old.params | {"head": head}), reset="head/*", count=0)

    params = before.params | {"head": host(head)}
    fresh = host(optimizer(ALL).adopt(params, {"_nfopt": {"count": np.int32(0)}}))
    expected = before._replace(
        params=params, opt_states=fresh | {"norm": before.opt_states["norm"]}
    )
    assert_same(on_host(step, state), expected)
    if "mesh" in MODES[then]() or then == "pmap":
        places = jax.tree.map(lambda x: x.sharding, (state, step.init(RNG, *variables(noisy))))
        assert places[0] == places[1]
    state, metrics = step(state, make_batch(2))
    assert (metrics["lr/default"], metrics["loss_scale"]) == (pytest.approx(0.1), 8)
    assert (on_host(step, state).params["body"]["w"] != params["body"]["w"]).all()
    assert not any(x.is_deleted() for x in jax.tree.leaves((old, head)))


def test_the_average_of_the_model_state_comes_goes_and_is_reset():
    old, before = first_stage("jit")
    step, plain = (nfopt.make_train_step(noisy, optimizer(ALL | {"ema": x})) for x in (0.5, None))
    with pytest.raises(nfopt.NfoptError, match="has ended"):
        plain.adopt(old)
    without = plain.adopt(old, count=2)
    assert (without.ema_model_state, without.loss_scale) == (None, None)
    assert_close(step.adopt(without, count=0).ema_model_state, before.model_state)
    mean = "norm/~/mean_ema"
    averaged = step.adopt(old, reset=f"{mean}/*", count=0).ema_model_state
    assert_close(averaged, before.ema_model_state | {mean: before.model_state[mean]})


def test_what_is_no_live_state_is_named():
    step = nfopt.make_train_step(noisy, optimizer(ALL))
    state = step.adopt(first_stage("jit")[0], count=0)
    with pytest.raises(nfopt.NfoptError, match="takes a TrainState, got a Packed"):
        step.adopt(state.opt_states)
    state.step.delete()
    with pytest.raises(nfopt.NfoptError, match="was donated"):
        step.adopt(state)


def test_count_does_not_restart_the_warm_up_of_the_model_states_average():
    def loss(params, state, rng, batch):
        return -params["w"], {"seen": state["seen"] + 1}

    params = {"w": np.float32(0)}
    step = nfopt.make_train_step(loss, nfopt.EMA(nfopt.SGD(params, 1.0), 0.99, warmup=True))
    state = step.init(RNG, params, {"seen": np.float32(0)})
    for itr in range(21):
        state, _ = step(step.adopt(state, count=0) if itr == 20 else state, np.ones(1))
    averages = step.eval_variables(state)
    assert averages[0]["w"] == pytest.approx(averages[1]["seen"])


def test_a_checkpoint_or_a_fetched_state_is_adopted_and_a_sweep_is_refused(tmp_path):
    old, before = first_stage("pmap")
    step = nfopt.make_train_step(noisy, optimizer(HEAD_ONLY), loss_scale=True)
    nfopt.Checkpoints(tmp_path, optimizer(HEAD_ONLY)).save(old)
    fetched = host(old._replace(rng=None))._replace(rng=old.rng)
    with_head = fetched._replace(params=fetched.params | {"head": before.params["head"]})
    for state in (nfopt.Checkpoints(tmp_path).restore(), with_head):
        assert_same(on_host(step, step.adopt(state, count=2)), before)
    fetched.params["body"]["w"][1] += 1
    with pytest.raises(nfopt.NfoptError, match="holds 4 runs that differ"):
        step.adopt(fetched)
