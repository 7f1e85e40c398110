"""What a wrapper is, and how it runs the rest of the stack only sometimes."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax

from nfopt.backend import branches
from nfopt.backend.branches import Gate
from nfopt.wrappers.data import ParamState, StepData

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
        project: `project(path, weights, param)` is `weights` in the set of that path's `project`;
            or the same array, if it has none.
    """

    keywords: Mapping[str, Any]
    at: Callable[[str], Any]
    read_weights: Callable[..., jax.Array]
    write_weights: Callable[..., tuple[jax.Array, ParamState]]
    project: Callable[..., jax.Array]


class Wrapper(abc.ABC):
    """A stage around the update: a frozen dataclass whose fields are its hyperparameters.

    Attributes:
        key: Its key in a config.
        order: Where a config puts it: the lower, the further out.
        must_enclose: The keys of the wrappers that may not be outside it.
        buffers: The names that it adds to each parameter's state.
        reset_on_adopt: Its whole-tree values that start afresh if any parameter does.
        keywords: The keywords of `step` that it reads.
        needs: For a number that does nothing while a flag is off, that flag.
        per_group: Whether groups can have their own values.
        follows_updates: Whether it acts only when a parameter is updated. Such a wrapper gives
            the same result inside the others as outside, so it runs inside, where it needs no
            test for whether the update was made.
        judges_by_norm: Whether all that it needs of the gradients is `data.squares`, and all that
            it does to them is in `data.clipping`. The gradients can then come later, one by one.
        skip_count: Its whole-tree count of the steps that it has skipped, which is a metric. A
            train step keeps the old model state on such a step.
        skips_non_finite: Whether a train step also skips if the model state stops being finite.
        window_count: Its whole-tree count of the calls that it has gathered for the next update.
        clips: Whether it scales the gradients down, and says so in `data.clipping`.
        writes_weights: Whether it changes the params after their update.
        perturbs: Whether it wants the gradients at a `nearby` point. It then runs outermost, and
            its keyword `grad_fn` holds those gradients.
        has_eval_weights: Whether `eval_params` takes its `eval_weights`. The lowest `order` wins.
        averages_model_state: Whether a train step keeps an `average` of the model state.
        observes: Whether it has an `observer`.
    """

    key: ClassVar[str]
    order: ClassVar[int]
    must_enclose: ClassVar[tuple[str, ...]] = ()
    buffers: ClassVar[tuple[str, ...]] = ()
    reset_on_adopt: ClassVar[tuple[str, ...]] = ()
    keywords: ClassVar[tuple[str, ...]] = ()
    needs: ClassVar[Mapping[str, str]] = {}
    per_group: ClassVar[bool] = False
    follows_updates: ClassVar[bool] = False
    judges_by_norm: ClassVar[bool] = False
    skip_count: ClassVar[str | None] = None
    skips_non_finite: ClassVar[bool] = False
    window_count: ClassVar[str | None] = None
    clips: ClassVar[bool] = False
    writes_weights: ClassVar[bool] = False
    perturbs: ClassVar[bool] = False
    has_eval_weights: ClassVar[bool] = False
    averages_model_state: ClassVar[bool] = False
    observes: ClassVar[bool] = False

    @classmethod  # noqa: B027
    def check_call(cls, keywords: Mapping[str, Any]) -> None:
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
        return {self.skip_count: shared[self.skip_count]} if self.skip_count else {}

    def on_skip_outside(self, shared: ParamState, is_non_finite: jax.Array) -> ParamState:
        """Its new whole-tree values, after a train step has skipped for its loss or its state."""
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
    if data.observer:
        data = data.observer.note_skip(data, branches.both(data.gate, ~condition))

    def gated(results: StepData, gate: Gate) -> StepData:
        grads = branches.detach_unless(gate, data.grads)
        given = data.with_results(results).replace(grads=grads, squares=data.squares, gate=gate)
        return inner(given).results()

    if data.gate is not None:  # An outer stage has chosen not to branch.
        return gated(data, data.gate & condition)
    return branches.run_if_likely(condition, gated, data.results())
