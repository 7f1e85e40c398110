"""Every rule, wrapper and storage on the default device, against the tests' float64 NumPy loops.

A check returns nfopt's result, the loop's, and the start. Its error is a share of the loop's move.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import nfopt

sys.path.insert(0, str(Path(__file__).parents[2]))  # ahead of any installed `tests` package

from tests.support import cases, lazy_rules, reference_matrices, reference_sketch
from tests.support.lazy_rules import normal
from tests.support.reference_wrappers import Loop

Outcome = tuple[Any, Any, Any]
SHAPES = {"a": (40, 300), "b": (40, 300), "conv": (3, 3, 4, 8), "gain": (8,), "bias": (8,)}
CALLS = 12
BAD_CALL = 4

ADAMW = {"opt": "AdamW", "lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
SGD = {"opt": "SGD", "lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}
ELEMENTWISE = [
    SGD,
    SGD | {"opt": "SGD_AGC", "clipping": 0.5},
    ADAMW,
    ADAMW | {"opt": "Adam", "amsgrad": True},
    {"opt": "Adamax", "lr": 0.01, "eps": 1e-3},
    {"opt": "RMSProp", "lr": 0.01, "decay": 0.9, "momentum": 0.9},
    {"opt": "Adagrad", "lr": 0.1, "initial_accumulator": 0.1},
    {"opt": "Fromage", "lr": 0.01},
]
WRAPPERS = {
    "sam": {"rho": 5.0},
    "skip_nonfinite": {},
    "accumulate": {"k": 2},
    "clip_norm": {"max_norm": 1.0},
    "ema": {"decay": 0.7},
    "lookahead": {"alpha": 0.5, "k": 2},
}


class Check(NamedTuple):
    run: Callable[[], Outcome]
    tolerance: float = 1e-4

    def error(self) -> float:
        got, expected, start = (
            np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])
            for tree in self.run()
        )
        return float(np.linalg.norm(got - expected) / np.linalg.norm(expected - start))


def _tree(seed: int) -> dict[str, np.ndarray]:
    return {path: normal(shape, 10 * seed + i) for i, (path, shape) in enumerate(SHAPES.items())}


def _dense(
    rule: dict[str, Any],
    keys: Any = (),
    dtype: Any = np.float32,
    pack: bool = False,
    size: float = 1,
    **storage: Any,
) -> Outcome:
    """A jitted, donated run. Under SkipNonFinite, one of its gradients is NaN."""
    wrappers = {key: WRAPPERS[key] for key in keys}
    start = {path: x.astype(dtype) for path, x in _tree(0).items()}
    loop = Loop({path: x.astype(float) for path, x in start.items()}, lambda _: rule, wrappers)
    opt = nfopt.from_config(start, rule | storage | {k: x or True for k, x in wrappers.items()})

    def sam(noise: Any) -> dict[str, Any]:
        def grad_fn(params: Any) -> Any:
            return {path: noise[path] + p for path, p in params.items()}

        return {"grad_fn": grad_fn} if "sam" in keys else {}

    step = jax.jit(lambda p, g, s: opt.step(p, g, s, **sam(g)), donate_argnums=(0, 2))
    params, states = jax.tree.map(jnp.array, start), jax.jit(opt.init)(start)
    states = opt.pack(states) if pack else states
    for call in range(1, CALLS + 1):
        grads = {path: size * x for path, x in _tree(call).items()}
        if call == BAD_CALL and "skip_nonfinite" in keys:
            grads["b"][7, 7] = np.nan
        params, states = step(params, grads, states)
        loop.step({path: x.astype(float) for path, x in grads.items()}, **sam(grads))
    if storage.get("rounding") == "compensated":
        params = {
            p: np.float32(x) + np.float32(states[p]["compensation"]) for p, x in params.items()
        }
    return (
        (params, opt.eval_params(params, states)),
        (loop.params, loop.eval_params()),
        (start,) * 2,
    )


def _matrix(config: dict[str, Any], loop: Callable[..., np.ndarray], shape: Any) -> Outcome:
    start, *grads = normal((8, *shape))
    got, _ = lazy_rules.run(nfopt.from_config({"t": start}, {"lr": 0.1, **config}), start, grads)
    return got, loop(start.astype(float), np.float64(grads)), start


def _table(sketch: Any = None, skip: bool = False) -> Outcome:
    """Sparse gradients. With `skip`, there is one more, which is NaN."""
    table, grads = reference_sketch.TABLE, reference_sketch.GRADS
    config = lazy_rules.CONFIGS["Adam"] | {"sketch": sketch, "skip_nonfinite": skip}
    bad = [nfopt.SparseGrad(grads[0].indices, grads[0].values * np.nan)] * skip
    opt = nfopt.from_config({"t": table}, config)
    got, _ = lazy_rules.run(opt, table, [*grads[:3], *bad, *grads[3:]])
    if sketch:
        return got, reference_sketch.reference("Adam", 3, 3, sketch["clean_every"])[0], table
    return got, lazy_rules.lazy("Adam", table, grads)[0], table


def _check(function: Any, *args: Any, tolerance: float = 1e-4, **keywords: Any) -> Check:
    return Check(functools.partial(function, *args, **keywords), tolerance)


def _as_on_a_cpu(config: dict[str, Any]) -> Outcome:
    """For a rule or wrapper that has no loop here. The tests check its results on a CPU."""

    def run(device: Any) -> Any:
        with jax.default_device(device):
            opt = nfopt.from_config(start, config)
            params, states = start, opt.init(start)
            for call in range(1, CALLS + 1):
                params, states = opt.step(params, {"a": _tree(call)["a"]}, states)
            return params

    start = {"a": _tree(0)["a"]}
    return run(jax.devices()[0]), run(jax.devices("cpu")[0]), start


_MUON = functools.partial(reference_matrices.muon, nesterov=True, scale=2)
_SOAP = functools.partial(reference_matrices.soap, frequency=3, sides=(0, 1))
_SKETCH = {"size": 9 / 20, "depth": 3, "clean_every": 2}
_GUARDED = ["skip_nonfinite", "clip_norm", "ema", "lookahead"]

CHECKS = {
    **{rule["opt"]: _check(_dense, rule) for rule in ELEMENTWISE},
    # By default, an accelerator rounds the inputs of products to 8 or 11 bits.
    "Muon": _check(_matrix, {"opt": "Muon", "weight_decay": 0.2}, _MUON, (16, 64), tolerance=0.02),
    "SOAP": _check(
        _matrix, {"opt": "SOAP", "precondition_frequency": 3}, _SOAP, (4, 5), tolerance=1e-3
    ),
    **{key: _check(_dense, ADAMW, [key]) for key in WRAPPERS},
    "all wrappers": _check(_dense, ADAMW, WRAPPERS),
    "clipping at 1e30": _check(_dense, ADAMW, _GUARDED[:2], size=1e30),
    "packed": _check(_dense, ADAMW, _GUARDED, pack=True),
    # Twice the spacing of the stored values, which have 8 and 4 significant bits.
    "bfloat16 state": _check(_dense, ADAMW, _GUARDED[:1], state_dtype="bfloat16", tolerance=2**-6),
    "int8 state": _check(_dense, ADAMW, _GUARDED[:1], state_dtype="int8", tolerance=2**-2),
    "compensated params": _check(_dense, SGD, dtype=jnp.bfloat16, rounding="compensated"),
    "stochastic params": _check(
        _dense, SGD, dtype=jnp.bfloat16, rounding="stochastic", tolerance=0.1
    ),
    "sparse rows": _check(_table, skip=True),
    "sketch": _check(_table, _SKETCH, skip=True),
}
_REGISTERED = {name: cases.all_on(name) for name in cases.RULES}
_REGISTERED |= {key: ADAMW | {key: cases.wrapper_settings(key)} for key in cases.WRAPPERS}
for _name in sorted(_REGISTERED.keys() - CHECKS.keys()):
    CHECKS[_name] = _check(_as_on_a_cpu, _REGISTERED[_name], tolerance=0.02)
