import jax
import jax.numpy as jnp

from nfopt.arrays.counts import dither
from nfopt.arrays.dtypes import add_dithered
from nfopt.backend.branches import detach_unless, select
from nfopt.hypers import Scalar, cast, hyper
from nfopt.wrappers.base import Inner, StepContext, register
from nfopt.wrappers.data import ParamState, StepData
from nfopt.wrappers.trailing import Trailing


@register
class EMA(Trailing):
    """Keeps an exponential moving average of the weights, which `eval_params` returns.

        ema <- decay * ema + (1 - decay) * p

    The buffer `ema` starts from the weights that come into the first update. It is rounded now up
    and now down, so it follows also where each move is below float32's precision.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.EMA(nfopt.SGD(p := jnp.zeros(2), lr=1.0), decay=0.75)
        >>> print(opt.eval_params(*opt.step(p, jnp.array([3.0, -4.0]), opt.states())))
        [-0.75  1.  ]

    Args:
        decay: The share of the average that carries over.
        warmup: Caps `decay` at (1 + n) / (10 + n) after n updates, as TensorFlow and NFNets do.
    """

    decay: Scalar = hyper(within="[0, 1]")
    warmup: bool = False

    key = "ema"
    order = 50
    buffers = ("ema",)
    averages_model_state = True

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        paths, gate = list(data.grads), data.gate
        data = inner(self.with_first_copy(data, context))

        @jax.jit  # Traced once for each shape.
        def moved(ema: jax.Array, weights: jax.Array, count: jax.Array) -> ParamState:
            new = self.average(*detach_unless(gate, (ema, weights)), count - 1)
            return {"ema": select(gate, new, ema)}

        states = {path: data.param_states[path] for path in paths}
        weights = {p: context.read_weights(p, data.params[p], states[p]) for p in paths}
        new = {path: moved(x["ema"], weights[path], x["step"]) for path, x in states.items()}
        return data.with_buffers(new)

    def average(self, ema: jax.Array, value: jax.Array, updates_before: jax.Array) -> jax.Array:
        rate = cast(1 - self.decay, ema.dtype)
        if self.warmup:
            rate = jnp.maximum(rate, 9 / (10 + updates_before.astype(ema.dtype)))
        return add_dithered(ema, rate * (value.astype(ema.dtype) - ema), dither(updates_before))
