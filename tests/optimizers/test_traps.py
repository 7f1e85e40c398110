"""Inputs that could be ignored or misread without a word, and must not be."""

import copy
import dataclasses
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt.rules.registry import RULES

PARAMS = {"w": np.ones(2, np.float32)}
GRADS = {"w": np.float32([3, 4])}


def stepped(opt, steps=1, **keywords):
    params, states = PARAMS, opt.states()
    for _ in range(steps):
        params, states = opt.step(params, GRADS, states, **keywords)
    return params["w"]


class Halved(nfopt.Adam):
    def update_param(self, param, grad, state, opt_params):
        return super().update_param(param, grad / 2, state, opt_params)


def test_a_subclass_of_a_built_in_checks_its_keywords():
    with pytest.raises(ValueError, match="Did you mean 'weight_decay'"):
        Halved(PARAMS, lr=0.1, weight_decai=0.1)
    assert Halved(PARAMS, lr=0.1, betas=(0.8, 0.7)).get_hyper("w", "beta2") == 0.7


def test_a_subclass_of_a_built_in_may_pass_defaults_and_read_them_as_attributes():
    class Scaled(nfopt.SGD):
        def __init__(self, params, lr, factor):
            super().__init__(params, defaults={"lr": lr, "factor": factor})

        def create_buffers(self, name, param):
            return {"rate": jnp.asarray(self.get_opt_params(name, 0)["lr"])}

        def update_param(self, param, grad, state, opt_params):
            return param - self.factor * state["rate"] * grad, state

    in_group = nfopt.Hybrid([{"params": PARAMS, "opt": Scaled, "lr": 0.1, "factor": 2}])
    for opt in (Scaled(PARAMS, 0.1, 2), in_group):
        np.testing.assert_allclose(stepped(opt), [0.4, 0.2], rtol=1e-6)


def test_a_subclass_that_only_changes_defaults_keeps_them_in_a_group():
    class Heavy(nfopt.SGD):
        defaults: ClassVar = {**nfopt.SGD.defaults, "momentum": 0.5}

    opt = nfopt.Hybrid([{"params": PARAMS, "opt": Heavy, "lr": 0.1}])
    np.testing.assert_allclose(stepped(opt, steps=2), 1 - 0.25 * GRADS["w"], atol=1e-6)


def test_an_overridden_step_is_never_bypassed():
    class Signed(nfopt.SGD):
        def step(self, params, grads, *args, **kwargs):
            return super().step(params, jax.tree.map(jnp.sign, grads), *args, **kwargs)

    with pytest.raises(ValueError, match=r"overrides step.*wrapped"):
        nfopt.SkipNonFinite(Signed(PARAMS, 0.1))
    with pytest.raises(ValueError, match=r"overrides step.*group"):
        nfopt.Hybrid([{"params": PARAMS, "opt": Signed, "lr": 0.1}])
    np.testing.assert_allclose(trained(Signed(PARAMS, 0.1), [100])[0].params["w"], 0.9)


def test_nfnets_states_are_adopted_under_a_new_head():
    old = {"w": {"step": np.full(4, 7, np.float32), "momentum": GRADS["w"]}}
    params = PARAMS | {"head": np.ones(3, np.float32)}
    states = nfopt.SGD(params, 0.1, momentum=0.9).adopt(params, old)
    assert [states["w"]["step"], states["head"]["step"], states["_nfopt"]["count"]] == [7, 0, 7]
    np.testing.assert_array_equal(states["w"]["momentum"], GRADS["w"])


def test_a_copy_has_its_own_hyperparameters():
    opt = nfopt.SGD(PARAMS, 0.1)
    twin = copy.copy(opt)
    twin.lr = 0.5
    assert (opt.lr, twin.lr) == (0.1, 0.5)


def test_a_rule_can_have_a_choice_named_none(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Normed(nfopt.Rule):
        norm: Literal["none", "l2"] = "l2"

        def update(self, param, grad, buffers, t):
            return param - (grad if self.norm == "none" else grad / jnp.linalg.norm(grad)), {}

    monkeypatch.setitem(RULES, "Normed", Normed)
    opt = nfopt.from_config(PARAMS, {"opt": "Normed", "norm": "none"})
    np.testing.assert_array_equal(stepped(opt), [-2, -3])


def test_pmean_of_a_sparse_gradient_under_vmap():
    grads = nfopt.SparseGrad(jnp.array([[1], [2]]), jnp.array([[[2.0]], [[4.0]]]))
    mean = jax.vmap(lambda grad: nfopt.pmean(grad, "i").to_dense(3), axis_name="i")(grads)
    np.testing.assert_array_equal(mean[..., 0], [[0, 1, 2]] * 2)


def sam(params=PARAMS):
    return nfopt.SAM(nfopt.SGD(params, 0.1))


@pytest.mark.parametrize("wrapper", [nfopt.ClipGlobalNorm, nfopt.Accumulate])
def test_a_wrapper_inside_sam_acts_on_the_second_gradient_and_outside_is_refused(wrapper):
    inside = nfopt.SAM(wrapper(nfopt.SGD(PARAMS, 0.1), 2))
    after = stepped(inside, grad_fn=lambda params: {"w": 100 * GRADS["w"]})
    assert np.linalg.norm(after - PARAMS["w"]) <= 0.2 + 1e-6
    with pytest.raises(nfopt.NfoptError, match=rf"Write SAM\({wrapper.__name__}\("):
        wrapper(sam(), 2)


def test_skipping_outside_sam_sees_the_second_gradient():
    result = stepped(nfopt.SkipNonFinite(sam()), grad_fn=lambda _: {"w": GRADS["w"] * np.nan})
    np.testing.assert_array_equal(result, PARAMS["w"])


def trained(opt, slopes, **options):
    """The state and last metrics after steps whose gradients are the `slopes`."""
    step = nfopt.make_train_step(lambda p, rng, x: jnp.sum(p["w"] * x[0]), opt, **options)
    state = step.init(jax.random.key(0), PARAMS)
    for slope in slopes:
        state, metrics = step(state, np.float32([slope]))
    return state, metrics


def test_the_train_step_applies_sam_first():
    state, _ = trained(nfopt.SAM(nfopt.Accumulate(nfopt.SGD(PARAMS, 0.1), 2)), [100, 1])
    np.testing.assert_allclose(state.params["w"], 1 - 0.1 * 50.5, rtol=1e-6)
    state, _ = trained(nfopt.SAM(nfopt.ClipGlobalNorm(nfopt.SGD(PARAMS, 0.1), 2**0.5)), [100])
    np.testing.assert_allclose(state.params["w"], 0.9, rtol=1e-6)


@pytest.mark.parametrize(("slope", "skipped"), [(np.nan, 1), (0, 0)])
def test_a_batch_whose_weight_is_nan_or_zero_makes_no_update(slope, skipped):
    opt = nfopt.SkipNonFinite(nfopt.SGD(PARAMS, 0.1, weight_decay=1))
    state, metrics = trained(opt, [slope], weight=jnp.sum)
    np.testing.assert_array_equal(state.params["w"], PARAMS["w"])
    assert (metrics["skipped_steps"], np.isnan(metrics["loss"])) == (skipped, bool(skipped))


@pytest.mark.parametrize("option", [{"axis_name": "i"}, {"on_dense": "dense"}], ids=str)
def test_a_train_step_option_that_would_do_nothing_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        trained(sam(), [], **option)


def test_the_train_step_names_a_leaf_that_it_cannot_carry():
    params = PARAMS | {"activation": jnp.tanh}
    step = nfopt.make_train_step(lambda p, rng, x: p["w"].sum(), sam(params))
    with pytest.raises(ValueError, match=r"'params/activation'.*partition"):
        step.init(jax.random.key(0), params)


def test_a_python_float_among_the_params_is_named():
    params = {"w": np.ones(2, np.float32), "b": 1.0, "size": 3}
    for given in (params, [{"params": params}]):
        with pytest.warns(UserWarning, match=r"not trained.*: 'b'\. To train one, pass jnp"):
            nfopt.SGD(given, 0.1)
    nfopt.SGD({"w": params["w"], "dropout": eqx.nn.Dropout(0.1)}, 0.1)  # Its rate is a setting.


@pytest.mark.parametrize("packed", [False, True])
def test_an_eager_step_under_a_transfer_guard(packed):
    params = [jnp.ones(3), jnp.ones(3)]
    config = {"opt": "Adam", "lr": 0.1, "state_dtype": "bfloat16", "sam": True, "accumulate": 1}
    opt = nfopt.from_config(params, config | {"lr_scales": {"0": 0.5}})
    states = opt.pack(opt.states()) if packed else opt.states()
    opt.lr = 0.25
    with jax.transfer_guard("disallow"):
        new, _ = opt.step(params, params, states, grad_fn=lambda params: params)
        opt.step(params, params, states, 3, overrides={"eps": 1}, grad_fn=lambda x: x, weight=2)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            opt.step(params, [np.ones(3, np.float32)] * 2, states, 3, grad_fn=lambda x: x)
    np.testing.assert_allclose(new[1], 0.75, atol=0.01)


def test_a_model_state_may_hold_a_key_under_pmap():
    def loss(params, key, rng, x):
        return jnp.mean(params * x), jax.random.fold_in(key, 1)

    key = jax.random.key(3)
    step = nfopt.make_train_step(loss, nfopt.SGD(jnp.ones(()), 0.1), devices=1)
    state, _ = step(step.init(key, jnp.ones(()), key), np.ones(2, np.float32))
    assert step.gather(state).model_state == jax.random.fold_in(key, 1)
