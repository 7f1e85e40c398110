"""nfopt ends where the NFNets, PyTorch and timm optimizers ended, on recorded gradients."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
import reference_wrappers
from reference import assert_close

import nfopt

DATA = Path(__file__).parent / "data"


def load(name):
    return json.loads((DATA / name).read_text())


def arrays(nested, dtype):
    return jax.tree.map(lambda x: np.array(x, dtype), nested, is_leaf=lambda x: isinstance(x, list))


def gradient_function(recording, dtype):
    """The gradient of the loss on which SAM was recorded: the sum of |a| p^4 / 4 + b p."""
    a, b = (arrays(grads, dtype) for grads in recording["grads"][:2])
    return lambda params: jax.tree.map(lambda p, a, b: abs(a) * p**3 + b, params, a, b)


def check_replay(recording, case, dtype, atol):
    """Steps through a recording's gradients, and compares with the case's final params."""
    with jax.enable_x64(dtype == "float64"):
        params = arrays(recording["params"], dtype)
        opt = nfopt.from_config(params, case["config"])
        states = opt.states()
        for itr, grads in enumerate(recording["grads"]):
            grad_fn = gradient_function(recording, dtype) if "sam" in case["config"] else None
            grads = grad_fn(params) if grad_fn else arrays(grads, dtype)
            params, states = opt.step(params, grads, states, itr, grad_fn=grad_fn)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {dtype}
    assert_close(params, arrays(case["final"], "float64"), atol=atol)


def wrappers_of(case):
    return {key: case["config"][key] for key in ("sam", "lookahead") if key in case["config"]}


def rule_name(case):
    return "-".join([case["config"]["opt"], *wrappers_of(case)])


RECORDING = load("trajectories.json")
CASES = RECORDING["cases"]


@pytest.mark.parametrize(("dtype", "atol"), [("float64", 1e-9), ("float32", 2e-5)])
@pytest.mark.parametrize("case", CASES, ids=rule_name)
def test_trajectory(case, dtype, atol):
    check_replay(RECORDING, case, dtype, atol)


@pytest.mark.parametrize("case", [case for case in CASES if not wrappers_of(case)], ids=rule_name)
def test_the_numpy_reference_follows_the_trajectory_too(case):
    def as_callable(schedule, **arguments):
        return functools.partial(reference.SCHEDULES[schedule], **arguments)

    config = {k: as_callable(**v) if isinstance(v, dict) else v for k, v in case["config"].items()}
    gradients = [arrays(grads, "float64") for grads in RECORDING["grads"]]
    got, _ = reference.train(arrays(RECORDING["params"], "float64"), gradients, lambda path: config)
    assert_close(got, arrays(case["final"], "float64"), atol=1e-9)


@pytest.mark.parametrize("case", [case for case in CASES if wrappers_of(case)], ids=rule_name)
def test_the_numpy_wrappers_follow_the_trajectory_too(case):
    def flat(nested):
        tree = arrays(nested, "float64")
        return {f"{module}/{name}": tree[module][name] for module in tree for name in tree[module]}

    recording = {"grads": [flat(grads) for grads in RECORDING["grads"]]}
    grad_fn, wrappers = gradient_function(recording, "float64"), wrappers_of(case)
    config = {key: value for key, value in case["config"].items() if key not in wrappers}
    loop = reference_wrappers.Loop(flat(RECORDING["params"]), lambda path: config, wrappers)
    for grads in recording["grads"]:
        loop.step(grad_fn(loop.params) if "sam" in wrappers else grads, grad_fn)
    assert_close(loop.params, flat(case["final"]), atol=1e-9)
