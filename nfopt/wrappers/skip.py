import jax
import jax.numpy as jnp

from nfopt.arrays.counts import increment
from nfopt.backend.branches import both
from nfopt.wrappers.base import Inner, StepContext, Wrapper, register, update_when
from nfopt.wrappers.data import ParamState, StepData
from nfopt.wrappers.norms import with_squares


@register
class SkipNonFinite(Wrapper):
    """Skips every step whose gradients hold a NaN or an infinity.

    Such a step changes nothing but a counter, which `metrics` reports as `skipped_steps`. Unlike
    optax's `apply_if_finite`, it never gives up and applies a bad gradient: watch the counter.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.SkipNonFinite(nfopt.SGD(p := jnp.zeros(2), lr=1.0))
        >>> print(opt.step(p, jnp.array([3.0, jnp.nan]), opt.states())[0])
        [0. 0.]
    """

    key = "skip_nonfinite"
    order = 20
    skip_count = "skipped_steps"
    skips_non_finite = judges_by_norm = True

    def init_shared(self) -> ParamState:
        return {"skipped_steps": jnp.zeros((), jnp.int32)}

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        data, squares = with_squares(data)
        finite = squares.all_finite()
        skips = both(data.gate, ~finite).astype(jnp.int32)
        skipped = increment(data.shared["skipped_steps"], skips)
        return update_when(finite, inner, data).with_shared(skipped_steps=skipped)

    def on_skip_outside(self, shared: ParamState, is_non_finite: jax.Array) -> ParamState:
        return {
            "skipped_steps": increment(shared["skipped_steps"], is_non_finite.astype(jnp.int32))
        }
