import pytest

from nfopt.checkpoints import lock
from tests.support import local_bucket
from tests.support.checkpoint_states import saved, state_at

BUCKETS = {"hierarchical": local_bucket.Hierarchical, "marked": local_bucket.Marked}


@pytest.fixture(params=["disk", *BUCKETS])
def run(request, tmp_path, monkeypatch):
    """The path of a run's folder, on a disk and then in each kind of bucket."""
    if request.param in BUCKETS:
        local_bucket.use(monkeypatch, BUCKETS[request.param])
    return tmp_path / "run"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A folder with steps 1 and 2, to read or to copy."""
    folder = tmp_path_factory.mktemp("sound")
    saved(folder, state_at(1), state_at(2))
    return folder


@pytest.fixture
def impatient(monkeypatch):
    """Takes a lock that has not changed at once, as a writer does after a few seconds."""
    monkeypatch.setattr(lock, "PATIENCE", 0)
