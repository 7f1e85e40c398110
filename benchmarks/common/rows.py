"""The benchmarked updates: each spelled for nfopt, optax and PyTorch, with its targets.

Rules have the settings of their best-known recipes. Weight decay is large, so that the check of
agreement would notice a peer that left it out.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from common.models import Params
from common.peers import (
    ADAMW,
    CHECKED_STEPS,
    TOLERANCE,
    Pair,
    check_agreement,
    optax,
    with_lookahead,
)
from common.torch_peer import Torch


@dataclass(frozen=True)
class Row(Pair):
    """An update, and nfopt's targets for it.

    Attributes:
        period: The number of steps after which its work repeats.
        rounds_products: Whether it has matrix products, which a GPU or TPU rounds coarsely.
        only_on: The one model that it is for.
        min_speedup, max_compile_share: Against optax, on a CPU.
        max_over_limit: Its time over the memory limit.
        max_temp_share: Temporary memory on a CPU, as a share of the params' size.
        floor: Compiled for a GPU, the most passes and the highest peak, in the params' bytes.
        idle_passes: The most passes of a call that makes no update.
        may_branch: Whether it may make the host of a GPU wait for a condition.
    """

    torch: Torch | None = None
    period: int = 1
    tolerance: float = TOLERANCE
    rounds_products: bool = False
    only_on: str | None = None
    min_speedup: float = 0.95
    max_compile_share: float = 1
    max_over_limit: float | None = None
    max_temp_share: float | None = 0.02
    floor: tuple[float, float] | None = None
    idle_passes: float | None = None
    may_branch: bool = False

    def check(self, start: Params, peers: dict[str, Any]) -> None:
        """Stops the run unless the other peers move the params as nfopt does."""
        others = {name: peer for name, peer in peers.items() if name != "nfopt"}
        steps = max(CHECKED_STEPS, self.period if self.equivalent else 0)
        is_coarse = self.rounds_products and jax.default_backend() != "cpu"
        tolerance = 0.1 if is_coarse else self.tolerance
        check_agreement(self.title, start, peers["nfopt"], others, steps, tolerance)


ENDS = r"(head|tokens|positions|linear_1\d*)/.*"  # the first and last layers
NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
TORCH_ADAMW = {"lr": 0.01, "weight_decay": 0.1, "fused": True}
LOOKAHEAD = with_lookahead(6)
# With a tiny eps, Adam ignores the gradient's scale, and the check would not see the clipping.
CLIPPED = ADAMW.config | {"eps": 1e-3, "clip_norm": 0.5}
GUARDS = {"skip_nonfinite": True, "skip_spikes": True}
STATS, WITH_STATS = {"stats": True}, {"floor": (8.1, 4.1), "max_temp_share": None}
NEVER = 1_000_000_000  # a count that no run reaches


def optax_nesterov() -> Any:
    return optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, momentum=0.9, nesterov=True))


def optax_clipped() -> Any:
    adamw = optax.adamw(0.01, eps=1e-3, weight_decay=0.1)
    return optax.chain(optax.clip_by_global_norm(0.5), adamw)


def by_path(label: Callable[[str, jax.Array], Any]) -> Callable[[Params], Any]:
    """A mask or labels for optax, from `label(path, param)`."""
    return functools.partial(
        jax.tree.map_with_path,
        lambda keys, param: label(jax.tree_util.keystr(keys, simple=True, separator="/"), param),
    )


def is_hidden_matrix(path: str, param: jax.Array) -> bool:
    return param.ndim > 1 and not re.fullmatch(ENDS, path)


def hybrid_label(path: str, param: jax.Array) -> str:
    return "vectors" if param.ndim == 1 else "hidden" if is_hidden_matrix(path, param) else "ends"


def as_matrix(path: str, param: jax.Array) -> Any:
    """By default, optax gives conv kernels to Adam."""
    if not is_hidden_matrix(path, param):
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(param.ndim - 1)), param.ndim - 1)


def on_hidden_matrices(config: dict[str, Any]) -> dict[str, Any]:
    others = [{"kind": "vector", **ADAMW.config}, {"regex": ENDS, **ADAMW.config}]
    return config | {"groups": others}


def with_ema(inner: Any, decay: float) -> Any:
    """The average of the weights, by `incremental_update`, rides in the state."""

    def update(grads: Any, states: Any, params: Any) -> tuple[Any, Any]:
        updates, state = inner.update(grads, states[0], params)
        new = optax.apply_updates(params, updates)
        return updates, (state, optax.incremental_update(new, states[1], 1 - decay))

    return optax.GradientTransformation(
        lambda params: (inner.init(params), jax.tree.map(jnp.copy, params)), update
    )


def nfnet_recipe() -> Row:
    """No clipping on the first and last layers, and no decay on vectors."""
    cosine = {"schedule": "CosineDecay", "min_val": 0, "max_val": 0.1, "num_steps": 10**6}
    groups = [{"kind": "vector", "weight_decay": None}, {"regex": ENDS, "clipping": None}]
    clipped = by_path(lambda path, param: hybrid_label(path, param) != "ends")

    def chain() -> Any:
        return optax.chain(
            optax.masked(optax.adaptive_grad_clip(0.01, eps=1e-3), clipped),
            optax.add_decayed_weights(0.01, by_path(lambda path, param: param.ndim > 1)),
            optax.sgd(optax.cosine_decay_schedule(0.1, 10**6), momentum=0.9, nesterov=True),
        )

    config = {"opt": "SGD_AGC", **NESTEROV, "lr": cosine, "groups": groups, "ema": 0.999}
    return Row(
        "NFNet recipe with EMA",
        config,
        lambda: with_ema(chain(), 0.999),
        max_compile_share=2 / 3,
        floor=(9.2, 4.1),
    )


ROWS = {
    "sgd": Row(
        "Nesterov SGD with decay",
        {"opt": "SGD", **NESTEROV},
        optax_nesterov,
        Torch("SGD", NESTEROV | {"fused": True}),
        min_speedup=2.5,
        max_over_limit=1.5,
        floor=(5.1, 3.1),
    ),
    "agc": Row(
        "The same with AGC",
        {"opt": "SGD_AGC", **NESTEROV, "clipping": 0.01, "eps": 1e-3},
        lambda: optax.chain(optax.adaptive_grad_clip(0.01, eps=1e-3), optax_nesterov()),
        min_speedup=2.5,
        floor=(7.2, 3.1),
    ),
    "adam": Row(
        "Adam",
        {"opt": "Adam", "lr": 0.01},
        lambda: optax.adam(0.01),
        Torch("Adam", {"lr": 0.01, "fused": True}),
        max_over_limit=1.5,
    ),
    "adamw": Row(
        "AdamW",
        ADAMW.config,
        ADAMW.in_optax,
        Torch("AdamW", TORCH_ADAMW),
        max_over_limit=1.5,
        floor=(7.1, 4.1),
    ),
    "flatten": Row(
        "AdamW, against optax.flatten",
        ADAMW.config,
        lambda: optax.flatten(ADAMW.equivalent),
        only_on="tiny",
    ),
    "adamax": Row(
        "Adamax",
        {"opt": "Adamax", "lr": 0.01},
        lambda: optax.adamax(0.01),
        Torch("Adamax", {"lr": 0.01, "foreach": True}),
        max_over_limit=1.5,
    ),
    "rmsprop": Row(
        "RMSProp with momentum and decay",
        {"opt": "RMSProp", "lr": 0.01, "decay": 0.9, "momentum": 0.9, "weight_decay": 0.01},
        lambda: optax.chain(
            optax.add_decayed_weights(0.01),
            optax.rmsprop(0.01, 0.9, initial_scale=1, momentum=0.9),
        ),
        Torch(
            "RMSprop",
            {"lr": 0.01, "alpha": 0.9, "momentum": 0.9, "weight_decay": 0.01, "foreach": True},
            start={"square_avg": 1, "momentum_buffer": 0},
        ),
        max_over_limit=1.5,
    ),
    "adagrad": Row(
        "Adagrad",
        {"opt": "Adagrad", "lr": 0.1, "initial_accumulator": 0.1},
        lambda: optax.adagrad(0.1),
        Torch("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.1, "fused": True}),
        max_over_limit=1.5,
    ),
    "fromage": Row(
        "Fromage",
        {"opt": "Fromage", "lr": 0.01},
        lambda: optax.fromage(0.01, 1e-5),
        min_speedup=3.5,
    ),
    "nadamw": Row(
        "NAdamW",
        ADAMW.config | {"nesterov": True},
        lambda: optax.nadamw(0.01, weight_decay=0.1),
        floor=(7.1, 4.1),
    ),
    "lion": Row("Lion", {"opt": "Lion", "lr": 0.01}, lambda: optax.lion(0.01), floor=(5.1, 3.1)),
    "lamb": Row(
        "LAMB",
        {"opt": "LAMB", "lr": 0.01, "weight_decay": 0.1},
        lambda: optax.lamb(0.01, weight_decay=0.1),
        max_temp_share=None,
    ),
    "lars": Row(
        "LARS",
        {"opt": "LARS", "lr": 10, "weight_decay": 0.1},
        lambda: optax.lars(10, 0.1),
        max_temp_share=None,
        floor=(7.1, 3.1),
    ),
    "adafactor": Row(
        "Adafactor",
        {"opt": "Adafactor", "lr": 0.01},
        lambda: optax.adafactor(0.01),
        max_temp_share=None,
    ),
    "schedule-free": Row(
        "ScheduleFreeAdamW",
        {"opt": "ScheduleFreeAdamW", "weight_decay": 0.1},
        None,
        max_temp_share=None,
        floor=(7.1, 4.1),
    ),
    "cautious": Row(
        "Cautious AdamW",
        ADAMW.config | {"cautious": True},
        None,
        max_temp_share=None,
        floor=(10.1, 4.1),
    ),
    "cautious-decay": Row(
        "AdamW with cautious decay", ADAMW.config | {"cautious_decay": True}, None, floor=(7.1, 4.1)
    ),
    "hyperball": Row(
        "Adam on a hyperball",
        {"opt": "Adam", "lr": 0.01, "groups": [{"kind": "matrix", "hyperball": True}]},
        None,
        max_temp_share=None,
    ),
    "normuon": Row(
        "NorMuon with Polar Express, with AdamW",
        on_hidden_matrices({"opt": "NorMuon", "lr": 0.02, "coefficients": "polar_express"}),
        None,
        max_temp_share=None,
    ),
    "muon": Row(
        "Muon, with AdamW",
        on_hidden_matrices({"opt": "Muon", "lr": 0.02, "nesterov": False}),
        lambda: optax.contrib.muon(
            0.02,
            muon_weight_dimension_numbers=by_path(as_matrix),
            nesterov=False,  # With it, optax would give the vectors Nesterov Adam.
            adam_learning_rate=0.01,
            adam_weight_decay=0.1,
        ),
        rounds_products=True,
        max_temp_share=None,
    ),
    "soap": Row(
        "SOAP, with AdamW",
        on_hidden_matrices({"opt": "SOAP", "lr": 0.01, "max_precond_dim": 1024}),
        None,
        period=10,
        may_branch=True,
        max_temp_share=None,
    ),
    "hybrid": Row(
        "Hybrid: SGD, AdamW, Adamax",
        {
            "groups": [
                {"kind": "vector", "opt": "Adamax", "lr": 0.01},
                {"regex": ENDS, **ADAMW.config},
                {"opt": "SGD", **NESTEROV},
            ]
        },
        lambda: optax.partition(
            {"vectors": optax.adamax(0.01), "ends": ADAMW.equivalent, "hidden": optax_nesterov()},
            by_path(hybrid_label),
        ),
        max_compile_share=2 / 3,
    ),
    "clip": Row(
        "Clipping with AdamW",
        CLIPPED,
        optax_clipped,
        Torch("AdamW", TORCH_ADAMW | {"eps": 1e-3}, clip_norm=0.5),
        min_speedup=2.5,
        max_compile_share=2 / 3,
        floor=(8.1, 4.1),
    ),
    "skip": Row(
        "SkipNonFinite with AdamW",
        ADAMW.config | {"skip_nonfinite": True},
        lambda: optax.apply_if_finite(ADAMW.equivalent, NEVER),
        floor=(8.1, 4.1),
    ),
    "clip-skip": Row(
        "Clipping, SkipNonFinite and AdamW",
        CLIPPED | {"skip_nonfinite": True},
        lambda: optax.apply_if_finite(optax_clipped(), NEVER),
        floor=(8.1, 4.1),
    ),
    "spikes": Row("The same with SkipSpikes", CLIPPED | GUARDS, None, floor=(8.1, 4.1)),
    "watched": Row("The same with Stats", CLIPPED | GUARDS | STATS, None, **WITH_STATS),
    "stats": Row("AdamW with Stats", ADAMW.config | STATS, None, **WITH_STATS),
    "nfnet": nfnet_recipe(),
    "lookahead": Row(
        "Lookahead over AdamW", LOOKAHEAD.config, LOOKAHEAD.in_optax, period=6, floor=(9.1, 5.1)
    ),
    "accumulate": Row(
        "Accumulate over AdamW",
        ADAMW.config | {"accumulate": 4},
        lambda: optax.MultiSteps(ADAMW.equivalent, 4),
        period=4,
        floor=(10.1, 5.1),
        idle_passes=3.1,
        may_branch=True,
    ),
    # optax narrows m alone, and rounds it to nearest.
    "bfloat16-m": Row(
        "AdamW, m in bfloat16",
        ADAMW.config | {"state_dtype": {"exp_avg": "bfloat16"}},
        lambda: optax.adamw(0.01, weight_decay=0.1, mu_dtype=jnp.bfloat16),
        tolerance=2**-6,
    ),
    "bfloat16": Row(
        "AdamW, bfloat16 state", ADAMW.config | {"state_dtype": "bfloat16"}, None, floor=(5.1, 3.1)
    ),
    "int8": Row(
        "AdamW, int8 state", ADAMW.config | {"state_dtype": "int8"}, None, floor=(6.0, 2.6)
    ),
}
