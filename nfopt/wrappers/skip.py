from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nfopt.arrays.counts import incremented
from nfopt.backend.branches import both
from nfopt.wrappers.base import Call, Inner, Wrapper, update_when
from nfopt.wrappers.norms import all_finite
from nfopt.wrappers.run import Entry, Run


@dataclass(frozen=True)
class SkipNonFinite(Wrapper):
    """Skips every step whose gradients hold a NaN or an infinity.

    Such a step changes nothing but a counter, which `metrics` reports as `skipped_steps`. Unlike
    optax's `apply_if_finite`, it never gives up and applies a bad gradient: watch the counter.
    """

    key = "skip_nonfinite"

    def init_shared(self) -> Entry:
        return {"skipped_steps": jnp.zeros((), jnp.int32)}

    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        finite = all_finite(run.grads) & all_finite(run.nearby_grads)
        skipped = incremented(
            run.shared["skipped_steps"], both(run.gate, ~finite).astype(jnp.int32)
        )
        return update_when(finite, inner, run).with_shared(skipped_steps=skipped)

    def metrics(self, shared: Entry) -> dict[str, jax.Array]:
        return {"skipped_steps": shared["skipped_steps"]}
