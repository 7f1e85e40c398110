"""A run goes on in nfopt from the state that optax or PyTorch left."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import nfopt
from tests.support import recordings
from tests.support.train_models import assert_close, assert_same

RNG = np.random.default_rng(0)
PARAMS, *GRADS = (
    {name: {"w": np.float32(RNG.normal(size=(2, 3)))} for name in ("body", "head")}
    for _ in range(7)
)
RATE = optax.linear_schedule(0.1, 0.01, 8)
LABELS = {"body": "body", "head": "head"}
IS_HEAD = {"body": False, "head": True}
ADAM = {"opt": "Adam", "lr": 0.1}
CASES = {
    "sgd": (optax.sgd(RATE), {"opt": "SGD", "lr": RATE}),
    "momentum": (optax.sgd(0.1, 0.9, True), {"opt": "SGD", "momentum": 0.9, "nesterov": True}),
    "adamax": (optax.adamax(0.1), {"opt": "Adamax"}),
    "lion": (optax.lion(0.1), {"opt": "Lion"}),
    "lamb": (optax.lamb(0.1), {"opt": "LAMB"}),
    "chain": (
        optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(RATE, weight_decay=0.1, mask=IS_HEAD)
        ),
        {"opt": "AdamW", "lr": RATE, "weight_decay": 0.1, "clip_norm": 1}
        | {"groups": [{"match": "body/*", "weight_decay": None}]},
    ),
    "masked": (
        optax.chain(optax.masked(optax.scale_by_adam(), IS_HEAD), optax.scale(-0.1)),
        ADAM | {"groups": [{"match": "body/*", "opt": "SGD", "lr": 0.1}]},
    ),
    "partition": (
        optax.partition({"body": optax.sgd(0.1, 0.9), "head": optax.adam(0.1)}, LABELS),
        ADAM | {"groups": [{"match": "body/*", "opt": "SGD", "lr": 0.1, "momentum": 0.9}]},
    ),
    "inject": (optax.inject_hyperparams(optax.adam)(RATE), {"opt": "Adam", "lr": RATE}),
}


def optax_run(tx, steps=3):
    """The params and the state after that many steps, and the params after all."""

    def update(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return ((optax.apply_updates(carry[0], updates), state),) * 2

    grads = jax.tree.map(lambda *xs: np.stack(xs), *GRADS)
    last, each = jax.jit(lambda: jax.lax.scan(update, (PARAMS, tx.init(PARAMS)), grads))()
    return *jax.tree.map(lambda x: np.asarray(x)[steps - 1], each), last[0]


def finished(opt, params, states, grads=GRADS[3:]):
    for one in grads:
        params, states = opt.step(params, one, states)
    return params


@pytest.mark.parametrize("name", CASES)
def test_the_next_steps_equal_optaxs(name):
    tx, config = CASES[name]
    params, state, expected = optax_run(tx)
    opt = nfopt.from_config(params, {"lr": 0.1, **config})
    states = opt.adopt(params, state)
    assert_close(finished(opt, params, states), expected)
    assert_same(opt.adopt(params, serialization.to_state_dict(state)), states)


@pytest.mark.parametrize("name", ["momentum", "partition"])
def test_a_state_from_pmap_keeps_its_axis(name):
    tx, config = CASES[name]
    params, state, _ = optax_run(tx)
    opt = nfopt.from_config(params, {"lr": 0.1, **config})
    got = opt.adopt(*nfopt.broadcast((params, state)))
    assert_same(got, nfopt.broadcast(opt.adopt(params, state)))


def linen():
    model = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    params = jax.eval_shape(model.init, jax.random.key(0), np.ones(2))
    return params, jax.eval_shape(optax.adam(0.1).init, params)


def with_nnx():
    model = nnx.Linear(2, 2, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    return nnx.state(model, nnx.Param), nnx.Optimizer(
        model, optax.adam(0.1), wrt=nnx.Param
    ).opt_state


def equinox():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 2, 1, key=jax.random.key(0))
    params = eqx.filter(model, lambda x: hasattr(x, "shape"))
    return params, jax.eval_shape(optax.adam(0.1).init, params)


@pytest.mark.parametrize("make", [linen, with_nnx, equinox])
def test_every_frameworks_moments_find_their_parameters(make):
    params, state = jax.tree.map(lambda x: np.full(x.shape, 7, x.dtype), make())
    state = optax.tree.set(state, mu=jax.tree.map(lambda x: x + 2, optax.tree.get(state, "mu")))
    states = nfopt.Adam(params, 0.1).adopt(params, state)
    assert {float(x) for leaf in jax.tree.leaves(states) for x in np.ravel(leaf)} == {7, 9}


@pytest.mark.parametrize(
    ("tx", "config", "message"),
    [
        (optax.chain(optax.adam(0.1), optax.ema(0.9)), {}, "Nothing here takes 'EmaState.ema'"),
        (optax.MultiSteps(optax.adam(0.1), 2), {}, "MultiStepsState.acc_grads"),
    ],
)
def test_what_no_parameter_lacks_is_named(tx, config, message):
    with pytest.warns(UserWarning, match=message) as caught:
        nfopt.from_config(PARAMS, ADAM | config).adopt(PARAMS, tx.init(PARAMS))
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.parametrize(
    ("tx", "config", "message"),
    [
        (optax.adabelief(0.1), {}, "ScaleByBeliefState.mu"),
        (optax.lion(0.1), {}, "fit ScaleByLionState at 'body/w', 'head/w'"),
        (optax.adam(0.1), {"opt": "optax.adam"}, "fit ScaleByAdamState"),
        (optax.sgd(0.1, 0.9), {"opt": "Muon"}, "fit TraceState"),
        (optax.sgd(0.1), {"opt": "SGD", "lr": RATE}, "no count for the schedules"),
        (optax.inject_hyperparams(optax.adam)(0.025), {}, "learning_rate is 0.025"),
        (optax.inject_hyperparams(optax.adam)(0.1, b2=0.9999), {}, "b2 is 0.9999.*Set beta2"),
        (optax.lars(0.1), {"opt": "SGD", "momentum": 0.9}, "a TraceState after the rate"),
    ],
)
def test_what_would_not_carry_over_is_refused(tx, config, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        nfopt.from_config(PARAMS, ADAM | config).adopt(PARAMS, tx.init(PARAMS))


def test_what_is_reset_or_frozen_is_not_missed():
    params, state, _ = optax_run(optax.adam(0.1))
    params |= {"head": {"w": np.ones(5, np.float32)}}
    with pytest.raises(nfopt.NfoptError, match=r"at 'head/w':.*reset"):
        nfopt.Adam(params, 0.1).adopt(params, state)
    opt = nfopt.Adam(params, 0.1, groups=[{"match": "body/*", "frozen": True}])
    assert_same(opt.adopt(params, state, reset="head/*", count=0), opt.states())


TORCH = recordings.load("torch_states.json")


def transposed(tree):
    return jax.tree.map(np.transpose, recordings.arrays(tree, "float32"))


@pytest.mark.parametrize("case", TORCH["cases"], ids=lambda case: case["config"]["opt"])
def test_the_next_steps_equal_pytorchs(case):
    params, states = transposed(case["params"]), transposed(case["states"])
    opt = nfopt.from_config(params, case["config"])
    grads = [recordings.arrays(x, "float32") for x in TORCH["grads"]]
    got = finished(opt, params, opt.adopt(params, states), grads)
    assert_close(got, recordings.arrays(case["final"], "float32"))


def adams(*shape):
    return {"step": 5, "exp_avg": np.ones(shape), "exp_avg_sq": np.ones(shape)}


@pytest.mark.parametrize(
    ("state", "lost"),
    [
        ({"w": adams(2, 3)}, "w"),
        ({"fc": {"weight": adams(3, 2)}}, "fc/weight"),
        ({"w": {"momentum_buffer": np.ones((3, 2))}}, "w"),
    ],
)
def test_a_pytorch_state_that_does_not_fit_is_named(state, lost):
    params = {"w": jnp.ones((3, 2)), "norm": jnp.ones((1, 1, 2)), "head": jnp.ones(3)}
    opt, rest = nfopt.Adam(params, 0.1), {"norm": adams(2), "head": adams(9)}
    with pytest.raises(nfopt.NfoptError, match=f"fit those at '{lost}': .*transpose"):
        opt.adopt(params, state | rest)
    states = opt.adopt(params, rest)
    assert [states[name]["step"] for name in params] == [0, 5, 0]


def test_pytorchs_state_dict_is_refused():
    with pytest.raises(nfopt.NfoptError, match="state_dict, which numbers the parameters"):
        nfopt.Adam(PARAMS, 0.1).adopt(PARAMS, {"state": {0: adams(2, 3)}, "param_groups": []})
