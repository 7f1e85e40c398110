"""What a wrapper is, and the pieces that several share."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like, maths_dtype, widen
from nfopt.arrays.sparse import map_values, values_of
from nfopt.arrays.xla import when
from nfopt.wrappers.run import Entry, Run

Inner = Callable[[Run], Run]


@dataclass(frozen=True)
class Call:
    """What a wrapper is told about one step."""

    keywords: Mapping[str, Any]
    group: Callable[[str], str]  # the name of a path's group
    by_group: Mapping[str, Any]  # the wrapper with each group's values, if it is `per_group`

    def at(self, path: str) -> Any:
        return self.by_group[self.group(path)]


class Wrapper(abc.ABC):
    """A stage around the update: a frozen dataclass whose fields are its hyperparameters.

    Attributes:
        key: Its key in a config.
        buffers: The names that it adds to each parameter's state.
        scalars: Those of them that are one number, whatever the parameter's shape.
        keywords: The keywords of `step` that it reads.
        per_group: Whether groups can have their own values.
        changes_gradients: Whether the rest of the stack gets other gradients than it does.
        follows_updates: Whether it acts only when a parameter is updated. Such a wrapper gives
            the same result inside the others as outside, so it runs inside, where it needs no
            test for whether the update was made.
    """

    key: ClassVar[str]
    buffers: ClassVar[tuple[str, ...]] = ()
    scalars: ClassVar[tuple[str, ...]] = ()
    keywords: ClassVar[tuple[str, ...]] = ()
    per_group: ClassVar[bool] = False
    changes_gradients: ClassVar[bool] = False
    follows_updates: ClassVar[bool] = False

    @classmethod  # noqa: B027
    def check_call(cls, keywords: Mapping[str, Any], outer: Sequence[type["Wrapper"]]) -> None:
        """Raises if a keyword of `step` that it reads is missing or bad."""

    def init(self, param: jax.Array) -> Entry:
        """Its buffers for one parameter."""
        return {}

    def init_shared(self) -> Entry:
        """Its whole-tree values."""
        return {}

    @abc.abstractmethod
    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        """One call of `step`. `inner` is the rest of the stack."""

    def metrics(self, shared: Entry) -> dict[str, jax.Array]:
        return {}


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


def update_when(condition: jax.Array, inner: Inner, run: Run) -> Run:
    """`inner(run)` if `condition` holds. The gradients do not come back."""
    grads = {"grads": run.grads, "nearby_grads": run.nearby_grads}
    none: dict[str, Any] = {name: {} for name in grads}
    return when(
        condition, lambda rest: inner(rest.replace(**grads)).replace(**none), run.replace(**none)
    )


def pick(condition: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`a` where `condition` holds, else `b`, in the type of `b`."""
    return cast_like(jnp.where(condition, a, b), b)


def global_norm(grads: Mapping[str, Any]) -> jax.Array:
    return jnp.sqrt(_total([_sum_of_squares(values_of(grad)) for grad in grads.values()]))


def all_finite(grads: Mapping[str, Any]) -> jax.Array:
    return jnp.isfinite(_total([_zero_if_finite(values_of(grad)) for grad in grads.values()]))


def _total(numbers: list[jax.Array]) -> jax.Array:
    if not numbers:
        return jnp.zeros((), jnp.float32)
    dtype = max((x.dtype for x in numbers), key=lambda dtype: dtype.itemsize)
    return jnp.sum(jnp.stack([x.astype(dtype) for x in numbers]))


# Under jits of their own, these are traced once for each shape, not for each array.


@jax.jit
def _sum_of_squares(x: jax.Array) -> jax.Array:
    x = widen(x)
    return jnp.sum(x * x)


@jax.jit
def _zero_if_finite(x: jax.Array) -> jax.Array:
    # x - x is 0 for a finite x and NaN otherwise. Unlike isfinite(x).all(), XLA sums it without
    # a temporary, and unlike sum(x) it cannot overflow.
    x = widen(x)
    return jnp.sum(x - x)


@jax.jit
def scaled(grad: Any, factor: Any) -> Any:
    """A dense or sparse gradient times `factor`, in float32 or wider."""
    return map_values(lambda x: widen(x) * jnp.asarray(factor, maths_dtype(x)), grad)
