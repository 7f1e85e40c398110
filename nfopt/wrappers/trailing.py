"""What EMA and Lookahead share: a copy of the weights that trails the trained ones."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.xla import when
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
        return pick(self.is_ready(entry["step"], shared), copy, param.astype(copy.dtype))

    def started(self, run: Run) -> Run:
        """`run`, with the copy taken of each parameter that is about to have its first update."""
        name = self.buffers[0]
        first = {path: run.entries[path]["step"] == 0 for path in run.grads}

        return change_where_due(
            run, name, first, lambda p, copy, path: _start(p, copy, first[path])
        )


@jax.jit
def _start(param: jax.Array, copy: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
    copy = pick(first, param.astype(copy.dtype), copy)
    # The parameter is unchanged. Reading it back makes the update wait for the copy; without that
    # order, XLA duplicates every parameter at every step.
    return pick(first, cast_like(copy, param), param), copy


def change_where_due(
    run: Run,
    name: str,
    due: Mapping[str, jax.Array],
    change: Callable[[jax.Array, jax.Array, str], tuple[jax.Array, jax.Array]],
) -> Run:
    """Maps `change(param, buffer, path)` over the paths of `due`. Does no work if none is due."""
    if not due:
        return run
    pairs = when(
        jnp.any(jnp.stack([flag.any() if flag.ndim else flag for flag in due.values()])),
        lambda pairs: {path: change(*pairs[path], path) for path in pairs},
        {path: (run.params[path], run.entries[path][name]) for path in due},
    )
    run = run.replace(params={**run.params, **{path: pairs[path][0] for path in pairs}})
    return run.with_buffers({path: {name: pairs[path][1]} for path in pairs})


def pick(condition: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`a` where `condition` holds, else `b`, in the type of `b`."""
    return cast_like(jnp.where(condition, a, b), b)
