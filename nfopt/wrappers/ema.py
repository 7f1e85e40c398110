from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.backend.branches import select, shielded
from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Call, Inner
from nfopt.wrappers.run import Entry, Run
from nfopt.wrappers.trailing import Trailing


@dataclass(frozen=True)
class EMA(Trailing):
    """Keeps an exponential moving average of the weights, which `eval_params` returns.

        ema <- decay * ema + (1 - decay) * p

    The buffer `ema` starts from the weights that come into the first update.

    Args:
        decay: The share of the average that carries over.
        warmup: Caps `decay` at (1 + n) / (10 + n) after n updates, as TensorFlow and NFNets do.
    """

    decay: Scalar = hyper(within="[0, 1]")
    warmup: bool = False

    key = "ema"
    buffers = ("ema",)

    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        paths, gate = list(run.grads), run.gate
        run = inner(self.started(run))

        def move(group: str, weights: jax.Array, entry: Entry) -> Any:
            ema, weights = shielded(gate, (entry["ema"], weights))
            moved = self.average(ema, weights, entry["step"] - 1)
            return False, weights, {"ema": select(gate, moved, entry["ema"])}

        rewrite = call.rewriter(move)
        entries = {path: rewrite(path, run.params[path], run.entries[path])[1] for path in paths}
        return run.with_buffers({path: {"ema": entries[path]["ema"]} for path in paths})

    def average(self, ema: jax.Array, value: jax.Array, updates_before: Any) -> jax.Array:
        rate = cast(1 - self.decay, ema.dtype)
        if self.warmup:
            rate = jnp.maximum(rate, 9 / (10 + updates_before.astype(ema.dtype)))
        return ema + rate * (value.astype(ema.dtype) - ema)
