"""Hyperparameters that change with the step number."""

import abc
import dataclasses
import functools
import inspect
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nfopt import names
from nfopt.errors import NfoptError, brief, suggest
from nfopt.schedules.phases import SHAPES, as_array, cosine, mix, progress, since


class Schedule(abc.ABC):
    """A traceable function of the step number `itr`, which counts from 0.

    Any traceable callable serves as a schedule. To name one in configs, `register` a subclass.
    """

    @abc.abstractmethod
    def __call__(self, itr: ArrayLike) -> jax.Array:
        """The value at step `itr`."""


SCHEDULES: dict[str, type[Schedule]] = {}  # those that a config can name
S = TypeVar("S", bound=type[Schedule])
_ARGUMENTS = "_nfopt_arguments"


@dataclass_transform()
def register(cls: S) -> S:
    """`nfopt.register`, for a schedule. Its arguments are its fields, or its `__init__`'s."""
    if cls.__abstractmethods__:
        raise NfoptError(f"{cls.__name__} must define __call__(self, itr).")
    if "__dataclass_fields__" not in vars(cls):
        if "__init__" not in vars(cls) and (
            dataclasses.is_dataclass(cls) or cls.__init__ is object.__init__
        ):
            dataclass(frozen=True)(cls)
        else:
            cls.__init__ = _keeping_arguments(cls.__init__)  # type: ignore[method-assign]
    names.enter(cls, SCHEDULES)
    return cls


def _keeping_arguments(init: Any) -> Any:
    @functools.wraps(init)
    def __init__(self: Schedule, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        positions = list(inspect.signature(init).parameters)[1:]
        vars(self)[_ARGUMENTS] = dict(zip(positions, args, strict=False)) | kwargs

    return __init__


class BorrowedSchedule(Schedule):
    """Another library's, which remembers the name and arguments that it was made from."""

    name: str
    arguments: dict[str, Any]


def spelling(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments with which a config makes this schedule, if one can."""
    if isinstance(value, BorrowedSchedule):
        return value.name, value.arguments
    if type(value) not in SCHEDULES.values():
        return None
    if hasattr(value, _ARGUMENTS):
        return type(value).__name__, getattr(value, _ARGUMENTS)
    fields = (field.name for field in dataclasses.fields(value) if field.init)
    return type(value).__name__, {name: getattr(value, name) for name in fields}


def levels(schedule: Any) -> dict[str, Any] | None:
    """The values between which a schedule moves, if they are known."""
    if isinstance(schedule, BorrowedSchedule):
        return {k: x for k, x in schedule.arguments.items() if k[-5:] == "value" and x is not None}
    if isinstance(schedule, BuiltinSchedule):
        return schedule._levels()
    return None


class BuiltinSchedule(Schedule):
    """A dataclass whose fields are values (`*_val`) and non-negative step counts or factors."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not self._is_no_number(name):
                object.__setattr__(self, name, self._number(name, value, name.endswith("_val")))
        if not any(isinstance(value, jax.core.Tracer) for value in vars(self).values()):
            self._check()

    def _number(self, name: str, value: Any, is_signed: bool) -> Any:
        """The value, checked, as a Python number unless it is traced."""
        if isinstance(value, jax.core.Tracer):
            return value
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, bool) or not isinstance(number, Real):
            self._refuse(f"{name} must be a number, got {brief(value)}", name)
        elif not math.isfinite(as_float(number)):
            self._refuse(f"{name} must be finite, got {brief(value)}", name)
        elif not is_signed and number < 0:
            self._refuse(f"{name} must be at least 0, got {brief(value)}", name)
        return number

    def _check_choice(self, name: str, choices: Collection[str]) -> None:
        if (value := getattr(self, name)) not in list(choices):
            known = suggest(value, choices).removesuffix(".")
            self._refuse(f"{name} cannot be {brief(value)}. {known}", name)

    def _is_no_number(self, name: str) -> bool:
        """Whether that field is, rightly, something else."""
        return False

    def _levels(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name.endswith("_val")}

    def _check(self) -> None:
        phases = {k: n for k, n in vars(self).items() if k.endswith("_steps") and n is not None}
        total = phases.pop("num_steps", math.inf)
        if sum(phases.values()) > total * (1 + 1e-12):
            listed = " plus ".join(f"{name}={n}" for name, n in phases.items())
            self._refuse(f"{listed} must be at most num_steps={total}", "num_steps")

    def _refuse(self, reason: str, *keys: str) -> None:
        raise NfoptError(f"{type(self).__name__}: {reason}.", keys=keys)


@register
class CosineDecay(BuiltinSchedule):
    """Half a cosine from `max_val` to `min_val` over `num_steps`; then stays at `min_val`.

    Examples:
        >>> [float(CosineDecay(min_val=0, max_val=1, num_steps=10)(i)) for i in (0, 10, 20)]
        [1.0, 0.0, 0.0]
    """

    min_val: float
    max_val: float
    num_steps: float

    def __call__(self, itr: ArrayLike) -> jax.Array:
        return mix(self.max_val, self.min_val, cosine(progress(itr, 0, self.num_steps)))


@register
class WarmupCosineDecay(BuiltinSchedule):
    """Linear from `start_val` to `max_val`, then half a cosine to `min_val` at `num_steps`."""

    start_val: float
    min_val: float
    max_val: float
    num_steps: float
    warmup_steps: float

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = mix(self.start_val, self.max_val, progress(itr, 0, self.warmup_steps))
        return mix(peak, self.min_val, cosine(progress(itr, self.warmup_steps, self.num_steps)))


@register
class WarmupExpDecay(BuiltinSchedule):
    """Linear from `start_val` to `max_val`, then times `decay_factor` every `decay_interval`."""

    start_val: float
    max_val: float
    warmup_steps: float
    decay_factor: float
    decay_interval: float

    def _check(self) -> None:
        if self.decay_factor > 1:
            self._refuse(f"decay_factor must be in [0, 1], got {self.decay_factor}", "decay_factor")
        if self.decay_interval == 0:
            self._refuse("decay_interval must be above 0, got 0", "decay_interval")

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = mix(self.start_val, self.max_val, progress(itr, 0, self.warmup_steps))
        # floor(a / b) can come out one short: XLA multiplies by a rounded reciprocal of b.
        decays = jnp.floor_divide(since(itr, self.warmup_steps), as_array(self.decay_interval))
        return peak * as_array(self.decay_factor) ** decays


@register
class WarmupRsqrtDecay(BuiltinSchedule):
    """Linear from `start_val` to `max_val`, then an inverse square root, which needs no end.

        value = max_val / sqrt(1 + (itr - warmup_steps) / timescale)

    Over the last `cooldown_steps` before `num_steps`, that is multiplied by a line from 1 to 0.
    Without a cooldown, the decay goes on past `num_steps`.

    Zhai, Kolesnikov, Houlsby and Beyer, "Scaling Vision Transformers", CVPR 2022.

    Examples:
        >>> schedule = WarmupRsqrtDecay(0, 1, 4, timescale=2, num_steps=36, cooldown_steps=4)
        >>> [round(float(schedule(i)), 3) for i in (2, 4, 10, 34, 36)]
        [0.5, 1.0, 0.5, 0.125, 0.0]
    """

    start_val: float
    max_val: float
    warmup_steps: float
    timescale: float
    num_steps: float | None = None
    cooldown_steps: float = 0

    def _is_no_number(self, name: str) -> bool:
        return name == "num_steps" and self.num_steps is None

    def _levels(self) -> dict[str, Any]:
        cools = isinstance(self.cooldown_steps, Real) and self.cooldown_steps != 0
        return super()._levels() | ({"last value": 0} if cools else {})

    def _check(self) -> None:
        if self.timescale == 0:
            self._refuse("timescale must be above 0, got 0", "timescale")
        if self.cooldown_steps and self.num_steps is None:
            self._refuse("cooldown_steps needs num_steps, where it ends", "cooldown_steps")
        super()._check()

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = mix(self.start_val, self.max_val, progress(itr, 0, self.warmup_steps))
        value = peak / jnp.sqrt(1 + since(itr, self.warmup_steps) / as_array(self.timescale))
        if self.num_steps is None:
            return value
        start = self.num_steps - self.cooldown_steps
        cooled = mix(value, 0, progress(itr, start, self.num_steps))
        return jnp.where(as_array(self.cooldown_steps) > 0, cooled, value)


@register
class WarmupStableDecay(BuiltinSchedule):
    """Linear from `start_val` to `max_val`, flat, then down to `min_val` over `decay_steps`.

    While x goes from 0 to 1 in the decay, `shape` says what is left of `max_val - min_val`:

        linear: 1 - x        cosine: (1 + cos(pi * x)) / 2        sqrt: 1 - sqrt(x)

    The last is from Hägele et al., "Scaling Laws and Compute-Optimal Training Beyond Fixed Training
    Durations", NeurIPS 2024.

    Examples:
        >>> schedule = WarmupStableDecay(0, 0, 1, 10, warmup_steps=2, decay_steps=4, shape="sqrt")
        >>> [float(schedule(i)) for i in (1, 6, 7, 10)]
        [0.5, 1.0, 0.5, 0.0]
    """

    start_val: float
    min_val: float
    max_val: float
    num_steps: float
    warmup_steps: float
    decay_steps: float
    # Keyword-only, so that a subclass's own fields keep their positions.
    shape: Literal["linear", "cosine", "sqrt"] = dataclasses.field(default="linear", kw_only=True)

    def __post_init__(self) -> None:
        self._check_choice("shape", SHAPES)
        super().__post_init__()

    def _is_no_number(self, name: str) -> bool:
        return name == "shape"

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = mix(self.start_val, self.max_val, progress(itr, 0, self.warmup_steps))
        share = progress(itr, self.num_steps - self.decay_steps, self.num_steps)
        return mix(peak, self.min_val, SHAPES[self.shape](share))


@register
class Piecewise(BuiltinSchedule):
    """Has `values[i]` at `steps[i]`, and is level before the first step and after the last.

    Between two steps, `shape` is a line, half a cosine, or `"constant"` at the earlier value.

    Examples:
        >>> [float(Piecewise([0, 4, 8], [0, 1, 0])(i)) for i in (2, 4, 7, 9)]
        [0.5, 1.0, 0.25, 0.0]
        >>> [float(Piecewise([0, 30], [1, 0.5], "constant")(i)) for i in (29, 30)]
        [1.0, 0.5]
    """

    steps: Sequence[float]
    values: Sequence[float]
    shape: Literal["linear", "cosine", "constant"] = "linear"

    def __post_init__(self) -> None:
        self._check_choice("shape", ("linear", "cosine", "constant"))
        for name in ("steps", "values"):
            given = getattr(self, name)
            is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
            if not (is_list or getattr(given, "ndim", 0) == 1):
                self._refuse(f"{name} must be a list of numbers, got {brief(given)}", name)
            numbers = tuple(self._number(name, x, is_signed=name == "values") for x in given)
            object.__setattr__(self, name, numbers)
        if not 0 < len(self.steps) == len(self.values):
            counts = f"{len(self.steps)} steps and {len(self.values)} values"
            self._refuse(f"give one value for each step, and at least one; got {counts}", "values")
        if (known := [x for x in self.steps if isinstance(x, Real)]) != sorted(known):
            self._refuse(f"steps must rise, got {brief(self.steps)}", "steps")

    def _levels(self) -> dict[str, Any]:
        return {f"values[{i}]": x for i, x in enumerate(self.values)}

    def __call__(self, itr: ArrayLike) -> jax.Array:
        value = as_array(self.values[0])
        for start, end, target in zip(self.steps, self.steps[1:], self.values[1:], strict=False):
            share = progress(itr, end if self.shape == "constant" else start, end)
            value = mix(value, target, cosine(share) if self.shape == "cosine" else share)
        return value


def as_float(number: Any) -> float:
    """`float(number)`, or infinity for an integer that is too large for that."""
    try:
        return float(number)
    except OverflowError:
        return math.inf
