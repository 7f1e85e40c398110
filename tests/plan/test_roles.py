"""The selector `role`, and what an optimizer that is built from a `Model` shows and records."""

import json

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.cli.main import main
from nfopt.cli.schema import schema
from nfopt.rules.registry import RULES
from tests.support import library_models
from tests.support.cases import required_only
from tests.support.library_models import KEY
from tests.support.paths import ROOT

PARAMS = {
    "a": np.ones((9, 4), "f"),
    "c": np.float32(np.random.default_rng(0).normal(size=(2, 4, 4))),
    "d": np.ones((2, 4), "f"),
    "e": np.ones((4, 1), "f"),
}
FAST = ROOT / "configs" / "fast.yaml"


def forward(params, ids):
    def layer(x, own):
        return jnp.tanh(x @ own[0] + own[1]), None

    return jax.lax.scan(layer, params["a"][ids], (params["c"], params["d"]))[0] @ params["e"]


def read():
    return nfopt.read_model(forward, PARAMS, np.arange(3))


MODEL = read()
ENDS = {"role": ["vector", "embedding", "head"], "opt": "SGD", "lr": 0.1}


def test_every_constructor_takes_a_model():
    built = [
        getattr(nfopt, name)(MODEL, groups=[ENDS], **dict([*required_only(name).items()][1:]))
        for name in RULES
    ]
    built.append(nfopt.Hybrid(MODEL, groups=[ENDS, {"opt": "LAMB", "lr": 1}]))
    built.append(nfopt.SAMSGD(MODEL, 0.1, groups=[ENDS]))
    built.append(nfopt.nfnets.Fromage(MODEL, 0.1, groups=[ENDS]))
    for opt in built:
        assert opt._plan.leaves["c"].layout.letters == "sio"


def test_a_role_may_pick_nothing_and_its_group_may_still_be_named():
    groups = {"first": {"role": "Input", "lr": 2}, "last": {"role": "head", "lr": 3}}
    config = {"opt": "SGD", "lr": 1, "groups": groups, "lookahead": {"groups": {"first": {"k": 2}}}}
    opt = nfopt.from_config(MODEL, config)
    assert [opt.get_hyper(path, "lr") for path in PARAMS] == [1, 1, 1, 3]
    assert opt.metrics(opt.states(), overrides={"first": {"lr": 5}}).keys() == {
        "lr/default",
        "lr/last",
    }
    assert nfopt.from_config(PARAMS, opt.to_config()).get_hyper("e", "lr") == 3


@pytest.mark.parametrize(
    ("source", "group", "message"),
    [
        (PARAMS, {"role": "head"}, r"role needs a Model.*read_model"),
        (MODEL, {"role": "heads"}, "role cannot be 'heads'.*'head'"),
        (MODEL, {"role": []}, r"role cannot be \[\]"),
        (MODEL, {"role": "head", "match": "z"}, "'z' picks nothing"),
    ],
)
def test_mistakes_are_named(source, group, message):
    with pytest.raises(NfoptError, match=message):
        nfopt.SGD(source, 0.1, groups=[group])


@pytest.mark.parametrize("rule", [nfopt.Muon, nfopt.NorMuon])
def test_muon_takes_a_table_or_a_head_only_if_a_group_names_it(rule):
    vectors = {"role": "vector", "opt": "SGD", "lr": 0.1}
    for more in ([], [{"kind": "matrix"}]):
        with pytest.raises(
            NfoptError, match=r"'a': .* the role 'embedding'.*role: \[embedding, head\]"
        ):
            rule(MODEL, 0.1, groups=[vectors, *more])
    opt = rule(MODEL, 0.1, groups=[vectors, {"match": "a"}, {"role": "head"}])
    assert "momentum" in opt.states()["e"]


def test_describe_and_the_command_show_roles_layouts_and_their_source(capsys):
    opt = nfopt.from_config(MODEL, FAST, layouts={"e": "oi"})
    assert [" ".join(line.split()) for line in opt.describe().splitlines()[-4:]] == [
        "a (9, 4) embedding io model (9, 4)",
        "c (2, 4, 4) hidden sio model 2 x (4, 4)",
        "d (2, 4) vector so model 2 x (4,)",
        "e (4, 1) head oi layouts (4,)",
    ]
    assert main(["check", str(FAST), "--model", f"{__name__}:read", "--devices", "2"]) == 0
    assert "c (2, 4, 4) hidden sio model 2 x (4, 4) hidden Muon" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize("name", ["linen_along_1", "convolutions", "equinox_stack"])
def test_to_config_builds_the_same_optimizer_without_the_model(name):
    opt = nfopt.from_config(library_models.model(name), FAST)
    config = json.loads(json.dumps(opt.to_config()))
    jsonschema.validate(config, schema())
    again = nfopt.from_config(library_models.case(name).shapes, config)
    for path, leaf in opt._plan.leaves.items():
        other = again._plan.leaves[path]
        assert (leaf.group.name, leaf.layers.layout) == (other.group.name, other.layers.layout)


def test_an_element_wise_rule_takes_sparse_gradients_and_sketches_whatever_the_model_says():
    params = {"a": np.ones((5, 4), "f"), "c": np.ones(5, "f")}
    model = nfopt.read_model(lambda p, x: x @ p["a"].T + p["c"], params, np.ones((2, 4), "f"))
    opt = nfopt.Adagrad(model, 1.0, sketch=4)
    grads = {path: nfopt.SparseGrad(jnp.array([0]), x[:1]) for path, x in params.items()}
    assert opt.step(params, grads, opt.states())[0]["a"][:, 0].tolist() == [0, 1, 1, 1, 1]


def state_of(opt):
    return nfopt.TrainState(PARAMS, None, opt.states(), KEY, 3)


def test_a_checkpoint_records_the_model(tmp_path, capsys):
    opt = nfopt.from_config(MODEL, FAST)
    nfopt.Checkpoints(tmp_path, opt).save(state_of(opt))
    assert main(["check", str(FAST), "--checkpoint", str(tmp_path)]) == 0
    assert not capsys.readouterr().err
    same = nfopt.from_config(PARAMS, opt.to_config())
    assert nfopt.Checkpoints(tmp_path, same).restore(state_of(same)).step == 3

    config = opt.to_config() | {"layouts": {"d": "so", "c": "iio"}}
    other = nfopt.from_config(PARAMS, config)
    with pytest.raises(NfoptError, match="the layout was sio and is now iio for 'c'"):
        nfopt.Checkpoints(tmp_path, other).restore(state_of(other))
