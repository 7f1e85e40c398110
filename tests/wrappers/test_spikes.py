"""SkipSpikes, against what its manual promises and against NumPy's mean and deviation."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import nfopt

LENGTH = 400


@functools.cache
def runner(**settings):
    opt = nfopt.SkipSpikes(nfopt.SGD(start := jnp.zeros(2), lr=0.0), **settings)

    def step(states, norm):
        new = opt.step(start, norm * jnp.array([0.6, 0.8]), states)[1]
        return new, new["_nfopt"]["count"] == states["_nfopt"]["count"]

    return jax.jit(lambda norms: jax.lax.scan(step, opt.states(), norms)[1])


def skipped(norms, **settings):
    return np.flatnonzero(runner(**settings)(np.float32(norms))).tolist()


def usual(noise=0.1, seed=0):
    return 1 + noise * np.random.default_rng(seed).uniform(-1, 1, LENGTH)


@given(st.integers(0, 1000), st.integers(64, LENGTH - 1), st.sampled_from([1e-12, 1, 1e30]))
def test_the_threshold_is_the_mean_plus_six_deviations(seed, at, scale):
    norms = usual(seed=seed)
    recent = norms[max(at - 128, 0) : at]
    for share, expected in ((0.999, []), (1.001, [at])):
        norms[at] = share * (recent.mean() + 6 * recent.std())
        assert skipped(scale * norms) == expected


@pytest.mark.parametrize("size", [20, 1e25])
@pytest.mark.parametrize("first", [0, 61, 63, 200])
def test_a_large_spike_does_not_hide_a_small_one(first, size):
    norms, second = usual(), max(first + 5, 64)
    norms[first], norms[second] = size, 2
    assert skipped(norms) == [first] * (first >= 64) + [second]


@pytest.mark.parametrize("settings", [{}, {"window": 8}, {"sigmas": 2.0}], ids=str)
@pytest.mark.parametrize(("noise", "rise"), [(0, 10), (0.1, 10), (0.1, 1e20)])
def test_a_lasting_rise_is_accepted_within_half_a_window(settings, noise, rise):
    norms = usual(noise)
    norms[200:] *= rise
    found = [step for step in skipped(norms, **settings) if step >= 200]
    assert found[0] == 200
    assert len(found) < settings.get("window", 128) / 2


@pytest.mark.parametrize("at", [230, 263, 264, 280])
def test_it_stays_on_guard_while_it_accepts_a_rise(at):
    norms = usual()
    norms[200:] *= 1000
    norms[[at, 300]] = 1e25, 2e4
    assert skipped(norms) == sorted({*range(200, 263), at, 300})


def test_in_another_order_it_judges_sams_second_gradient_and_refuses_clipping():
    sgd = nfopt.SGD(p := jnp.ones(()), lr=1.0)
    opt = nfopt.SkipSpikes(nfopt.SAM(sgd, rho=1.0), limit=100)
    assert opt.step(p, p, opt.states(), grad_fn=lambda p: 1e6 * p)[0] == 1
    assert opt.step(p, 1e6 * p, opt.states(), grad_fn=lambda p: p)[0] == -1
    with pytest.raises(nfopt.NfoptError, match="cannot go outside SkipSpikes"):
        nfopt.ClipGlobalNorm(nfopt.SkipSpikes(sgd), 1.0)


def test_steady_and_zero_norms_are_no_spikes():
    assert skipped(np.full(LENGTH, 0.3)) == []
    assert skipped(np.where(np.arange(LENGTH) < 200, 0, usual())) == []


def test_the_limit_and_non_finite_norms_count_from_the_first_step_and_for_ever():
    norms = usual()
    norms[[0, 1, 2, 70]], norms[200:] = [np.nan, np.inf, 6, 2], 10
    assert skipped(norms, limit=5.0) == [0, 1, 2, 70, *range(200, LENGTH)]


@pytest.mark.parametrize("platform", ["default", "cuda"])
def test_a_spike_changes_only_the_window_the_counter_and_the_statistics(platform, forms):
    @hk.without_apply_rng
    @hk.transform_with_state
    def loss(batch):
        x = hk.BatchNorm(True, True, 0.9)(batch, is_training=True)
        return jnp.mean((hk.Linear(1)(x) - batch) ** 2)

    batch = np.arange(8, dtype=np.float32).reshape(4, 2)
    params, model_state = loss.init(jax.random.key(0), batch)
    config = {"opt": "Adam", "lr": 1e-3, "clip_norm": 1, "ema": 0.5, "stats": True}
    opt = nfopt.from_config(params, config | {"skip_spikes": 4})
    step = nfopt.make_train_step(loss, opt)
    with forms(platform):
        state = step.init(jax.random.key(0), params, model_state)
        for _ in range(3):
            state, good = step(state, batch)
        before = jax.device_get(state._replace(rng=None))
        after, bad = step(state, 1e6 * batch)
    assert (good["skipped_spikes"], bad["skipped_spikes"]) == (0, 1)
    assert (bad["update_norm"], bad["batch_weight"]) == (0, 4)
    assert bad["grad_norm"] > 1e5 * good["grad_norm"]
    assert bad["param_norm"] == pytest.approx(good["param_norm"])
    changed = {
        jax.tree_util.keystr(keys[:3], simple=True, separator="/").removeprefix(
            "opt_states/shared/"
        )
        for (keys, x), y in zip(
            jax.tree.leaves_with_path(before),
            jax.tree.leaves(after._replace(rng=None)),
            strict=True,
        )
        if not np.array_equal(x, y)
    }
    assert changed == {"step", "recent_norms", "spikes_in_a_row", "skipped_spikes", "stats"}


def test_a_config_puts_it_after_accumulate_and_before_clipping():
    config = {"opt": "SGD", "lr": 1, "accumulate": 2, "clip_norm": 1, "skip_spikes": {"limit": 5}}
    opt = nfopt.from_config(p := jnp.zeros(()), config)
    states = opt.states()
    for grad in (100.0, -94.0, 6.0, 6.0):  # The means are 3 and 6.
        p, states = opt.step(p, jnp.array(grad), states)
    assert (p, opt.metrics(states)["skipped_spikes"]) == (pytest.approx(-1), 1)
