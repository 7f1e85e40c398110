"""nfopt ends where the NFNets, PyTorch and timm optimizers ended, on recorded gradients."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from reference import assert_close

import nfopt

DATA = Path(__file__).parent / "data"


def load(name):
    return json.loads((DATA / name).read_text())


def arrays(nested, dtype):
    return jax.tree.map(lambda x: np.array(x, dtype), nested, is_leaf=lambda x: isinstance(x, list))


def check_replay(recording, case, dtype, atol):
    """Steps through a recording's gradients, and compares with the case's final params."""
    with jax.enable_x64(dtype == "float64"):
        params = arrays(recording["params"], dtype)
        opt = nfopt.from_config(params, case["config"])
        states = opt.states()
        for itr, grads in enumerate(recording["grads"]):
            params, states = opt.step(params, arrays(grads, dtype), states, itr)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {dtype}
    assert_close(params, arrays(case["final"], "float64"), atol=atol)


def rule_name(case):
    return case["config"]["opt"]


RECORDING = load("trajectories.json")
CASES = [case for case in RECORDING["cases"] if not {"sam", "lookahead"} & set(case["config"])]


@pytest.mark.parametrize(("dtype", "atol"), [("float64", 1e-9), ("float32", 2e-5)])
@pytest.mark.parametrize("case", CASES, ids=rule_name)
def test_trajectory(case, dtype, atol):
    check_replay(RECORDING, case, dtype, atol)


@pytest.mark.parametrize("case", CASES, ids=rule_name)
def test_the_numpy_reference_follows_the_trajectory_too(case):
    def as_callable(schedule, **arguments):
        return functools.partial(reference.SCHEDULES[schedule], **arguments)

    config = {k: as_callable(**v) if isinstance(v, dict) else v for k, v in case["config"].items()}
    gradients = [arrays(grads, "float64") for grads in RECORDING["grads"]]
    got, _ = reference.train(arrays(RECORDING["params"], "float64"), gradients, lambda path: config)
    assert_close(got, arrays(case["final"], "float64"), atol=1e-9)
