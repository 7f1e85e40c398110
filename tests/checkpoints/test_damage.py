"""Damaged files and bad disks never give wrong values, and never cost an earlier checkpoint."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import nfopt
from nfopt import NfoptError
from tests.support.checkpoint_states import ADAM, assert_identical, saved, state_at
from tests.support.paths import ROOT


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.fixture
def folder(sound, tmp_path):
    """Steps 1 and 2."""
    return shutil.copytree(sound, tmp_path / "run")


def break_manifest(folder, step):
    flip(folder / f"{step}/manifest/metadata")


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink], ids=lambda f: f.__name__)
@pytest.mark.sampled(2)
def test_damage_to_any_file_gives_the_exact_state_or_the_older_one(sound, tmp_path, damage):
    files = [file.relative_to(sound) for file in (sound / "2").rglob("*") if file.is_file()]
    fell_back = 0
    for index, file in enumerate(files):
        folder = shutil.copytree(sound, tmp_path / str(index))
        damage(folder / file)
        with nfopt.Checkpoints(folder, ADAM, keep=2) as checkpoints:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                state = checkpoints.restore(state_at(0))
            assert_identical(state, state_at(1 if caught else 2))
            if caught:
                fell_back += 1
                (message,) = (str(warning.message) for warning in caught)
                assert message.startswith(f"Checkpoint {folder / '2'} is damaged"), file
                assert re.search(r"its manifest|'(params|opt_states|rng|step)\b", message), file
                assert message.endswith("Restoring step 1 instead."), file
            checkpoints.save(state_at(2))
            checkpoints.save(state_at(3))
            assert checkpoints.steps() == [2, 3], file
            assert_identical(checkpoints.restore(state_at(0), step=2), state_at(2))
    assert fell_back >= 3  # at least for the manifest, the index of the arrays and their data


CHANGES = {
    "one_bit": lambda w: (w.view("u4") ^ np.eye(8, 4, -7, "u4")).view("f4"),
    "order": lambda w: w[::-1].copy(),
    "shape": lambda w: w.reshape(4, 8),
    "dtype": lambda w: w.view("i4"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_array_that_orbax_reads_happily_is_named(folder, change):
    entries = json.loads((folder / "2/manifest/metadata").read_text())["arrays"]
    (name,) = (entry["name"] for entry in entries if entry["keys"] == ["params", "net", "w"])
    with ocp.PyTreeCheckpointer() as orbax:
        as_numpy = {entry["name"]: ocp.RestoreArgs(restore_type=np.ndarray) for entry in entries}
        arrays = orbax.restore(folder / "2/arrays", restore_args=as_numpy)
        orbax.save(folder / "2/arrays", arrays | {name: change(arrays[name])}, force=True)
    with pytest.warns(UserWarning, match="the checksum of 'params/net/w' is wrong"):
        assert_identical(nfopt.Checkpoints(folder, ADAM).restore(state_at(0)), state_at(1))


def test_an_array_whose_name_changed_in_the_index_is_named(folder):
    index = folder / "2/arrays/_METADATA"
    index.write_text(index.read_text().replace('"key": "a0"', '"key": "i0"'))
    with pytest.warns(UserWarning, match="damaged: 'params/net/b' cannot be read"):
        assert_identical(nfopt.Checkpoints(folder, ADAM).restore(state_at(0)), state_at(1))


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"commit_timestamp_nsecs": 1e400}'])
def test_damage_to_orbaxs_own_notes_does_not_stop_later_saves(folder, content):
    (folder / "2/_CHECKPOINT_METADATA").write_bytes(content)
    assert saved(folder, state_at(3), keep=2).steps() == [2, 3]


def test_a_renamed_folder_is_not_taken_for_that_step(folder):
    (folder / "1").rename(folder / "5")
    with pytest.warns(UserWarning, match="holds step 1"):
        assert_identical(nfopt.Checkpoints(folder).restore(state_at(0)), state_at(2))


def test_all_damaged_is_an_error_and_deletes_nothing(folder):
    break_manifest(folder, 1)
    shutil.rmtree(folder / "2/arrays")
    checkpoints = nfopt.Checkpoints(folder, ADAM)
    with pytest.raises(NfoptError, match=r"2 is damaged.*1 is damaged.*No sound checkpoint"):
        checkpoints.restore(state_at(0))
    assert checkpoints.steps() == [1, 2]


def test_a_named_step_does_not_fall_back(folder):
    break_manifest(folder, 2)
    with pytest.raises(NfoptError, match=r"2 is damaged.*Restore another step"):
        nfopt.Checkpoints(folder, ADAM).restore(state_at(0), step=2)


def test_a_damaged_step_is_set_aside_and_does_not_count_as_kept(folder):
    for attempt in range(2):
        break_manifest(folder, 2)
        with nfopt.Checkpoints(folder, ADAM, keep=2) as checkpoints:
            with pytest.warns(UserWarning, match="damaged"):
                checkpoints.restore(state_at(0))
            checkpoints.save(state_at(2))
            assert checkpoints.steps() == [1, 2]
        assert len(list((folder / "damaged").iterdir())) == attempt + 1


@pytest.mark.parametrize("lost", ["manifest/metadata", "arrays/manifest.ocdbt"])
def test_saving_the_same_state_again_repairs_its_checkpoint(folder, lost):
    (folder / "2" / lost).unlink()
    with pytest.warns(UserWarning, match=r"2 is damaged.*Setting it aside"):
        checkpoints = saved(folder, state_at(2))
    assert_identical(checkpoints.restore(state_at(0)), state_at(2))


def test_a_damaged_later_step_does_not_block_a_save(folder):
    (folder / "2/arrays/manifest.ocdbt").unlink()
    shutil.rmtree(folder / "1")
    with pytest.warns(UserWarning, match="2 is damaged"):
        assert saved(folder, state_at(1)).steps() == [1]


def test_damage_is_found_when_reading_straight_onto_a_mesh(folder):
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    like = state_at(0)
    layout = ADAM.state_shardings(mesh=mesh, shard_over="data")
    like = like._replace(opt_states=jax.device_put(like.opt_states, layout))
    (folder / "2/arrays/manifest.ocdbt").unlink()
    with pytest.warns(UserWarning, match="cannot be read"):
        assert_identical(nfopt.Checkpoints(folder, ADAM).restore(like), state_at(1))


def test_an_unfinished_save_is_ignored_by_readers_and_cleared_by_the_next_save(folder):
    unfinished = (folder / "2").rename(folder / "2.orbax-checkpoint-tmp")
    assert_identical(nfopt.Checkpoints(folder, ADAM).restore(state_at(0)), state_at(1))
    assert unfinished.exists()
    assert saved(folder, state_at(3)).steps() == [1, 3]
    assert not unfinished.exists()


def test_a_file_in_place_of_the_folder_is_an_error_until_it_is_gone(tmp_path):
    (tmp_path / "runs").touch()
    with nfopt.Checkpoints(tmp_path / "runs/a", ADAM) as checkpoints:
        with pytest.raises(NfoptError, match=r"runs/a.*Not a directory"):
            checkpoints.save(state_at(1))
        (tmp_path / "runs").unlink()
        checkpoints.save(state_at(1))
        assert checkpoints.steps() == [1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and modes")
def test_a_bad_disk_is_a_clear_error_and_costs_nothing():
    command = [sys.executable, "-m", "tests.support.bad_disk"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    results = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(results) == 7
    for result in results:
        cause = "Permission denied" if result["fault"] == "unwritable" else "File too large"
        start = "Saving step 2"
        if result["fault"] == "unawaited":
            start = "Step 2 is saved, but the save before it had an error. Saving step 1"
        assert result["message"].startswith(f"{start} in {result['folder']} failed")
        assert cause in result["message"]
        assert (result["kept"], result["later"], result["left"]) == (True, True, ["2"])


def test_a_backup_under_another_number_is_no_step_and_is_left_alone(folder):
    backup = shutil.copytree(folder / "2", folder / "20241201")
    files = sorted(backup.rglob("*"))
    assert_identical(nfopt.Checkpoints(folder).restore(state_at(0)), state_at(2))
    assert saved(folder, state_at(3), keep=1).steps() == [3]
    assert sorted(backup.rglob("*")) == files
