import jax.numpy as jnp

from nfopt.backend.scalars import compute_once
from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Inner, StepContext, Wrapper, register
from nfopt.wrappers.data import Clipping, StepData
from nfopt.wrappers.norms import global_norm, scaled, with_squares


@register
class ClipGlobalNorm(Wrapper):
    """Scales the gradients down so that their joint norm is at most `max_norm`.

        g <- g * min(1, max_norm / |g|)

    The norm is over all trained parameters; the gradients of frozen ones do not count.

    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks",
    ICML 2013.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.ClipGlobalNorm(nfopt.SGD(p := jnp.zeros(2), lr=1.0), max_norm=2.5)
        >>> print(opt.step(p, jnp.array([3.0, -4.0]), opt.states())[0])
        [-1.5  2. ]

    Args:
        max_norm: The largest norm that passes unchanged.
    """

    max_norm: Scalar = hyper(within="(0, inf)")

    key = "clip_norm"
    order = 40
    clips = judges_by_norm = True

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        data, squares = with_squares(data)
        size, unit = global_norm(data.grads, squares)
        limit = cast(self.max_norm, size.dtype)
        is_over = size > limit * unit
        share = jnp.where(is_over, limit / jnp.where(is_over, size, 1), 1)
        # Two factors, as their product may be too small for a float.
        factors = compute_once((jnp.where(is_over, unit, 1), share))
        grads = {path: scaled(grad, *factors) for path, grad in data.grads.items()}
        return inner(data.replace(grads=grads, clipping=Clipping(squares, factors)))
