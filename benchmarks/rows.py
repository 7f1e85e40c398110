"""The updates that step.py times: each spelled for nfopt, optax and PyTorch, with its targets.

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
import optax
from models import Params
from peers import ADAMW, TOLERANCE, Pair, with_lookahead
from torch_peer import Torch


@dataclass(frozen=True)
class Row(Pair):
    """An update, and nfopt's targets for it.

    Attributes:
        period: The number of steps after which its work repeats.
        rounds_products: Whether it has matrix products, which a GPU or TPU rounds coarsely.
        only_on: The one model that it is for.
        min_speedup, max_compile_share: Against optax.
        max_over_limit: Its time over the memory limit.
        max_temp_share: Temporary memory, as a share of the params' size.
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


ENDS = r"(head|tokens|positions|linear_1\d*)/.*"  # the first and last layers
NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
OPTAX_NESTEROV = optax.chain(
    optax.add_decayed_weights(0.01), optax.sgd(0.1, momentum=0.9, nesterov=True)
)
TORCH_ADAMW = {"lr": 0.01, "weight_decay": 0.1, "fused": True}
LOOKAHEAD = with_lookahead(6)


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


def as_matrix(path: str, param: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
    """By default, optax gives conv kernels to Adam."""
    if not is_hidden_matrix(path, param):
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(param.ndim - 1)), param.ndim - 1)


def on_hidden_matrices(config: dict[str, Any]) -> dict[str, Any]:
    others = [{"max_ndim": 1, **ADAMW.config}, {"regex": ENDS, **ADAMW.config}]
    return config | {"groups": others}


def with_ema(inner: optax.GradientTransformation, decay: float) -> optax.GradientTransformation:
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
    groups = [{"max_ndim": 1, "weight_decay": None}, {"regex": ENDS, "clipping": None}]
    clipped = by_path(lambda path, param: hybrid_label(path, param) != "ends")
    chain = optax.chain(
        optax.masked(optax.adaptive_grad_clip(0.01, eps=1e-3), clipped),
        optax.add_decayed_weights(0.01, by_path(lambda path, param: param.ndim > 1)),
        optax.sgd(optax.cosine_decay_schedule(0.1, 10**6), momentum=0.9, nesterov=True),
    )
    config = {"opt": "SGD_AGC", **NESTEROV, "lr": cosine, "groups": groups, "ema": 0.999}
    return Row("NFNet recipe with EMA", config, with_ema(chain, 0.999), max_compile_share=2 / 3)


ROWS = {
    "sgd": Row(
        "Nesterov SGD with decay",
        {"opt": "SGD", **NESTEROV},
        OPTAX_NESTEROV,
        Torch("SGD", NESTEROV | {"fused": True}),
        min_speedup=2.5,
        max_over_limit=1.5,
    ),
    "agc": Row(
        "The same with AGC",
        {"opt": "SGD_AGC", **NESTEROV, "clipping": 0.01, "eps": 1e-3},
        optax.chain(optax.adaptive_grad_clip(0.01, eps=1e-3), OPTAX_NESTEROV),
        min_speedup=2.5,
    ),
    "adam": Row(
        "Adam",
        {"opt": "Adam", "lr": 0.01},
        optax.adam(0.01),
        Torch("Adam", {"lr": 0.01, "fused": True}),
        max_over_limit=1.5,
    ),
    "adamw": Row(
        "AdamW", ADAMW.config, ADAMW.equivalent, Torch("AdamW", TORCH_ADAMW), max_over_limit=1.5
    ),
    "flatten": Row(
        "AdamW, against optax.flatten",
        ADAMW.config,
        optax.flatten(ADAMW.equivalent),
        only_on="tiny",
    ),
    "adamax": Row(
        "Adamax",
        {"opt": "Adamax", "lr": 0.01},
        optax.adamax(0.01),
        Torch("Adamax", {"lr": 0.01, "foreach": True}),
        max_over_limit=1.5,
    ),
    "rmsprop": Row(
        "RMSProp with momentum and decay",
        {"opt": "RMSProp", "lr": 0.01, "decay": 0.9, "momentum": 0.9, "weight_decay": 0.01},
        optax.chain(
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
        optax.adagrad(0.1),
        Torch("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.1, "fused": True}),
        max_over_limit=1.5,
    ),
    "fromage": Row(
        "Fromage", {"opt": "Fromage", "lr": 0.01}, optax.fromage(0.01, 1e-5), min_speedup=3.5
    ),
    "muon": Row(
        "Muon, with AdamW",
        on_hidden_matrices({"opt": "Muon", "lr": 0.02, "nesterov": False}),
        optax.contrib.muon(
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
        max_temp_share=None,
    ),
    "hybrid": Row(
        "Hybrid: SGD, AdamW, Adamax",
        {
            "groups": [
                {"max_ndim": 1, "opt": "Adamax", "lr": 0.01},
                {"regex": ENDS, **ADAMW.config},
                {"opt": "SGD", **NESTEROV},
            ]
        },
        optax.partition(
            {"vectors": optax.adamax(0.01), "ends": ADAMW.equivalent, "hidden": OPTAX_NESTEROV},
            by_path(hybrid_label),
        ),
        max_compile_share=2 / 3,
    ),
    # With a tiny eps, Adam ignores the gradient's scale, and the check would not see the clipping.
    "clip": Row(
        "Clipping with AdamW",
        ADAMW.config | {"eps": 1e-3, "clip_norm": 0.5},
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-3, weight_decay=0.1)),
        Torch("AdamW", TORCH_ADAMW | {"eps": 1e-3}, clip_norm=0.5),
        min_speedup=2.5,
        max_compile_share=2 / 3,
    ),
    "nfnet": nfnet_recipe(),
    "lookahead": Row("Lookahead over AdamW", LOOKAHEAD.config, LOOKAHEAD.equivalent, period=6),
    # optax narrows m alone, and rounds it to nearest.
    "bfloat16-m": Row(
        "AdamW, m in bfloat16",
        ADAMW.config | {"state_dtype": {"exp_avg": "bfloat16"}},
        optax.adamw(0.01, weight_decay=0.1, mu_dtype=jnp.bfloat16),
        tolerance=2**-6,
    ),
    "bfloat16": Row("AdamW, bfloat16 state", ADAMW.config | {"state_dtype": "bfloat16"}, None),
    "int8": Row("AdamW, int8 state", ADAMW.config | {"state_dtype": "int8"}, None),
}
