"""Any rule, wrappers, state dtype, param dtype and way of running follows the float64 loop.

The rates are so small that a step is under a hundredth of the spacing of bfloat16 weights. So
whatever loses small updates loses all of them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt.rules.registry import RULES as REGISTERED
from nfopt.wrappers.base import WRAPPERS as WRAPPER_KEYS
from tests.support.reference_wrappers import Loop

CALLS, RUNS, SHAPE = 24, 48, (16, 16)
RULES = [
    {"opt": "SGD", "lr": 1e-5, "momentum": 0.5, "nesterov": True, "weight_decay": 0.1},
    {"opt": "SGD_AGC", "lr": 1e-4, "momentum": 0.5, "clipping": 0.1},
    {"opt": "Adam", "lr": 3e-5, "amsgrad": True, "eps_root": 1e-3},
    {"opt": "AdamW", "lr": 3e-5, "weight_decay": 0.1},
    {"opt": "Adamax", "lr": 3e-5},
    {"opt": "RMSProp", "lr": 3e-5, "decay": 0.8, "momentum": 0.5},
    {"opt": "Adagrad", "lr": 5e-5},
    {"opt": "Fromage", "lr": 3e-5},
    {"opt": "Lion", "lr": 3e-5, "weight_decay": 0.1},
    {"opt": "LARS", "lr": 5e-3},
    {"opt": "LAMB", "lr": 3e-5, "weight_decay": 0.1},
    {"opt": "Adafactor", "lr": 4e-5, "min_dim_size_to_factor": 2},
    {"opt": "ScheduleFreeAdamW", "lr": 5e-5},
    {"opt": "Muon", "lr": 1e-4, "weight_decay": 0.1},
    {"opt": "NorMuon", "lr": 1e-4, "nesterov": False, "scale": "match_adamw"},
    {"opt": "SOAP", "lr": 5e-5, "precondition_frequency": 3},
]
WRAPPERS = {
    "sam": {"rho": 0.05},
    "skip_nonfinite": {},
    "accumulate": {"k": 2},
    "skip_spikes": {"window": 8, "sigmas": 10},
    "clip_norm": {"max_norm": 10.0},
    "stats": {},
    "ema": {"decay": 0.5},
    "lookahead": {"alpha": 0.5, "k": 3},
}
WAYS = ["eager", "scan", "pmap", "mesh", "packed", "GPU forms"]
# Of the distance moved: float32 weights resolve 1% of a step, and int8 has 4 significant bits.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.03, "int8": 0.3}


def draw(run):
    """Every value of each factor comes up equally often, in seeded combinations."""

    def one_of(seed, values):
        return values[np.random.default_rng(seed).permutation(RUNS)[run] % len(values)]

    wrappers = {key: x for i, (key, x) in enumerate(WRAPPERS.items()) if one_of(i, [False, True])}
    dtype = one_of(10, [jnp.float32, jnp.bfloat16, jnp.float16])
    return RULES[run // 3], wrappers, one_of(12, list(TOLERANCE)), dtype, one_of(13, WAYS)


def trained(opt, params, gradients, way, sam):
    def step(params, grads, states):
        keywords = {"grad_fn": lambda _: jax.tree.map(lambda g: 2 * g, grads)} if sam else {}
        return opt.step(params, grads, states, **keywords)

    states = opt.init(params)
    if way == "scan":
        stacked = jax.tree.map(lambda *x: np.stack(x), *gradients)
        return jax.lax.scan(lambda x, g: (step(x[0], g, x[1]), None), (params, states), stacked)[0]
    if way == "pmap":
        devices = jax.local_devices()[:2]
        params, gradients, states = nfopt.broadcast((params, gradients, states), devices)
    states = opt.pack(states) if way == "packed" else states
    call = step if way == "eager" else jax.pmap(step, "devices") if way == "pmap" else jax.jit(step)
    for grads in gradients:
        params, states = jax.block_until_ready(call(params, grads, states))
    return nfopt.gather((params, states)) if way == "pmap" else (params, opt.unpack(states))


def test_every_rule_and_wrapper_is_among_the_runs_of_every_commit():
    drawn = [draw(run) for run in range(0, RUNS, 3)]
    assert {rule["opt"] for rule, *_ in drawn} == REGISTERED.keys()
    assert {key for _, wrappers, *_ in drawn for key in wrappers} == WRAPPER_KEYS.keys()


@pytest.mark.parametrize("run", range(RUNS))
@pytest.mark.sampled(3)
def test_a_combination(run, forms):
    rule, wrappers, state_dtype, dtype, way = drawn = draw(run)
    print(*drawn)
    rng = np.random.default_rng(run)
    params = {path: rng.uniform(0.5, 1, SHAPE).astype(dtype) for path in "ab"}
    gradients = [{p: np.float32(rng.normal(1, 1, SHAPE)) for p in params} for _ in range(CALLS)]
    if "skip_nonfinite" in wrappers:
        gradients[rng.integers(CALLS - 5)]["b"][3, 3] = np.inf
    if "skip_spikes" in wrappers:
        gradients[-5]["a"] *= 100
    start = jax.tree.map(np.float64, params)
    loop = Loop(start, lambda path: rule, wrappers)
    for grads in jax.tree.map(np.float64, gradients):
        loop.step(grads, grad_fn=lambda _, grads=grads: {p: 2 * g for p, g in grads.items()})

    if way == "mesh":
        mesh = jax.make_mesh((min(2, jax.device_count()),), ("data",))
        params, gradients = jax.device_put(
            (params, gradients), jax.NamedSharding(mesh, jax.P("data"))
        )
    config = rule | {"state_dtype": state_dtype} | {key: x or True for key, x in wrappers.items()}
    opt = nfopt.from_config(params, config)
    with forms("cuda" if way == "GPU forms" else "default"):
        params, states = jax.device_get(trained(opt, params, gradients, way, "sam" in wrappers))

    def check(got, expected, before):
        error, moved = np.linalg.norm(got - expected), np.linalg.norm(expected - before)
        assert error <= TOLERANCE[state_dtype] * moved

    metrics = opt.metrics(states)
    assert metrics.get("skipped_spikes", 0) == loop.spikes >= ("skip_spikes" in wrappers)
    for name, expected in loop.norms.items():
        check(metrics[name], expected, 0)
    for path, param in params.items():
        entry, weights = states[path], np.float64(param)
        assert (param.dtype, entry["step"]) == (dtype, loop.steps[path])
        if "compensation" in entry:
            weights = np.float64(opt._plan.leaves[path].store.read(param, entry))
        check(weights, loop.params[path], start[path])
        for name, expected in (("ema", loop.averages), ("slow", loop.slow)):
            if name in entry:
                check(entry[name], expected[path], start[path])
