"""Reading and replaying traced functions."""

from collections.abc import Sequence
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
