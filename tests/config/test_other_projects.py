"""Configs as Hydra, ml_collections and other projects have them."""

import hydra
import numpy as np
import pytest
from ml_collections import ConfigDict, FieldReference, FrozenConfigDict
from omegaconf import OmegaConf

import nfopt
from nfopt.cli.main import main

PARAMS = {x: {"w": np.ones((2, 2), "f"), "b": np.ones(2, "f")} for x in ("body", "head")}
HEAD, GAINS = {"match": ["head/*"], "lr": 0.5}, {"kind": "vector", "weight_decay": None}
LISTED = [{"name": "head", **HEAD}, {"name": "Gains", **GAINS}]
TOP = {"opt": "AdamW", "lr": 0.1}
HYDRA = """
_target_: nfopt.AdamW
lr: {_target_: nfopt.CosineDecay, min_val: 0, max_val: 0.1, num_steps: 10}
betas: [0.8, 0.9]
state_dtype: {exp_avg: bfloat16}
lr_scales: {body/w: [1, 0.5]}
layouts: {body/w: so}
groups:
  head: {match: [head/*], lr: "${...lr}"}
  Gains: {kind: vector, weight_decay: null}
"""


@pytest.mark.parametrize("how", ["by position", "by keyword", "partial", "converted"])
@pytest.mark.parametrize("by_name", [True, False])
def test_hydra_instantiates_a_class(how, by_name):
    config = OmegaConf.create(HYDRA)
    if not by_name:
        config.groups = [{"name": name, **group} for name, group in config.groups.items()]
    opt = {
        "by position": lambda: hydra.utils.instantiate(config, PARAMS),
        "by keyword": lambda: hydra.utils.instantiate(config, params=PARAMS),
        "partial": lambda: hydra.utils.instantiate(config, _partial_=True)(PARAMS),
        "converted": lambda: hydra.utils.instantiate(config, PARAMS, _convert_="all"),
    }[how]()
    rate = nfopt.CosineDecay(0, 0.1, 10)
    options = {"lr_scales": {"body/w": [1, 0.5]}, "layouts": {"body/w": "so"}}
    groups = [LISTED[0] | {"lr": rate}, LISTED[1]]
    storage = {"exp_avg": "bfloat16"}
    expected = nfopt.AdamW(PARAMS, rate, 0.8, 0.9, state_dtype=storage, groups=groups, **options)
    assert opt.to_config() == expected.to_config()


@pytest.mark.parametrize("mapping", [ConfigDict, OmegaConf.create])
def test_the_other_constructors_take_them_too(mapping):
    groups = mapping({"head": {"match": ["head/*"], "rho": 0.2}})
    assert nfopt.SAMSGD(PARAMS, 0.1, groups=groups).to_config()["sam"]["groups"] == {
        "head": {"rho": 0.2}
    }
    opt = nfopt.Hybrid(PARAMS, groups=mapping({"all": TOP}))
    assert nfopt.Lookahead(opt, groups=mapping({"all": {"k": 2}})).to_config()["lookahead"][
        "groups"
    ] == {"all": {"k": 2}}


def test_a_mapping_for_a_users_rule_keeps_its_type():
    class Own(nfopt.Rule):
        table: object = nfopt.hyper(static=True)

        def update(self, param, grad, buffers, t):
            return param - self.table.size, {}

    opt = nfopt.Optimizer(np.zeros((), "f"), {"opt": Own, "table": ConfigDict({"size": 2})})
    assert opt.step(np.zeros((), "f"), np.zeros((), "f"), opt.states())[0] == -2


def test_a_field_reference_in_a_group_follows_its_field():
    config = ConfigDict(TOP)
    config.groups = [{"name": "head", "match": [FieldReference("head/*")]}]
    config.groups[0]["lr"] = config.get_ref("lr") * 2
    config.lr = 0.25
    for opt in (nfopt.from_config(PARAMS, config), nfopt.AdamW(PARAMS, 0.25, groups=config.groups)):
        assert opt.to_config() == TOP | {"lr": 0.25, "groups": LISTED[:1]}


FILES = {
    "yaml": """opt: AdamW
lr: 0.1
groups:
  head: {match: [head/*], lr: 0.5}
  Gains:
    kind: vector
    weight_decay: null
""",
    "json": """{"opt": "AdamW", "lr": 0.1,
"groups": {
  "head":
    {"match": ["head/*"], "lr": 0.5},
  "Gains": {
    "kind": "vector",
    "weight_decay": null}}}
""",
    "toml": """opt = "AdamW"
lr = 0.1
[groups.head]
match = ["head/*"]
lr = 0.5
[groups.Gains]
weight_decay = "none"
kind = "vector"
""",
}


@pytest.mark.parametrize("ending", FILES)
def test_groups_by_name_keep_their_order_and_their_lines(ending, tmp_path, capsys):
    (path := tmp_path / f"opt.{ending}").write_text(FILES[ending])
    assert nfopt.from_config(PARAMS, path).to_config() == TOP | {"groups": LISTED}
    assert (main(["check", str(path)]), "Gains" in capsys.readouterr().out) == (0, True)
    path.write_text(FILES[ending].replace("weight_decay", "wd"))
    with pytest.raises(nfopt.NfoptError, match="line 7: Group 'Gains': Unknown key 'wd'"):
        nfopt.from_config(PARAMS, path)


def test_an_override_reaches_a_group_by_its_name():
    config = OmegaConf.create(FILES["yaml"])
    config.merge_with_dotlist(["groups.head.lr=3e-4"])
    assert nfopt.from_config(PARAMS, config).get_hyper("head/b", "lr") == 3e-4


@pytest.mark.parametrize("mapping", [ConfigDict, FrozenConfigDict])
@pytest.mark.parametrize(
    "build", [nfopt.from_config, lambda params, x: nfopt.AdamW(params, 0.1, groups=x.groups)]
)
def test_a_config_dict_may_only_have_groups_that_do_not_overlap(mapping, build):
    for other in (GAINS, {"lr": 1.0}):
        with pytest.raises(nfopt.NfoptError, match=r"both fit 'head/b'.*does not keep their order"):
            build(PARAMS, mapping(TOP | {"groups": {"head": HEAD, "gains": other}}))
    apart = {"head": HEAD, "params": GAINS | {"match": "body/*"}}
    assert build(PARAMS, mapping(TOP | {"groups": apart})).get_hyper("head/b", "lr") == 0.5


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (HEAD, "'match' holds .*Start each group with a dash"),
        ({"head": None}, "'head' holds None.*~groups.head"),
        ({"head": HEAD | {"Name": "top"}}, "Group 'head' has a second name, 'top'"),
        ({1: HEAD}, "name must be text"),
    ],
)
def test_a_mapping_that_holds_no_groups_is_named(groups, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        nfopt.from_config(PARAMS, TOP | {"groups": groups})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    {
        **{"type": "opt", "opt_type": "opt", "adam_b1": "beta1", "adam_eps": "eps"},
        **{"max_grad_norm": "clip_norm", "gradient_clipping": "clip_norm"},
        **{"gradient_accumulation_steps": "accumulate", "warmup": "warmup_steps"},
    }.items(),
)
def test_another_projects_key_is_pointed_to_ours(theirs, ours):
    configs = [TOP | {theirs: 1}, TOP | {"groups": [HEAD | {theirs: 1}]}]
    if ours == "opt":
        configs += [{"lr": 0.1, theirs: "adam"}, {"groups": [{"lr": 0.1, theirs: "adam"}]}]
    if ours == "warmup_steps":
        configs.append(TOP | {"lr": {"schedule": "WarmupCosineDecay", theirs: 1}})
    for config in configs:
        with pytest.raises(nfopt.NfoptError, match=f"'{theirs}'.*Did you mean '{ours}'"):
            nfopt.from_config(PARAMS, config)


@pytest.mark.parametrize(
    ("key", "theirs", "ours"),
    [
        ("ema", "warmup_steps", "warmup"),
        ("clip_norm", "max_grad_norm", "max_norm"),
        ("accumulate", "gradient_accumulation_steps", "k"),
    ],
)
def test_inside_a_wrapper_it_is_pointed_to_the_wrappers_own(key, theirs, ours):
    with pytest.raises(nfopt.NfoptError, match=rf"Did you mean '{ours}'\?"):
        nfopt.from_config(PARAMS, TOP | {key: {theirs: 1}})


def test_describe_shows_what_an_earlier_group_took():
    opt = nfopt.AdamW(PARAMS, 0.1, groups=[*LISTED, {"name": "rest", "lr": 1.0}])
    lines = [line.strip() for line in opt.describe().splitlines()]
    assert [line for line in lines if "taken" in line] == ["taken first by head: head/b"]
    assert lines[lines.index("taken first by head: head/b") - 1] == "paths: body/b"
