from dataclasses import dataclass

import jax.numpy as jnp

from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Call, Inner, Wrapper
from nfopt.wrappers.norms import global_norm, scaled
from nfopt.wrappers.run import Run


@dataclass(frozen=True)
class ClipGlobalNorm(Wrapper):
    """Scales the gradients down so that their joint norm is at most `max_norm`.

        g <- g * min(1, max_norm / |g|)

    The norm is over all trained parameters; the gradients of frozen ones do not count. It is
    summed in float32, so a norm above 1e19 overflows, and the gradients then become zero.

    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks",
    ICML 2013.

    Args:
        max_norm: The largest norm that passes unchanged.
    """

    max_norm: Scalar = hyper(within="(0, inf)")

    key = "clip_norm"
    changes_gradients = True

    def update(self, run: Run, inner: Inner, call: Call) -> Run:
        norm = global_norm(run.grads)
        limit = cast(self.max_norm, norm.dtype)
        factor = jnp.where(norm > limit, limit / jnp.maximum(norm, limit), 1)
        return inner(run.replace(grads={path: scaled(g, factor) for path, g in run.grads.items()}))
