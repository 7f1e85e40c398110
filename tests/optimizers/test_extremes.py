"""Huge gradients, tiny steps, old counts and large integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt.rules.registry import RULES
from tests.support.lazy_rules import normal

LAST = 2**31 - 1


def scanned(opt, params, grads, states=None):
    """After one step for each entry of the leading axis of `grads`."""

    def body(carry, grads):
        return opt.step(carry[0], grads, carry[1]), None

    return jax.lax.scan(body, (params, opt.states() if states is None else states), grads)[0]


@pytest.mark.parametrize(
    ("settings", "within"),
    [
        ({}, 0.002),
        ({"state_dtype": "int8"}, 0.002),
        ({"rounding": "stochastic"}, 0.005),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_lookahead_loses_no_small_update(settings, within):
    params = jnp.ones(512, jnp.bfloat16)
    opt = nfopt.Lookahead(nfopt.SGD(params, 1e-5, **settings), k=5)

    def window(carry, _):
        return opt.step(carry[0], jnp.ones_like(params), carry[1]), None

    got, _ = jax.lax.scan(window, (params, opt.states()), length=40_000)[0]
    assert np.float64(got).mean() == pytest.approx(0.8, abs=within)


def test_nor_does_a_sync_by_hand():
    params = jnp.ones(4, jnp.bfloat16)
    opt = nfopt.Lookahead(nfopt.SGD(params, 1e-4), k=100)
    params, states = opt.sync_lookahead(*opt.step(params, params, opt.states()))
    weights = np.float32(params) + np.float32(states["compensation"])
    np.testing.assert_allclose(weights, 1 - 5e-5, atol=5e-5 * 2**-6)


@pytest.mark.parametrize("platform", ["default", "cuda"])
def test_clipping_and_sam_at_any_finite_size(platform, forms):
    params = {"a": jnp.zeros(3), "b": jnp.zeros((2, 3))}
    clip = nfopt.SkipNonFinite(nfopt.ClipGlobalNorm(nfopt.SGD(params, 1.0), 1.5))
    sam = nfopt.SAM(nfopt.SGD(params, 1.0), rho=1.5)
    for size in (3, 1e19, 1e20, 1e30, 3e38):
        grads = jax.tree.map(lambda x, size=size: x + size, params)
        with forms(platform):
            clipped, _ = clip.step(params, grads, clip.states())
            nearby, _ = sam.step(params, grads, sam.states(), grad_fn=lambda params: params)
        for got in jax.tree.leaves((clipped, nearby)):
            np.testing.assert_allclose(got, -0.5, rtol=1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the flags are the CPU compiler's")
def test_fast_math_does_not_hide_a_bad_gradient(usual_compiler):
    params = jnp.ones(64)
    opt = nfopt.SkipNonFinite(nfopt.SGD(params, 1.0))
    fast = {"xla_cpu_enable_fast_math": True, "xla_cpu_fast_math_honor_nans": False}
    fast |= {"xla_cpu_fast_math_honor_infs": False, **usual_compiler}
    step = jax.jit(opt.step, compiler_options=fast)
    for value, skipped in [(np.nan, 1), (np.inf, 1), (-np.inf, 1), (3e38, 0)]:
        _, states = step(params, params.at[5:7].set(value), opt.states())
        assert opt.metrics(states)["skipped_steps"] == skipped


def test_after_an_outlier_the_rest_of_an_int8_block_goes_on_training():
    """Each row is a block, with outliers of another size, place or time."""
    grads = 1e-3 * (1 + normal((300, 6, 256)))
    grads[0, 0, 0], grads[5, 1, 200], grads[5, 2, 7], grads[5, 3, 9] = 1e22, -1e22, 1e15, 1e4
    grads[5, 4, [0, 255]], grads[5, 5, 0] = 1e22, 3e38
    params, calm = jnp.zeros((6, 256)), np.abs(grads).max(0) < 1
    got, expected = (
        np.float64(scanned(nfopt.Adam(params, 0.01, state_dtype=dtype), params, grads)[0])
        for dtype in ("int8", "float32")
    )
    assert np.isfinite(got).all()
    assert np.abs(got).max() < 3 * np.abs(expected).max()
    # In the last row, m spans more than even a coarse block can for the first 60 steps.
    # Elsewhere the noise of a coarse v makes steps a little longer on average.
    np.testing.assert_allclose(got.mean(1, where=calm)[:5], expected.mean(1, where=calm)[:5], 0.15)
    assert got.mean(1, where=calm)[5] < 0.6 * expected.mean(1, where=calm)[5]


def test_no_rule_or_storage_turns_a_finite_gradient_into_nan():
    required = {"RMSProp": {"decay": 0.9}, "SOAP": {"precondition_frequency": 2}}
    required["Adafactor"] = {"min_dim_size_to_factor": 2}
    groups = [{"opt": name, **required.get(name, {})} for name in RULES]
    groups += [{"opt": "SGD", "hyperball": True}]
    groups += [{"opt": "Adam", "sketch": 0.5}, {"opt": "Adam", "state_dtype": "bfloat16"}]
    groups = [{"match": str(i), "lr": 0.1, **group} for i, group in enumerate(groups)]
    params = [normal((6, 4))] * len(groups)
    opt = nfopt.SkipNonFinite(nfopt.Hybrid(params, groups=groups))
    grads = normal((7, 6, 4))
    grads[0, 0, 0], grads[2], grads[3, 1] = 1e20, 1e20, -1e30
    got, states = scanned(opt, params, [grads] * len(groups))
    assert [group for group, x in zip(groups, got, strict=True) if not np.isfinite(x).all()] == []
    assert states["_nfopt"]["count"] == 7


def test_counts_stop_at_the_largest_int32():
    params = {"w": jnp.ones(2)}
    opt = nfopt.from_config(params, {"opt": "Adam", "lr": 0.1, "skip_nonfinite": True, "ema": 0.5})
    old = jax.tree.map(lambda x: x + (LAST - 1) * (x.dtype == jnp.int32), opt.states())

    def loss(params, model_state, rng, x):
        return jnp.sum(params["w"] * x), model_state + 1

    step = nfopt.make_train_step(loss, opt)
    state = step.init(jax.random.key(0), params, jnp.zeros(()), old)
    for x in (1, 1, 1, np.nan, np.nan):
        state, _ = step(state, np.float32([x]))
    counts = [x for x in jax.tree.leaves((state.opt_states, state.step)) if x.dtype == jnp.int32]
    assert counts == [LAST] * 4
    assert (state.params["w"] < 0.7).all()
    assert state.ema_model_state > 2


def test_integers_that_int32_cannot_hold_do_not_wrap():
    params, large = jnp.zeros((8, 1)), 2**32 + 5
    opt = nfopt.SGD(params, nfopt.CosineDecay(0, 1, 10))
    for itr in (large, np.int64(large), np.array(large, np.uint64)):
        with pytest.raises(nfopt.NfoptError, match=r"itr is 4294967301.*float\(itr\)"):
            opt.step(params, params, opt.states(), itr)
        with pytest.raises(nfopt.NfoptError, match="itr is 4294967301"):
            opt.metrics(opt.states(), itr)
    assert not opt.step(params, params + 1, opt.states(), float(large))[0].any()
    got, _ = opt.step(params, params + 1, opt.states(), overrides={"lr": np.int64(large)})
    np.testing.assert_allclose(got, -large)

    grad = nfopt.SparseGrad(np.array([large, 2]), np.ones((2, 1), np.float32))
    for moved in (-opt.step(params, grad, opt.states())[0], grad.to_dense(8)):
        assert moved[:, 0].tolist() == [0, 0, 1, 0, 0, 0, 0, 0]
