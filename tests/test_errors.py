"""Every error names the place, the value and the fix."""

import contextlib
import re

import jax
import numpy as np
import pytest

import nfopt

X = np.ones(3, np.float32)
PARAMS = {"body": {"w": np.ones((2, 3), np.float32), "b": X}, "head": {"w": X}}
BODY, TOP = ({name: PARAMS[name]} for name in PARAMS)
HEAD = {"name": "classifier", "match": "head/*"}
COSINE = {"schedule": "CosineDecay", "min_val": 0, "max_val": 0.1, "num_steps": 10}


@contextlib.contextmanager
def refused(*phrases):
    """Expects a ValueError whose message has every phrase, in any letter case."""
    with pytest.raises(ValueError) as error:  # noqa: PT011
        yield
    message = str(error.value)
    assert [p for p in phrases if not re.search(re.escape(p), message, re.I)] == [], message


def cases(*rows):
    """Parametrizes by a `given` value and the phrases that its error must have."""
    return pytest.mark.parametrize(
        ("given", "phrases"),
        [pytest.param(given, phrases, id=" ".join(phrases)) for given, *phrases in rows],
    )


@cases(
    ({"momentun": 0.9}, "momentun", "did you mean 'momentum'"),
    ({"group": [HEAD]}, "'group'", "did you mean 'groups'"),
    ({"beta1": 0.9}, "beta1", "SGD"),
    ({"momentun": None}, "momentun", "did you mean 'momentum'"),
    ({"lr_scales": {"haed/*": 0.5}}, "lr_scales", "haed/*", "head/w"),
    ({"lr_scales": {"head/*": -0.5}}, "lr_scales", "head/*", "-0.5"),
    ({"lr_scales": {"head/*": "half"}}, "lr_scales", "head/*", "half"),
    ({"lr_scales": 0.5}, "lr_scales", "0.5"),
    ({"groups": HEAD}, "groups", "list"),
    ({"groups": ["head/*"]}, "head/*", "mapping"),
    ({"replicated": True}, "replicated", "body/w"),
)
def test_top_level(given, phrases):
    with refused(*phrases):
        nfopt.SGD(PARAMS, lr=0.1, **given)


@cases(
    ({"learning_rate": 0.1}, "learning_rate", "did you mean 'lr'"),
    ({"weight_decy": None}, "weight_decy", "did you mean 'weight_decay'"),
    ({"frozn": True}, "frozn", "did you mean 'frozen'"),
    ({"clipping": 0.01}, "clipping", "SGD"),
    ({"opt": "Adam", "lr": 0.1, "momentum": 0.9}, "momentum", "Adam"),
    ({"opt": "Adan", "lr": 0.1}, "Adan", "did you mean 'Adam'"),
    ({"opt": dict, "lr": 0.1}, "opt", "dict"),
    ({"opt": "Adam"}, "Adam", "lr"),
    ({"opt": "RMSProp", "lr": 0.1}, "RMSProp", "decay"),
    ({"opt": "Adam", "lr": 0.1, "beta2": 1.5}, "beta2", "1.5", "[0, 1)"),
    ({"momentum": -0.5}, "momentum", "-0.5", "[0, inf)"),
    ({"lr": None}, "lr", "None"),
    ({"frozen": True, "lr": 0.1}, "frozen", "lr"),
    ({"frozen": "false"}, "frozen", "'false'"),
    ({"match": "haed/*"}, "haed/*", "head/w"),
    ({"match": "w"}, "'w'", "head/w"),
    ({"match": "HEAD/*"}, "HEAD/*", "head/w"),
    ({"match": ["head/*", "body/bias"]}, "body/bias", "body/b"),
    ({"match": []}, "match=[]", "picks nothing"),
    ({"match": 3}, "match", "3"),
    ({"regex": "head"}, "regex", "'head'", "head/w"),
    ({"regex": "*/w"}, "regex", "*/w", "use match"),
    ({"min_ndim": 2}, "min_ndim=2", "picks nothing", "head/w (3,)"),
    ({"max_ndim": "one"}, "max_ndim", "one"),
    ({"where": lambda path, array: False}, "where", "picks nothing"),
    ({"where": "ndim > 1"}, "where", "ndim > 1"),
    ({"params": {"haed": {"w": X}}}, "haed/w", "head/w"),
)
def test_in_a_group(given, phrases):
    with refused("classifier", *phrases):
        nfopt.SGD(PARAMS, lr=0.1, groups=[HEAD | given])


@cases(
    ([HEAD, {"match": "*/b", "lr": -1}], "group_1", "lr", "-1"),
    ([{"name": "all", "match": "*/w"}, HEAD], "classifier", "'all' comes first", "head/w"),
    ([HEAD, HEAD | {"match": "*/b"}], "classifier", "name"),
    ([HEAD | {"name": "default"}], "default", "name"),
    ([{"match": "head/*", "name": 3}], "name", "3"),
)
def test_between_groups(given, phrases):
    with refused(*phrases):
        nfopt.SGD(PARAMS, lr=0.1, groups=given)


@pytest.mark.parametrize(
    ("rule", "name", "value", "allowed"),
    [
        ("SGD", "lr", -0.1, "[0, inf)"),
        ("SGD", "lr", float("inf"), "[0, inf)"),
        ("SGD", "lr", float("nan"), "[0, inf)"),
        ("SGD", "lr", np.float32(-2), "[0, inf)"),
        ("SGD", "lr", "0.1", "number"),
        ("SGD", "lr", True, "number"),
        ("SGD", "lr", [0.1, 0.2], "number"),
        ("SGD", "weight_decay", -0.1, "[0, inf)"),
        ("SGD", "dampening", 1.5, "[0, 1]"),
        ("SGD_AGC", "clipping", -0.1, "0, inf)"),
        ("Adam", "beta1", 1, "[0, 1)"),
        ("Adam", "eps", -0.1, "[0, inf)"),
        ("Adamax", "beta2", -0.1, "[0, 1)"),
        ("RMSProp", "decay", 1.5, "[0, 1]"),
        ("Fromage", "eps", -0.1, "[0, inf)"),
    ],
)
def test_value_out_of_range(rule, name, value, allowed):
    with refused(name, str(value), allowed):
        getattr(nfopt, rule)(PARAMS, **{"lr": 0.1, name: value})


def test_top_level_is_checked_even_when_every_group_has_its_own_value():
    with refused("lr", "-1"):
        nfopt.SGD(PARAMS, lr=-1, groups=[{"lr": 0.1}])


@cases(
    ({"betas": (0.9,)}, "betas", "(0.9,)"),
    ({"betas": 0.9}, "betas", "0.9"),
    ({"betas": (0.9, 1.5)}, "beta", "1.5", "[0, 1)"),
    ({"betas": (0.8, 0.9), "beta1": 0.5}, "betas", "beta1"),
)
def test_betas(given, phrases):
    with refused(*phrases):
        nfopt.Adam(PARAMS, lr=0.1, **given)


@cases(
    ({"lr": 0.1}, "opt"),
    ({"opt": "SGD"}, "SGD", "lr"),
    ({"optimizer": "SGD", "lr": 0.1}, "optimizer", "did you mean 'opt'"),
    ({"opt": "RMSPorp", "lr": 0.1}, "RMSPorp", "did you mean 'RMSProp'"),
    ({"opt": "SGD", "learning_rate": 0.1}, "learning_rate", "did you mean 'lr'"),
    ({"opt": "SGD", "lr": COSINE | {"schedule": "Cosin"}}, "lr", "Cosin", "CosineDecay"),
    ({"opt": "SGD", "lr": COSINE | {"num_step": 5}}, "lr", "did you mean 'num_steps'"),
    ({"opt": "SGD", "lr": COSINE | {"num_steps": -5}}, "lr", "num_steps", "-5"),
    ({"opt": "SGD", "lr": COSINE | {"max_val": "high"}}, "lr", "max_val", "high"),
    ({"opt": "SGD", "lr": {"schedule": "CosineDecay", "min_val": 0}}, "lr", "max_val"),
    ({"opt": "SGD", "lr": {"max_val": 0.1}}, "lr", "schedule"),
    ({"name": "SGD", "kwargs": {"lr": 0.1, "nestrov": True}}, "did you mean 'nesterov'"),
    ({"name": "SGD", "opt": "Adam", "kwargs": {"lr": 0.1}}, "name", "opt"),
    ({"name": "SGD", "lr": 0.2, "kwargs": {"lr": 0.1}}, "lr", "kwargs"),
    ({"groups": [HEAD | {"opt": "SGD", "lr": 0.1}]}, "body/w", "no group", "opt"),
    ({"lr": 0.1, "groups": [{"opt": "SGD", "lr": 0.2}]}, "lr", "opt"),
    ({"groups": [HEAD, {"opt": "SGD", "lr": 0.2}]}, "classifier", "opt"),
    (["SGD"], "mapping"),
)
def test_in_a_config(given, phrases):
    with refused(*phrases):
        nfopt.from_config(PARAMS, given)


def test_error_in_a_file_names_the_file_and_the_group(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("{opt: SGD, lr: 0.1, groups: [{name: gains, max_ndim: 1, momentum: -1}]}")
    with refused("recipe.yaml", "gains", "momentum", "-1"):
        nfopt.from_config(PARAMS, path)


@cases(
    (
        [{"name": "all", "params": PARAMS}, {"name": "top", "params": TOP}],
        "head/w",
        "'all'",
        "'top'",
    ),
    ([{"params": BODY}, {"match": "head/*", "lr": 0.5}], "Item 1", "no 'params'", "groups="),
    ({"a/b": {"c": X}, "a": {"b/c": X}}, "a/b/c", "path"),
    ({"_nfopt": X}, "_nfopt", "reserved"),
)
def test_in_the_params(given, phrases):
    with refused(*phrases):
        nfopt.SGD(given, lr=0.1)


def test_parameter_in_two_subtrees_of_the_groups_argument():
    with refused("head/w", "two subtrees", "group_0", "group_1", "remove"):
        nfopt.SGD(PARAMS, lr=0.1, groups=[{"params": TOP}, {"params": PARAMS}])


@pytest.fixture
def opt():
    return nfopt.SGD(PARAMS, lr=0.1, momentum=0.9, groups=[HEAD | {"momentum": None}])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@cases(
    (BODY, "gradient", "head/w", "missing"),
    (PARAMS | {"tail": {"w": X}}, "extra gradient", "tail/w"),
    (BODY | {"head": {"w": X[:1]}}, "gradient", "head/w", "(1,)", "(3,)"),
    (BODY | {"head": {"w": X[0]}}, "gradient", "head/w", "()", "(3,)"),
    (BODY | {"head": {"w": {"inner": X}}}, "gradient", "head/w"),
)
def test_gradients(opt, wrap, given, phrases):
    with refused(*phrases):
        wrap(opt.step)(PARAMS, given, opt.states())


@cases(
    (BODY, "head/w", "missing"),
    (PARAMS | {"tail": {"w": X}}, "tail/w"),
    (BODY | {"head": {"w": X[:1]}}, "head/w", "(1,)", "(3,)"),
)
def test_params_other_than_those_it_was_built_for(opt, given, phrases):
    with refused(*phrases):
        opt.step(given, given, opt.states())
    with refused(*phrases):
        opt.init(given)


STEP = np.int32(0)


@pytest.mark.parametrize("member", ["step", "plugin"])
@cases(
    ({"head": {}}, "state", "head/w", "missing"),
    ({"tail": {"w": {"step": STEP}}}, "state", "tail/w", "adopt"),
    ({"head": {"w": {"step": STEP, "momentum": X}}}, "head/w", "momentum", "adopt"),
    ({"body": {"w": {"step": STEP}}}, "body/", "missing", "adopt"),
    ({"body": dict.fromkeys("wb", {"step": STEP, "momentum": X})}, "body/w", "(3,)", "(2, 3)"),  # noqa: RUF024
)
@pytest.mark.sampled(2)
def test_states(opt, member, given, phrases):
    args = (PARAMS, PARAMS) if member == "step" else ()
    with refused(*phrases):
        getattr(opt, member)(*args, opt.init(PARAMS) | given)
    assert jax.tree.structure(opt.states()) == jax.tree.structure(opt.init(PARAMS))


def test_states_that_are_not_a_mapping(opt):
    with refused("states", "opt.states()", "None"):
        opt.step(PARAMS, PARAMS, None)


@pytest.mark.parametrize("stray", ["params", "grads", "states"])
def test_stray_device_axis(opt, stray):
    args = {"params": PARAMS, "grads": PARAMS, "states": opt.states()}
    args[stray] = nfopt.broadcast(args[stray])
    with refused("stray device axis", "pmap", "nfopt.gather"):
        opt.step(**args)


def test_missing_device_axis():
    stacked = jax.device_get(nfopt.broadcast(PARAMS))
    opt = nfopt.SGD(stacked, lr=0.1)
    with refused("missing device axis", "replicated=True"):
        opt.step(PARAMS, PARAMS, opt.states())


def test_itr_that_is_not_a_scalar(opt):
    with refused("itr", "one number", "[0, 1, 2]"):
        opt.step(PARAMS, PARAMS, opt.states(), np.arange(3))


@cases(
    ({"learning_rate": 0.1}, "learning_rate", "did you mean 'lr'"),
    ({"clasifier": {"lr": 0.1}}, "clasifier", "did you mean 'classifier'"),
    ({"classifier": {"lrr": 0.1}}, "classifier", "lrr", "did you mean 'lr'"),
    ({"classifier": 0.1}, "classifier", "0.1", "mapping"),
    ({"nesterov": True}, "nesterov", "flag"),
    ({"beta1": 0.5}, "beta1", "no hyperparameter or group in use"),
    ({"weight_decay": 0.1}, "weight_decay", "switched off", "such as 0"),
    ({"classifier": {"momentum": 0.5}}, "classifier", "momentum", "switched off"),
    ({"momentum": None}, "momentum", "None"),
    ({"lr": X}, "lr", "one number", "[1., 1., 1.]"),
    ({"lr": -1.0}, "lr", "-1.0"),
)
def test_overrides(opt, given, phrases):
    with refused("overrides", *phrases):
        opt.step(PARAMS, PARAMS, opt.states(), overrides=given)


def test_step_keyword_that_nothing_takes(opt):
    with pytest.raises((TypeError, ValueError), match="grad_fn"):
        opt.step(PARAMS, PARAMS, opt.states(), grad_fn=lambda params: params)


def test_looking_up_what_is_not_there(opt):
    with refused("haed/w", "head/w"):
        opt.get_hyper("haed/w", "lr")
    with refused("haed/w", "head/w"):
        opt.get_opt_params("haed/w", 0)
    with refused("momentun", "did you mean 'momentum'"):
        opt.get_hyper("body/w", "momentun")


def test_setting_that_would_change_the_buffers(opt):
    with refused("momentum", "buffers", "adopt"):
        opt.momentum = None


def test_setting_a_misspelt_hyperparameter(opt):
    with pytest.raises((AttributeError, ValueError), match=r"learning_rate.*'lr'"):
        opt.learning_rate = 0.5


def test_gathering_a_tree_with_no_device_axis():
    with refused("scale", "axis"):
        nfopt.gather({"scale": np.float32(1)})
