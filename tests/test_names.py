"""A name that nfopt has added since 0.1 leaves a user's own alone."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt import names
from nfopt.plan import build
from nfopt.rules.registry import RULES

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2)}
GRADS = {"a": jnp.full(2, 3.0), "b": jnp.full(2, 3.0)}


def moved(opt, **keywords):
    params, _ = opt.step(PARAMS, GRADS, opt.states(), **keywords)
    return {path: pytest.approx(float(1 - x[0]), rel=1e-5) for path, x in params.items()}


@pytest.fixture
def as_new(monkeypatch):
    """Makes a name of 0.1 count as added since."""

    def forget(scope, name):
        monkeypatch.setitem(names._FIRST, scope, names._FIRST[scope].replace(name, "", 1))

    return forget


def test_eps_root_is_optaxs():
    tx = optax.adam(1.0, eps_root=7.0)
    expected = -float(tx.update(GRADS, tx.init(PARAMS))[0]["a"][0])
    assert moved(nfopt.Adam(PARAMS, 1.0, eps_root=7))["a"] == expected == pytest.approx(0.75, 1e-4)
    assert moved(nfopt.Adam(PARAMS, 1.0), overrides={"eps_root": 7})["a"] == 0.75
    assert moved(nfopt.Adam(PARAMS, 1.0, beta2=None, eps_root=7))["a"] == 0.75


def test_it_shows_nowhere_until_it_is_given():
    opt = nfopt.Adam(PARAMS, 1.0)
    shown = (opt.describe(), opt.to_config(), opt.get_opt_params("a", 0), opt._hyperparameters)
    assert not any("eps_root" in x for x in (*shown, nfopt.Adam.defaults))
    assert nfopt.SAM(nfopt.Adam(PARAMS, 1.0)).to_config()["sam"].keys() == {"rho", "adaptive"}
    assert opt.eps_root == opt.get_hyper("a", "eps_root") == 0
    opt.eps_root = 7
    shown = (opt.describe(), opt.to_config(), opt.get_opt_params("a", 0), opt._hyperparameters)
    assert all("eps_root" in x for x in shown)


def test_a_group_keeps_its_name():
    opt = nfopt.Adam(PARAMS, 1.0, groups=[{"name": "eps_root", "match": "a"}])
    assert moved(opt, overrides={"eps_root": {"lr": 0.5}}) == {"a": 0.5, "b": 1}


def test_an_override_still_goes_only_to_the_rule_that_had_the_field():
    groups = [{"match": "a", "opt": "optax.adam", "lr": 1.0}]
    found = moved(nfopt.Adam(PARAMS, 1.0, groups=groups), overrides={"eps_root": 7.0})
    assert found == {"a": 0.75, "b": 1}


@pytest.mark.parametrize("early", [True, False])
def test_a_subclass_keeps_its_attribute(early):
    class Own(nfopt.Adam):
        def __init__(self, params):
            if early:
                self.eps_root = "mine"
            super().__init__(params, 1.0)
            if not early:
                self.eps_root = "mine"

    opt = Own(PARAMS)
    assert (opt.eps_root, moved(opt)["a"]) == ("mine", 1)


def test_a_wrappers_subclass_keeps_its_attribute():
    class Own(nfopt.SAM):
        def __init__(self, opt):
            super().__init__(opt, adaptive=True)
            self.eta = "mine"

    opt, plain = (cls(nfopt.SGD(PARAMS, 1.0)) for cls in (Own, nfopt.SAM))
    assert (opt.eta, opt.to_config()["sam"]) == ("mine", {"rho": 0.05, "adaptive": True})
    assert "eta" not in plain._hyperparameters
    with pytest.raises(nfopt.NfoptError, match="eta does nothing without adaptive"):
        plain.eta = 0.01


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


def test_a_registered_rule_replaces_only_a_new_one(as_new, own_registry):
    class fromage(nfopt.Rule):
        def update(self, param, grad, buffers, t):
            return param - grad, {}

    with pytest.raises(nfopt.NfoptError, match="is taken"):
        nfopt.register(fromage)
    as_new("rules", "Fromage")
    nfopt.register(fromage)
    assert "Fromage" not in RULES
    assert moved(nfopt.from_config(PARAMS, {"opt": "Fromage"}))["a"] == 3
    assert moved(nfopt.Fromage(PARAMS, 0.0))["a"] == 0


@pytest.mark.parametrize("key", ["ema", "max_ndim"])
def test_a_rules_field_wins_over_a_new_key_or_selector(key, as_new):
    def update(self, param, grad, buffers, t):
        return param - getattr(self, key), {}

    rule = dataclasses.make_dataclass(
        "Own", [(key, float)], bases=(nfopt.Rule,), namespace={"update": update}, frozen=True
    )
    config = {"opt": rule, key: 0.5, "groups": [{"match": "a", key: 0.25}]}
    with pytest.raises(nfopt.NfoptError, match=key):
        nfopt.from_config(PARAMS, config)
    as_new("keys", f" {key}")
    assert moved(nfopt.from_config(PARAMS, config)) == {"a": 0.25, "b": 0.5}
    assert build.our_keys([key], RULES["SGD"]) == [key]


def test_a_metric_keeps_its_name(as_new):
    def loss(params, rng, batch):
        return params["a"].sum(), {"skipped_steps": 7}

    as_new("metrics", "skipped_steps")
    step = nfopt.make_train_step(loss, nfopt.SkipNonFinite(nfopt.SGD(PARAMS, 1.0)))
    _, metrics = step(step.init(jnp.zeros(2, jnp.uint32), PARAMS), np.ones(1))
    assert metrics["skipped_steps"] == 7
