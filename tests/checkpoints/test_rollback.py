"""A rollback makes an earlier step the newest, and loses nothing however it ends."""

import collections
import itertools
import shutil
import threading

import jax.numpy as jnp
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.checkpoints import files
from nfopt.checkpoints.folder import Folder
from nfopt.checkpoints.history import History
from nfopt.checkpoints.lock import LOCK
from tests.data import record_checkpoint as recorded
from tests.support.checkpoint_states import ADAM, assert_identical, saved, state_at
from tests.support.folders import files_in, put, tops


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    saved(folder, state_at(1), state_at(2), state_at(3))
    return folder


def rolled_back(sound):
    """The files of `sound` after a rollback to step 1."""
    held = files_in(sound).items()
    return {name if name[0] == "1" else f"rolled_back/3-0/{name}": x for name, x in held}


def test_the_run_goes_on_from_the_step_and_the_later_ones_stay_readable(run, sound):
    checkpoints = nfopt.Checkpoints(shutil.copytree(sound, run), ADAM, keep=2)
    other = state_at(7)._replace(step=3)
    with pytest.raises(NfoptError, match=r"another state of step 3.*call rollback"):
        checkpoints.save(other)
    checkpoints.rollback(jnp.int32(1))
    assert files_in(run) == rolled_back(sound)
    assert_identical(checkpoints.restore(state_at(0)), state_at(1))

    checkpoints.save(other)
    assert checkpoints.steps() == [1, 3]
    checkpoints.rollback(1)
    checkpoints.rollback(1)
    assert files_in(run).items() > rolled_back(sound).items()
    assert tops(run / "rolled_back") == {"3-0", "3-1"}
    for name, state in {"3-0": state_at(3), "3-1": other}.items():
        assert_identical(nfopt.Checkpoints(run / "rolled_back" / name).restore(state_at(0)), state)


def test_moving_the_steps_back_undoes_it(tmp_path, sound):
    run = shutil.copytree(sound, tmp_path / "run")
    checkpoints = nfopt.Checkpoints(run)
    checkpoints.rollback(1)
    for name in "23":
        (run / "rolled_back/3-0" / name).rename(run / name)
    assert (checkpoints.steps(), files_in(run)) == ([1, 2, 3], files_in(sound))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (0, r"has no step 0\. Its steps are \[1, 2, 3\]"),
        (2, r"run/2 is damaged: .*cannot be read.*Nothing was moved"),
        (1, r"run/3 is a link.*Move it"),
        *((bad, "step must be") for bad in (-1, 1.5, "1", None, True)),
    ],
)
def test_a_bad_step_moves_nothing(tmp_path, sound, step, message):
    run = shutil.copytree(sound, tmp_path / "run")
    (run / "2/arrays/manifest.ocdbt").unlink()
    (run / "3").symlink_to((run / "3").rename(tmp_path / "elsewhere"))
    before = files_in(tmp_path)
    with pytest.raises(NfoptError, match=message):
        nfopt.Checkpoints(run).rollback(step)
    assert files_in(tmp_path) == before


def test_the_users_files_stay_where_they_are(run, sound):
    shutil.copytree(sound, run)
    shutil.copytree(sound / "1", run / "20241201")
    put(run, {"2/eval.json": "{}", "9/log.txt": "", "rolled_back/notes.txt": "mine"})
    theirs = dict(files_in(run).items() - files_in(sound).items())
    nfopt.Checkpoints(run).rollback(1)
    assert files_in(run) == rolled_back(sound) | theirs


def test_a_name_that_the_user_has_taken_is_passed_over(tmp_path, sound):
    run = shutil.copytree(sound, tmp_path / "run")
    put(run / "rolled_back", {"3-0": "a file", "3-1/notes.txt": "", "3-2/3/notes.txt": ""})
    nfopt.Checkpoints(run).rollback(2)
    assert files_in(run / "rolled_back/3-3/3") == files_in(sound / "3")


def test_later_steps_move_even_if_damaged_or_of_0_1(run, sound):
    shutil.copytree(sound, run)
    shutil.copytree(recorded.FOLDER / "7", run / "7")
    (run / "3/manifest/metadata").unlink()
    later = {name: x for name, x in files_in(run).items() if name[0] in "37"}
    nfopt.Checkpoints(run).rollback(2)
    assert (tops(run), files_in(run / "rolled_back/7-0")) == ({"1", "2", "rolled_back"}, later)


def test_a_background_save_ends_first_and_moves_too(tmp_path, sound, monkeypatch):
    checkpoints = nfopt.Checkpoints(run := shutil.copytree(sound, tmp_path / "run"), ADAM, keep=3)
    is_awaited, publish, wait = threading.Event(), Folder.publish, checkpoints.wait
    monkeypatch.setattr(Folder, "publish", lambda *args: is_awaited.wait(60) and publish(*args))
    checkpoints.save(state_at(4), background=True)
    monkeypatch.setattr(checkpoints, "wait", lambda: is_awaited.set() or wait())
    checkpoints.rollback(2)
    assert (checkpoints.steps(), tops(run / "rolled_back/4-0")) == ([2], {"3", "4"})


@pytest.mark.parametrize("then", ["rollback", "save"])
@pytest.mark.sampled(5)
def test_cut_short_anywhere_it_has_happened_or_not_and_loses_nothing(run, sound, monkeypatch, then):
    """Each call gets one change further than the last, from the start."""
    changes, outcomes = collections.deque(), set()

    def counted(change):
        def call(path, *rest, **options):
            if path.name != LOCK.format(0):
                changes.pop()  # which raises once none is left
            change(path, *rest, **options)

        return call

    monkeypatch.setattr(History, "_verified", lambda self, step: None)  # most of the time
    for allowed in itertools.count(0, 1 if then == "rollback" else 7):
        folder = shutil.copytree(sound, run / str(allowed))
        changes.extend(range(allowed))
        with monkeypatch.context() as patch:
            for name in ("write", "move", "remove"):
                patch.setattr(files, name, counted(getattr(files, name)))
            try:
                nfopt.Checkpoints(folder).rollback(1)
                break
            except NfoptError as error:
                outcomes.add(("call rollback(1) again" in str(error), *Folder(folder).steps()))
        checkpoints = nfopt.Checkpoints(folder, ADAM)
        if then == "save":  # A run that goes on finishes moving what it finds half moved.
            checkpoints.save(state_at(4))
            shutil.rmtree(folder / "4")
        checkpoints.rollback(1)
        assert files_in(folder) == rolled_back(sound)
    assert outcomes == {(True, 1, 2, 3), (True, 1, 3), (True, 1)}
