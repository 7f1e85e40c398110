"""The parts of a train state that `step.adopt` carries over, besides the optimizer's."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from nfopt.arrays import devices
from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import Flat, PyTree, is_array, map_floats
from nfopt.train.body import TrainState


def without_axis(state: TrainState) -> TrainState:
    """Without pmap's device axis, which arrays that were put in later, as a new head, may lack."""
    lead, on_devices = jnp.shape(state.step), devices.is_pmaps(state.step)

    def one(leaf: jax.Array) -> jax.Array:
        fits = is_array(leaf) and leaf.shape[:1] == lead
        return devices.gather(leaf) if fits and (devices.is_pmaps(leaf) or not on_devices) else leaf

    return jax.tree.map(one, state) if lead else state


def averaged_model_state(state: TrainState, reset: Collection[str]) -> PyTree:
    """The moving average, where the model state still fits it. The rest start as they are."""
    start = Flat.of(map_floats(widen, state.model_state))
    kept = {
        path: x
        for path, x in Flat.of(state.ema_model_state).leaves.items()
        if x is not None and path not in reset and jnp.shape(x) == _shape(start.leaves.get(path))
    }
    return start.rebuild(kept)


def _shape(leaf: PyTree) -> tuple[int, ...] | None:
    return None if leaf is None else jnp.shape(leaf)
