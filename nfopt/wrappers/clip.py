from dataclasses import dataclass

import jax.numpy as jnp

from nfopt.backend.scalars import settled
from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Call, Inner, Wrapper
from nfopt.wrappers.norms import global_norm, scaled
from nfopt.wrappers.run import Run


@dataclass(frozen=True)
class ClipGlobalNorm(Wrapper):
    """Scales the gradients down so that their joint norm is at most `max_norm`.

        g <- g * min(1, max_norm / |g|)

    The norm is over all trained parameters; the gradients of frozen ones do not count.

    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks",
    ICML 2013.

    Args:
        max_norm: The largest norm that passes unchanged.
    """

    max_norm: Scalar = hyper(within="(0, inf)")

    key = "clip_norm"
    changes_gradients = True

    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        size, unit = global_norm(run.grads)
        limit = cast(self.max_norm, size.dtype)
        is_over = size > limit * unit
        share = jnp.where(is_over, limit / jnp.where(is_over, size, 1), 1)
        # Two factors, as their product may be too small for a float.
        factors = settled((jnp.where(is_over, unit, 1), share))
        return inner(run.replace(grads={p: scaled(g, *factors) for p, g in run.grads.items()}))
