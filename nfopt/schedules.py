"""Hyperparameters that change with the step number."""

import abc
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nfopt.errors import NfoptError, brief


class Schedule(abc.ABC):
    """A traceable function of the step number `itr`, which counts from 0.

    Any traceable callable serves as a schedule; subclassing is optional.
    """

    @abc.abstractmethod
    def __call__(self, itr: ArrayLike) -> jax.Array:
        """The value at step `itr`."""


class NamedSchedule(Schedule):
    """One that a config can name, and whose arguments are known."""

    @abc.abstractmethod
    def _levels(self) -> dict[str, Any]:
        """The values between which it moves."""


class BuiltinSchedule(NamedSchedule):
    """A dataclass whose fields are values (`*_val`) and non-negative step counts or factors."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, jax.core.Tracer):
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

    def _check(self) -> None:
        phases = {name: n for name, n in vars(self).items() if name.endswith("_steps")}
        total = phases.pop("num_steps", math.inf)
        if sum(phases.values()) > total * (1 + 1e-12):
            listed = " plus ".join(f"{name}={n}" for name, n in phases.items())
            self._refuse(f"{listed} must be at most num_steps={total}", "num_steps")

    def _refuse(self, reason: str, *keys: str) -> None:
        raise NfoptError(f"{type(self).__name__}: {reason}.", keys=keys)

    def _levels(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_val")}


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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
        elapsed = jnp.maximum(_float(itr) - _float(self.warmup_steps), 0)
        # floor(a / b) can come out one short: XLA multiplies by a rounded reciprocal of b.
        decays = jnp.floor_divide(elapsed, _float(self.decay_interval))
        return peak * _float(self.decay_factor) ** decays


@dataclass(frozen=True)
class WarmupStableDecay(BuiltinSchedule):
    """Linear from `start_val` to `max_val`, flat, then linear to `min_val` over `decay_steps`."""

    start_val: float
    min_val: float
    max_val: float
    num_steps: float
    warmup_steps: float
    decay_steps: float

    def __call__(self, itr: ArrayLike) -> jax.Array:
        peak = _mix(self.start_val, self.max_val, _progress(itr, 0, self.warmup_steps))
        decay_start = _float(self.num_steps) - _float(self.decay_steps)
        return _mix(peak, self.min_val, _progress(itr, decay_start, self.num_steps))


SCHEDULES: dict[str, type[BuiltinSchedule]] = {
    cls.__name__: cls for cls in (CosineDecay, WarmupCosineDecay, WarmupExpDecay, WarmupStableDecay)
}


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


def _cosine(progress: jax.Array) -> jax.Array:
    return (1 - jnp.cos(jnp.pi * progress)) / 2


def _mix(a: ArrayLike, b: ArrayLike, share: jax.Array) -> jax.Array:
    """Exactly `a` at share 0, and exactly `b` at share 1."""
    return (1 - share) * _float(a) + share * _float(b)
