"""What EMA and Lookahead share: a copy of the weights that trails the trained ones."""

import functools
from collections.abc import Callable, Collection

import jax

from nfopt.arrays.sparse import is_sparse
from nfopt.backend.branches import both, select
from nfopt.backend.copies import Pairs, copy_where_due
from nfopt.wrappers.base import Wrapper
from nfopt.wrappers.run import Entry, Run


class Trailing(Wrapper):
    """A wrapper whose one buffer is a copy of the weights that trails the trained ones."""

    follows_updates = True

    def init(self, param: jax.Array) -> Entry:
        return {self.buffers[0]: param}

    def is_ready(self, step: jax.Array, shared: Entry) -> jax.Array:
        """Whether the copy is in use after `step` updates."""
        return step > 0

    def weights(self, param: jax.Array, entry: Entry, shared: Entry) -> jax.Array:
        """The copy, or `param` until the copy is in use."""
        copy = entry[self.buffers[0]]
        return select(self.is_ready(entry["step"], shared), copy, param.astype(copy.dtype))

    def started(self, run: Run) -> Run:
        """`run`, with the copy taken of each parameter that is about to have its first update."""
        first = {path: both(run.gate, run.entries[path]["step"] == 0) for path in run.grads}
        tables = [path for path, grad in run.grads.items() if is_sparse(grad)]
        start = functools.partial(copy_where_due, first, scattered=tables)
        return self.changed(run, first, start, self.buffers)

    def changed(
        self,
        run: Run,
        paths: Collection[str],
        change: Callable[[Pairs], Pairs],
        names: Collection[str],
    ) -> Run:
        """`run`, after `change` of the parameters at `paths`, each with its buffers in `names`."""
        if not paths:
            return run
        buffers = {p: {n: x for n, x in run.entries[p].items() if n in names} for p in paths}
        pairs = change({path: (run.params[path], buffers[path]) for path in paths})
        run = run.replace(params={**run.params, **{path: pairs[path][0] for path in paths}})
        return run.with_buffers({path: pairs[path][1] for path in paths})
