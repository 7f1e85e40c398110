"""Without a `Model`, a step is the one that hand-written layouts give, or it is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.arrays.layouts import Layout
from nfopt.plan.inference import infer
from nfopt.plan.params import read_params
from nfopt.plan.readings import Need
from tests.support import library_models
from tests.support.library_models import CASES, KEY, line_in
from tests.support.reference import assert_close

VECTORS = [{"kind": "vector", "opt": "SGD", "lr": 0.1}]
CONFIGS = {
    **{name: {"opt": name, "lr": 0.1} for name in ("LARS", "Fromage", "SGD_AGC", "LAMB")},
    "Adafactor": {"opt": "Adafactor", "lr": 0.1, "min_dim_size_to_factor": 2},
    "Muon": {"opt": "Muon", "lr": 0.1, "groups": VECTORS},
    "kind": {"opt": "AdamW", "lr": 0.1, "groups": [{"kind": "vector", "weight_decay": None}]},
}


def shaped(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


def readings(params):
    return infer(read_params(params, None, None)[0])


@pytest.mark.parametrize("name", CASES)
def test_what_the_tree_is_sure_of_is_what_was_written_by_hand(name):
    case = library_models.case(name)
    shapes, doubtful = read_params(case.shapes, None, None)[0].shapes, set()
    for path, reading in readings(case.shapes).items():
        shape = shapes[path].shape
        expected = Layout.of("".join(case.of(path)[1:]), shape)
        assert reading.is_vector in (None, not expected.is_matrix), path
        if reading.doubt:
            doubtful.add(path)
        else:
            assert reading.layout.without_ones(shape) == expected.without_ones(shape), path
    assert name.endswith("along_1") or doubtful <= {"places"}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (shaped(w=(4, 3), b=(4,)), {"w": "oi", "b": "o"}),
        (shaped(w=(16, 1), b=(1,)), {"w": "io", "b": "o"}),
        (shaped(w=(2, 5, 1), b=(2, 1)), {"w": "sio", "b": "so"}),
        (shaped(w=(2, 3, 4, 5), b=(2, 3, 5)), {"w": "ssio", "b": "sso"}),
        (shaped(w=(4, 4, 5), b=(4, 5)), {"w": None, "b": None}),
        (
            shaped(w1=(2, 4, 5), b1=(2, 5), ln=(2, 4), table=(9, 4)),
            {"w1": "sio", "ln": None, "table": "io"},
        ),
        (shaped(a=(2, 4, 5), c=(2, 5)), {"a": None, "c": None}),
        (shaped(a=(6, 2), b=(2, 6)), {"a": "io", "b": "io"}),
        (shaped(kernel=(2, 4, 5), scale=(2, 4)), {"kernel": "sio", "scale": "so"}),
        (shaped(scale=(4, 5), offset=(4, 5)), {"scale": "oo"}),
        (shaped(scale=(4, 2), kernel=(5, 2, 4)), {"scale": None}),
        ({"a": shaped(weight=(3, 8)), "c": shaped(weight=(3, 8, 16))}, {"a/weight": None}),
        (shaped(kernel=(8, 4, 8), bias=(8, 4)), {"kernel": None}),
        (
            {"conv1_d": shaped(w=(3, 4, 5)), "c": shaped(w=(7, 7, 4, 4))},
            {"conv1_d/w": "iio", "c/w": "iiio"},
        ),
        (shaped(weight=(2, 4), bias=(2, 4)), {"weight": "oo"}),
        (
            shaped(a=(3, 3, 4, 5), c=(1, 7, 4, 5), d=(2, 4, 8, 16), e=(8, 8, 3, 3)),
            {"a": "iiio", "c": "iiio", "d": None, "e": None},
        ),
        (
            {"a": shaped(w=(4, 3), b=(4,)), "c": shaped(w=(4, 4), b=(4,))},
            {"a/w": "oi", "c/w": None},
        ),
        (
            {"__layer_stack_no_per_layer/a": shaped(c=(2, 3), d=(2,))},
            {"__layer_stack_no_per_layer/a/c": "so"},
        ),
    ],
)
def test_small_trees(shapes, expected):
    found = {p: None if x.doubt else x.layout.letters for p, x in readings(shapes).items()}
    assert {path: found[path] for path in expected} == expected


def one_step(params, source, config):
    opt = nfopt.from_config(source, config)
    return opt.step(params, jax.tree.map(np.cos, params), opt.init(params))[0]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_named_stack_steps_as_its_layers_do(name):
    rng, shapes = (
        np.random.default_rng(0),
        {"norm": {"scale": (4,)}, "mlp": {"w": (4, 5), "b": (5,)}},
    )
    draw = functools.partial(jax.tree.map, is_leaf=lambda x: isinstance(x, tuple))
    layers = [draw(lambda x, i=i: rng.normal(0, 4**i, x).astype("f"), shapes) for i in range(2)]
    stacked = functools.partial(jax.tree.map, lambda *x: np.stack(x))
    params = {"body": stacked(*layers)}
    expected = {"body": stacked(*one_step(layers, layers, CONFIGS[name]))}
    assert_close(one_step(params, params, CONFIGS[name]), expected, atol=1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_stack_along_axis_1_is_refused_unless_only_the_kind_is_asked(name):
    case = library_models.case("nnx_along_1")
    nfopt.AdamW(case.shapes, 0.1, groups=[{"match": "body/*", "lr": 0.2}])
    if name == "kind":
        opt = nfopt.from_config(case.shapes, CONFIGS[name])
        for path in opt._plan.trained:
            assert (opt.get_hyper(path, "weight_decay") is None) == (case.of(path)[0] == "vector")
    else:
        with pytest.raises(NfoptError, match=r"needs the layout of 'body/.*read_model"):
            nfopt.from_config(case.shapes, CONFIGS[name])


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "nfnet", "lstm", "haiku_unrolled"])
def test_ordinary_haiku_models_build_with_nothing_added(name):
    for config in (CONFIGS[key] for key in ("SGD_AGC", "Muon", "kind")):
        opt = nfopt.from_config(library_models.case(name).shapes, config)
        assert "layouts" not in opt.to_config() or config["opt"] == "Muon"


@pytest.mark.parametrize("shape", [(2, 4, 8, 16), (2, 3, 4)])
def test_muon_does_not_guess_and_the_other_rules_keep_their_own_reading(shape):
    params = {"w": np.random.default_rng(0).normal(size=shape).astype("f")}
    with pytest.raises(NfoptError, match=r"Muon needs the layout of 'w'.*read_model"):
        nfopt.Muon(params, 0.1)
    for config in (CONFIGS["SGD_AGC"], CONFIGS["Adafactor"]):
        as_stored = one_step(params, params, config | {"layouts": {"*": None}})
        assert_close(one_step(params, params, config), as_stored, atol=0)


def test_a_rule_of_ones_own_is_asked_only_if_it_mixes_elements():
    def rule(direction):
        members = {"direction": lambda self, p, g, b, t: (direction(g), b)}
        return type("Own", (nfopt.Rule,), members | {"__annotations__": {"lr": float}})

    params = shaped(a=(2, 4, 5), c=(2, 5))
    assert readings(params)["a"].suffices is Need.NOTHING
    nfopt.from_config(params, {"opt": rule(jnp.sign), "lr": 1})
    nfopt.SGD_AGC(params, 1, clipping=None)
    for config in ({"opt": rule(lambda g: g / jnp.linalg.norm(g))}, {"opt": "optax.lamb"}):
        with pytest.raises(NfoptError, match="needs the layout"):
            nfopt.from_config(params, config | {"lr": 1})


def test_nfnets_classes_read_shapes_as_nfnets_does():
    params = {"w": np.float32(np.arange(40).reshape(2, 4, 5)), "b": np.ones((2, 5), "f")}
    opt = nfopt.nfnets.Fromage(params, 0.1)
    got, _ = opt.step(params, jax.tree.map(np.cos, params), opt.states())
    assert_close(
        got, one_step(params, params, CONFIGS["Fromage"] | {"layouts": {"*": None}}), atol=0
    )


# The train step.


def scanned(params, key, x):
    return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["a"])[0])


def penalized(params, key, x):
    return jnp.sum(jax.grad(scanned, 2)(params, key, x) ** 2)


def outputs_first(params, key, x):
    return jnp.mean(x @ params["a"].T)


def gains(params, key, x):
    return jnp.mean(jax.lax.scan(lambda x, gain: (x * gain, None), x, params["a"])[0] + params["c"])


def heads(params, key, x):
    return jnp.mean(jnp.einsum("nhk,hkd->nd", x.reshape(-1, 2, 2), params["a"]))


WAYS = {
    "jit": dict,
    "pmap": lambda: {"devices": 2, "micro_batches": 2},
    "mesh": lambda: {"mesh": jax.make_mesh((2,), ("data",))},
    "fsdp": lambda: {"mesh": jax.make_mesh((2,), ("data",)), "fsdp": True},
}


def lowered(loss, shape, config, way="jit"):
    params = {"a": np.ones(shape, "f"), "c": np.ones(4, "f")}
    step = nfopt.make_train_step(loss, nfopt.from_config(params, config), **WAYS[way]())
    return step.lower(step.init(KEY, params), np.ones((4, 4), "f"))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
@pytest.mark.parametrize(
    ("loss", "shape", "name", "letters", "way"),
    [
        (scanned, (3, 4, 4), "LAMB", "sio", "jit"),
        (penalized, (3, 4, 4), "LAMB", "sio", "jit"),
        (outputs_first, (3, 4), "Muon", "oi", "pmap"),
        (outputs_first, (3, 4), "SGD_AGC", "oi", "mesh"),
        (gains, (3, 4), "kind", "so", "fsdp"),
    ],
)
def test_the_train_step_refuses_what_the_loss_contradicts(loss, shape, name, letters, way):
    with pytest.raises(NfoptError, match=f"uses 'a' as '{letters}'.*read_model") as raised:
        lowered(loss, shape, CONFIGS[name], way)
    lowered(loss, shape, CONFIGS[name] | line_in(raised.value), way)


@pytest.mark.parametrize(
    ("loss", "shape", "config"),
    [
        (scanned, (3, 4, 4), CONFIGS["kind"]),
        (scanned, (3, 4, 4), CONFIGS["LAMB"] | {"layouts": {"*": None}}),
        (outputs_first, (3, 4), CONFIGS["LAMB"]),
        (heads, (2, 2, 5), CONFIGS["SGD_AGC"]),
        (lambda params, key, x: jnp.sum((params["a"] - x) ** 2), (4, 4), CONFIGS["Muon"]),
    ],
)
def test_it_takes_what_changes_no_step_or_is_given(loss, shape, config):
    assert lowered(loss, shape, config).as_text()
