"""Doing work only sometimes, without copying the arrays that it would change.

On a CPU or TPU that takes a `cond`, and `where` would leave a temporary. On a GPU it is the other
way round: a `cond` copies all that passes through it, and makes the host wait for the condition,
while `where` fuses with the update for nothing.

A *gate* is a condition that stands in for a branch. Code that is given one does its work either
way, and keeps the old values where the gate is false. `None` is a gate that is always open.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from nfopt.arrays import varying
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.trees import is_trainable
from nfopt.backend.platforms import by_platform
from nfopt.jaxprs.trace import Trace

T = TypeVar("T")
Gate = jax.Array | None


def cond(condition: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if `condition` holds, else `value`. The plain form of all that follows."""
    # The change must be the true branch: XLA updates in place there, and copies in the other.
    return jax.lax.cond(condition, change, lambda value: value, value)


def run_if_likely(condition: jax.Array, change: Callable[[T, Gate], T], value: T) -> T:
    """`cond`, for a condition that mostly holds. `change(value, gate)` must honour its gate."""
    return by_platform(
        _varying_with(condition, value),
        gpu=lambda value: change(value, condition),
        other=lambda value: cond(condition, lambda value: change(value, None), value),
    )


def run_if_skipped(skips: jax.Array, change: Callable[[T], T], value: T) -> T:
    """Runs `change` on skipped steps. On a GPU the gated update has already done so."""
    return by_platform(
        _varying_with(skips, value),
        gpu=lambda value: value,
        other=lambda value: cond(skips, change, value),
    )


def both(gate: Gate, condition: jax.Array) -> jax.Array:
    return condition if gate is None else gate & condition


def select(gate: Gate, new: T, old: T) -> T:
    """The tree `new` if the gate is open, and else `old`."""
    if gate is None:
        return new
    return jax.tree.map(lambda a, b: cast_like(jnp.where(gate, a.astype(b.dtype), b), b), new, old)


def detach_unless(gate: Gate, inputs: T) -> T:
    """Stops the gradient to the inputs of gated work while the gate is closed.

    `select` alone would send a zero back through the discarded work, and 0 * NaN is NaN.
    """
    if gate is None:
        return inputs

    def shield(x: Any) -> Any:
        if not (isinstance(x, jax.core.Tracer) and is_trainable(x)):
            return x
        return cast_like(jnp.where(gate, x, jax.lax.stop_gradient(x)), x)

    return jax.tree.map(shield, inputs)


def run_if_rare(condition: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`cond`, for work that is worth a wait to skip.

    On a GPU it is a loop of one trip or none, which works in place. Such a loop cannot be
    differentiated in reverse, so its derivatives are those of the `cond`.
    """
    value = _varying_with(condition, value)
    # A custom derivative cannot reach what `change` closes over, so that becomes an argument.
    trace = Trace(change, value)
    call = jax.jit(lambda consts, *leaves: jax.tree.leaves(trace.with_constants(consts, *leaves)))

    def branch(condition: jax.Array, consts: list[Any], leaves: list[Any]) -> list[Any]:
        return cond(condition, lambda leaves: call(consts, *leaves), leaves)

    @jax.custom_jvp
    def loop(condition: jax.Array, consts: list[Any], leaves: list[Any]) -> list[Any]:
        return jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (carry[0] & False, call(consts, *carry[1])),
            (condition, leaves),
        )[1]

    loop.defjvp(functools.partial(_jvp, branch), symbolic_zeros=True)
    leaves, structure = jax.tree.flatten(value)
    leaves = by_platform(condition, list(trace.constants), leaves, gpu=loop, other=branch)
    return jax.tree.unflatten(structure, leaves)


def _varying_with(condition: jax.Array, value: T) -> T:
    """Under shard_map, what depends on a device's own condition is that device's own too."""
    return jax.tree.map(lambda x: varying.vary(x, varying.axes_of(condition)), value)


def _jvp(function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp`, but tangents that are known to be zero stay so. Else 0 * inf would give NaN."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        i: x for i, x in enumerate(jax.tree.leaves(tangents)) if not isinstance(x, SymbolicZero)
    }

    def of_moving(moved: dict[int, jax.Array]) -> Any:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

    results, linear = jax.linearize(of_moving, {i: leaves[i] for i in moving})
    is_moved = Trace(linear, moving).dependent_results()
    return results, [
        x if moves else SymbolicZero(jax.typeof(result).to_tangent_aval())
        for result, x, moves in zip(results, linear(moving), is_moved, strict=True)
    ]
