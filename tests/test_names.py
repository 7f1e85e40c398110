"""A user's rule, field or metric shadows a built-in one of that name."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt.plan import build
from nfopt.rules.registry import RULES

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2)}
GRADS = {"a": jnp.full(2, 3.0), "b": jnp.full(2, 3.0)}


def moved(opt, **keywords):
    params, _ = opt.step(PARAMS, GRADS, opt.states(), **keywords)
    return {path: pytest.approx(float(1 - x[0]), rel=1e-5) for path, x in params.items()}


def test_eps_root_is_optaxs():
    tx = optax.adam(1.0, eps_root=7.0)
    expected = -float(tx.update(GRADS, tx.init(PARAMS))[0]["a"][0])
    assert moved(nfopt.Adam(PARAMS, 1.0, eps_root=7))["a"] == expected == pytest.approx(0.75, 1e-4)
    assert moved(nfopt.Adam(PARAMS, 1.0), overrides={"eps_root": 7})["a"] == 0.75
    assert moved(nfopt.Adam(PARAMS, 1.0, beta2=None, eps_root=7))["a"] == 0.75


def test_a_group_may_have_a_hyperparameters_name():
    opt = nfopt.Adam(PARAMS, 1.0, groups=[{"name": "eps_root", "match": "a"}])
    assert moved(opt, overrides={"eps_root": {"lr": 0.5}}) == {"a": 0.5, "b": 1}
    assert moved(opt, overrides={"eps_root": 7}) == {"a": 0.75, "b": 0.75}


def test_an_override_goes_to_every_rule_that_has_the_field():
    groups = [{"match": "a", "opt": "optax.adam", "lr": 1.0}]
    found = moved(nfopt.Adam(PARAMS, 1.0, groups=groups), overrides={"eps_root": 7.0})
    assert found == {"a": 0.75, "b": 0.75}


def test_a_subclass_in_the_style_of_nfnets_keeps_its_hyperparameter():
    class Own(nfopt.Adam):
        defaults = nfopt.Adam.defaults | {"eps_root": 0.0}

        def update_param(self, param, grad, state, opt_params):
            param, state = super().update_param(param, grad, state, opt_params)
            return param - opt_params["eps_root"], state

    class Other(nfopt.Adam):
        def update_param(self, param, grad, state, opt_params):
            assert "eps_root" not in opt_params
            return super().update_param(param, grad, state, opt_params)

    assert moved(Own(PARAMS, 1.0, eps_root=-7.0))["a"] == -6
    assert moved(nfopt.from_config(PARAMS, {"opt": Other, "lr": 1.0}))["a"] == 1
    with pytest.raises(nfopt.NfoptError, match="eps_root does not reach a subclass"):
        Other(PARAMS, 1.0, eps_root=7.0)


def test_a_registered_rule_replaces_a_built_in_one(own_registry):
    class fromage(nfopt.Rule):
        def update(self, param, grad, buffers, t):
            return param - grad, {}

    nfopt.register(fromage)
    assert "Fromage" not in RULES
    assert moved(nfopt.from_config(PARAMS, {"opt": "Fromage"}))["a"] == 3
    assert moved(nfopt.Fromage(PARAMS, 0.0))["a"] == 0


@pytest.mark.parametrize("key", ["ema", "max_ndim"])
def test_a_rules_field_wins_over_a_key_or_selector(key):
    def update(self, param, grad, buffers, t):
        return param - getattr(self, key), {}

    rule = dataclasses.make_dataclass(
        "Own", [(key, float)], bases=(nfopt.Rule,), namespace={"update": update}, frozen=True
    )
    config = {"opt": rule, key: 0.5, "groups": [{"match": "a", key: 0.25}]}
    assert moved(nfopt.from_config(PARAMS, config)) == {"a": 0.25, "b": 0.5}
    assert build.our_keys([key], RULES["SGD"]) == [key]


def test_a_metric_keeps_its_name():
    def loss(params, rng, batch):
        return params["a"].sum(), {"skipped_steps": 7}

    step = nfopt.make_train_step(loss, nfopt.SkipNonFinite(nfopt.SGD(PARAMS, 1.0)))
    _, metrics = step(step.init(jnp.zeros(2, jnp.uint32), PARAMS), np.ones(1))
    assert metrics["skipped_steps"] == 7
