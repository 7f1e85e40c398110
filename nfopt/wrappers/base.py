"""What a wrapper is, and how it runs the rest of the stack only sometimes."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from nfopt.backend import branches
from nfopt.backend.branches import Gate
from nfopt.wrappers.run import Entry, Run

Inner = Callable[[Run], Run]
# (a group's name, one parameter's exact weights, its state) -> (whether to write, weights, buffers)
Change = Callable[[str, jax.Array, Entry], tuple[Any, jax.Array, Entry]]
Rewrite = Callable[[str, jax.Array, Entry], tuple[jax.Array, Entry]]  # takes a path first


@dataclass(frozen=True)
class Call:
    """What a wrapper is told about one step."""

    keywords: Mapping[str, Any]
    group: Callable[[str], str]  # the name of a path's group
    by_group: Mapping[str, Any]  # the wrapper with each group's values, if it is `per_group`
    # How a wrapper reads and writes the weights, so that their `rounding` is honoured.
    rewriter: Callable[[Change], Rewrite]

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


def update_when(condition: jax.Array, inner: Inner, run: Run) -> Run:
    """`inner(run)` if `condition` holds, which it mostly does. The gradients do not come back."""

    def gated(rest: Run, gate: Gate) -> Run:
        grads, nearby_grads = branches.shielded(gate, (run.grads, run.nearby_grads))
        rest = rest.replace(grads=grads, nearby_grads=nearby_grads, gate=gate)
        return inner(rest).without_gradients()

    if run.gate is not None:  # An outer stage has chosen not to branch.
        return gated(run, run.gate & condition)
    return branches.usually(condition, gated, run.without_gradients())
