"""Nothing is removed unasked, and `keep` removes only what a run can do without."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.checkpoints import files
from tests.data import record_dict
from tests.support.checkpoint_states import ADAM, SHAPES, assert_identical, saved, state_at
from tests.support.folders import put


def test_by_default_all_are_kept(tmp_path):
    saved(tmp_path, *map(state_at, range(6)), keep=None)
    assert saved(tmp_path, state_at(6)).steps() == list(range(7))


def test_keep_every_spares_its_multiples_which_count_among_the_newest(tmp_path):
    with nfopt.Checkpoints(tmp_path, ADAM, keep=2, keep_every=3) as checkpoints:
        for step in range(1, 8):
            checkpoints.save(state_at(step))
        assert checkpoints.steps() == [3, 6, 7]
        checkpoints.rollback(3)
        for step in (4, 5, 7):
            checkpoints.save(state_at(step))
        assert checkpoints.steps() == [3, 5, 7]
    with pytest.raises(NfoptError, match="keep_every must be"):
        nfopt.Checkpoints(tmp_path, ADAM, keep=1, keep_every=0)
    with pytest.warns(UserWarning, match="keep_every does nothing without keep"):
        nfopt.Checkpoints(tmp_path, ADAM, keep_every=3)


OTHER_MODELS = {
    "paths": {"other": SHAPES["net"]},
    "shapes": {"net": SHAPES["net"] | {"w": np.zeros((9, 4), np.float32)}},
}


@pytest.mark.parametrize("params", OTHER_MODELS.values(), ids=OTHER_MODELS)
def test_another_models_checkpoints_stay(tmp_path, sound, params):
    run, opt = shutil.copytree(sound, tmp_path / "run"), nfopt.Adam(params, lr=0.1)
    shutil.copytree(record_dict.FOLDER / "7", run / "7")
    states = (state_at(step, opt, params) for step in (10, 11, 12))
    assert saved(run, *states, opt=opt, keep=2).steps() == [1, 2, 7, 11, 12]


def with_nan(state, field):
    tree = getattr(state, field)
    net = {name: x * jnp.nan for name, x in tree["net"].items()} if field == "params" else None
    if net is None:
        net = tree["net"] | {"w": tree["net"]["w"] | {"exp_avg": jnp.full((8, 4), jnp.inf)}}
    return state._replace(**{field: tree | {"net": net}})


@pytest.mark.parametrize("always", [None, {"best": np.inf}], ids=["finite", "with_an_infinity"])
def test_the_last_steps_before_a_nan_stay_until_the_run_recovers(tmp_path, always):
    def state(step, *fields):
        result = state_at(step)._replace(model_state=always)
        for field in fields:
            result = with_nan(result, field)
        return result

    ruined = [state(step, "opt_states", "params") for step in (4, 5, 6)]
    for one in (state(1), state(2), state(3, "opt_states"), *ruined):
        checkpoints = saved(tmp_path, one, keep=1)
    assert checkpoints.steps() == [2, 3, 6]
    assert_identical(checkpoints.restore(state(0), step=2), state(2))
    assert saved(tmp_path, state(7), keep=1).steps() == [7]


def test_a_step_of_0_2_stays_until_a_later_one_is_known_to_be_finite(tmp_path):
    run = shutil.copytree(record_dict.FOLDER, tmp_path / "run")
    assert "non_finite" not in json.loads((run / "7/manifest/metadata").read_text())
    ruined = record_dict.contents(2)
    ruined["g"] = ruined["g"]._replace(params={"w": ruined["g"].params["w"] * np.nan})
    assert saved(run, ruined, opt=record_dict.OPTS, keep=1).steps() == [7, 14]
    assert saved(run, record_dict.contents(3), opt=record_dict.OPTS, keep=1).steps() == [21]


@pytest.mark.parametrize("options", [{"keep": 1}, {"keep": 1, "keep_every": 2}, {}], ids=str)
def test_a_saves_listings_do_not_grow_with_the_run(run, monkeypatch, options):
    listed, names_in, counts = [], files.names_in, []
    monkeypatch.setattr(files, "names_in", lambda folder: listed.append(1) or names_in(folder))
    with nfopt.Checkpoints(run, ADAM, **options) as checkpoints:
        for step in range(1, 9):
            put(run, {f"{step}/samples.txt": ""} if step % 2 else {})
            listed.clear()
            checkpoints.save(state_at(step))
            counts.append(len(listed))
    assert counts[6:] == counts[4:6]
    if options == {"keep": 1}:
        assert {path.name for path in run.iterdir()} == set("13578")
