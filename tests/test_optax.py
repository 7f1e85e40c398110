"""optax's optimizers as groups, and nfopt's where optax's are expected."""

import json

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import nfopt
from tests.support.lazy_rules import assert_close, normal


def tree(seed):
    return {"a": {"w": normal((4, 3), seed), "b": normal(3, seed + 100)}, "c": normal((3, 2), seed)}


PARAMS, GRADS = tree(0), [tree(seed) for seed in range(1, 5)]


def with_optax(tx, params=PARAMS, grads=GRADS):
    @jax.jit
    def step(params, grad, state):
        updates, state = tx.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for grad in grads:
        params, state = step(params, grad, state)
    return params


def with_nfopt(opt, params=PARAMS, grads=GRADS, **keywords):
    states = opt.states()
    for grad in grads:
        params, states = opt.step(params, grad, states, **keywords)
    return params, states


def build(**config):
    return nfopt.from_config(PARAMS, config)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lion", {"b1": 0.8}),
        ("adamw", {"weight_decay": 0.1, "nesterov": True}),
        ("adafactor", {"min_dim_size_to_factor": 2}),
        ("lamb", {}),
        ("adagrad", {}),
        ("sm3", {}),
        ("noisy_sgd", {"key": 3}),
        ("contrib.prodigy", {"betas": [0.8, 0.9], "estim_lr0": 0.1}),
        ("contrib.schedule_free_adamw", {}),
        ("contrib.dog", {"init_step": ["distance", 0.1]}),
    ],
)
def test_gives_optaxs_own_results(name, settings):
    config = {"opt": f"optax.{name}", "lr": 0.1, **settings}
    opt = build(**config)
    got, states = with_nfopt(opt)
    factory = getattr(optax.contrib if "." in name else optax, name.split(".")[-1])
    assert_close(got, with_optax(factory(learning_rate=0.1, **settings)))
    assert not np.allclose(got["c"], PARAMS["c"])
    paths = [path for path, _ in jax.tree.leaves_with_path(states)]
    assert all(isinstance(key, jax.tree_util.DictKey) for path in paths for key in path)
    assert json.loads(json.dumps(opt.to_config())) == config


@pytest.mark.parametrize(
    "group",
    [
        {"opt": optax.lamb, "lr": 0.1},
        {"opt": optax.lamb(0.1)},
        {"opt": "OPTAX.Lamb", "lr": 0.1},
        {"opt": lambda lr: optax.lamb(lr), "lr": 0.1},
    ],
    ids=["factory", "ready", "name", "own factory"],
)
def test_beside_a_native_group(group):
    got, _ = with_nfopt(build(opt="SGD", lr=0.5, groups=[{"match": "a/*", **group}]))
    labels = {"a": "lamb", "c": "sgd"}
    tx = optax.partition({"lamb": optax.lamb(0.1), "sgd": optax.sgd(0.5)}, labels)
    assert_close(got, with_optax(tx))


def test_it_sees_its_groups_parameters_together_and_nested():
    tx = optax.chain(
        optax.clip_by_global_norm(1), optax.masked(optax.scale(-2), {"a": {"w": True, "b": False}})
    )
    got, _ = with_nfopt(build(groups=[{"match": "c", "frozen": True}], opt=tx))
    part = [{"a": x["a"]} for x in (PARAMS, *GRADS)]
    assert_close(got, {"c": PARAMS["c"], **with_optax(tx, part[0], part[1:])})


def test_a_bare_array():
    params, grads = PARAMS["c"], [grad["c"] for grad in GRADS]
    got, states = with_nfopt(nfopt.from_config(params, {"opt": optax.adam(0.1)}), params, grads)
    assert_close(got, with_optax(optax.adam(0.1), params, grads))
    assert states["optax.0.mu"].shape == params.shape


def test_schedules_follow_itr_and_overrides_and_lr_scales_work():
    lr = {
        "schedule": "optax.piecewise_constant_schedule",
        "init_value": 1,
        "boundaries_and_scales": {"5": 0.25},
    }
    opt = build(opt="optax.sgd", lr=lr, momentum=0.0, lr_scales={"c": 0.5})
    opt = build(**json.loads(json.dumps(opt.to_config())))
    for keywords, rate in [({"itr": 9}, 0.25), ({"overrides": {"lr": 2, "momentum": 0.5}}, 2)]:
        got, _ = with_nfopt(opt, grads=GRADS[:1], **keywords)
        assert_close(got["c"], PARAMS["c"] - 0.5 * rate * GRADS[0]["c"])


def test_wrappers_and_none_gradients():
    opt = build(opt="optax.adam", lr=0.1, clip_norm=1, skip_nonfinite=True)
    bad = jax.tree.map(lambda x: x * np.nan, GRADS[0])
    got, states = with_nfopt(opt, grads=[*GRADS, bad])
    assert_close(got, with_optax(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))))
    with pytest.raises(nfopt.NfoptError, match=r"gradient at 'c' is None.*Pass zeros"):
        opt.step(got, GRADS[0] | {"c": None}, states)


def test_adopt_keeps_a_groups_state_beside_a_newcomer():
    params, states = with_nfopt(build(opt="optax.adam", lr=0.1))
    kept = build(opt="optax.adam", lr=0.2, ema=0.9).adopt(params, states)
    assert_close(kept["c"], states["c"] | {"ema": params["c"]})
    grown = params | {"head": normal(2)}
    opt = nfopt.from_config(grown, {"opt": "optax.adam", "lr": 0.1})
    assert_close(opt.adopt(grown, states), states | {"head": opt.states()["head"]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"opt": "optax.lbfgs"}, r"optax\.lbfgs.*line search"),
        ({"opt": optax.polyak_sgd()}, "needs the loss"),
        ({"opt": "optax.polyak_sgd"}, r"optax\.polyak_sgd.*needs the loss"),
        ({"opt": "optax.adam", "lr": 1, "b2": 1}, r"b2 must be .* \[0, 1\)"),
        ({"opt": "optax.adamw", "lr": 1, "mask": "*/w"}, "Use groups"),
        ({"opt": "optax.rprop", "lr": nfopt.CosineDecay(0, 1, 9)}, "does not read lr"),
        (
            {
                "opt": optax.contrib.dpsgd(0.1, 1, 0, key=0),
                "groups": [{"match": ["*/b", "c"], "frozen": True}],
            },
            "one per example",
        ),
        ({"opt": "optax.lionn", "lr": 1}, r"Did you mean 'optax\.lion'"),
        ({"opt": "optax.apply_updates"}, "Unknown optax optimizer"),
        ({"opt": "optax.lion", "learning_rate": 1}, "Did you mean 'lr'"),
        ({"opt": "optax.lion"}, "needs a value for lr"),
        ({"opt": "optax.lion", "lr": -1}, r"lr must be .* \[0, inf\)"),
        ({"opt": "optax.lion", "lr": 1, "sketch": 0.5}, "row by row"),
        ({"opt": "SGD", "lr": {"schedule": "optax.inject_hyperparams"}}, "Unknown optax schedule"),
        ({"opt": "SGD", "lr": {"schedule": "optax.linear_schedule"}}, "init_value"),
        ({"opt": "SGD", "lr": {"schedule": "optax.constant_schedule", "valu": 1}}, "mean 'value'"),
    ],
)
def test_errors(config, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        build(**config)


def test_an_override_that_the_factory_cannot_take():
    opt = build(opt="optax.adafactor", lr=0.1)
    with pytest.raises(nfopt.NfoptError, match=r"optax\.adafactor needs a Python value"):
        with_nfopt(opt, overrides={"min_dim_size_to_factor": 2})


def test_overrides_that_would_do_nothing_are_refused():
    with pytest.raises(nfopt.NfoptError, match="does not read lr"):
        with_nfopt(build(opt=optax.inject_hyperparams(optax.sgd), lr=0.1), overrides={"lr": 0})
    opt = build(opt="SGD", lr=1, groups=[{"name": "ready", "match": "c", "opt": optax.sgd(1)}])
    with pytest.raises(nfopt.NfoptError, match="cannot reach group 'ready'"):
        with_nfopt(opt, overrides={"lr_scale": 0})


def test_adopt_does_not_mix_up_optimizers_whose_states_look_alike():
    params, states = with_nfopt(build(opt="optax.adam", lr=0.1))
    assert build(opt="optax.adamax", lr=0.1).adopt(params, states)["c"]["step"] == 0


def test_a_typed_key_as_a_setting():
    got, _ = with_nfopt(build(opt="optax.noisy_sgd", lr=0.1, key=jax.random.key(3)))
    assert_close(got, with_optax(optax.noisy_sgd(0.1, key=3)))


CONFIG = {"opt": "Adam", "lr": 0.1, "groups": [{"match": "*bias*", "frozen": True}], "ema": 0.5}
X = normal((5, 3))


def directly(params, loss):
    """The leaves after two plain steps."""
    opt = nfopt.from_config(params, CONFIG)
    states = opt.states()
    for _ in range(2):
        params, states = opt.step(params, jax.grad(loss)(params), states)
    return jax.tree.leaves(params)


def test_to_optax_with_flaxs_train_state():
    model = flax.linen.Dense(2)
    params = model.init(jax.random.key(0), X)

    def loss(params):
        return jnp.mean(model.apply(params, X) ** 2)

    tx = nfopt.to_optax(nfopt.from_config(params, CONFIG))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    for _ in range(2):
        state = state.apply_gradients(grads=jax.grad(loss)(state.params))
    assert_close(jax.tree.leaves(state.params), directly(params, loss))


def test_to_optax_with_nnx():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    graph, params = nnx.split(model, nnx.Param)
    expected = directly(params, lambda params: jnp.mean(nnx.merge(graph, params)(X) ** 2))
    optimizer = nnx.Optimizer(
        model, nfopt.to_optax(nfopt.from_config(params, CONFIG)), wrt=nnx.Param
    )
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model))
    assert_close(jax.tree.leaves(nnx.state(model, nnx.Param)), expected)


def test_to_optax_with_equinox():
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)

    def loss(model):
        return jnp.mean(jax.vmap(model)(X) ** 2)

    tx = nfopt.to_optax(nfopt.from_config(params, CONFIG))
    state = tx.init(params)
    for _ in range(2):
        updates, state = tx.update(eqx.filter_grad(loss)(model), state, model)
        model = eqx.apply_updates(model, updates)
    expected = directly(params, lambda params: loss(eqx.combine(params, static)))
    assert_close(jax.tree.leaves(eqx.filter(model, eqx.is_array)), expected)


class Mixed(eqx.Module):
    w: jax.Array
    bias: jax.Array
    count: jax.Array
    mask: jax.Array
    ids: np.ndarray
    key: jax.Array | None
    rate: float | None


def mixed(**fields):
    arrays = (jnp.ones(2), jnp.ones(2), jnp.arange(2), jnp.array([True, False]))
    return Mixed(*arrays, **{"ids": np.array([2**40 + 1]), "key": None, "rate": None} | fields)


def squares(model):
    return jnp.sum(model.w**2 + model.bias**2)


@pytest.mark.parametrize("compile", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_to_optax_with_equinox_leaves_what_is_not_trained_as_it_is(compile):
    model = mixed(key=jax.random.key(7), rate=0.5, ids=jax.random.PRNGKey(7))
    tx = nfopt.to_optax(nfopt.from_config(eqx.filter(model, eqx.is_array), CONFIG))
    state = tx.init(eqx.filter(model, eqx.is_array))
    updates, _ = compile(tx.update)(eqx.filter_grad(squares)(model), state, model)
    new = eqx.apply_updates(model, updates)
    assert_close(new.w, np.full(2, 0.9))
    assert eqx.tree_equal(eqx.tree_at(lambda m: m.w, new, model.w), model, typematch=True)
    floats = optax.apply_updates(eqx.filter(model, eqx.is_inexact_array), updates)
    assert eqx.tree_equal(floats, eqx.filter(new, eqx.is_inexact_array))


def test_to_optax_gives_updates_that_optax_can_add_to_any_number():
    model = mixed(rate=0.5, ids=np.array([3], np.int32))
    tx = nfopt.to_optax(nfopt.from_config(eqx.filter(model, eqx.is_array), CONFIG))
    grads = eqx.tree_at(
        lambda m: m.rate, eqx.filter_grad(squares)(model), 1.0, is_leaf=lambda x: x is None
    )
    updates, _ = tx.update(grads, tx.init(model), model)
    new = optax.apply_updates(model, updates)
    expected = eqx.tree_at(lambda m: m.w, model, np.full(2, 0.9, np.float32))
    assert_close(jax.tree.leaves(new), jax.tree.leaves(expected))
    assert (new.count.dtype, new.mask.dtype) == (np.int32, bool)


def test_to_optax_does_not_narrow_numpys_integers():
    model = mixed()
    tx = nfopt.to_optax(nfopt.from_config(model, CONFIG))
    updates, _ = tx.update(eqx.filter_grad(squares)(model), tx.init(model), model)
    assert eqx.apply_updates(model, updates).ids.tolist() == [2**40 + 1]


def test_to_optax_in_a_chain_passes_keywords_on_and_needs_the_params():
    tx = optax.chain(optax.scale(2), nfopt.to_optax(nfopt.SGD(PARAMS, 1)))
    updates, _ = tx.update(GRADS[0], tx.init(PARAMS), PARAMS, overrides={"lr": 0.5}, value=0.0)
    assert_close(updates, jax.tree.map(np.negative, GRADS[0]))
    with pytest.raises(ValueError, match="needs the params"):
        tx.update(GRADS[0], tx.init(PARAMS))


def test_states_fit_however_the_groups_are_named_or_ordered():
    params = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}
    groups = [{"match": path, "opt": "optax.adam", "lr": 0.1} for path in params]
    first, second = (nfopt.Hybrid(params, groups=own) for own in (groups, groups[::-1]))
    _, states = first.step(params, {"a": params["a"], "b": None}, first.states())
    jax.tree.map(np.testing.assert_array_equal, second.adopt(params, states), states)
