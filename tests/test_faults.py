"""Faults that users have reported in other optimizer libraries."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close

import nfopt

pytestmark = pytest.mark.usefixtures("strict")


def layer(w, b, dtype=np.float32):
    return {"linear": {"w": np.full((2, 3), w, dtype), "b": np.full(3, b, dtype)}}


def first_step(opt, params, grads):
    return opt.step(params, grads, opt.states())


def repeat(opt, params, grads, steps):
    """The params and states after many steps with one gradient, and how often it was traced."""
    traces = []

    def body(carry, _):
        traces.append(carry)
        return opt.step(carry[0], grads, carry[1]), None

    (params, states), _ = jax.lax.scan(body, (params, opt.states()), length=steps)
    return params, states, len(traces)


@pytest.mark.parametrize("by", ["subtree", "path"])
def test_one_modules_w_and_b_in_different_groups(by):
    params = layer(1, 1)
    if by == "path":
        opt = nfopt.SGD(params, lr=0.1, momentum=0.9, groups=[{"match": "*/b", "lr": 0.5}])
    else:
        w, b = ({"linear": {name: params["linear"][name]}} for name in "wb")
        opt = nfopt.SGD([{"params": w}, {"params": b, "lr": 0.5}], lr=0.1, momentum=0.9)
    moved, states = first_step(opt, params, layer(1, 1))
    assert_close(moved, layer(0.9, 0.5), atol=1e-7)
    want = jax.tree.map(lambda grad: {"step": 1, "momentum": grad}, layer(1, 1))
    assert_close(states["linear"], want["linear"], atol=0)


def test_no_default_leaks_between_a_hybrids_rules():
    body, head = {"body": {"w": np.float32([1])}}, {"head": {"w": np.float32([1])}}
    opt = nfopt.Hybrid(
        [
            {"params": body, "opt": nfopt.Fromage, "lr": 0.1},
            {"params": head, "opt": nfopt.Adam, "lr": 0.1},
        ]
    )
    assert opt.get_hyper("body/w", "eps") == 1e-5
    assert opt.get_hyper("head/w", "eps") == 1e-8
    # A gradient the size of eps makes half a step.
    grads = jax.tree.map(lambda leaf: leaf * 1e-8, body | head)
    moved, _ = first_step(opt, body | head, grads)
    assert moved["head"]["w"].item() == pytest.approx(0.95, abs=1e-5)


@pytest.mark.parametrize(
    ("config", "want", "buffers"),
    [
        # With Nesterov: 1 - 0.1 * (2 + 0.5 * 2) = 0.7.
        ({"opt": "SGD", "momentum": 0.5, "nesterov": False}, 0.8, {"momentum"}),
        # With decoupled decay: 0.95 - 0.1 = 0.85.
        ({"opt": "Adam", "weight_decay": 0.5, "use_adamw": False}, 0.9, {"exp_avg", "exp_avg_sq"}),
        ({"opt": "RMSProp", "decay": 0.5, "momentum": None}, 1 - 0.2 / 2.5**0.5, {"rms"}),
        ({"opt": "Adam", "beta1": 0}, 0.9, {"exp_avg", "exp_avg_sq"}),
        ({"opt": "Adam", "beta2": 0}, 0.9, {"exp_avg", "exp_avg_sq"}),
        ({"opt": "Adamax", "beta1": 0}, 0.9, {"exp_avg", "exp_inf"}),
    ],
    ids=["nesterov", "use_adamw", "momentum", "beta1", "beta2", "Adamax-beta1"],
)
def test_false_none_and_zero_mean_what_they_say(config, want, buffers):
    opt = nfopt.from_config(layer(1, 1), {"lr": 0.1, **config})
    moved, states = first_step(opt, layer(1, 1), layer(2, 2))
    assert_close(moved, layer(want, want), atol=2e-6)
    assert set(states["linear"]["w"]) == {"step", *buffers}


def test_learning_rate_in_a_group_suggests_lr():
    with pytest.raises(ValueError, match=r"(?is)learning_rate.*did you mean\W+lr\b"):
        nfopt.SGD(layer(1, 1), lr=0.1, groups=[{"match": "*/b", "learning_rate": 0.1}])


def test_adam_on_float16_with_a_zero_gradient():
    """eps = 1e-8 is 0 in float16, which makes the step 0 / 0."""
    params = layer(1, -2, np.float16)
    moved, _ = first_step(nfopt.Adam(params, lr=0.1), params, layer(0, 0, np.float16))
    chex.assert_trees_all_equal(moved, params, strict=True)


def test_adams_second_moment_does_not_stall_on_bfloat16():
    ones = layer(1, 1, jnp.bfloat16)
    _, states, _ = repeat(nfopt.Adam(ones, lr=1e-3), ones, ones, steps=5000)
    assert_close(states["linear"]["b"]["exp_avg_sq"], np.full(3, 1 - 0.999**5000), atol=2e-4)


def test_bfloat16_params_with_float32_gradients_in_scan():
    params = layer(1, 2, jnp.bfloat16)
    moved, _, traces = repeat(nfopt.Adam(params, lr=0.125), params, layer(3, -3), steps=4)
    chex.assert_trees_all_equal(moved, layer(0.5, 2.5, jnp.bfloat16), strict=True)
    assert traces == 1


def test_a_cosine_does_not_rise_again():
    assert float(nfopt.CosineDecay(0.25, 1, num_steps=10)(20)) == 0.25
    assert float(nfopt.WarmupCosineDecay(0, 0.25, 1, num_steps=10, warmup_steps=2)(20)) == 0.25


def test_no_warmup_starts_at_the_maximum():
    assert float(nfopt.WarmupCosineDecay(0, 0.25, 1, num_steps=10, warmup_steps=0)(0)) == 1


def test_an_unfrozen_parameter_starts_as_under_a_fresh_adam():
    grads = layer(0.5, 0.5)
    frozen = nfopt.Adam(layer(0, 0), lr=0.01, groups=[{"match": "*/w", "frozen": True}])
    params, states, _ = repeat(frozen, layer(0, 0), grads, steps=5000)
    opt = nfopt.Adam(params, lr=0.01)
    moved, states = opt.step(params, grads, opt.adopt(params, states), 5000)
    fresh, _ = opt.step(params, grads, opt.init(params), 0)
    np.testing.assert_array_equal(moved["linear"]["w"], fresh["linear"]["w"])
    assert_close(moved["linear"]["w"], np.full((2, 3), -0.01), atol=2e-7)
    assert int(states["linear"]["w"]["step"]) == 1
    assert int(states["linear"]["b"]["step"]) == 5001


def test_agc_clips_a_rank_five_kernel_per_output_channel():
    kernel = np.ones((2, 2, 2, 2, 3), np.float32)
    grad = kernel * np.float32([0.05, 1, 100])
    moved, _ = first_step(nfopt.SGD_AGC(kernel, lr=1.0, clipping=0.1), kernel, grad)
    assert_close(moved, kernel * [0.95, 0.9, 0.9], atol=1e-6)
