"""What `Stats` finds in one parameter's update."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nfopt.arrays.layouts import Shape
from nfopt.backend.measuring import Pair, squares_of_update
from nfopt.rules.base import decayed
from nfopt.wrappers.data import Numbers, ParamState, Updated

TOTAL = "/total"  # after a flag's name: the count of all the units that could have it


@dataclass(frozen=True)
class Measurer:
    """Sums over the axes `summed`, which leaves the shape `stack`.

    It finds the squares of the change (`moved`) and of the result (`size`), and counts the flags.
    """

    stack: Shape
    summed: tuple[int, ...]

    def __call__(
        self,
        done: Updated,
        update: Callable[[ParamState], Updated],
        state: ParamState,
        flags: Numbers,
    ) -> Numbers:
        moved, size = squares_of_update(
            _arrays(done), lambda state: _arrays(update(state)), state, done[2].t, self.summed
        )
        found = {"moved": moved, "size": size}
        for name, x in flags.items():
            units = tuple(range(len(self.stack), x.ndim))
            found[name] = jnp.sum(x, units, dtype=jnp.float32)
            found[name + TOTAL] = jnp.full_like(found[name], math.prod(x.shape[len(self.stack) :]))
        return found


def _arrays(done: Updated) -> Pair:
    """The change, before it was added to the weights, which rounds it; and the new parameter."""
    param, _, made = done
    change = decayed(made.step.rate * made.step.direction, made.weights, made.step.decay)
    return jax.lax.stop_gradient((made.rows.without_padding(change), param))
