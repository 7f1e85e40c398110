"""No example trains on after its config's rates have reached 0."""

import json

import numpy as np
import pytest

import nfopt
from tests.support.paths import ROOT, import_from

optimizer_for = import_from("examples", "run_length").optimizer_for
PARAMS = dict.fromkeys(("first", "hidden", "last"), np.ones((2, 2), "f")) | {"b": np.ones(2, "f")}
COSINE = {"schedule": "CosineDecay", "min_val": 0, "max_val": 1, "num_steps": 10}
FALLING = {"schedule": "Piecewise", "steps": [0, 10], "values": [1, 0]}


def lr(opt, path, itr):
    return float(opt.get_opt_params(path, itr)["lr"])


@pytest.fixture(scope="module")
def model():
    return nfopt.read_model(
        lambda p, x: x @ p["first"] @ p["hidden"] @ p["last"] + p["b"], PARAMS, np.ones((1, 2), "f")
    )


@pytest.fixture
def rate(model, tmp_path):
    def at(itr, steps, shrink=False, **config):
        (file := tmp_path / "config.json").write_text(json.dumps({"opt": "SGD", **config}))
        return lr(optimizer_for(model, file, steps, shrink), "hidden", itr)

    return at


@pytest.mark.parametrize("name", ["fast", "small"])
def test_a_longer_run_stretches_every_phase_of_every_group(model, name):
    file = ROOT / "configs" / f"{name}.yaml"
    written, stretched = nfopt.from_config(model, file), optimizer_for(model, file, 2000)
    for path in ("hidden", "last"):
        for itr in (10, 400, 499):
            assert lr(stretched, path, 4 * itr) == pytest.approx(lr(written, path, itr), 1e-4)


def test_a_shorter_run_leaves_them_unless_it_asks(rate):
    assert rate(5, steps=6, lr=COSINE) == pytest.approx(0.5)
    assert rate(3, steps=6, shrink=True, lr=COSINE) == pytest.approx(0.5)


def test_they_count_updates_and_not_calls(rate):
    assert rate(5, steps=40, lr=COSINE, accumulate=4) == pytest.approx(0.5)
    assert rate(10, steps=80, lr=COSINE, accumulate=4) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="accumulates over more than 3 steps"):
        rate(0, steps=3, lr=COSINE, accumulate=4)


def test_one_without_num_steps_must_last(rate):
    assert rate(9, steps=10, lr=FALLING) == pytest.approx(0.1)
    assert rate(50, steps=99, lr=FALLING | {"values": [1, 0.5]}) == 0.5
    assert rate(0, steps=1, lr=FALLING | {"values": [0, 1]}) == 0
    with pytest.raises(ValueError, match=r"config\.json: every rate is 0 before update 11"):
        rate(0, steps=11, lr=FALLING, groups=[{"match": "first", "frozen": True}])
