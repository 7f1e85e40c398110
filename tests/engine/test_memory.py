"""A donated step updates in place. A full-size temporary would double or triple its time on CPU."""

import itertools

import jax
import numpy as np
import pytest

import nfopt
from nfopt.rules.registry import RULES
from nfopt.wrappers.base import WRAPPERS
from tests.support.cases import numbers_on, of_kind, wrapper_settings

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the budget is that of XLA's CPU back end"
)

# So few arrays that a copy of either large one is far over the budget.
PARAMS = {
    "conv": {"w": np.zeros((3, 3, 256, 256), np.float32)},
    "linear": {"w": np.zeros((768, 1000), np.float32), "b": np.zeros(1000, np.float32)},
}
PARAM_BYTES = sum(leaf.nbytes for leaf in jax.tree.leaves(PARAMS))
# Matrix products need temporaries. So, on a CPU, does a direction that is summed and then used, and
# a parameter that is made from a buffer's old values.
WITH_TEMPORARIES = {"Muon", "NorMuon", "SOAP", "LAMB", "LARS", "Adafactor", "ScheduleFreeAdamW"}
ELEMENTWISE = sorted(RULES.keys() - WITH_TEMPORARIES)
LR = {"schedule": "CosineDecay", "min_val": 0, "max_val": 0.1, "num_steps": 100}


def configs():
    """Each rule with all its numbers on, under each setting of its flags."""
    for rule in ELEMENTWISE:
        flags = of_kind(rule, "flag")
        for values in itertools.product([False, True], repeat=len(flags)):
            config = numbers_on(rule) | dict(zip(flags, values, strict=True)) | {"lr": LR}
            yield pytest.param(config, id="-".join([rule, *itertools.compress(flags, values)]))


STACKS = [
    # SAM holds a second copy of the params. For Stats, a CPU stores each update to sum it.
    *([key] for key in WRAPPERS if key not in ("sam", "stats")),
    ["ema", "lookahead"],
    ["skip_nonfinite", "skip_spikes", "clip_norm", "ema"],
    ["accumulate", "clip_norm"],
    ["skip_nonfinite", "accumulate"],
    ["skip_nonfinite", "accumulate", "clip_norm", "ema", "lookahead"],
]


def wrapped_configs():
    for keys in STACKS:
        config = {"opt": "AdamW", "lr": LR} | {key: wrapper_settings(key) for key in keys}
        yield pytest.param(config, id="-".join([*keys, "AdamW"]))


def assert_in_place(lowered, options, size=PARAM_BYTES, most=0.02):
    memory = lowered.compile(options).memory_analysis()
    assert memory.alias_size_in_bytes >= size
    assert memory.temp_size_in_bytes / size <= most, 'See "On a CPU" in docs/architecture.md.'


def lower(config, params):
    opt = nfopt.from_config(params, config)
    states = jax.eval_shape(opt.init, params)
    return jax.jit(opt.step, donate_argnums=(0, 2)).lower(params, params, states, 0)


@pytest.mark.parametrize("config", [*configs(), *wrapped_configs()])
@pytest.mark.sampled(3)
def test_temporary_memory_is_at_most_two_percent_of_the_params(config, usual_compiler):
    assert_in_place(lower(config, PARAMS), usual_compiler)


@pytest.mark.parametrize("keys", [{"clip_norm": 1}, {"skip_nonfinite": True}], ids=str)
def test_and_when_arrays_have_one_shape(keys, usual_compiler):
    """XLA then shares what it can between them, and stores what is shared."""
    params = [PARAMS["linear"]["w"]] * 2
    lowered = lower({"opt": "AdamW", "lr": LR, **keys}, params)
    assert_in_place(lowered, usual_compiler, 2 * params[0].nbytes)


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"state_dtype": {"compensation": "float32"}}, 0.02),
        ({"rounding": "stochastic"}, 0.02),
        ({}, 2.02),  # Its two halves each need the other's old value, so a CPU stores their sum.
    ],
    ids=["float32 compensation", "stochastic", "compensated"],
)
def test_and_with_bfloat16_params(settings, most, usual_compiler):
    params = jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16), PARAMS)
    lowered = lower({"opt": "AdamW", "lr": LR, **settings}, params)
    assert_in_place(lowered, usual_compiler, PARAM_BYTES // 2, most)


@pytest.mark.parametrize(("state_dtype", "most"), [("bfloat16", 0.02), ("int8", 0.3)])
def test_narrow_state_is_never_held_in_float32(state_dtype, most, usual_compiler):
    lowered = lower({"opt": "AdamW", "lr": LR, "state_dtype": state_dtype}, PARAMS)
    assert_in_place(lowered, usual_compiler, most=most)


@pytest.mark.parametrize(
    "config",
    [
        numbers_on("SGD_AGC") | {"nesterov": True, "ema": 0.9},
        {"opt": "AdamW", "lr": LR, "skip_nonfinite": True, "accumulate": 2, "lookahead": True},
    ],
    ids=["SGD_AGC-ema", "branches"],
)
def test_and_on_each_device_of_a_mesh(config, usual_compiler):
    opt, mesh = nfopt.from_config(PARAMS, config), jax.sharding.Mesh(jax.devices()[:2], ("data",))
    step = jax.shard_map(opt.step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    args = (PARAMS, PARAMS, jax.eval_shape(opt.init, PARAMS))
    assert_in_place(jax.jit(step, donate_argnums=(0, 2)).lower(*args), usual_compiler)
