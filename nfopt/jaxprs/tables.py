"""Evaluating a jaxpr with a perturbation added to the result of every lookup in a table."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from nfopt.arrays import varying
from nfopt.arrays.sparse import PADDING
from nfopt.errors import NfoptError
from nfopt.jaxprs.lookups import find_lookup
from nfopt.jaxprs.walk import (
    Call,
    Equation,
    Jaxpr,
    Place,
    Walker,
    apply,
    as_call,
    context_of,
    source_of,
)

Site = tuple[str, Place]  # one lookup in the program, with its table's path
BySite = dict[Site, jax.Array]
Results = tuple[list[Any], BySite]  # arrays or tables, and the ids that each site has read

_IDENTITIES = ("copy", "name", "sharding_constraint")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Table:
    """Stands for a table as it is passed around. Its casts wait until rows have been read."""

    path: str
    casts: tuple[Any, ...] = ()
    axes: frozenset[Any] = frozenset()  # those that `shard_map` has marked it as varying over

    def cast(self, array: jax.Array) -> jax.Array:
        return functools.reduce(jax.lax.convert_element_type, self.casts, array)


class DenseUseError(NfoptError):
    """Gradient reaches a table by another way than a lookup."""

    def __init__(self, path: str, use: str) -> None:
        super().__init__(
            f"The table {path!r} is also used densely, by {use}, so its gradient is not sparse. "
            "Remove that use (tied output weights, or an L2 term, say), leave the table out of "
            "sparse=, or pass on_dense='dense' to get a dense gradient for it."
        )
        self.path = path


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _guard(table: jax.Array, path: str, use: str) -> jax.Array:
    """The table itself, but an error if gradient flows back.

    So autodiff decides what is a dense use: one in a metric, or behind `stop_gradient`, is none.
    """
    return table


def _guard_backward(path: str, use: str, _: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise DenseUseError(path, use)
    return (None,)


_guard.defvjp(lambda table, path, use: (table.value, None), _guard_backward, symbolic_zeros=True)


@dataclass(frozen=True)
class Rewriter(Walker[Any]):
    """Evaluates one jaxpr, in which `Table` stands for one of `tables`.

    Attributes:
        watched: Copies of some tables, for the uses that are not lookups.
        nudges: For each site, a row to add for each of its ids.
        place: The equations that lead to this jaxpr.
        ids: Those of each site, once it has run.
    """

    tables: Mapping[str, jax.Array]
    watched: Mapping[str, jax.Array]
    nudges: BySite
    place: Place = ()
    ids: BySite = field(default_factory=dict)

    def constant(self, array: Any) -> Any:
        return array

    def visit(self, equation: Equation, inputs: list[Any], index: int) -> list[Any]:
        with context_of(equation):
            if not any(isinstance(x, Table) for x in inputs):
                return apply(equation, inputs)
            results, ids = self._with_table(equation, inputs, (*self.place, index))
        self.ids.update(ids)
        return results

    def dense(self, values: Sequence[Any], use: str) -> list[Any]:
        """`values`, with an array for each `Table`. A watched one is guarded."""

        def whole(table: Table) -> jax.Array:
            array = self.tables[table.path]
            if table.path in self.watched:
                array = _guard(self.watched[table.path], table.path, use)
            return table.cast(varying.vary(array, table.axes))

        return [whole(x) if isinstance(x, Table) else x for x in values]

    def _inside(self, jaxpr: Jaxpr, place: Place, args: list[Any], nudges: BySite) -> Results:
        inner = Rewriter(self.tables, self.watched, nudges, place)
        return inner.run(jaxpr, args), inner.ids

    def _with_table(self, equation: Equation, inputs: list[Any], place: Place) -> Results:
        name, params, first = equation.primitive.name, equation.params, inputs[0]
        use = f"`{name}` at {source_of(equation)}"
        nudges = {site: x for site, x in self.nudges.items() if site[1][: len(place)] == place}
        if call := as_call(equation):
            body = functools.partial(self._inside, call.bodies[0], place)
            if call.kind == "jit":
                return body(inputs, nudges)
            if call.kind == "remat":
                return jax.checkpoint(body, **call.remat_options)(inputs, nudges)
            if call.kind == "scan":
                return self._scan(call, inputs, nudges, place, use)
            if call.kind == "cond" and not params.get("branches_platforms"):
                return self._cond(call, inputs, nudges, place, use)
        if name in _IDENTITIES:
            return [first], {}
        if name == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
            return [replace(first, casts=(*first.casts, params["new_dtype"]))], {}
        if name == "pvary":
            return [replace(first, axes=first.axes.union(params["axes"]))], {}
        if isinstance(first, Table):
            table = varying.vary(self.tables[first.path], first.axes)
            if lookup := find_lookup(equation, table.shape, inputs[1:]):
                site = (first.path, place)
                (rows,) = apply(equation, [table, *inputs[1:]])
                if site in nudges:
                    rows = rows + lookup.lay_out(nudges[site])
                return [first.cast(rows)], {site: varying.vary(lookup.ids, varying.axes_of(rows))}
        return apply(equation, self.dense(inputs, use)), {}

    def _scan(
        self, call: Call, inputs: list[Any], nudges: BySite, place: Place, use: str
    ) -> Results:
        constants, rest = inputs[: call.constants], self.dense(inputs[call.constants :], use)

        def body(carry: list[Any], scanned: Any) -> tuple[list[Any], Any]:
            slices, nudges = scanned
            outputs, ids = self._inside(call.bodies[0], place, constants + carry + slices, nudges)
            outputs = self.dense(outputs, use)
            return outputs[: call.carries], (outputs[call.carries :], ids)

        options = {name: call.equation.params[name] for name in ("length", "reverse", "unroll")}
        carry, (stacked, ids) = jax.lax.scan(
            body, rest[: call.carries], (rest[call.carries :], nudges), **options
        )
        return [*carry, *stacked], ids

    def _cond(
        self, call: Call, inputs: list[Any], nudges: BySite, place: Place, use: str
    ) -> Results:
        index, *operands = inputs
        branches: list[Callable[[], Results]] = [
            functools.partial(self._inside, branch, (*place, number), operands, nudges)
            for number, branch in enumerate(call.bodies)
        ]
        shapes = [jax.eval_shape(branch) for branch in branches]
        untouched = {
            site: varying.full_like(x, PADDING) for _, ids in shapes for site, x in ids.items()
        }
        # A table stays one if every branch returns it.
        returned = zip(*(outputs for outputs, _ in shapes), strict=True)
        agreed = [all(isinstance(x, Table) and x == xs[0] for x in xs) for xs in returned]

        def padded(branch: Callable[[], Results]) -> Results:
            outputs, ids = branch()
            pairs = zip(outputs, agreed, strict=True)
            return [x if same else self.dense([x], use)[0] for x, same in pairs], untouched | ids

        return jax.lax.switch(index, [functools.partial(padded, branch) for branch in branches])
