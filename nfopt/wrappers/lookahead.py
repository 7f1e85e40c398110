import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from nfopt.backend.branches import both, select
from nfopt.backend.copies import Pair, change_where_due
from nfopt.hypers import Scalar, cast, hyper
from nfopt.storage.precision import COMPENSATION, SCALE
from nfopt.wrappers.base import Call, Inner
from nfopt.wrappers.run import Entry, Run
from nfopt.wrappers.trailing import Trailing

_WRITTEN = ("slow", COMPENSATION, COMPENSATION + SCALE)


@dataclass(frozen=True)
class Lookahead(Trailing):
    """Pulls the weights back towards a slow copy after every k-th update.

        slow <- slow + alpha * (p - slow)
        p <- slow

    The slow weights are the buffer `slow`, so the params keep their type, unlike in optax.

    Zhang, Lucas, Hinton and Ba, "Lookahead Optimizer: k steps forward, 1 step back",
    NeurIPS 2019.

    Args:
        alpha: How far the slow weights move towards the fast ones.
        k: The number of updates between two syncs.
        init_slow: `"start"` takes the initial weights, as the paper does. `"first_sync"` takes
            those at the first sync, as timm does.
    """

    alpha: Scalar = hyper(0.5, "[0, 1]")
    k: int = hyper(6, "[1, inf)")
    init_slow: Literal["start", "first_sync"] = "start"

    key = "lookahead"
    buffers = ("slow",)
    per_group = True

    def init_shared(self) -> Entry:
        return {"synced_early": jnp.zeros((), bool)} if self.init_slow == "first_sync" else {}

    def is_ready(self, step: jax.Array, shared: Entry) -> jax.Array:
        if self.init_slow == "start":
            return step > 0
        return (step >= self.k) | ((step > 0) & shared["synced_early"])

    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        paths, gate = list(run.grads), run.gate
        run = inner(self.started(run))

        def is_due(own: Lookahead, entry: Entry) -> jax.Array:
            return both(gate, jax.lax.rem(entry["step"], jnp.int32(own.k)) == 0)

        def sync(group: str, fast: jax.Array, entry: Entry) -> Any:
            # The start has been taken, even if this is the first update.
            own = call.by_group[group]
            ready = own.is_ready(entry["step"] - 1, run.shared) | (own.init_slow == "start")
            return own._pulled(is_due(own, entry), ready, fast, entry["slow"])

        rewrite = call.rewriter(sync)

        def synced(path: str, pair: Pair) -> Pair:
            param, entry = rewrite(path, pair[0], pair[1] | {"step": run.entries[path]["step"]})
            return param, {name: entry[name] for name in pair[1]}

        due = {path: is_due(call.at(path), run.entries[path]) for path in paths}
        return self.changed(run, paths, functools.partial(change_where_due, due, synced), _WRITTEN)

    def sync_now(self, run: Run, call: Call) -> Run:
        """Makes the move for every parameter, whatever its count."""

        def sync(group: str, fast: jax.Array, entry: Entry) -> Any:
            own = call.by_group[group]
            return own._pulled(True, own.is_ready(entry["step"], run.shared), fast, entry["slow"])

        rewrite, params, entries = call.rewriter(sync), {}, {}
        for path, entry in run.entries.items():
            params[path], entries[path] = rewrite(path, run.params[path], entry)
        run = run.replace(params=params, entries=entries)
        if "synced_early" in run.shared:
            run = run.with_shared(synced_early=run.shared["synced_early"] | True)
        return run

    def _pulled(self, due: Any, ready: jax.Array, fast: jax.Array, slow: jax.Array) -> Any:
        """The result of a `Change`."""
        fast = fast.astype(slow.dtype)
        pulled = select(ready, slow + cast(self.alpha, slow.dtype) * (fast - slow), fast)
        slow = select(due, pulled, slow)
        return due, slow, {"slow": slow}
