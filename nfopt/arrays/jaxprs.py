"""Reading and replaying traced functions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def reads_input(jaxpr: Any, index: int | None = None) -> list[bool]:
    """For each result, whether it depends on the values of the arguments, or of one."""
    tainted = {id(var) for i, var in enumerate(jaxpr.invars) if index in (None, i)}
    for eqn in jaxpr.eqns:
        if any(id(var) in tainted for var in eqn.invars):
            tainted.update(map(id, eqn.outvars))
    return [id(var) in tainted for var in jaxpr.outvars]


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
