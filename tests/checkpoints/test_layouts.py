"""Checkpoints of release 0.2, which guessed the layouts."""

import json
import shutil

import jax
import numpy as np
import pytest

import nfopt
from tests.data.record_layouts_0_2 import CONFIGS, FOLDER, PARAMS, advance, first, forward
from tests.support.library_models import line_in
from tests.support.reference import assert_close


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("has_model", [False, True], ids=["params", "model"])
def test_it_opens_as_it_is_or_the_error_gives_both_ways_on(tmp_path, name, has_model):
    folder, config = shutil.copytree(FOLDER / name, tmp_path / "run"), CONFIGS[name]
    source = nfopt.read_model(forward, PARAMS, np.ones((1, 2, 2, 1), "f")) if has_model else PARAMS
    opt = nfopt.from_config(source, config)
    if name != "as_guessed":
        with pytest.raises(nfopt.NfoptError, match=r"add layouts: .*adopt=True") as raised:
            nfopt.Checkpoints(folder, opt).restore(first(opt))
        adopted = nfopt.Checkpoints(folder, opt).restore(first(opt), adopt=True)
        assert adopted.opt_states["body"]["w"]["step"] == 1
        opt = nfopt.from_config(source, config | line_in(raised.value))
    got = advance(opt, nfopt.Checkpoints(folder, opt).restore(first(opt))).params
    expected = json.loads((FOLDER / "resumed.json").read_text())[name]
    assert_close(got, jax.tree.map(lambda _, x: np.array(x), got, expected), atol=1e-6)
