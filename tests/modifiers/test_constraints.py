"""`project` and `weight_decay_rate`, against NumPy."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt import NfoptError

W, G = np.random.default_rng(1).normal(size=(2, 3, 5, 4)).astype(np.float32)
W[:, 0] = 0
PLAIN = W - 0.5 * G
NORMS = np.linalg.norm(PLAIN, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("project", "expected"),
    [
        ({"clip": 0.3}, np.clip(PLAIN, -0.3, 0.3)),
        ({"max_norm": 2}, PLAIN * np.minimum(1, 2 / NORMS)),
        ({"norm": 2}, PLAIN * 2 / NORMS),
        ("keep_zeros", PLAIN * (W != 0)),
        (jax.nn.relu, np.maximum(PLAIN, 0)),
    ],
)
def test_the_projection_comes_before_the_average(project, expected):
    config = {"opt": "SGD", "lr": 0.5, "project": project, "ema": 0, "layouts": {"*": "sio"}}
    opt = nfopt.from_config({"w": W}, config)
    new, states = opt.step({"w": W}, {"w": G}, opt.states())
    np.testing.assert_allclose(new["w"], expected, atol=1e-6)
    np.testing.assert_allclose(opt.eval_params(new, states)["w"], expected, atol=1e-6)
    assert opt.to_config()["project"] == project


@pytest.mark.parametrize("rule", ["Fromage", "Muon", "optax.adam"])
def test_any_rule_keeps_the_zeros_of_pruned_bfloat16_weights(rule):
    params, grads = {"w": jnp.asarray(W[0] + 1, jnp.bfloat16)}, {"w": G[0]}
    opt = nfopt.from_config(params, {"opt": rule, "lr": 0.1, "project": "Keep_Zeros"})
    params, states = opt.step(params, grads, opt.states())
    new, _ = opt.step({"w": params["w"].at[1].set(0)}, grads, states)
    np.testing.assert_array_equal(np.any(new["w"] != 0, axis=1), np.arange(5) != 1)


def test_units_follow_the_layout_and_sparse_rows_are_clipped():
    opt = nfopt.SGD(W[0], 0.5, project={"norm": 1}, layouts={"*": "oi"})
    new, _ = opt.step(W[0], G[0], opt.states())
    np.testing.assert_allclose(np.linalg.norm(new, axis=1), 1, rtol=1e-6)
    rows = nfopt.SparseGrad(jnp.array([2]), G[0, 2:3])
    opt = nfopt.SGD(W[0], 0.5, project={"clip": 0.1})
    new, _ = opt.step(W[0], rows, opt.states())
    np.testing.assert_allclose(new[2], np.clip(PLAIN[0, 2], -0.1, 0.1))
    opt = nfopt.SGD(W[0], 0.5, project={"norm": 1})
    with pytest.raises(NfoptError, match="project needs all of a layer"):
        opt.step(W[0], rows, opt.states())


@pytest.mark.parametrize("rule", ["SGD", "AdamW", "LAMB", "Muon"])
def test_the_decay_rate_is_the_same_at_any_learning_rate(rule):
    params, grads = {"w": W[0]}, {"w": G[0]}
    lr = {"schedule": "Piecewise", "steps": [0, 2], "values": ["0", "2e-1"]}
    config = {"opt": rule, "lr": lr, "lr_scales": {"w": 3}}
    rate = {"schedule": "Piecewise", "steps": [0, 1], "values": [0.1, 0.2]}
    opt = nfopt.from_config(params, config | {"weight_decay_rate": rate})
    opt = nfopt.from_config(params, json.loads(json.dumps(opt.to_config())))
    plain = nfopt.from_config(params, config | {"weight_decay": None})
    for itr, overrides, share in [
        (0, None, 0.1),
        (1, None, 0.2),
        (1, {"weight_decay_rate": 0.5}, 0.5),
    ]:
        new, _ = opt.step(params, grads, opt.states(), itr, overrides=overrides)
        expected = plain.step(params, grads, plain.states(), itr)[0]["w"] - share * W[0]
        np.testing.assert_allclose(new["w"], expected, atol=1e-6)


def test_a_group_switches_the_decay_rate_off():
    params, group = {"w": W[0], "b": W[0, 1]}, {"kind": "vector", "weight_decay_rate": None}
    opt = nfopt.AdamW(params, 0.0, weight_decay_rate=0.5, groups=[group])
    new, _ = opt.step(params, params, opt.states())
    np.testing.assert_array_equal(new["b"], params["b"])
    np.testing.assert_array_equal(new["w"], params["w"] / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"project": {"clip": -1}}, "clip must be"),
        ({"project": {"clip": 1, "norm": 1}}, "project must be one of"),
        ({"project": "zeros"}, "project must be one of"),
        ({"project": {"clip": 1}, "opt": "ScheduleFreeAdamW"}, "takes no project"),
        ({"weight_decay_rate": 0.1, "weight_decay": 0.1}, "takes no weight_decay"),
        ({"weight_decay_rate": 0.1, "hyperball": True}, "takes no weight_decay_rate"),
        ({"weight_decay_rate": 0.1, "opt": "Fromage"}, "has none"),
        ({"weight_decay_rate": 0.1, "groups": [{"weight_decay": None}]}, "weight_decay_rate: null"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(NfoptError, match=message):
        nfopt.from_config({"w": W[0]}, {"opt": "AdamW", "lr": 0.1} | settings)


def test_piecewise_is_numpys_interpolation():
    rng, at = np.random.default_rng(2), np.arange(60)
    for count in (1, 2, 5):
        steps, values = np.sort(rng.choice(50, count, replace=False)), rng.normal(size=count)
        index = np.clip(np.searchsorted(steps, at, "right") - 1, 0, None)
        share = np.interp(at, steps, np.arange(count)) - index
        eased = np.interp(index + (1 - np.cos(np.pi * share)) / 2, np.arange(count), values)
        shapes = {
            "linear": np.interp(at, steps, values),
            "constant": values[index],
            "cosine": eased,
        }
        for shape, expected in shapes.items():
            found = jax.jit(nfopt.Piecewise(steps, values, shape))(at)
            np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([2, 1], [0, 1]), "steps must rise"),
        (([1], [0, 1]), "one value for each step"),
        ((3, [1]), "must be a list"),
        (([0], ["x"]), "must be a number"),
        (([0], [1], "step"), "shape cannot be"),
    ],
)
def test_a_bad_piecewise(arguments, message):
    with pytest.raises(NfoptError, match=message):
        nfopt.Piecewise(*arguments)


def _after(opt, params, steps, states=None):
    states = opt.states() if states is None else states
    for _ in range(steps):
        params, states = opt.step(params, G, states)
    return params, states


def test_trailing_copies_start_and_stay_in_the_set():
    inner = nfopt.SGD(W, 0.01, project={"clip": 0.01})
    opt = nfopt.EMA(nfopt.Lookahead(inner, k=3), 0.999)
    params, states = _after(opt, W, 3)
    assert np.abs([params, opt.eval_params(params, states)]).max() <= np.float32(0.01)


def test_weights_that_are_pruned_in_the_middle_of_a_run_stay_so():
    opt = nfopt.EMA(nfopt.Lookahead(nfopt.SGD(W, 0.01, project="keep_zeros"), k=3), 0.9)
    params, states = _after(opt, W, 3)
    params, states = _after(opt, params.at[:, 1].set(0), 3, states)
    assert not np.any([params[:, 1], opt.eval_params(params, states)[:, 1]])


def test_a_huge_step_is_projected_and_not_lost():
    opt = nfopt.SGD(G[0], 1.0, project={"max_norm": 1})
    found = opt.step(G[0], 1e20 * G[1], opt.states())[0]
    np.testing.assert_allclose(found, -G[1] / np.linalg.norm(G[1], axis=0), rtol=1e-5)


def test_a_group_without_the_decay_rate_gets_no_default_decay_and_the_rate_can_be_set():
    params, groups = {"a": W, "b": W}, [{"match": "b", "weight_decay_rate": None}]
    opt = nfopt.AdamW(params, 0.1, weight_decay_rate=0.1, groups=groups)
    opt.weight_decay_rate = 0.5
    for each in (opt, nfopt.from_config(params, opt.to_config())):
        found = each.step(params, {"a": 0 * G, "b": 0 * G}, each.states())[0]
        np.testing.assert_allclose([found["a"], found["b"]], [0.5 * W, W])
        assert each.get_hyper("a", "weight_decay_rate") == 0.5
    with pytest.raises(NfoptError, match="set weight_decay_rate: null in this group"):
        nfopt.AdamW(params, 0.1, weight_decay_rate=0.1, groups=[{"match": "b", "weight_decay": 1}])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("project", lambda x: lambda w: jnp.clip(w, -x, x)),
        ("weight_decay_rate", lambda x: lambda itr: x / (1 + itr)),
    ],
)
def test_a_checkpoint_tells_a_changed_function(name, make, tmp_path):
    old, same, new = (nfopt.AdamW(W, 0.1, **{name: make(x)}) for x in (0.1, 0.1, 0.2))
    state = nfopt.TrainState(W, None, old.states(), jax.random.key(0), 0)
    nfopt.Checkpoints(tmp_path, old).save(state)
    assert nfopt.Checkpoints(tmp_path, same).restore(state).step == 0
    with pytest.raises(NfoptError, match=f"another optimizer: {name}"):
        nfopt.Checkpoints(tmp_path, new).restore(state)


def test_piecewise_takes_any_sequence():
    assert nfopt.Piecewise(range(0, 30, 10), (3, 2, 1))(15) == 1.5
