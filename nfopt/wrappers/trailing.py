"""What EMA and Lookahead share: a copy of the weights that trails the trained ones."""

import functools
from collections.abc import Collection
from typing import Any

import jax

from nfopt.arrays.sparse import is_sparse
from nfopt.backend.branches import both, select
from nfopt.backend.copies import copy_where_due
from nfopt.wrappers.base import StepContext, Wrapper
from nfopt.wrappers.data import ParamState, StepData


class Trailing(Wrapper):
    """A wrapper whose one buffer is a copy of the weights that trails the trained ones."""

    follows_updates = has_eval_weights = True

    def init(self, param: jax.Array) -> ParamState:
        return {self.buffers[0]: param}

    def is_ready(self, step: jax.Array, shared: ParamState) -> jax.Array:
        """Whether the copy is in use after `step` updates."""
        return step > 0

    def eval_weights(self, param: jax.Array, state: ParamState, shared: ParamState) -> jax.Array:
        """The copy, or `param` until the copy is in use."""
        copy = state[self.buffers[0]]
        return select(self.is_ready(state["step"], shared), copy, param.astype(copy.dtype))

    def with_first_copy(self, data: StepData, context: StepContext) -> StepData:
        """`data`, with the copy taken of each parameter that is about to have its first update."""
        first = {path: both(data.gate, data.param_states[path]["step"] == 0) for path in data.grads}
        tables = [path for path, grad in data.grads.items() if is_sparse(grad)]
        start = functools.partial(copy_where_due, first, scattered=tables)
        data, (name,) = self.apply_to_pairs(data, first, start, self.buffers), self.buffers
        for path, is_due in first.items():
            copy = data.param_states[path][name]
            if (inside := context.project(path, copy, data.params[path])) is not copy:
                data = data.with_buffers({path: {name: select(is_due, inside, copy)}})
        return data

    def apply_to_pairs(
        self, data: StepData, paths: Collection[str], change: Any, names: Collection[str]
    ) -> StepData:
        """`data`, after `change` of the parameters at `paths`, each with its buffers in `names`."""
        if not paths:
            return data
        buffers = {p: {n: x for n, x in data.param_states[p].items() if n in names} for p in paths}
        pairs = change({path: (data.params[path], buffers[path]) for path in paths})
        data = data.replace(params={**data.params, **{path: pairs[path][0] for path in paths}})
        return data.with_buffers({path: pairs[path][1] for path in paths})
