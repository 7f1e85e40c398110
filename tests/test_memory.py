"""A donated step updates in place. A full-size temporary would double or triple its time on CPU."""

import itertools

import jax
import numpy as np
import pytest
from test_contract import numbers_on, of_kind, wrapper_settings

import nfopt
from nfopt.registry import RULES

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the budget is that of XLA's CPU back end"
)

# So few arrays that a copy of either large one is far over the budget.
PARAMS = {
    "conv": {"w": np.zeros((3, 3, 256, 256), np.float32)},
    "linear": {"w": np.zeros((768, 1024), np.float32), "b": np.zeros(1024, np.float32)},
}
PARAM_BYTES = sum(leaf.nbytes for leaf in jax.tree.leaves(PARAMS))
LR = {"schedule": "CosineDecay", "min_val": 0, "max_val": 0.1, "num_steps": 100}


def configs():
    """Each rule with all its numbers on, under each setting of its flags."""
    for rule in sorted(RULES.keys() - {"Muon", "SOAP"}):  # Matrix products need temporaries.
        flags = of_kind(rule, "flag")
        for values in itertools.product([False, True], repeat=len(flags)):
            config = numbers_on(rule) | dict(zip(flags, values, strict=True)) | {"lr": LR}
            yield pytest.param(config, id="-".join([rule, *itertools.compress(flags, values)]))


STACKS = [
    ["clip_norm"],
    ["ema"],
    ["lookahead"],
    ["skip_nonfinite"],
    ["accumulate"],
    ["ema", "lookahead"],
    ["skip_nonfinite", "clip_norm", "ema"],
    ["accumulate", "clip_norm"],
    ["skip_nonfinite", "accumulate"],
    ["skip_nonfinite", "accumulate", "clip_norm", "ema", "lookahead"],
]


def wrapped_configs():
    for keys in STACKS:
        config = {"opt": "AdamW", "lr": LR} | {key: wrapper_settings(key) for key in keys}
        yield pytest.param(config, id="-".join([*keys, "AdamW"]))


@pytest.mark.parametrize("config", [*configs(), *wrapped_configs()])
def test_temporary_memory_is_at_most_two_percent_of_the_params(config, usual_compiler):
    opt = nfopt.from_config(PARAMS, config)
    states = jax.eval_shape(opt.init, PARAMS)
    step = (
        jax.jit(opt.step, donate_argnums=(0, 2))
        .lower(PARAMS, PARAMS, states, 0)
        .compile(usual_compiler)
    )
    memory = step.memory_analysis()
    assert memory.alias_size_in_bytes >= PARAM_BYTES
    assert memory.temp_size_in_bytes / PARAM_BYTES <= 0.02
