"""The state of a run."""

from typing import NamedTuple

import jax

from nfopt.arrays.trees import PyTree
from nfopt.engine.packing import States


class TrainState(NamedTuple):
    """All that changes in a run. Under pmap, every array has a leading device axis.

    Read its fields by name, as a later release may append some.

    Attributes:
        params, opt_states: As `opt.step` takes them. A train step keeps `opt_states` packed.
        model_state: `None` for a model without state.
        rng: Never changes: each step's keys come from it and `step`.
        step: The number of calls, whether or not they made an update.
        ema_model_state: With EMA, the moving average of `model_state`.
        loss_scale: With loss scaling, a dict: the next step's `scale`, and the count of
            `good_steps` towards its growth.
        window_model_state: With a wrapper that skips inside Accumulate, the model state at the
            start of the window, to go back to.
    """

    params: PyTree
    model_state: PyTree
    opt_states: States
    rng: jax.Array
    step: jax.Array
    ema_model_state: PyTree = None
    loss_scale: dict[str, jax.Array] | None = None
    window_model_state: PyTree = None
