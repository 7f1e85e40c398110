"""Config files as people save and type them, and as nobody should."""

import contextlib
import json
import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nfopt
from nfopt.cli.check import check
from nfopt.config.recipe import read_recipe
from nfopt.hypers import declared
from nfopt.plan.build import GROUP_KEYS, TOP_KEYS
from nfopt.plan.group import ENGINE_KEYS
from nfopt.rules.registry import RULES
from nfopt.schedules import SCHEDULES
from nfopt.storage.sketch import Sketch
from nfopt.wrappers.base import WRAPPERS

PARAMS = {name: {"w": np.ones((2, 2), "f"), "b": np.ones(2, "f")} for name in ("body", "head")}
CLEAN = {
    "yaml": """\
opt: SGD
lr:
  schedule: CosineDecay
  min_val: 0
  max_val: 0.001
  num_steps: 1000
momentum: 0.9
nesterov: true
groups:
  - name: head
    match: "head/*"
    opt: Adam
    lr: 0.25
    amsgrad: false
  - match: "*/b"
    weight_decay: "none"
lr_scales:
  "body/*": 0.5
clip_norm: 1.5
""",
    "json": """\
{"opt": "SGD",
 "lr": {
  "schedule": "CosineDecay",
  "min_val": 0,
  "max_val": 0.001,
  "num_steps": 1000},
 "momentum": 0.9,
 "nesterov": true,
 "groups": [
  {"name": "head",
   "match": "head/*",
   "opt": "Adam",
   "lr": 0.25,
   "amsgrad": false},
  {"match": "*/b",
   "weight_decay": "none"}],
 "lr_scales": {
  "body/*": 0.5},
 "clip_norm": 1.5}
""",
    "toml": """\
opt = "SGD"
momentum = 0.9
nesterov = true
clip_norm = 1.5
lr_scales = {"body/*" = 0.5}
[lr]
schedule = "CosineDecay"
min_val = 0
max_val = 0.001
num_steps = 1000
[[groups]]
name = "head"
match = "head/*"
opt = "Adam"
lr = 0.25
amsgrad = false
[[groups]]
match = "*/b"
weight_decay = "none"
""",
}
EXPECTED = {
    "opt": "SGD",
    "lr": {"schedule": "CosineDecay", "min_val": 0, "max_val": 0.001, "num_steps": 1000},
    "momentum": 0.9,
    "nesterov": True,
    "groups": [
        {"name": "head", "match": "head/*", "opt": "Adam", "lr": 0.25, "amsgrad": False},
        {"match": "*/b", "weight_decay": None},
    ],
    "lr_scales": {"body/*": 0.5},
    "clip_norm": 1.5,
}
each_format = pytest.mark.parametrize("ending", CLEAN)


@pytest.fixture
def load(tmp_path):
    def load(content, ending):
        path = tmp_path / f"opt.{ending}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return nfopt.from_config(PARAMS, path)

    return load


@each_format
def test_as_saved(load, ending):
    text = CLEAN[ending]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            content = text.replace("\n", newline).encode(encoding)
            assert load(content, ending.upper()).to_config() == EXPECTED


@each_format
def test_as_typed(load, ending):
    comment = "// don't: \"x" if ending == "json" else "# don't: \"x"
    for old, *news in [
        ("0.001", "1e-3", "1E-3", '"1e-3"', "'0.001'"),
        ("1000", "1_000", '"1_000"', "1e3"),
        ('"none"', "None", "null", "NULL", '"None"'),
        ("true", "yes", "True", "ON", '"yes"'),
        ("false", "no", "False", "off"),
        ("SGD", "sgd"),
        (" ", "\xa0"),
        ("CosineDecay", "COSINEDECAY"),
        ("momentum", "Momentum"),
        ("groups", "GROUPS"),
        ("num_steps", "Num_Steps"),
        ("\n", f"  {comment}\n\n"),
    ]:
        for new in news:
            assert load(CLEAN[ending].replace(old, new), ending).to_config() == EXPECTED, new


def test_spellings_of_one_format(load):
    for ending, old, new in [
        ("json", "1.5}", '1.5, /* a\n"b */ "$schema": "x//y",}'),
        ("yml", "opt: SGD", "%YAML 1.1\n---\nopt: SGD"),
        ("yml", "1.5\n", "!!float 1.5\n...\n---\n# nothing more\n"),
        ("yml", "    opt: Adam\n", "    <<: [{opt: Adam, lr: 1}, {opt: SGD}]\n"),
    ]:
        text = CLEAN[ending.replace("yml", "yaml")]
        assert load(text.replace(old, new), ending).to_config() == EXPECTED
    text = "{opt: Muon, lr: 1, scale: MATCH_ADAMW, groups: [{name: no, max_ndim: 1, frozen: yes}]}"
    config = load(text, "yaml").to_config()
    assert (config["scale"], config["groups"][0]["name"]) == ("match_adamw", "no")
    assert load("{opt: Adam, lr: 1, betas: !!python/tuple [0.5, 0]}", "yaml").betas == (0.5, 0)


@each_format
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "-0.25", "Group 'head': lr must be"),
        ("0.25", "0,25", "comma"),
        ("0.25", '"0,25"', "comma"),
        ("1000", "1,000", "comma"),
        ("amsgrad", "amsgard", "Did you mean 'amsgrad'"),
        ("Adam", "Adan", "Unknown optimizer"),
        ("CosineDecay", "Cosine", "Unknown schedule"),
        ("1000", "-1000", "num_steps must be at least 0"),
        ("head/*", "haed/*", "picks nothing"),
        ("body/*", "bdoy/*", "picks nothing"),
        ("1.5", "-1.5", "max_norm must be"),
        ("0.9", "1" + "0" * 400, "momentum must be a finite"),
    ],
    ids=lambda text: text[:12],
)
def test_an_error_gives_its_line(load, ending, old, new, message):
    line = CLEAN[ending].count("\n", 0, CLEAN[ending].index(old)) + 1
    with pytest.raises(nfopt.NfoptError, match=rf"opt\.{ending}, line {line}: .*{message}"):
        load(CLEAN[ending].replace(old, new, 1), ending)


DECAY = "schedule: optax.exponential_decay, init_value: 1, decay_rate: 0.5, transition_steps: 9"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("ending", "text", "message"),
    [
        ("yaml", "opt: SGD\nlr: 0.1\nlr: 0.2", "line 3: .*duplicate key 'lr'"),
        ("yaml", "opt: SGD\nlr: 0.1\nLR: 0.2", "line 3: .*duplicate key 'lr'"),
        ("yaml", "<<: {opt: SGD}\nlr: 0.1\nlr: 0.2", "line 3: .*duplicate key 'lr'"),
        ("json", '{"opt": "SGD", "lr": 0.1,\n"lr": 0.2}', "line 2: .*duplicate key 'lr'"),
        ("toml", 'opt = "SGD"\nlr = 0.1\nlr = 0.2\n', "line 3: .*duplicate key"),
        ("yaml", "opt: SGD\ngroups:\n  - match: */b", "line 3: .*Put quotes"),
        ("yaml", "opt: SGD\ngroups:\n  - match: *gain", "line 3: .*Put quotes"),
        ("yaml", "opt: SGD\ngroups:\n\t- match: b", "line 3: .*tab"),
        ("yaml", "{opt: SGD,\n lr: 0,1}", "line 2: .*comma"),
        ("yaml", "opt: SGD\n---\nlr: 0.1", "line 2: .*several documents"),
        ("json", '{"opt": "SGD"}\n{"lr": 0.1}', "line 2: .*several documents"),
        ("yaml", "name: SGD\nkwargs:\n  lr: 1\n  momentum: x", "line 4: .*momentum must be"),
        ("yaml", "lr: 1\nopt: SGD\ngroups:\n- lr: 1\n  match: h*\n- opt: Adam", "line 6: .*needs"),
        ("yaml", "opt: SGD\nlr: !!python/name:os.system", "line 2: .*Remove the tag"),
        ("yaml", "opt: SGD\nlr: 1 # caf\xe9".encode("latin-1"), "line 2: .*UTF-8"),
        ("yaml", "{opt: SGD, lr: 0.1, nesterov: nope}", "nesterov.*true or false.*'nope'"),
        ("yaml", "opt: SGD\nlr: [0.1", "line 2: Not valid YAML"),
        ("json", '{"opt": "SGD"\n"lr": 1}', "line 2: Not valid JSON"),
        ("yaml", "- opt: SGD", "mapping"),
        ("yaml", "{opt: Adam, lr: 1, sketch: 1e30}", "size must be"),
        ("yaml", "{opt: Adam, lr: 1, sketch: {size: 1, buffers: [{}]}}", "buffers takes names"),
        ("yaml", "{opt: Adam, lr: 1, accumulate: 3000000000}", "k must be below"),
        ("yaml", "opt: RMSProp\nlr: 1\nema:\ndecay: 0.9", "line 3: 'ema' has no value"),
        ("yaml", "groups: [{match: b, frozen}]", "'frozen' has no value"),
        ("yaml", "{opt: SGD, lr:0.1}", "space after its colon"),
        ("yaml", "{opt: SGD, lr: 1, ema: {decay: 0.9, warmup: 100}}", "warmup is a flag"),
        ("yaml", "{opt: SGD, lr: 1, momentum: off}", "null in a config"),
        ("yaml", "opt: Adam\nlr: 1\nbetas: [0.9, 1.99]", "line 3: .*beta2"),
        ("yaml", 'opt: "\\U99999999"', "Not valid YAML"),
        ("yaml", "{opt: optax.adamw, lr: 1, mask: no}", "no globs or flags"),
        ("yaml", f"{{opt: SGD, lr: {{{DECAY}, staircase: flase}}}}", "staircase is a flag"),
        ("yaml", f"{{opt: SGD, lr: {{{DECAY}, end_value: -1}}}}", "end_value of lr must be"),
        ("json", '{"lr": 1, "groups": [{"lr": 1},\n{"lr": 1,\n"lr": 2}]}', "line 3: .*duplicate"),
        ("ini", "[opt]", "yaml.*json.*toml"),
        *((ending, "\n", "is empty") for ending in CLEAN),
        *((ending, "#" * (2**20 + 1), "over 1 MB") for ending in CLEAN),
        ("yaml", "[" * 2**20, "50 levels"),
        ("json", "[" * 2**20, "50 levels"),
        ("json", "[" * 52 + "]" * 52, "50 levels"),
        ("toml", "a = " + "[" * 2**19, "50 levels"),
        ("toml", "a." * 2**18 + "a = 1", "50 levels"),
        ("yaml", "&self {opt: SGD, lr: 0.1, groups: [*self]}", "refers to itself"),
        ("yaml", BOMB, "over 100,000 values"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_refusal_names_its_cause(load, ending, text, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        load(text, ending)


@contextlib.contextmanager
def only_our_errors():
    with warnings.catch_warnings(), contextlib.suppress(nfopt.NfoptError):
        warnings.simplefilter("ignore")
        yield


PIECES = [*"{}[]:,=\"'#&*!|>%?-\t\n \\.0e_~", "<<: ", "&a ", "*a", "---", "!!", "\x00", "\u2028"]


@each_format
@settings(max_examples=150)
@given(edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), st.sampled_from(PIECES))))
@pytest.mark.sampled(2)
def test_a_damaged_file_raises_only_our_error(load, ending, edits):
    text = CLEAN[ending]
    for start, length, piece in edits[:4]:
        text = text[:start] + piece + text[start + length :]
    with only_our_errors():
        assert load(text, ending).to_config()


@each_format
@settings(max_examples=50)
@given(content=st.binary(max_size=40) | st.text(max_size=40))
def test_any_bytes_raise_only_our_error(load, ending, content):
    with pytest.raises(nfopt.NfoptError, match=re.escape(f"opt.{ending}")):
        load(content, ending)


CLASSES = (*RULES.values(), *SCHEDULES.values(), *WRAPPERS.values())
HYPERS = sorted({name for cls in (*CLASSES, Sketch) for name in declared(cls)})
STRUCTURE = [*TOP_KEYS, *GROUP_KEYS, *ENGINE_KEYS, *WRAPPERS, "kwargs", "betas", "schedule"]
KEYS = st.sampled_from(STRUCTURE) | st.sampled_from(HYPERS)
NAMES = [*RULES, *SCHEDULES, "Hybrid", "optax.lion", "optax.linear_schedule", "int8", "*", "(", ""]
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, 0.5, 3, 10**30, 10**400, "nan", "inf", *NAMES]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
ENTRIES = st.dictionaries(KEYS, VALUES, max_size=2)


@settings(max_examples=300)
@given(rule=st.sampled_from(sorted(RULES)), top=ENTRIES, group=st.none() | ENTRIES)
def test_any_values_raise_only_our_error(load, tmp_path, rule, top, group):
    groups = {} if group is None else {"groups": [{"match": "*/b", **group}]}
    config = {"opt": rule, "lr": 0.1, **groups, **top}
    with only_our_errors():
        assert load(json.dumps(config), "json").to_config()
    with only_our_errors():
        assert check(str(tmp_path / "opt.json"), None, None)


def test_a_mapping_that_repeats_itself_is_refused():
    nested = []
    for _ in range(40):
        nested = [nested, nested]
    with pytest.raises(nfopt.NfoptError, match="over 100,000 values"):
        read_recipe({"groups": nested})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"nesterov": True}, "nesterov does nothing without momentum"),
        ({"groups": [{"match": "*/b", "dampening": 0.5}]}, "dampening does nothing without"),
        ({"momentum": 0.9, "groups": [{"opt": "Adam", "lr": 1}]}, "No trained group inherits mom"),
        ({"groups": [{"match": "h*", "frozen": True}], "lr_scales": {"h*": 2}}, "only frozen"),
    ],
)
def test_a_setting_without_effect_warns(config, message):
    with pytest.warns(UserWarning, match=message):
        nfopt.from_config(PARAMS, {"opt": "SGD", "lr": 0.1, **config})
