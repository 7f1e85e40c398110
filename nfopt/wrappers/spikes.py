import jax
import jax.numpy as jnp
from jax import Array

from nfopt.arrays.counts import increment
from nfopt.backend.branches import select
from nfopt.backend.norms import is_finite
from nfopt.backend.scalars import compute_once
from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Inner, StepContext, Wrapper, register, update_when
from nfopt.wrappers.data import ParamState, StepData
from nfopt.wrappers.norms import with_squares

_OUTLIER = 4  # times the median. The median of a few norms says too little to go nearer.
_LEAST_MARGIN = 1e-5  # of the mean, so that rounding alone makes no spike of a steady norm


@register
class SkipSpikes(Wrapper):
    """Skips a step whose gradient norm is far above the recent ones.

        skip if |g| > mean + sigmas * deviation    of the last `window` norms
             or |g| > limit, or |g| is not finite

    Such a step changes only the window, and a counter that `metrics` reports as `skipped_spikes`.
    Nothing is skipped by deviation until half the window is full. A spike enters the window at
    the threshold, so it does not hide the next one, and a lasting rise lifts the threshold step by
    step. Spikes that go on for half a window are the new level, and enter it as they were.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.SkipSpikes(nfopt.SGD(p := jnp.zeros(()), lr=1.0), window=4)
        >>> states = opt.states()
        >>> for grad in (1.0, 2.0, 1e6, 3.0):
        ...     p, states = opt.step(p, jnp.array(grad), states)
        >>> print(p, opt.metrics(states)["skipped_spikes"])
        -6.0 1

    Args:
        window: The number of recent norms that a step is compared with.
        sigmas: How many standard deviations above their mean make a spike.
        limit: A norm above it is always skipped, from the first step on, so one that is too low
            stalls the run. `None` is no limit.
    """

    window: int = hyper(128, "[4, inf)")
    sigmas: Scalar = hyper(6, "(0, inf)")
    limit: Scalar | None = hyper(None, "(0, inf)")

    key = "skip_spikes"
    order = 35
    must_enclose = ("clip_norm",)
    judges_by_norm = True
    skip_count = "skipped_spikes"
    reset_on_adopt = ("recent_norms", "spikes_in_a_row")

    def init_shared(self) -> ParamState:
        """The norms are newest first, and 0 is an empty place."""
        return {
            "recent_norms": jnp.zeros(int(self.window), jnp.float32),
            "spikes_in_a_row": jnp.zeros(int(self.window) // 2 - 1, jnp.float32),
            "skipped_spikes": jnp.zeros((), jnp.int32),
        }

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        data, squares = with_squares(data)
        old = jax.lax.stop_gradient({name: data.shared[name] for name in self.init_shared()})
        size, unit = squares.total()
        norm = (size / unit).astype(old["recent_norms"].dtype)
        is_allowed = is_finite(norm)
        if self.limit is not None:
            is_allowed &= norm <= cast(self.limit, norm.dtype)

        is_spike, window = self._judged(norm, old["recent_norms"], old["spikes_in_a_row"])
        is_good = compute_once(is_allowed & ~is_spike)
        new = old | select(is_allowed & (norm > 0), window, {name: old[name] for name in window})
        new["skipped_spikes"] = increment(old["skipped_spikes"], (~is_good).astype(jnp.int32))
        return update_when(is_good, inner, data).with_shared(**select(data.gate, new, old))

    def _judged(self, norm: Array, recent: Array, spikes: Array) -> tuple[Array, ParamState]:
        """Whether the norm is a spike, and the window after it."""
        sigmas = jax.lax.stop_gradient(cast(self.sigmas, norm.dtype))
        filled, needed, kept = jnp.sum(recent > 0), (self.window + 1) // 2, self.window // 4
        # The spikes then take most of the window. A few older norms keep its spread wide.
        is_new_level = (spikes[-1] > 0) & (norm > recent[0])
        renewed = jnp.append(jnp.resize(spikes, (self.window - kept,)), recent[-kept:])
        recent, spikes = (
            jnp.where(is_new_level, renewed, recent),
            jnp.where(is_new_level, 0, spikes),
        )
        recent = jnp.where(is_new_level | (filled == needed), _tamed(recent, sigmas), recent)

        unit = jnp.max(recent)  # A square may overflow.
        mean, deviation = (f(recent / unit, where=recent > 0) for f in (jnp.mean, jnp.std))
        threshold = unit * (mean + jnp.maximum(sigmas * deviation, _LEAST_MARGIN * mean))
        is_spike = (filled >= needed) & (norm > threshold)
        return is_spike, {
            "recent_norms": jnp.append(jnp.where(is_spike, threshold, norm), recent[:-1]),
            "spikes_in_a_row": jnp.where(is_spike, jnp.append(norm, spikes[:-1]), 0),
        }


def _tamed(norms: Array, sigmas: Scalar) -> Array:
    """Norms that were never judged, with the outliers at a threshold that they cannot sway."""
    known = jnp.where(norms > 0, norms, jnp.nan)
    median = jnp.nanmedian(known)
    deviation = 1.4826 * jnp.nanmedian(jnp.abs(known - median))  # as of a normal distribution
    threshold = median + sigmas * deviation
    return jnp.where(norms > _OUTLIER * median, jnp.minimum(norms, threshold), norms)
