"""The `nfopt` command."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from ruamel.yaml import YAML

import nfopt
from nfopt.cli import plot
from nfopt.cli.main import main
from nfopt.plan.build import GROUP_KEYS, TOP_KEYS
from nfopt.plan.group import ENGINE_KEYS
from tests.support.paths import ROOT, SUPPORT

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
CONFIG = """\
opt: SGD
lr: {schedule: CosineDecay, min_val: 0, max_val: 0.1, num_steps: 500}
momentum: 0.9
groups:
  - {name: stem, match: "stem/*", frozen: true}
  - {name: head, match: "head/*", opt: Adam, lr: 1e-3}
lr_scales: {"body/*": 0.5}
clip_norm: 1
"""
MODEL = """\
import jax

def shapes():
    w = jax.ShapeDtypeStruct((100_000, 10_000), "float32")
    return {"stem": {"w": w}, "body": {"w": w}, "head": {"w": w}}

def broken():
    return 1 / 0

def nothing():
    pass

import nfopt

@nfopt.register
class Typo(nfopt.Rule):
    lr: float
    def init(self, param):
        if param.ndim != 4:
            raise ValueError("It is for kernels.")
        return {"m": param}
    def update(self, param, grad, buffers, t): return param, {"m": buffers["mm"]}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, own_registry):
    """Runs a command in a folder with a config and a model: its status, and its lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("opt.yaml").write_text(CONFIG)
    Path("net.py").write_text(MODEL)

    def run(*args):
        status = main(list(map(str, args)))
        return status, [
            " ".join(line.split()) for line in "".join(capsys.readouterr()).splitlines()
        ]

    yield run
    for name in ("net", "lion", "json_"):
        sys.modules.pop(name, None)


def test_alone_it_shows_the_groups(run):
    status, lines = run("check", "opt.yaml")
    assert status == 0
    assert {
        "stem frozen match=stem/*",
        "head Adam match=head/*",
        "default SGD all that is left",
        "lr x 0.5 for body/*",
        "inside ClipGlobalNorm(max_norm=1)",
    } <= set(lines)


@pytest.mark.parametrize("model", ["net:shapes", "./net.py:shapes"])
def test_with_a_model_it_shows_each_parameter_and_the_memory(run, model):
    status, lines = run("check", "opt.yaml", "--model", model)
    assert status == 0
    assert {
        "body/w (100000, 10000) default SGD 0.5 4,000,000,004",
        "head/w (100000, 10000) head Adam 8,000,000,004",
        "stem/w (100000, 10000) stem frozen 0",
        "State memory: 12 GB, beside 12 GB of params.",
        "With gradients, that is 32 GB (10.7 bytes a parameter). Without, as with "
        "update_in_backward, 24 GB (8 bytes a parameter).",
    } <= set(lines)


def test_with_a_checkpoint_it_also_compares_the_optimizers(run):
    params = {name: {"w": np.ones((2, 3), np.float32)} for name in ("stem", "body", "head")}
    opt = nfopt.from_config(params, "opt.yaml")
    with nfopt.Checkpoints("run", opt) as checkpoints:
        checkpoints.save(nfopt.TrainState(params, None, opt.states(), None, 3))
    status, lines = run("check", "opt.yaml", "--checkpoint", "run")
    assert (status, lines[-1]) == (0, "opt.yaml is valid.")
    assert "head/w (2, 3) head Adam 52" in lines
    Path("opt.yaml").write_text(CONFIG.replace("0.9", "0.8"))
    assert (
        "momentum was 0.9 and is now 0.8" in run("check", "opt.yaml", "--checkpoint", "run")[1][-1]
    )


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_the_example_configs_pass_without_a_warning(run, path):
    status, lines = run("check", path)
    assert (status, "is valid" in lines[-1]) == (0, True)


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("lr: 1e-3", "learning_rate: 1e-3", "", "opt.yaml, line 6: Group 'head': Unknown key"),
        ("1e-3}", "1e-3, amsgrad: yes, beta2: null}", "", "line 6: Group 'head'"),
        ('match: "head/*"', 'regex: "*/b"', "", "line 6: Group 'head': regex"),
        ('match: "head/*", opt: Adam', "max_ndim: 1, opt: Muon", "", "Muon is for matrices"),
        ('match: "stem/*", ', "", "", "line 6: Group 'head': It picks nothing"),
        ('"head/*"', '"stem/*", max_ndim: 1', "", "line 6: Group 'head': It picks nothing"),
        ('"head/*"', "[]", "", "line 6: Group 'head': match=[] picks"),
        ("opt: Adam", "opt: Typo", "--import net", "net.py, line 22: KeyError"),
        ("0.5}", "-1}", "", "line 7: lr_scales"),
        ("head/*", "tail/*", "--model net:shapes", "line 6: Group 'head': match 'tail/*' picks"),
        ("", "", "--model net", "MODULE:FUNCTION"),
        ("", "", "--model nte:shapes", "No module named 'nte'"),
        ("", "", "--model net:shape", "Did you mean 'shapes'"),
        ("", "", "--model net:broken", "net.py, line 8: ZeroDivisionError"),
        ("", "", "--model net:nothing", "must return the params"),
        ("", "", "--checkpoint absent", "absent has no checkpoint"),
        ("", "", "--plot absent/rates.png", "cannot be saved"),
        ("", "", "--steps 5", "--plot"),
    ],
)
def test_an_error_is_one_line(run, old, new, options, message):
    Path("opt.yaml").write_text(CONFIG.replace(old, new))
    status, (line,) = run("check", "opt.yaml", *options.split())
    assert (status, line.startswith("error: "), message in line) == (1, True, True), line


def test_as_a_process_it_exits_with_1_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "nfopt", "check", "absent.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: absent.yaml: The file cannot be read")


def test_the_plot_has_each_rate_and_every_other_schedule(run):
    assert run("check", "opt.yaml", "--plot", "rates.svg")[0] == 0
    assert "<svg" in Path("rates.svg").read_text()
    ramp = {"schedule": "optax.linear_schedule", "init_value": 0, "end_value": 0.5}
    config = {"opt": "SGD", "lr": 0.1, "momentum": 0.9, "ema": ramp | {"transition_steps": 200}}
    itrs, curves = plot.curves(nfopt.from_config(np.ones(2), config)._plan, None)
    assert (itrs[-1], {name: list(x) for name, x in curves.items()}) == (
        200,
        {"lr": ["default"], "decay": ["EMA"]},
    )
    np.testing.assert_allclose(curves["decay"]["EMA"], itrs / 400, atol=1e-6)


def test_list_shows_defaults_and_imported_rules(run):
    _, lines = run("list", "--import", SUPPORT / "lion.py")
    assert {
        "Lion(lr, beta1=0.9, beta2=0.99, weight_decay=0.0)",
        "Fromage(lr, weight_decay=None, eps=1e-05)",
        "CosineDecay(min_val, max_val, num_steps)",
        "ema(decay, warmup=False)",
    } <= set(lines)


@pytest.fixture
def validator(run):
    schema = json.loads("".join(run("schema", "--import", SUPPORT / "lion.py")[1]))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_the_example_configs(validator):
    for path in CONFIGS:
        validator.validate(YAML(typ="safe").load(path))


def test_the_schema_agrees_with_the_loader(validator):
    def loads(config):
        try:
            return bool(nfopt.from_config({"a": np.ones((2, 2)), "b": np.ones((2, 2))}, config))
        except nfopt.NfoptError:
            return False

    cosine = {"schedule": "cosinedecay", "min_val": 0, "max_val": 0.5, "num_steps": 9}
    for settings, valid in [
        ({"opt": "lion", "betas": [0.5, cosine]}, True),
        ({"opt": "optax.lion", "b1": 0.5}, True),
        ({"sketch": {"size": 0.5, "buffers": ["exp_avg"]}, "ema": 0.9}, True),
        ({"groups": [{"match": "a", "clipping": None, "state_dtype": "int8"}]}, True),
        ({"lookahead": {"groups": {"default": {"k": 2}}}}, True),
        ({"groups": {"head": {"match": "a", "eps": 0.1}}}, True),
        ({"groups": {"head": {"match": "a", "momentum": 0.9}}}, False),
        ({"groups": {"match": "a"}}, False),
        ({"opt": "Adan"}, False),
        ({"opt": "Hybrid"}, False),
        ({"beta1": 1}, False),
        ({"momentum": 0.9}, False),
        ({"lr": cosine | {"steps": 1}}, False),
        ({"groups": [{"match": "a", "momentum": 0.9}]}, False),
        ({"groups": [{"match": "a", "opt": "SGD"}]}, False),
        ({"ema": {"warmup": True}}, False),
        ({"accumulate": 0.5}, False),
        ({"ema": True}, False),
        ({"state_dtype": None}, True),
        ({"groups": [{"match": "a", "weight_decya": None}]}, False),
    ]:
        config = {"opt": "Adam", "lr": 0.1, **settings}
        assert validator.is_valid(config) == loads(config) == valid, settings


def test_the_schema_has_every_key_that_a_file_can_hold(validator):
    assert {*TOP_KEYS} <= validator.schema["properties"].keys()
    in_group = validator.schema["definitions"]["Adam"]["properties"]
    assert {*GROUP_KEYS, *ENGINE_KEYS} - in_group.keys() == {"params", "where"}


def test_groups_may_cover_for_a_top_level_without_a_rate(run):
    Path("opt.yaml").write_text("{opt: Adam, groups: [{max_ndim: 1, lr: 1}, {min_ndim: 2, lr: 2}]}")
    status, lines = run("check", "opt.yaml")
    assert (status, "must cover every parameter" in lines[-1]) == (0, True)


def test_a_model_file_may_print_parse_arguments_and_have_any_name(run):
    Path("json.py").write_text(
        f"import argparse; argparse.ArgumentParser().parse_args()\n{MODEL}print(1)"
    )
    assert run("check", "opt.yaml", "--model", "json.py:shapes")[0] == 0


@pytest.mark.parametrize(
    ("name", "arguments", "end"),
    [
        (
            "linear_schedule",
            {"end_value": 0, "transition_steps": 100, "transition_begin": 5000},
            5100,
        ),
        (
            "warmup_exponential_decay_schedule",
            {"peak_value": 1, "warmup_steps": 5000, "transition_steps": 10, "decay_rate": 0.5},
            5100,
        ),
        ("piecewise_constant_schedule", {"boundaries_and_scales": {5000: 0.1}}, 6000),
    ],
)
def test_the_plot_reaches_the_end_of_optaxs_schedules(name, arguments, end):
    lr = {"schedule": f"optax.{name}", "init_value": 0.1, **arguments}
    assert (
        plot.curves(nfopt.from_config(np.ones(2), {"opt": "SGD", "lr": lr})._plan, None)[0][-1]
        == end
    )


def test_a_stray_dash_gets_a_warning(run):
    Path("opt.yaml").write_text("opt: SGD\nlr: 0.1\ngroups:\n- match: head/*\n- lr: 1")
    assert "remove the dash" in run("check", "opt.yaml")[1][-1]
