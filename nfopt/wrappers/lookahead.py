import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from nfopt.backend.branches import both, select
from nfopt.backend.copies import Pair, change_where_due
from nfopt.hypers import Scalar, cast, hyper
from nfopt.storage.precision import COMPENSATION, SCALE
from nfopt.wrappers.base import Inner, StepContext, register
from nfopt.wrappers.data import ParamState, StepData
from nfopt.wrappers.trailing import Trailing

_WRITTEN = ("slow", COMPENSATION, COMPENSATION + SCALE)


@register
class Lookahead(Trailing):
    """Pulls the weights back towards a slow copy after every k-th update.

        slow <- slow + alpha * (p - slow)
        p <- slow

    The slow weights are the buffer `slow`, so the params keep their type, unlike in optax.

    Zhang, Lucas, Hinton and Ba, "Lookahead Optimizer: k steps forward, 1 step back",
    NeurIPS 2019.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Lookahead(nfopt.SGD(p := jnp.zeros(2), lr=1.0), alpha=0.5, k=1)
        >>> print(opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0])
        [-1.5  2. ]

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
    order = 60
    buffers = ("slow",)
    per_group = writes_weights = True

    def init_shared(self) -> ParamState:
        return {"synced_early": jnp.zeros((), bool)} if self.init_slow == "first_sync" else {}

    def is_ready(self, step: jax.Array, shared: ParamState) -> jax.Array:
        if self.init_slow == "start":
            return step > 0
        return (step >= self.k) | ((step > 0) & shared["synced_early"])

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        paths, gate = list(data.grads), data.gate
        data = inner(self.with_first_copy(data, context))
        counts = {path: data.param_states[path]["step"] for path in paths}
        ks = {path: context.at(path).k for path in paths}
        due = {p: both(gate, jax.lax.rem(counts[p], jnp.int32(ks[p])) == 0) for p in counts}

        def synced(path: str, pair: Pair) -> Pair:
            own, state = context.at(path), pair[1] | {"step": counts[path]}
            # The start has been taken, even if this is the first update.
            ready = own.init_slow == "start" or own.is_ready(counts[path] - 1, data.shared)
            param, state = _synced(context, path, pair[0], state, due[path], ready)
            return param, {name: state[name] for name in pair[1]}

        change = functools.partial(change_where_due, due, synced)
        return self.apply_to_pairs(data, paths, change, _WRITTEN)

    @staticmethod
    def sync_now(data: StepData, context: StepContext) -> StepData:
        """Makes the move for every parameter, whatever its count."""
        params, states = {}, {}
        for path, state in data.param_states.items():
            ready = context.at(path).is_ready(state["step"], data.shared)
            params[path], states[path] = _synced(
                context, path, data.params[path], state, True, ready
            )
        data = data.replace(params=params, param_states=states)
        if "synced_early" in data.shared:
            data = data.with_shared(synced_early=data.shared["synced_early"] | True)
        return data


def _synced(context: StepContext, path: str, param: Any, state: Any, due: Any, ready: Any) -> Pair:
    """A parameter and its state after the move, if that is `due`."""
    fast, alpha = context.read_weights(path, param, state), context.at(path).alpha
    slow = _pulled(state["slow"], fast, alpha, due, ready)
    if (inside := context.project(path, slow, param)) is not slow:
        slow = select(due, inside, slow)
    return context.write_weights(path, param, state | {"slow": slow}, slow, due)


@jax.jit
def _pulled(slow: jax.Array, fast: jax.Array, alpha: Scalar, due: Any, ready: Any) -> jax.Array:
    fast = fast.astype(slow.dtype)
    return select(due, select(ready, slow + cast(alpha, slow.dtype) * (fast - slow), fast), slow)
