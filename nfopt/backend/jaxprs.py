"""Reading and replaying traced functions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax


class Trace:
    """A function, traced once on some arguments or their shapes."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        traced, self.shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*args)
        self.jaxpr, self.consts = traced.jaxpr, traced.consts

    def __call__(self, *args: Any) -> Any:
        """Its results for such arguments."""
        return self.as_results(jax.core.eval_jaxpr(self.jaxpr, self.consts, *jax.tree.leaves(args)))

    def as_results(self, leaves: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def dependence(self, index: int | None = None) -> Any:
        """For each result, whether it depends on the arguments' values, or on that one leaf's."""
        tainted = {id(var) for i, var in enumerate(self.jaxpr.invars) if index in (None, i)}
        for eqn in self.jaxpr.eqns:
            if any(id(var) in tainted for var in eqn.invars):
                tainted.update(map(id, eqn.outvars))
        return self.as_results([id(var) in tainted for var in self.jaxpr.outvars])

    def reads_input(self, index: int | None = None) -> bool:
        return any(jax.tree.leaves(self.dependence(index)))


def inlined(function: Callable[..., Any]) -> Any:
    """`function` is traced once, and each caller's trace gets its equations, for `Trace` to see."""
    when: Any = getattr(jax, "Inline", None)  # Where JAX has this, `True` waits until lowering.
    return jax.jit(function, inline=True if when is None else when.JAX_EARLY)


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results of one equation on other inputs."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def is_literal(var: Any) -> bool:
    return hasattr(var, "val")


@contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """Gives what is traced inside the equation's source line, name scopes and settings."""
    util, source = _source_info_util(), eqn.source_info
    names = util.current_name_stack() + source.name_stack
    with util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def source_of(eqn: Any) -> str:
    return _source_info_util().summarize(eqn.source_info) or "an unknown line"


def _source_info_util() -> Any:
    from jax.extend import source_info_util  # Here, as it would add half to nfopt's import time.

    return source_info_util
