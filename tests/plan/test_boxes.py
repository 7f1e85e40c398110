"""Patterns fit an array in one of Flax's metadata boxes with or without the box's suffix."""

import shutil

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import nfopt
from nfopt.cli.main import main
from tests.data.record_boxes import CONFIG, FOLDER, PARAMS, first_state

BOXED = "boxed/scale/value"


@pytest.mark.parametrize(
    "selector", [{"match": "*/scale"}, {"match": "boxed/scale"}, {"regex": ".*e"}, {"match": BOXED}]
)
def test_a_group_picks_it_and_the_states_keep_their_keys(selector):
    opt = nfopt.Adam(PARAMS, 0.1, groups=[{**selector, "lr": 0.5}])
    assert opt.get_hyper(BOXED, "lr") == opt.get_hyper("boxed/scale", "lr") == 0.5
    assert opt.states()["boxed"]["scale"]["value"]["exp_avg"].shape == (2,)


def test_so_do_rates_layouts_and_sparse_tables():
    params = {"table": nn.Partitioned(jnp.ones((4, 2)), (None, None))}
    opt = nfopt.SGD(params, 1.0, lr_scales={"table": 0.5}, layouts={"table": "io"})
    assert opt.get_opt_params("table/value", 0)["lr"] == 0.5
    assert " io " in opt.describe()
    gradient = nfopt.value_and_grad(
        lambda p: p["table"].value[jnp.array([1])].sum(), sparse="table"
    )
    assert isinstance(gradient(params)[1]["table"].value, nfopt.SparseGrad)


def test_a_key_or_attribute_named_value_is_never_skipped():
    class Attention(eqx.Module):
        value: jax.Array

    for node in ({"value": jnp.ones(2)}, Attention(jnp.ones(2))):
        with pytest.raises(nfopt.NfoptError, match="picks nothing"):
            nfopt.SGD({"attn": node}, 0.1, groups=[{"match": "attn", "lr": 0.5}])


def test_a_regex_that_names_the_suffix_sees_the_whole_path_alone():
    opt = nfopt.SGD(PARAMS, 1.0, groups=[{"regex": "(?!.*/scale/value).*", "frozen": True}])
    assert (opt.get_opt_params(BOXED, 0)["lr"], opt.get_opt_params("plain/scale", 0)) == (1, {})


def test_the_first_group_wins_with_or_without_the_suffix():
    groups = [{"match": "boxed/scale", "frozen": True}, {"match": "boxed/*", "lr": 1.0}]
    with pytest.raises(nfopt.NfoptError, match="the first group that fits wins"):
        nfopt.SGD(PARAMS, 0.1, groups=groups)


def test_a_checkpoint_of_0_1_restores_with_a_warning_if_nothing_else_differs(tmp_path):
    def restore(config):
        opt = nfopt.from_config(PARAMS, config)
        return nfopt.Checkpoints(tmp_path / "run", opt).restore(first_state(opt))

    shutil.copytree(FOLDER, tmp_path / "run")
    with pytest.warns(UserWarning, match=f"weight_decay was 0.01 and is now None for '{BOXED}'"):
        state = restore(CONFIG)
    entry = state.opt_states["boxed"]["scale"]["value"]
    assert (entry["step"], entry["exp_avg"][0]) == (2, pytest.approx(0.19))
    assert isinstance(state.params["boxed"]["scale"], nn.Partitioned)
    with pytest.raises(nfopt.NfoptError, match="saved with another optimizer"):
        restore(CONFIG | {"lr": 0.2})


def test_check_knows_a_checkpoints_boxes(tmp_path, capsys):
    (config := tmp_path / "opt.yaml").write_text("{opt: SGD, lr: 1, lr_scales: {boxed/scale: 3}}")
    opt = nfopt.from_config(PARAMS, config)
    with nfopt.Checkpoints(tmp_path / "run", opt) as checkpoints:
        checkpoints.save(first_state(opt))
    assert main(["check", str(config), "--checkpoint", str(tmp_path / "run")]) == 0
    assert not capsys.readouterr().err
