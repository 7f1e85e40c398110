"""Whether a traced update mixes the elements of an array, and so depends on what its axes mean."""

import enum
from collections.abc import Collection
from typing import Any

from nfopt.backend.jaxprs import Trace, is_literal

_NAMES = """
    abs add add_any and atan2 cbrt ceil clamp convert_element_type copy cos div eq erf exp exp2
    expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow
    pvary reduce_precision rem round rsqrt select_n sign sin sqrt square stop_gradient sub tanh xor
"""
_ELEMENTWISE = frozenset(_NAMES.split())


class Mixing(enum.IntEnum):
    NONE = 0  # or only through a number for the whole tree, as in global clipping
    WHOLE_ARRAYS = 1  # through a number for each array, such as its norm
    ALONG_AXES = 2


def mixing(trace: Trace, shapes: Collection[tuple[int, ...]]) -> Mixing:
    """How it treats its arguments that have one of these shapes."""
    jaxpr: Any = trace.jaxpr  # Its arguments are arrays, which JAX's types do not say.
    return _mixing(jaxpr, [var.aval.shape in shapes for var in jaxpr.invars])


def _mixing(jaxpr: Any, is_array: list[bool]) -> Mixing:
    pairs = zip(jaxpr.invars, is_array, strict=True)
    arrays, worst = {id(var) for var, flag in pairs if flag and var.aval.size > 1}, Mixing.NONE
    for eqn in jaxpr.eqns:
        flags, name = [id(var) in arrays for var in eqn.invars], eqn.primitive.name
        if not any(flags):
            continue
        arrays.update(id(var) for var in eqn.outvars if var.aval.size > 1)
        if inner := _called(eqn):
            worst = max(worst, *(_mixing(x, flags[len(flags) - len(x.invars) :]) for x in inner))
        elif (
            name.startswith(("reduce_", "dot_general"))
            and name not in _ELEMENTWISE
            and eqn.outvars[0].aval.size == 1
        ):
            is_pooled = name in ("reduce_and", "reduce_or") or _only_added(jaxpr, eqn.outvars[0])
            worst = max(worst, Mixing.NONE if is_pooled else Mixing.WHOLE_ARRAYS)
        elif name not in _ELEMENTWISE and name != "reshape":  # as in the flattening of `vdot`
            return Mixing.ALONG_AXES
    return worst


def _called(eqn: Any) -> list[Any]:
    """The jaxprs that an equation runs on its last inputs."""
    if eqn.primitive.name in ("scan", "while"):
        return []
    called = [eqn.params[key] for key in ("jaxpr", "call_jaxpr") if key in eqn.params]
    return [getattr(x, "jaxpr", x) for x in (*called, *eqn.params.get("branches", ()))]


def _only_added(jaxpr: Any, var: Any) -> bool:
    """Whether it only goes into a sum with other arrays' numbers, as in a global norm."""
    readers = [eqn for eqn in jaxpr.eqns if any(x is var for x in eqn.invars)]
    return bool(readers) and all(
        _only_added(jaxpr, eqn.outvars[0])
        if eqn.primitive.name == "reduce_sum"  # of one number
        else eqn.primitive.name == "add" and not any(is_literal(x) and x.val for x in eqn.invars)
        for eqn in readers
    )
