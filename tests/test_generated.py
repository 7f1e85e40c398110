"""The files that follow from the code are current."""

import pytest

from tests.support.generated import FILES
from tests.support.paths import ROOT


@pytest.mark.parametrize("name", FILES)
def test_it_is_current(name):
    found = (ROOT / name).read_text("utf-8")
    assert found.splitlines() == FILES[name](found).splitlines(), (
        "Run `uv run -m tests.support.generated`."
    )
