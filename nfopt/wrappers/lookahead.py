import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like
from nfopt.backend.branches import both, select
from nfopt.backend.copies import Pair, change_where_due
from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Call, Inner
from nfopt.wrappers.run import Entry, Run
from nfopt.wrappers.trailing import Trailing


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
        steps = {path: run.entries[path]["step"] for path in paths}
        due = {p: both(gate, jax.lax.rem(steps[p], jnp.int32(call.at(p).k)) == 0) for p in paths}

        @functools.partial(jax.jit, static_argnums=0)
        def sync(group: str, param: jax.Array, slow: jax.Array, step: Any, due: Any) -> Pair:
            # The start has been taken, even if this is the first update.
            own = call.by_group[group]
            ready = own.is_ready(step - 1, run.shared) | (own.init_slow == "start")
            slow = select(due, own._pulled(param, slow, ready), slow)
            return select(due, slow, param), slow

        def sync_pair(path: str, pair: Pair) -> Pair:
            return sync(call.group(path), *pair, steps[path], due[path])

        return self.changed(run, paths, functools.partial(change_where_due, due, sync_pair))

    def sync_now(self, run: Run, call: Call) -> Run:
        """Makes the move for every parameter, whatever its count."""
        params, slow = {}, {}
        for path, entry in run.entries.items():
            own = call.at(path)
            ready = own.is_ready(entry["step"], run.shared)
            slow[path] = {"slow": own._pulled(run.params[path], entry["slow"], ready)}
            # A copy, so that params and states can be donated together.
            params[path] = cast_like(jnp.copy(slow[path]["slow"]), run.params[path])
        run = run.replace(params=params).with_buffers(slow)
        if "synced_early" in run.shared:
            run = run.with_shared(synced_early=run.shared["synced_early"] | True)
        return run

    def _pulled(self, param: jax.Array, slow: jax.Array, ready: jax.Array) -> jax.Array:
        fast = param.astype(slow.dtype)
        return select(ready, slow + cast(self.alpha, slow.dtype) * (fast - slow), fast)
