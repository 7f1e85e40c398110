"""The folders that 0.1 and 0.2 left when they were stopped in the middle of something."""

import shutil

import pytest

import nfopt
from tests.data import record_checkpoint, record_dict
from tests.data.record_dict import OPTS, contents
from tests.support import local_bucket
from tests.support.checkpoint_states import assert_identical, saved, state_at
from tests.support.folders import files_in, put, tops


@pytest.fixture
def in_draft(run):
    """Step 7 of 0.2, which had claimed the step's folder and copied a part of its draft there."""
    draft = (record_dict.FOLDER / "7/nfopt_claim.txt").read_text()
    shutil.copytree(record_dict.FOLDER / "7", run / draft)
    put(run, {"7/nfopt_claim.txt": draft, "7/arrays/_METADATA": '{"half'})
    return run


def test_a_step_in_its_draft_is_read_and_outlasts_later_saves_until_it_is_pruned(in_draft):
    checkpoints = saved(in_draft, contents(1), contents(2), opt=OPTS, keep=2)
    assert checkpoints.steps() == [7, 14]
    assert_identical(checkpoints.restore(contents(0), step=7), contents(1))
    checkpoints.save(contents(3))
    assert {path.name for path in in_draft.iterdir()} == {"14", "21"}


def test_a_step_in_its_draft_is_rolled_back_whole(in_draft, sound):
    shutil.copytree(sound / "1", in_draft / "1")
    nfopt.Checkpoints(in_draft).rollback(1)
    assert {path.name for path in in_draft.iterdir()} == {"1", "rolled_back"}
    assert files_in(in_draft / "rolled_back/7-0") == files_in(record_dict.FOLDER)


def test_the_dead_drafts_and_half_removed_steps_of_0_2_are_cleared(run):
    for name in (f"5.nfopt-tmp-{'a' * 16}", f"900.nfopt-tmp-{'0' * 16}", "7"):
        shutil.copytree(record_dict.FOLDER / "7", run / name)
    put(run, {"7/nfopt_removed.txt": "removed", "7/notes.txt": "mine"})
    assert saved(run, state_at(1)).steps() == [1]
    assert (tops(run), files_in(run / "7")) == ({"1", "7"}, {"notes.txt": b"mine"})


def test_steps_of_0_1_are_pruned_and_its_unfinished_ones_cleared(tmp_path, monkeypatch):
    local_bucket.use(monkeypatch)
    shutil.copytree(record_checkpoint.FOLDER / "7", tmp_path / "7")
    shutil.copytree(record_checkpoint.FOLDER / "7", tmp_path / "8")
    (tmp_path / "8/commit_success.txt").unlink()
    assert nfopt.Checkpoints(tmp_path).steps() == [7]
    opt, _, first = record_checkpoint.start()
    assert saved(tmp_path, first._replace(step=8), opt=opt, keep=1).steps() == [8]
    assert tops(tmp_path) == {"8"}
