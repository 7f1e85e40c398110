"""Writers that meet, stall, die or exit, and readers that run beside them."""

import concurrent.futures
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import orbax.checkpoint as ocp
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.checkpoints import files, lock, writer
from nfopt.checkpoints.folder import UNFINISHED, Folder
from nfopt.checkpoints.manifest import COMMIT
from tests.support.checkpoint_states import ADAM, assert_identical, saved, state_at
from tests.support.folders import files_in, put, tops
from tests.support.paths import ROOT

LOCK = lock.LOCK.format(0)


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_of_two_writers_of_one_step_one_wins_whole(run, monkeypatch):
    saved(run, state_at(1))
    both_are_there, held = threading.Barrier(2, timeout=60), lock.held
    monkeypatch.setattr(lock, "held", lambda folder: (both_are_there.wait(), held(folder))[1])
    states = [state_at(seed)._replace(step=2) for seed in (2, 3)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        errors = [x.exception() for x in [pool.submit(saved, run, s, keep=1) for s in states]]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], NfoptError)
    assert "already has another state of step 2" in str(errors[1 - winner])
    assert_identical(nfopt.Checkpoints(run, ADAM).restore(state_at(0)), states[winner])
    assert names(run) == {"2"}


def test_a_slow_writer_keeps_the_lock_for_as_long_as_it_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT", 0.01)
    with lock.held(tmp_path):
        assert all(lock._changes(tmp_path / LOCK) for _ in range(3))
    monkeypatch.setattr(lock, "PATIENCE", 0.05)
    (tmp_path / LOCK).write_text("of a writer that was killed")
    with lock.held(tmp_path) as was_taken:
        assert was_taken
    assert not names(tmp_path)


def test_of_those_who_wait_for_a_dead_writer_one_takes_over_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT", 0.01)
    together, changes, holders = threading.Barrier(4, timeout=60), lock._changes, []
    put(tmp_path, {LOCK: ""})

    def all_find_it_dead(file):
        return together.wait() < 0 if file.name == LOCK and not holders else changes(file)

    def write(name):
        with lock.held(tmp_path):
            holders.append(name)
            time.sleep(0.03)
            holders.append(name)

    monkeypatch.setattr(lock, "_changes", all_find_it_dead)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert (holders[::2], sorted(holders[::2])) == (holders[1::2], [*"abcd"])
    assert not names(tmp_path)


@pytest.mark.parametrize("step", [2, 3])
def test_a_writer_that_stalls_before_it_writes_spoils_nothing(run, monkeypatch, impatient, step):
    stalled, goes_on, write = threading.Event(), threading.Event(), writer.Write.__init__

    def stall_once(*args):
        if not stalled.is_set():
            stalled.set()
            goes_on.wait(60)
        write(*args)

    monkeypatch.setattr(writer.Write, "__init__", stall_once)
    # Past Orbax's own look for a commit file, which is all that stops it.
    monkeypatch.setattr(writer._InPlace, "get_final", lambda self: self.get() / "absent")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(saved, run, state_at(9)._replace(step=2))
        stalled.wait(60)
        checkpoints = saved(run, state_at(step), keep=1)
        goes_on.set()
        with pytest.raises(NfoptError, match="another writer has taken"):
            slow.result()
    assert_identical(checkpoints.restore(state_at(0)), state_at(step))
    assert saved(run, state_at(4), keep=1).steps() == [4]
    assert names(run) == {"4"}


def test_a_backup_that_has_kept_the_mark_of_a_save_under_way_is_whole(run, sound):
    put(shutil.copytree(sound, run), {f"2/{UNFINISHED}": ""})
    assert_identical(nfopt.Checkpoints(run, ADAM).restore(state_at(0)), state_at(2))
    assert saved(run, state_at(3)).steps() == [1, 2, 3]


def test_a_save_inside_a_save_is_refused_and_does_not_hang(run, monkeypatch):
    checkpoints = nfopt.Checkpoints(run, ADAM)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "claim", lambda *args: checkpoints.save(state_at(1)))
        with pytest.raises(NfoptError, match="inside a save"):
            checkpoints.save(state_at(1))
    checkpoints.save(state_at(1))
    assert checkpoints.steps() == [1]


def test_a_writer_that_stalls_and_comes_back_is_refused(run, monkeypatch, impatient):
    stalled, goes_on, finalize = threading.Event(), threading.Event(), writer._Arrays.finalize

    def stall_once(*args):
        if not stalled.is_set():
            stalled.set()
            goes_on.wait(60)
        finalize(*args)

    monkeypatch.setattr(writer._Arrays, "finalize", stall_once)
    slow = nfopt.Checkpoints(run, ADAM)
    slow.save(state_at(3)._replace(step=2), background=True)
    stalled.wait(60)
    checkpoints = saved(run, state_at(2))
    goes_on.set()
    with pytest.raises(NfoptError, match="another writer has taken"):
        slow.wait()
    assert_identical(checkpoints.restore(state_at(0)), state_at(2))


def test_what_such_a_writer_adds_to_anothers_step_is_found_before_the_commit(
    tmp_path, sound, monkeypatch
):
    put(tmp_path, {f"2/{UNFINISHED}": ""})
    finalize, part = ocp.PyTreeCheckpointHandler.finalize, "arrays/ocdbt.process_0"

    def overwritten(self, path):
        shutil.copytree(sound / "1" / part, tmp_path / "2" / part, dirs_exist_ok=True)
        finalize(self, path)

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", overwritten)
    with pytest.raises(NfoptError, match=r"Saving step 2 .* failed: the checksum"):
        saved(tmp_path, state_at(2))
    assert nfopt.Checkpoints(tmp_path).steps() == []


def test_what_killed_writers_left_is_no_step_and_goes_before_the_next_write(
    run, sound, monkeypatch, impatient
):
    shutil.copytree(sound, run)
    for step in (3, 7, 9):  # whole but for the commit, half written, and just begun
        shutil.copytree(sound / "2", run / "3") if step == 3 else Folder(run).claim({"step": step})
    (run / "3" / COMMIT).unlink()
    put(run, {f"3/{UNFINISHED}": "", "7/arrays/d/part": "half", "9/eval.json": "", LOCK: ""})
    checkpoints, claim, seen = nfopt.Checkpoints(run, ADAM), Folder.claim, []
    assert checkpoints.steps() == [1, 2]
    monkeypatch.setattr(Folder, "claim", lambda *args: seen.append(files_in(run)) or claim(*args))
    checkpoints.save(state_at(4))
    assert seen[0].keys() == {*files_in(sound), "9/eval.json", LOCK, lock.LOCK.format(1)}
    assert names(run) == {"1", "2", "4", "9"}


SCRIPT = """
import os, signal, sys, time
import orbax.checkpoint as ocp
import nfopt
from tests.support.bad_disk import OPT, PARAMS, state_at

folder, ending, log = sys.argv[1:]
log = open(log, "w")
log.write("still in its buffer")
finalize = ocp.PyTreeCheckpointHandler.finalize

def late(*args):
    time.sleep(0.3)
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "full":
        raise OSError("No space left on device")
    finalize(*args)

ocp.PyTreeCheckpointHandler.finalize = late
nfopt.Checkpoints(folder, OPT).save(state_at(1, OPT, PARAMS), background=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "full", "kill"])
def test_a_script_that_ends_during_a_background_save(tmp_path, ending, impatient):
    log = tmp_path.with_suffix(".log")
    command = [sys.executable, "-c", SCRIPT, tmp_path, ending, log]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    status, steps = {"exit": (0, [1]), "full": (120, []), "kill": (-signal.SIGKILL, [])}[ending]
    assert (process.returncode, nfopt.Checkpoints(tmp_path).steps()) == (status, steps)
    assert ("error: Saving step 1" in process.stderr) == (ending == "full")
    assert ending == "kill" or log.read_text() == "still in its buffer"
    assert saved(tmp_path, state_at(2)).restore(step=min([*steps, 2])).step == min([*steps, 2])
    assert names(tmp_path) == {*map(str, steps), "2"}


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs the paths of open files")
def test_the_new_step_is_on_the_disk_before_an_old_one_is_touched(tmp_path, sound, monkeypatch):
    run, synced, unmarked = shutil.copytree(sound, tmp_path.resolve() / "run"), [], []
    fsync = os.fsync

    def noted(descriptor):
        fsync(descriptor)
        if (run / "2/arrays/_METADATA").exists() and not (run / "2" / UNFINISHED).exists():
            is_marked = (run / "3" / UNFINISHED).exists()
            (synced if is_marked else unmarked).append(os.readlink(f"/proc/self/fd/{descriptor}"))

    monkeypatch.setattr(os, "fsync", noted)
    saved(run, state_at(3), keep=1)
    assert tops(run) == {"3"}
    assert set(synced) >= set(map(str, (run / "3").rglob("*")))
    assert set(unmarked) == {str(run), str(run / "3")}


@pytest.mark.parametrize("halfway", [False, True], ids=["whole", "removal_under_way"])
def test_a_reader_gets_the_newest_step_wherever_a_save_overtakes_it(
    tmp_path, sound, monkeypatch, halfway
):
    """Before the reader's n-th look at a file, step 2 is saved and step 1 is pruned."""
    looks = []

    def overtaken(look):
        def call(*args):
            looks.append(None)
            if len(looks) == moment:
                shutil.copytree(sound / "2", run / "2", dirs_exist_ok=True)
                (run / "2" / UNFINISHED).unlink(missing_ok=True)
                shutil.rmtree(run / "1/arrays" if halfway else run / "1")
                put(run, {f"1/{UNFINISHED}": ""} if halfway else {})
                (run / "1" / COMMIT).unlink(missing_ok=True)
            return look(*args)

        return call

    monkeypatch.setattr(files, "names_in", overtaken(files.names_in))
    monkeypatch.setattr(files, "read", overtaken(files.read))
    for moment in range(1, 100):
        shutil.copytree(sound / "1", (run := tmp_path / str(moment)) / "1")
        put(run, {f"2/{UNFINISHED}": ""} if halfway else {})
        looks.clear()
        state = nfopt.Checkpoints(run).restore(state_at(0))
        if len(looks) < moment:
            break
        assert_identical(state, state_at(2))
    assert 5 < moment < 99
