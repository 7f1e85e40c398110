"""Any stack of wrappers, nested in any order, does what a NumPy loop does."""

import functools

import numpy as np
import pytest

import nfopt
from tests.support import reference
from tests.support.reference import assert_close
from tests.support.reference_wrappers import Loop

CALLS = 30
STACKS = 14
SHAPES = {"body": (2, 3), "head": (3,), "stem": (2,)}
COSINE = {"min_val": 0.02, "max_val": 0.1, "num_steps": 10}
CLASSES = {
    "sam": nfopt.SAM,
    "skip_nonfinite": nfopt.SkipNonFinite,
    "accumulate": nfopt.Accumulate,
    "clip_norm": nfopt.ClipGlobalNorm,
    "ema": nfopt.EMA,
    "lookahead": nfopt.Lookahead,
}


def rules(cosine):
    """By path, which is also the name of its group."""
    return {
        "body": {"opt": "SGD", "lr": cosine, "momentum": 0.5, "weight_decay": 0.1},
        "head": {"opt": "Adam", "lr": 0.05, "eps": 1e-3},
        "stem": None,
    }


def draw_wrappers(rng):
    """Two to six wrappers with their hyperparameters, outermost first."""

    def one_of(*values):
        return values[rng.integers(len(values))]

    hypers = {
        "sam": {
            "rho": rng.uniform(0.1, 0.5),
            "adaptive": one_of(False, True),
            "by_path": one_of({}, {"head": {"rho": 0.05}}),
        },
        "skip_nonfinite": {},
        "accumulate": {"k": one_of(2, 3)},
        "clip_norm": {"max_norm": rng.uniform(1, 4)},
        "ema": {"decay": rng.uniform(0.3, 0.9), "warmup": one_of(False, True)},
        "lookahead": {
            "alpha": rng.uniform(0.2, 0.8),
            "k": one_of(1, 2, 3),
            "init_slow": one_of("start", "first_sync"),
            "by_path": one_of({}, {"head": {"alpha": 0.1, "k": 4}}),
        },
    }
    keys = list(map(str, rng.permutation(list(hypers))[: rng.integers(2, 7)]))
    if "sam" in keys:  # It must enclose these.
        first = min(keys.index(key) for key in ("sam", "accumulate", "clip_norm") if key in keys)
        keys.insert(first, keys.pop(keys.index("sam")))
    return {key: hypers[key] for key in keys}


def build(params, wrappers):
    groups = [
        {"name": path, "match": path, **(rule or {"frozen": True})}
        for path, rule in rules(nfopt.CosineDecay(**COSINE)).items()
    ]
    opt = nfopt.Hybrid(params, groups=groups)
    for key, hypers in reversed(wrappers.items()):
        opt = CLASSES[key](opt, **{"groups" if k == "by_path" else k: x for k, x in hypers.items()})
    return opt


def draw_tree(rng):
    return {path: rng.normal(size=shape) for path, shape in SHAPES.items()}


def gradients(params, target, without):
    return {
        path: None if path == without else np.tanh(np.asarray(p)) - target[path]
        for path, p in params.items()
    }


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("seed", "platform"),
    [*((seed, "default") for seed in range(STACKS)), *((seed, "cuda") for seed in range(5))],
)
@pytest.mark.sampled(3)
def test_a_random_stack_agrees_with_the_numpy_loop(seed, platform, forms):
    with forms(platform):
        check_random_stack(seed)


def check_random_stack(seed):
    rng = np.random.default_rng(seed)
    params, wrappers = draw_tree(rng), draw_wrappers(rng)
    print("outermost first:", wrappers)
    opt = build(params, wrappers)
    states = opt.states()
    loop = Loop(params, rules(functools.partial(reference.cosine_decay, **COSINE)).get, wrappers)
    # One parameter for the whole run, since each pattern of None is compiled.
    sometimes_none = rng.choice(["body", "head"])

    for _ in range(CALLS):
        without = sometimes_none if rng.random() < 0.25 else None
        grad_fn = functools.partial(gradients, target=draw_tree(rng), without=without)
        grads = grad_fn(loop.params)
        spoiled = rng.choice(list(SHAPES)) if "skip_nonfinite" in wrappers else "stem"
        if rng.random() < 0.25 and spoiled != without:
            grads[spoiled].flat[0] = rng.choice([np.nan, np.inf, -np.inf])
        keywords = {"grad_fn": grad_fn} if "sam" in wrappers else {}
        if "accumulate" in wrappers:
            keywords["weight"] = float(rng.choice([0, 0.5, 1, 7]))

        params, states = opt.step(params, grads, states, **keywords)
        loop.step(grads, **keywords)
        assert_close(params, loop.params, atol=1e-9)
        assert_close(opt.eval_params(params, states), loop.eval_params(), atol=1e-9)
        assert int(states["_nfopt"]["count"]) == loop.count
        assert all(int(states[path]["step"]) == loop.steps[path] for path in ("body", "head"))

    assert loop.count >= 3
    assert int(opt.metrics(states).get("skipped_steps", 0)) == loop.skipped
