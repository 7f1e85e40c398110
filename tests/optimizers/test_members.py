"""The members that every optimizer has, and a user's own rule."""

import contextlib
import dataclasses
import inspect
import logging
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt

PARAMS = {"body": {"w": np.full((2, 3), 2, np.float32)}, "head": {"w": np.full(5, 2, np.float32)}}
GRADS = jax.tree.map(np.ones_like, PARAMS)
HEAD = {"name": "head", "match": "head/*"}


def ramp(itr):
    return 0.1 * (itr + 1)


def moves(params):
    """How far the body and the head have come from their start."""
    return pytest.approx([2 - float(np.mean(params[name]["w"])) for name in PARAMS], abs=2e-5)


def train(opt, steps, states=None):
    params, states = PARAMS, states or opt.states()
    for _ in range(steps):
        params, states = opt.step(params, GRADS, states)
    return params, states


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_schedules_see_itr_as_given_and_the_count_without_it():
    opt = nfopt.SGD(PARAMS, lr=ramp)
    params, states = opt.step(PARAMS, GRADS, opt.states(), 4)
    assert moves(params) == [0.5, 0.5]
    assert states["_nfopt"]["count"] == states["head"]["w"]["step"] == 1
    assert moves(opt.step(PARAMS, GRADS, states)[0]) == [0.2, 0.2]
    assert moves(opt.step(PARAMS, GRADS, states, 0)[0]) == [0.1, 0.1]
    assert opt.states()["_nfopt"]["count"] == 0


@pytest.mark.parametrize("absent", [{"w": None}, None], ids=["leaf", "subtree"])
def test_none_gradient_leaves_the_parameter_and_its_state_alone(absent):
    opt = nfopt.AdamW(PARAMS, lr=0.1)
    params, states = train(opt, 1)
    new, new_states = opt.step(params, GRADS | {"head": absent}, states)
    chex.assert_trees_all_equal((new["head"], new_states["head"]), (params["head"], states["head"]))
    assert new_states["body"]["w"]["step"] == new_states["_nfopt"]["count"] == 2


def test_eager_step_compiles_once_and_donates_nothing():
    params = jax.device_put(PARAMS)
    opt = nfopt.Adam(params, lr=lambda itr: 0.1 / (itr + 1))
    states = opt.states()
    with compilations() as seen:
        for itr in range(3):
            given = (params, states)
            params, states = opt.step(params, GRADS, states, itr, overrides={"eps": 0.1 * itr})
            assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(given))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0.2, 0.4]),
        ({"head": {"lr": 0.5}}, [0.2, 0.5]),
        ({"default": {"lr": 0.5}}, [1.0, 0.4]),
        ({"head": {"lr": 0.5}, "lr": 0.7}, [1.4, 0.5]),
        ({"lr_scale": 0.5}, [0.1, 0.2]),
        ({"head": {"lr_scale": 2.0}, "lr_scale": 0.5}, [0.1, 0.8]),
        ({"default": {"lr": 0.5}, "lr_scale": 0.5}, [0.5, 0.2]),
        ({"weight_decay": 1.0}, [0.3, 0.4]),
        ({"eps": 1.0}, [0.2, 0.2]),
    ],
    ids=str,
)
def test_overrides(overrides, expected):
    """With its weight decay, the body moves by twice its rate; the head moves by its rate."""
    groups = [{**HEAD, "opt": nfopt.Adam, "lr": 0.4}]
    opt = nfopt.SGD(PARAMS, lr=ramp, weight_decay=0.5, groups=groups)
    assert moves(opt.step(PARAMS, GRADS, opt.states(), overrides=overrides)[0]) == expected


def test_overrides_are_traced_scaled_by_lr_scales_and_forgotten():
    opt = nfopt.SGD(PARAMS, lr=0.1, lr_scales={"head/*": 0.5})
    states = opt.states()
    step = jax.jit(lambda lr: opt.step(PARAMS, GRADS, states, overrides={"lr": lr})[0])
    assert (moves(step(0.2)), moves(step(0.4))) == ([0.2, 0.1], [0.4, 0.2])
    assert moves(train(opt, 1)[0]) == [0.1, 0.05]


def test_init_is_pure_and_works_under_transformations():
    opt = nfopt.RMSProp(jax.eval_shape(lambda: PARAMS), lr=0.1, decay=0.9)
    fresh = opt.states()
    opt.plugin(train(opt, 1)[1])
    chex.assert_trees_all_equal(opt.init(PARAMS), jax.jit(opt.init)(PARAMS), fresh)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(opt.init, PARAMS), fresh)
    assert opt.states()["_nfopt"]["count"] == 1


def test_constructor_allocates_nothing_and_outlives_its_params():
    params = jax.device_put(PARAMS)
    before = jax.live_arrays()
    opt = nfopt.Adam(params, lr=0.1, amsgrad=True)
    assert {id(array) for array in jax.live_arrays()} <= {id(array) for array in before}
    jax.tree.map(lambda leaf: leaf.delete(), params)
    buffers = jax.tree.leaves(opt.states())
    assert len({leaf.unsafe_buffer_pointer() for leaf in buffers}) == len(buffers) == 9
    assert moves(train(opt, 1)[0]) == [0.1, 0.1]


def test_states_are_made_once_and_plugin_replaces_them():
    opt = nfopt.Adam(PARAMS, lr=0.1)
    assert opt.states()["head"]["w"]["exp_avg"] is opt.states()["head"]["w"]["exp_avg"]
    _, states = train(opt, 2)
    with compilations() as seen:
        opt.plugin(states)
    assert not seen
    chex.assert_trees_all_equal(opt.states(), states)
    opt.plugin(jax.device_get(states))
    chex.assert_trees_all_equal(train(opt, 1)[1], train(opt, 3, opt.init(PARAMS))[1])


@pytest.fixture(scope="module")
def adam_states():
    return train(nfopt.Adam(PARAMS, lr=0.1), 3)[1]


def test_adopt_keeps_everything_across_a_regrouping(adam_states):
    opt = nfopt.AdamW(PARAMS, lr=0.5, groups=[{**HEAD, "beta1": 0.5}])
    chex.assert_trees_all_equal(opt.adopt(PARAMS, adam_states), adam_states)


@pytest.mark.parametrize(
    ("head", "group"),
    [
        (np.ones(7, np.float32), {}),
        (PARAMS["head"]["w"], {"opt": nfopt.Adamax}),
        (PARAMS["head"]["w"], {"opt": nfopt.SGD, "lr": 0.1, "momentum": 0.9}),
    ],
    ids=["new shape", "one buffer in common", "other rule"],
)
def test_adopt_starts_afresh_unless_all_buffers_fit(adam_states, head, group):
    params = PARAMS | {"head": {"w": head}}
    opt = nfopt.Adam(params, lr=0.1, groups=[HEAD | group])
    expected = adam_states | {"head": opt.init(params)["head"]}
    chex.assert_trees_all_equal(opt.adopt(params, adam_states), expected)


def test_adopt_gives_buffers_this_optimizers_dtypes(adam_states):
    narrow = jax.tree.map(lambda x: np.asarray(x, np.float16) if x.ndim else x, adam_states)
    states = nfopt.Adam(PARAMS, lr=0.1).adopt(PARAMS, narrow)
    chex.assert_trees_all_equal_dtypes(states, adam_states)


def test_adopt_logs_what_it_kept_made_and_dropped(adam_states, caplog):
    params = {"body": PARAMS["body"], "probe": PARAMS["head"]}
    with caplog.at_level(logging.INFO, logger="nfopt"):
        states = nfopt.Adam(params, lr=0.1).adopt(params, adam_states)
    assert set(states) == {"body", "probe", "_nfopt"}
    assert {(record.name, record.levelname) for record in caplog.records} == {("nfopt", "INFO")}
    for verb, path in [("kept", "body/w"), ("made", "probe/w"), ("dropped", "head/w")]:
        assert re.search(f"{verb}[^/]*{path}", caplog.text, re.IGNORECASE)


def test_first_update_after_unfreezing_equals_a_fresh_adams():
    old = nfopt.Adam(PARAMS, lr=0.1, groups=[{**HEAD, "frozen": True}]).states()
    old["_nfopt"]["count"] = old["body"]["w"]["step"] = np.int32(5000)
    opt = nfopt.Adam(PARAMS, lr=0.1)
    params, states = train(opt, 1, opt.adopt(PARAMS, old))
    chex.assert_trees_all_equal(params["head"], train(opt, 1)[0]["head"])
    assert (states["head"]["w"]["step"], states["_nfopt"]["count"]) == (1, 5001)


def test_get_hyper_is_as_given_and_get_opt_params_is_evaluated():
    opt = nfopt.SGD(PARAMS, lr=ramp, momentum=0.9, groups=[{**HEAD, "nesterov": True}])
    assert opt.get_hyper("head/w", "lr") is opt.lr is ramp
    assert opt.get_hyper("body/w", "weight_decay") is None
    assert opt.get_opt_params("head/w", 2) == pytest.approx(
        {"lr": 0.3, "weight_decay": None, "momentum": 0.9, "dampening": 0, "nesterov": True}
    )


@pytest.mark.parametrize(
    ("group", "head_rate"),
    [({}, 0.5), ({"lr": 0.1}, 0.1), ({"opt": nfopt.SGD, "lr": 0.1}, 0.1)],
    ids=["inherits", "has its own", "has an opt"],
)
def test_setting_lr_reaches_the_groups_that_inherit_it(group, head_rate):
    opt = nfopt.SGD(PARAMS, lr=0.1, groups=[HEAD | group])
    opt.plugin(train(opt, 1)[1])
    opt.lr = 0.5
    params, states = train(opt, 1)
    assert (opt.lr, moves(params), states["_nfopt"]["count"]) == (0.5, [0.5, head_rate], 2)


@pytest.mark.parametrize(("name", "value"), [("momentum", None), ("lr", -1.0)])
def test_refused_setting_changes_nothing(name, value):
    opt = nfopt.SGD(PARAMS, lr=0.1, momentum=0.9)
    with pytest.raises(ValueError, match=name):
        setattr(opt, name, value)
    assert (opt.lr, opt.momentum, opt.get_hyper("head/w", "momentum")) == (0.1, 0.9, 0.9)


def test_setting_lr_after_the_caller_traced_step_is_refused():
    opt = nfopt.SGD(PARAMS, lr=0.1)
    jax.jit(opt.step)(PARAMS, GRADS, opt.states())
    with pytest.raises(nfopt.NfoptError, match=r"keep the old lr.*overrides="):
        opt.lr = 0.5
    assert moves(train(opt, 1)[0]) == [0.1, 0.1]


def test_describe_shows_each_group_and_allocates_nothing():
    shapes = {"body": (7, 11), "head": (13,), "stem": (17,)}
    params = {name: {"w": np.ones(shape, np.float32)} for name, shape in shapes.items()}
    groups = [{**HEAD, "opt": nfopt.Adam, "lr": 0.125}, {"match": "stem/*", "frozen": True}]
    opt = nfopt.SGD(params, lr=nfopt.CosineDecay(0, 0.5, 10), momentum=0.75, groups=groups)
    with compilations() as seen:
        text = str(opt.describe())
    assert not seen
    for name, cells in {
        "head": ["Adam", "lr=0.125", "head/w", " 13 ", " 108 "],
        "group_1": ["frozen", "stem/w", " 17 "],
        "default": ["SGD", "CosineDecay", "momentum=0.75", "body/w", " 77 ", " 312 "],
    }.items():
        row = re.search(rf"^{name} .*(\n .*)*", text, re.MULTILINE).group() + " "
        assert [cell for cell in cells if cell not in row.replace("\n", " ")] == []


def test_metrics_are_each_trained_groups_rate():
    params = PARAMS | {"stem": GRADS["head"], "ice": GRADS["head"]}
    groups = [{**HEAD, "lr": 0.5}, {"match": "stem/*"}, {"match": "ice/*", "frozen": True}]
    opt = nfopt.SGD(params, lr=ramp, groups=groups)
    _, states = opt.step(params, params, opt.states())
    for itr, rate in [(None, 0.2), (0, 0.1), (6, 0.7)]:
        expected = {"lr/head": 0.5, "lr/group_1": rate, "lr/default": rate}
        for metrics in (opt.metrics, jax.jit(opt.metrics)):
            got = {key: float(value) for key, value in metrics(states, itr).items()}
            assert got == pytest.approx(expected)


def test_eval_params_of_a_plain_optimizer_are_the_params():
    opt = nfopt.Adam(PARAMS, lr=0.1)
    params, states = train(opt, 1)
    chex.assert_trees_all_equal(opt.eval_params(params, states), params)


def two_steps(lr, momentum):
    opt = nfopt.SGD(PARAMS, lr, momentum=momentum, groups=[{**HEAD, "lr": 2 * lr}])
    return train(opt, 2)[0]


def test_built_inside_jit_with_traced_values():
    with jax.checking_leaks():
        assert moves(jax.jit(two_steps)(0.1, 0.5)) == [0.25, 0.5]


def test_built_inside_vmap_for_a_sweep():
    params = jax.vmap(two_steps)(np.float32([0.1, 0.2]), np.float32([0.5, 0.0]))
    np.testing.assert_allclose(params["head"]["w"][:, 0], [1.5, 1.2], rtol=1e-6)


def test_differentiable_by_a_hyperparameter():
    slopes = jax.grad(lambda *hypers: two_steps(*hypers)["body"]["w"][0, 0], (0, 1))(0.1, 0.5)
    np.testing.assert_allclose(slopes, [-2.5, -0.1], rtol=1e-6)


SGD_ARGS = "lr weight_decay=None momentum=None dampening=0 nesterov=None"
SIGNATURES = {
    "SGD": SGD_ARGS,
    "SGD_AGC": f"{SGD_ARGS} clipping=0.01 eps=0.001 unit_axis=None",
    "Adam": "lr beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=None use_adamw=None amsgrad=False"
    " eps_root=0 nesterov=False",
    "AdamW": "lr beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=0.01 use_adamw=True amsgrad=False"
    " eps_root=0 nesterov=False",
    "Adamax": "lr=0.002 beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=None",
    "RMSProp": "lr decay momentum=None weight_decay=None eps=1e-08",
    "Fromage": "lr weight_decay=None eps=1e-05",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_real(name):
    args = inspect.signature(getattr(nfopt, name)).parameters
    positional = [arg for arg in args.values() if arg.kind is arg.POSITIONAL_OR_KEYWORD]
    shown = " ".join(str(arg.replace(annotation=arg.empty)) for arg in positional)
    assert shown == f"params {SIGNATURES[name]}"
    assert {"groups", "lr_scales", "replicated"} <= set(args)


def test_positional_arguments_follow_the_signature():
    opt = nfopt.RMSProp(PARAMS, 0.1, 0.2, 0.3, 0.4, 0.5)
    got = (opt.lr, opt.decay, opt.momentum, opt.weight_decay, opt.eps)
    assert got == (0.1, 0.2, 0.3, 0.4, 0.5)


@pytest.fixture
def lion(own_registry):
    @nfopt.register
    @dataclasses.dataclass(frozen=True)
    class Lion(nfopt.Rule):
        lr: float = nfopt.hyper(within="[0, inf)")
        beta: float = nfopt.hyper(0.9, "[0, 1)")
        gain: float = 1.0

        def init(self, param):
            return {"trace": jnp.zeros_like(param)}

        def update(self, param, grad, buffers, t):
            trace = self.beta * buffers["trace"] + (1 - self.beta) * grad
            return param - self.lr * self.gain * t * jnp.sign(trace), {"trace": trace}

    return Lion


def test_users_rule_from_a_config(lion):
    config = {"opt": "lion", "lr": 0.1, "beta": 0.5, "groups": [{**HEAD, "gain": ramp}]}
    opt = nfopt.from_config(PARAMS, config)
    params, states = train(nfopt.from_config(PARAMS, opt.to_config()), 2)
    assert moves(params) == [0.1 + 0.2, 0.01 + 0.04]
    np.testing.assert_array_equal(states["body"]["w"]["trace"], 0.75)


def test_users_rule_in_a_group_takes_overrides(lion):
    opt = nfopt.SGD(PARAMS, lr=0.1, groups=[{**HEAD, "opt": lion, "lr": 0.2}])
    assert moves(opt.step(PARAMS, GRADS, opt.states(), overrides={"gain": 2.0})[0]) == [0.1, 0.4]


def test_users_rule_is_checked_like_a_built_in_one(lion):
    with pytest.raises(ValueError, match=r"beta.*\[0, 1\)"):
        nfopt.from_config(PARAMS, {"opt": "Lion", "lr": 0.1, "beta": 1})
    with pytest.raises(ValueError, match="lr"):
        nfopt.from_config(PARAMS, {"opt": "Lion"})
