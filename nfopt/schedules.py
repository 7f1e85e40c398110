"""Hyperparameters that change with the step number."""

import abc
import dataclasses
import functools
import inspect
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nfopt import names
from nfopt.arrays.counts import LAST
from nfopt.arrays.dtypes import root
from nfopt.errors import NfoptError, brief, suggest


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


def has_ended(schedule: Any, itr: int) -> bool:
    """Whether it stays level from `itr` on, after a decay or after its `num_steps`.

    Any function can be a schedule, so this goes by a sample of its values.
    """
    before, after = np.linspace(0, itr, 256), itr + np.geomspace(1, LAST - itr + 1, 64) - 1
    steps = np.concatenate([before, np.minimum(after, LAST)]).astype(np.int32)
    values = np.asarray(jax.lax.map(lambda step: schedule(step), steps))
    earlier, later = np.split(values, [len(before)])
    end = getattr(schedule, "num_steps", None) if isinstance(schedule, BuiltinSchedule) else None
    has_moved = earlier != later[0] if end is not None and itr >= end else earlier > later[0]
    return bool(np.all(later == later[0]) and np.any(has_moved))


class BuiltinSchedule(Schedule):
    """A dataclass whose fields are values (`*_val`) and non-negative step counts or factors."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, jax.core.Tracer) or self._is_no_number(name):
                continue
            number = value.item() if getattr(value, "shape", None) == () else value
            if isinstance(number, bool) or not isinstance(number, Real):
                self._refuse(f"{name} must be a number, got {brief(value)}", name)
            elif not math.isfinite(as_float(number)):
                self._refuse(f"{name} must be finite, got {brief(value)}", name)
            elif not name.endswith("_val") and number < 0:
                self._refuse(f"{name} must be at least 0, got {brief(value)}", name)
            object.__setattr__(self, name, number)
        if not any(isinstance(value, jax.core.Tracer) for value in vars(self).values()):
            self._check()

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
        return _mix(self.max_val, self.min_val, _cosine(_progress(itr, 0, self.num_steps)))


@register
class WarmupCosineDecay(BuiltinSchedule):
    """Linear from `start_val` to `max_val`, then half a cosine to `min_val` at `num_steps`."""

    start_val: float
    min_val: float
    max_val: float
    num_steps: float
    warmup_steps: float

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = _mix(self.start_val, self.max_val, _progress(itr, 0, self.warmup_steps))
        return _mix(peak, self.min_val, _cosine(_progress(itr, self.warmup_steps, self.num_steps)))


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
        peak = _mix(self.start_val, self.max_val, _progress(itr, 0, self.warmup_steps))
        # floor(a / b) can come out one short: XLA multiplies by a rounded reciprocal of b.
        decays = jnp.floor_divide(_since(itr, self.warmup_steps), _float(self.decay_interval))
        return peak * _float(self.decay_factor) ** decays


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
        peak = _mix(self.start_val, self.max_val, _progress(itr, 0, self.warmup_steps))
        value = peak / jnp.sqrt(1 + _since(itr, self.warmup_steps) / _float(self.timescale))
        if self.num_steps is None:
            return value
        cooled = _mix(value, 0, _last_phase(itr, self.cooldown_steps, self.num_steps))
        return jnp.where(_float(self.cooldown_steps) > 0, cooled, value)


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
        if self.shape not in list(_SHAPES):
            known = suggest(self.shape, _SHAPES).removesuffix(".")
            self._refuse(f"shape cannot be {brief(self.shape)}. {known}", "shape")
        super().__post_init__()

    def _is_no_number(self, name: str) -> bool:
        return name == "shape"

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = _mix(self.start_val, self.max_val, _progress(itr, 0, self.warmup_steps))
        progress = _last_phase(itr, self.decay_steps, self.num_steps)
        return _mix(peak, self.min_val, _SHAPES[self.shape](progress))


def as_float(number: Any) -> float:
    """`float(number)`, or infinity for an integer that is too large for that."""
    try:
        return float(number)
    except OverflowError:
        return math.inf


def _float(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, float)


def _progress(itr: ArrayLike, start: ArrayLike, end: ArrayLike) -> jax.Array:
    """From 0 at `start` to 1 at `end`. A phase of no length is over when it starts."""
    itr, start, end = _float(itr), _float(start), _float(end)
    length = jnp.where(end > start, end - start, 1)
    return jnp.where(itr >= end, 1, jnp.clip((itr - start) / length, 0, 1))


def _last_phase(itr: ArrayLike, length: ArrayLike, end: ArrayLike) -> jax.Array:
    return _progress(itr, _float(end) - _float(length), end)


def _since(itr: ArrayLike, start: ArrayLike) -> jax.Array:
    return jnp.maximum(_float(itr) - _float(start), 0)


def _cosine(progress: jax.Array) -> jax.Array:
    return (1 - jnp.cos(jnp.pi * progress)) / 2


# From the progress of a decay to the share of the way down.
_SHAPES: dict[str, Any] = {"linear": lambda progress: progress, "cosine": _cosine, "sqrt": root}


def _mix(a: ArrayLike, b: ArrayLike, share: jax.Array) -> jax.Array:
    """Exactly `a` at share 0, and exactly `b` at share 1."""
    return (1 - share) * _float(a) + share * _float(b)
