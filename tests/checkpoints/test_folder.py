"""Checkpoints touch only what they wrote, and a save that returns can be restored."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from fsspec.implementations.local import LocalFileSystem

import nfopt
from nfopt import NfoptError
from nfopt.checkpoints import faults, files
from nfopt.checkpoints.folder import UNFINISHED
from tests.support.checkpoint_states import ADAM, assert_identical, saved, state_at
from tests.support.folders import files_in, put, tops


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0,) * len(faults.PAUSES))


OTHERS = {
    "0/results.csv": "a,b",
    "20241201/log.txt": "started",
    "100/samples.txt": "in the folder of a step",
    "007/commit_success.txt": "",
    "5": "a file",
    "7/_CHECKPOINT_METADATA": '{"item_handlers": {"default": "Orbax alone"}}',
    "7/commit_success.txt": "",
    "8/manifest/metadata": '{"files": 3}',
    "8/arrays/x.npy": "",
    "8/commit_success.txt": "",
    "9.orbax-checkpoint-tmp/default/d": "another program's",
    "tensorboard/events": "",
    "damaged/notes.txt": "mine",
}


def test_what_others_put_in_the_folder_is_left_alone_and_is_no_step(run, sound):
    put(run, OTHERS)
    shutil.copytree(sound, run / "other_run")
    before = files_in(run)
    checkpoints = nfopt.Checkpoints(run, ADAM, keep=1)
    assert checkpoints.restore(state_at(0)) is None
    for step in (100, 200, 300):
        checkpoints.save(state_at(step))
        assert checkpoints.steps() == [step]
        assert_identical(checkpoints.restore(state_at(0)), state_at(step))
    assert {k: x for k, x in files_in(run).items() if not k.startswith("300/")} == before


@pytest.mark.parametrize(("step", "name"), [(5, "5"), (7, "7/_CHECK"), (8, "8/arrays")])
def test_another_file_in_a_steps_way_is_named_and_stays(run, step, name):
    put(run, OTHERS)
    before = files_in(run)
    with pytest.raises(NfoptError, match=f"run/{name}.* is in the way.*Move it"):
        saved(run, state_at(step))
    assert files_in(run) == before


def test_a_linked_step_is_read_and_never_removed(tmp_path, sound):
    source = shutil.copytree(sound, tmp_path / "source")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/2").symlink_to(source / "2")
    assert saved(tmp_path / "run", state_at(3), keep=1).steps() == [2, 3]
    assert files_in(source) == files_in(sound)


def test_a_path_may_look_like_a_pattern(tmp_path):
    checkpoints = saved(tmp_path / "sweep[lr=0.1]/r*n?", state_at(1), state_at(2), keep=1)
    assert_identical(checkpoints.restore(state_at(0)), state_at(2))


def test_a_url_that_looks_like_a_pattern_is_refused():
    with pytest.raises(NfoptError, match=r"has a '\['.*Choose a name"):
        nfopt.Checkpoints("nowhere://sweep[lr=0.1]/run")
    with pytest.raises(NfoptError, match="Give a local path, or a gs:// URL"):
        nfopt.Checkpoints("nowhere://run")


def test_a_save_that_is_not_whole_fails_and_removes_nothing(run, sound, monkeypatch):
    shutil.copytree(sound, run)
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", lambda self, path: None)
    with pytest.raises(NfoptError, match=r"parts of 'params/net/b'.* did not arrive"):
        saved(run, state_at(3), keep=1)
    assert files_in(run) == files_in(sound) | {f"3/{UNFINISHED}": b""}


def test_a_removal_that_is_cut_short_is_no_step_and_is_cleared(run, sound, monkeypatch):
    checkpoints, remove = nfopt.Checkpoints(shutil.copytree(sound, run), ADAM, keep=2), files.remove
    with monkeypatch.context() as patch:
        patch.setattr(files, "remove", lambda x: 1 / 0 if x.name == "manifest" else remove(x))
        with pytest.raises(NfoptError, match="Step 3 is saved"):
            checkpoints.save(state_at(3))
    assert checkpoints.steps() == [2, 3]
    checkpoints.save(state_at(4))
    assert {path.name for path in run.iterdir()} == {"3", "4"}


def test_a_step_that_is_deleted_by_hand_can_be_saved_again(run):
    with nfopt.Checkpoints(run, ADAM) as checkpoints:
        checkpoints.save(state_at(1))
        assert checkpoints.steps() == [1]
        shutil.rmtree(run / "1")
        assert checkpoints.steps() == []
        checkpoints.save(state_at(2)._replace(step=1))
        assert_identical(checkpoints.restore(state_at(0)), state_at(2)._replace(step=1))


def test_a_damaged_step_is_set_aside_without_the_users_files(run, sound):
    shutil.copytree(sound, run)
    put(run, {"2/manifest/metadata": "{"})
    damaged = files_in(run / "2")
    put(run, {"2/eval.json": "{}"})
    with pytest.warns(UserWarning, match="Setting it aside"):
        checkpoints = saved(run, state_at(2))
    assert_identical(checkpoints.restore(state_at(0)), state_at(2))
    assert files_in(run / "damaged/2-0") == damaged
    assert (run / "2/eval.json").read_text() == "{}"


def test_a_step_that_was_repaired_meanwhile_is_not_set_aside(tmp_path, sound):
    folder = shutil.copytree(sound, tmp_path / "run")
    put(folder, {"2/manifest/metadata": "{"})
    checkpoints = nfopt.Checkpoints(folder, ADAM)
    with pytest.warns(UserWarning, match="damaged"):
        checkpoints.restore(state_at(0))
    shutil.copy(sound / "2/manifest/metadata", folder / "2/manifest/metadata")
    checkpoints.save(state_at(3))
    assert checkpoints.steps() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_orbaxs_manager_opens_a_step(sound):
    with ocp.CheckpointManager(
        sound, options=ocp.CheckpointManagerOptions(read_only=True)
    ) as orbax:
        assert orbax.restore(2).manifest["step"] == 2


READS = {
    "listing": (LocalFileSystem, "ls", TimeoutError("timed out")),
    "manifest": (LocalFileSystem, "open", ConnectionResetError("reset")),
    "arrays": (ocp.type_handlers.NumpyHandler, "deserialize", ValueError("DEADLINE_EXCEEDED: x")),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_times_out_is_tried_again_and_then_raised(sound, monkeypatch, read):
    owner, name, error = read
    real, failures = getattr(owner, name), [error] * len(faults.PAUSES)

    def flaky(*args, **keywords):
        if failures:
            raise failures.pop()
        return real(*args, **keywords)

    monkeypatch.setattr(owner, name, flaky)
    checkpoints = nfopt.Checkpoints(sound, ADAM)
    assert_identical(checkpoints.restore(state_at(0)), state_at(2))
    assert not failures
    failures += [error] * (len(faults.PAUSES) + 1)
    with pytest.raises(NfoptError, match=r"failed 4 times.*no sign of damage"):
        checkpoints.restore(state_at(0))


@pytest.mark.parametrize("name", ["manifest/metadata", "arrays/_METADATA", "arrays/manifest.ocdbt"])
def test_a_file_that_the_system_will_not_open_is_not_damage(tmp_path, sound, name):
    folder = shutil.copytree(sound, tmp_path / "run")
    (folder / "2" / name).unlink()
    (folder / "2" / name).symlink_to(folder / "2" / name)
    checkpoints = nfopt.Checkpoints(folder, ADAM)
    for call in (checkpoints.restore, checkpoints.save):
        with pytest.raises(NfoptError, match="no sign of damage"):
            call(state_at(2))
    assert tops(folder) == {"1", "2"}


def test_the_index_of_a_damaged_step_is_read_as_often_whatever_its_size(tmp_path, monkeypatch):
    restore, reads = ocp.PyTreeCheckpointHandler.restore, []
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler, "restore", lambda *a, **k: reads.append(1) or restore(*a, **k)
    )
    counts = []
    for size in (1, 20):
        state = state_at(1)._replace(model_state=[np.ones(4, np.float32)] * size)
        checkpoints = saved(tmp_path / str(size), state)
        (tmp_path / f"{size}/1/arrays/manifest.ocdbt").unlink()
        with pytest.raises(NfoptError, match="damaged"):
            checkpoints.restore(state)
        with pytest.warns(UserWarning, match="Setting it aside"):
            checkpoints.save(state)
        counts.append(len(reads) - sum(counts))
    assert counts == [4, 4]
