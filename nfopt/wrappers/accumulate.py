from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.sparse import is_sparse
from nfopt.backend.branches import Gate, both, detach_unless, run_if_rare, select
from nfopt.backend.scalars import pool_scalars
from nfopt.errors import NfoptError, some
from nfopt.hypers import NON_NEGATIVE, hyper
from nfopt.wrappers.base import Inner, StepContext, Wrapper, register
from nfopt.wrappers.data import ParamState, StepData


@register
class Accumulate(Wrapper):
    """Updates at every k-th call, with the mean of the k gradients.

    `step(..., weight=w)` weights the mean, by a count of tokens for instance. The other calls do
    no update work, nor does a window whose weight is 0. Schedules should count updates, so leave
    out `itr` or pass `itr // k`.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Accumulate(nfopt.SGD(p := jnp.zeros(2), lr=1.0), k=2)
        >>> p, states = opt.step(p, jnp.array([1.0, 0.0]), opt.states())
        >>> print(p, opt.step(p, jnp.array([3.0, -4.0]), states)[0])
        [0. 0.] [-2.  2.]

    Args:
        k: The number of calls for one update.
    """

    k: int = hyper(within="[1, inf)")

    key = "accumulate"
    order = 30
    buffers = ("mean_grad", "mean_weight")
    keywords = ("weight",)
    window_count = "window_calls"

    @classmethod
    def check_call(cls, keywords: Mapping[str, Any]) -> None:
        NON_NEGATIVE.check_argument("weight", keywords.get("weight", 1))

    def init(self, param: jax.Array) -> ParamState:
        return {"mean_grad": jnp.zeros_like(param), "mean_weight": jnp.zeros((), param.dtype)}

    def init_shared(self) -> ParamState:
        return {"window_calls": jnp.zeros((), jnp.int32), "window_used": jnp.zeros((), bool)}

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        if sparse := [path for path, grad in data.grads.items() if is_sparse(grad)]:
            raise NfoptError(
                f"Accumulate cannot take the SparseGrad at {some(sparse)}: its mean would be as "
                "large as the table. Use make_train_step(..., micro_batches=k), or dense gradients."
            )
        weight = context.keywords.get("weight", 1)
        calls = data.shared["window_calls"] + 1
        used = data.shared["window_used"] | (weight != 0)
        full = calls >= self.k
        before = pool_scalars({path: data.param_states[path]["mean_weight"] for path in data.grads})
        means = {path: data.param_states[path]["mean_grad"] for path in data.grads}
        added = {
            p: _add(means[p], before[p], data.grads[p], weight, full, data.gate) for p in means
        }
        window = {"window_calls": jnp.where(full, 0, calls), "window_used": used & ~full}
        window = select(data.gate, window, {name: data.shared[name] for name in window})

        def step(rest: StepData) -> StepData:
            # The means are read inside the branch. As operands of their own, XLA would copy them.
            means = {path: rest.param_states[path]["mean_grad"] for path in data.grads}
            return inner(data.with_results(rest).replace(grads=means, gate=None)).results()

        rest = data.with_buffers(added).with_shared(**window).results()
        return run_if_rare(both(data.gate, full & used), step, rest)


@jax.jit
def _add(
    mean: jax.Array, before: jax.Array, grad: jax.Array, weight: Any, full: jax.Array, gate: Gate
) -> ParamState:
    """A running mean, which needs no pass to divide it and none to clear it."""
    old = {"mean_grad": mean, "mean_weight": before}
    mean, before, weight = detach_unless(gate, (mean, before, jnp.asarray(weight, mean.dtype)))
    # Selected, not multiplied by 0: the last window, or a call without weight, may hold NaN.
    mean = jnp.where(before != 0, mean, 0)
    counts = weight != 0
    grad = jnp.where(counts, grad.astype(mean.dtype), 0)
    moved = mean + weight / jnp.where(counts, before + weight, 1) * (grad - mean)
    mean, weight = jnp.where(counts, moved, mean), jnp.where(full, 0, before + weight)
    new = {"mean_grad": mean, "mean_weight": weight}
    return select(gate, new, old)
