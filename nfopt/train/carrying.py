"""The parts of a train state that `step.adopt` carries over, besides the optimizer's."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from nfopt.arrays import checksums, devices
from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import Flat, PyTree, is_array, map_floats
from nfopt.errors import NfoptError
from nfopt.plan.params import ParamTree
from nfopt.train.state import TrainState


def without_axis(state: TrainState, tree: ParamTree) -> TrainState:
    """Without pmap's device axis, which arrays that were put in later, as a new head, may lack."""
    if not (lead := jnp.shape(state.step)):
        return state
    params, on_devices = Flat.of(state.params), devices.is_pmaps(state.step)
    longer = {
        p: x
        for p, x in params.leaves.items()
        if p not in tree.shapes or jnp.ndim(x) > tree.shapes[p].ndim
    }

    def has_axis(leaf: jax.Array) -> bool:
        return (
            is_array(leaf) and leaf.shape[:1] == lead and (devices.is_pmaps(leaf) or not on_devices)
        )

    if not all(checksums.same_rows(x) for x in longer.values() if has_axis(x)):
        raise NfoptError(
            f"The state holds {lead[0]} runs that differ along a leading axis, and a step takes "
            "one. Pick it first, as with jax.tree.map(lambda x: x[0], state)."
        )
    rest = longer, state._replace(params=None)
    longer, state = jax.tree.map(lambda x: devices.gather(x) if has_axis(x) else x, rest)
    return state._replace(params=params.rebuild(longer))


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
