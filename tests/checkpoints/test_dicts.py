"""A checkpoint that is a dict of states and plain data."""

import collections
import enum
import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import nfopt
from nfopt import NfoptError
from nfopt.cli.main import main
from tests.data import record_checkpoint, record_dict as recorded
from tests.data.record_dict import OPTS, PARAMS, Cursor, contents
from tests.support.checkpoint_states import assert_identical, saved

needs_four = pytest.mark.skipif("jax.local_device_count() < 4", reason="needs four devices")


class Phase(enum.StrEnum):
    WARMUP, FINETUNE = "warmup", "finetune"


@pytest.fixture
def checkpoints(tmp_path):
    """With `contents(1)` as step 7."""
    return nfopt.Checkpoints(shutil.copytree(recorded.FOLDER, tmp_path / "run"), OPTS)


def test_a_checkpoint_of_format_2_still_resumes(checkpoints):
    got = checkpoints.restore(contents(0))
    assert list(got) == ["g", "d", "loader"]
    assert_identical(got, contents(1))
    checkpoints.save(got)
    assert checkpoints.steps() == [7]


def test_it_is_saved_under_the_sum_of_the_steps_and_rolls_back(checkpoints, tmp_path):
    later = contents(1) | {"g": contents(2)["g"]}
    checkpoints.save(later, background=True)
    later["loader"]["order"] += 1
    later["loader"]["losses"].clear()
    assert_identical(checkpoints.restore(contents(0)), later | {"loader": contents(1)["loader"]})
    assert checkpoints.steps() == [7, 9]
    assert json.loads((tmp_path / "run/9/manifest/metadata").read_text())["format"] == 2
    checkpoints.rollback(7)
    assert_identical(checkpoints.restore(contents(0)), contents(1))


def test_other_data_makes_it_another_state(checkpoints):
    other = contents(1)
    other["loader"]["losses"].append(0.25)
    with pytest.raises(NfoptError, match="another state of step 7"):
        checkpoints.save(other)


def test_without_a_template_all_comes_back_and_classes_become_dicts():
    got, want = nfopt.Checkpoints(recorded.FOLDER).restore(), contents(1)
    want["loader"]["cursor"] = {"shard": 1, "offset": 2}
    steps = {name: want[name]._replace(step=np.asarray(want[name].step)) for name in "gd"}
    assert_identical(got, want | steps)


def test_a_template_may_ask_for_a_part():
    checkpoints, want = nfopt.Checkpoints(recorded.FOLDER), contents(1)
    like = jax.eval_shape(lambda: want["g"]._replace(model_state=None, opt_states=None, step=None))
    assert_identical(checkpoints.restore({"g": like})["g"].params, want["g"].params)
    got = checkpoints.restore({"loader": None})
    assert (list(got), got["loader"]["losses"]) == (["loader"], want["loader"]["losses"])


def test_data_keeps_its_values_and_types_whatever_the_template_has(tmp_path):
    data = {
        "numbers": [0, 1.0, True, -0.0, 1e-320, float("nan"), 2**53 + 1, -(10**50), 1 + 2j],
        "empty": [{}, [], (), "", None, np.zeros((0, 2))],
        "keys": {"a/b": 1, "a": {"b": 2}, 3: 3, (4, "x"): 4, None: 5, "type": "array"},
        "rng": np.random.default_rng(1).bit_generator.state,
        "wide": [np.float64(0.1), np.full(2, 0.1)],
        "phase": Phase.FINETUNE,
        "count": 3,
        "classes": [collections.Counter("abb"), collections.OrderedDict(b=1, a=2), bytearray(b"a")],
    }
    like = dict.fromkeys(data) | {"numbers": [], "phase": Phase.WARMUP, "count": False}
    whole = {"g": contents(1)["g"], "by_id": {np.int64(1): 2}, **data}
    got = saved(tmp_path, whole, opt=OPTS["g"]).restore(like | {"by_id": {1: 0}})
    assert repr(got) == repr(data | {"by_id": {1: 2}})


@needs_four
def test_containers_of_other_classes_may_grow_too(tmp_path):
    def data(seen, cursors):
        return contents(1) | {"seen": collections.defaultdict(int, seen), "cursors": cursors}

    checkpoints = nfopt.Checkpoints(tmp_path, OPTS)
    checkpoints.save(data({3: 1}, [Cursor(1, 2), Cursor(3, 4), {"other": 5}]))
    got = checkpoints.restore(data({}, [Cursor(0, 0)]))
    assert (got["seen"][3], got["seen"][4]) == (1, 0)
    assert (got["cursors"][1].offset, got["cursors"][2]) == (4, {"other": 5})


def test_each_part_gets_its_own_axis_and_shardings(tmp_path):
    split = NamedSharding(jax.make_mesh((2,), ("data",)), PartitionSpec("data"))

    def placed(n, count):
        g, d = (contents(n)[name]._replace(model_state=None) for name in "gd")
        d = d._replace(params=jax.device_put(d.params, split))
        pool = jax.device_put(np.arange(4, dtype=np.float32) * n, split)
        return {"g": nfopt.broadcast(g, jax.devices()[:count]), "d": d, "pool": [pool]}

    got = saved(tmp_path, placed(1, 4), opt=OPTS).restore(placed(0, 2))
    assert_identical(got, placed(1, 2))
    assert got["d"].params["w"].sharding == got["pool"][0].sharding == split


def test_a_changed_optimizer_is_named_and_can_adopt():
    opt = nfopt.EMA(nfopt.SGD(PARAMS, lr=0.1, momentum=0.9), decay=0.9)
    checkpoints = nfopt.Checkpoints(recorded.FOLDER, OPTS | {"d": opt})
    like, want = contents(0), contents(1)
    like["d"] = like["d"]._replace(opt_states=opt.states())
    with pytest.raises(NfoptError, match="State 'd': It was saved with another optimizer"):
        checkpoints.restore(like)
    adopted = want["d"].opt_states["w"] | {"ema": want["d"].params["w"]}
    got = checkpoints.restore(like, adopt=True)
    assert_identical(got.pop("d").opt_states["w"], adopted)
    assert_identical(got, {name: want[name] for name in got})


def test_damage_to_one_part_takes_all_from_the_step_before(checkpoints, tmp_path):
    checkpoints.save(contents(2))
    index = tmp_path / "run/14/arrays/_METADATA"
    last = json.loads((tmp_path / "run/14/manifest/metadata").read_text())["arrays"][-1]["name"]
    index.write_text(index.read_text().replace(f'"key": "{last}"', '"key": "lost"'))
    with pytest.warns(UserWarning, match="'loader/key' cannot be read.*Restoring step 7"):
        assert_identical(checkpoints.restore(contents(0)), contents(1))


def deleted():
    array = jnp.zeros(2)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["g"], "optimizers are a dict of 'g', 'd', so pass a dict"),
        (lambda x: {}, "got an empty dict"),
        (lambda x: {"loader": 1}, "got a dict that has none under 'loader'"),
        (lambda x: x | {1: 2}, "must be strings, got 1"),
        (lambda x: x | {"d": None}, "an optimizer for 'd', but no TrainState"),
        (lambda x: x | {"e": x["d"]}, "no optimizer for 'e'"),
        (lambda x: x | {"g": x["d"]}, "State 'g': .*exp_avg"),
        (lambda x: x | {"d": x["d"]._replace(step=-1)}, "State 'd': step must be"),
        (lambda x: x | {"d": x["d"]._replace(rng=deleted())}, "State 'd': .* donated"),
        (lambda x: x | {"d": x["d"]._replace(opt_states=None)}, "State 'd': .* are None"),
        (lambda x: x | {"old": [x["d"]]}, "TrainState at 'old/0' must be at the top"),
        (lambda x: x | {"a": {"b": pathlib.Path()}}, "cannot hold the .*Path at 'a/b'"),
        (lambda x: x | {"a": np.array(["word"])}, "cannot hold the ndarray of dtype <U4 at 'a'"),
        (lambda x: x | {"a": {Cursor(1, 2): 3}}, "cannot hold the key Cursor.* at 'a'"),
        (lambda x: x | {"a": [deleted()]}, "'a/0' was donated"),
    ],
)
def test_a_bad_dict_is_not_saved(tmp_path, change, message):
    with pytest.raises(NfoptError, match=message):
        saved(tmp_path, change(contents(1)), opt=OPTS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (OPTS["g"], "'d', 'g' need an optimizer each"),
        (OPTS | {"d": PARAMS}, r"opt\['d'\] must be an nfopt optimizer"),
        ({}, "got an empty dict"),
        (None, "pass the optimizer"),
    ],
)
def test_bad_optimizers_are_named(tmp_path, opt, message):
    with pytest.raises(NfoptError, match=message):
        saved(tmp_path, contents(1), opt=opt)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda x: x["g"], "holds a dict, with the states 'd', 'g' and the data 'loader'"),
        (lambda x: x | {"e": x["g"]}, "no state 'e': it holds"),
        (lambda x: x | {"g": None}, "no data 'g': it holds"),
        (lambda x: x | {"g": x["g"]._replace(params={})}, "State 'g': .*lacks 'params/w'"),
        (lambda x: {"loader": {"seed": 0}}, "it lacks 'loader/seed'.*put None"),
        (lambda x: {"loader": {"order": jnp.zeros(2)}}, r"'loader/order' is int64\[3\], and"),
        (lambda x: {"loader": {"losses": jnp.zeros(2)}}, "'loader/losses' is of type list"),
        (lambda x: {"loader": {"cursor": ()}}, "the template lacks 'loader/cursor/shard'"),
    ],
)
def test_a_template_that_asks_for_what_is_not_there_is_refused(like, message):
    with pytest.raises(NfoptError, match=message):
        nfopt.Checkpoints(recorded.FOLDER).restore(like(contents(0)))


def test_a_dict_is_no_template_for_one_state():
    with pytest.raises(NfoptError, match="the template is a dict"):
        nfopt.Checkpoints(record_checkpoint.FOLDER).restore(contents(0))


def test_nfopt_check_takes_the_state_that_is_named_or_the_only_one(tmp_path, capsys):
    config = tmp_path / "g.yaml"
    config.write_text("{opt: Adam, lr: 0.1}")
    saved(tmp_path / "one:run", {"model": contents(1)["g"], "epoch": 1}, opt=OPTS["g"])
    for place, status, complaint in [
        (f"{recorded.FOLDER}:g", 0, ""),
        (tmp_path / "one:run", 0, ""),
        (f"{recorded.FOLDER}:d", 0, "opt was SGD and is now Adam"),
        (recorded.FOLDER, 1, "holds the states 'd', 'g'. Name one"),
        (f"{recorded.FOLDER}:loader", 1, "Name one"),
        (f"{record_checkpoint.FOLDER}:g", 1, "Leave out ':g'"),
    ]:
        assert main(["check", str(config), "--checkpoint", str(place)]) == status
        errors = capsys.readouterr().err
        assert complaint in errors if complaint else not errors
