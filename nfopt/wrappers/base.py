"""What a wrapper is, and how it runs the rest of the stack only sometimes."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax

from nfopt.backend import branches
from nfopt.backend.branches import Gate
from nfopt.wrappers.data import ParamState, StepData
from nfopt.wrappers.norms import noted_if_skipped

Inner = Callable[[StepData], StepData]
WRAPPERS: dict[str, Any] = {}  # by config key, in the order in which a config applies them
W = TypeVar("W", bound=type["Wrapper"])


@dataclass(frozen=True)
class StepContext:
    """What a wrapper is told about one step.

    Attributes:
        keywords: Those that `step` was given.
        at: If it is `per_group`, `at(path)` is the wrapper with the values of that path's group.
        read_weights: `read_weights(path, param, state)` is a parameter in float32 or wider, with
            what rounding to 16 bits has left over.
        write_weights: `write_weights(path, param, state, weights, due)` is the parameter and
            state that hold `weights` if `due`, rounded as an update is, and else are unchanged.
    """

    keywords: Mapping[str, Any]
    at: Callable[[str], Any]
    read_weights: Callable[..., jax.Array]
    write_weights: Callable[..., tuple[jax.Array, ParamState]]


class Wrapper(abc.ABC):
    """A stage around the update: a frozen dataclass whose fields are its hyperparameters.

    Attributes:
        key: Its key in a config.
        order: Where a config puts it: the lower, the further out.
        buffers: The names that it adds to each parameter's state.
        scalars: Those of them that are one number, whatever the parameter's shape.
        history: Its whole-tree values that no longer hold once `adopt` starts a parameter afresh.
        keywords: The keywords of `step` that it reads.
        needs: For a number that does nothing while a flag is off, that flag.
        per_group: Whether groups can have their own values.
        changes_gradients: Whether the rest of the stack gets other gradients than it does.
        follows_updates: Whether it acts only when a parameter is updated. Such a wrapper gives
            the same result inside the others as outside, so it runs inside, where it needs no
            test for whether the update was made.
    """

    key: ClassVar[str]
    order: ClassVar[int]
    buffers: ClassVar[tuple[str, ...]] = ()
    scalars: ClassVar[tuple[str, ...]] = ()
    history: ClassVar[tuple[str, ...]] = ()
    keywords: ClassVar[tuple[str, ...]] = ()
    needs: ClassVar[Mapping[str, str]] = {}
    per_group: ClassVar[bool] = False
    changes_gradients: ClassVar[bool] = False
    follows_updates: ClassVar[bool] = False

    @classmethod  # noqa: B027
    def check_call(cls, keywords: Mapping[str, Any], outer: Sequence[type["Wrapper"]]) -> None:
        """Raises if a keyword of `step` that it reads is missing or bad."""

    def init(self, param: jax.Array) -> ParamState:
        """Its buffers for one parameter."""
        return {}

    def init_shared(self) -> ParamState:
        """Its whole-tree values."""
        return {}

    @abc.abstractmethod
    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        """One call of `step`. `inner` is the rest of the stack."""

    def metrics(self, shared: ParamState) -> dict[str, jax.Array]:
        """Its scalars for `opt.metrics`, from the whole-tree values."""
        return {}


@dataclass_transform()
def register(wrapper: W) -> W:
    """Makes a built-in wrapper a frozen dataclass, with a config key and an optimizer class."""
    WRAPPERS[wrapper.key] = dataclass(frozen=True)(wrapper)
    for key in sorted(WRAPPERS, key=lambda key: WRAPPERS[key].order):
        WRAPPERS[key] = WRAPPERS.pop(key)
    return wrapper


def update_when(condition: jax.Array, inner: Inner, data: StepData) -> StepData:
    """`inner(data)` if `condition` holds, which it mostly does. The gradients do not come back."""
    data = noted_if_skipped(data, condition)

    def gated(rest: StepData, gate: Gate) -> StepData:
        grads, nearby_grads = branches.shielded(gate, (data.grads, data.nearby_grads))
        rest = rest.replace(grads=grads, nearby_grads=nearby_grads, squares=data.squares, gate=gate)
        return inner(rest).without_gradients()

    if data.gate is not None:  # An outer stage has chosen not to branch.
        return gated(data, data.gate & condition)
    return branches.usually(condition, gated, data.without_gradients())
