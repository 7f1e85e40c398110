"""An nfopt optimizer where optax's is expected."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import boxes
from nfopt.arrays.counts import dither
from nfopt.arrays.dtypes import next_towards, widen
from nfopt.arrays.trees import RESERVED, Flat, PyTree, is_array
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.rules.optax_names import import_optax
from nfopt.storage.precision import round_to_nearest

_KEYWORDS = ("itr", "overrides", "grad_fn", "weight")


def to_optax(opt: Optimizer, *, boxed: bool | None = None) -> Any:
    """An `optax.GradientTransformation`, for Flax's `TrainState` and `nnx.Optimizer`, or Equinox.

    Its state is the optimizer's states. Its `update` needs the params, and passes the keywords
    `itr`, `overrides`, `grad_fn` and `weight` on to `step`. Updates are differences of parameters,
    so they are dense, and adding them can differ from `step` by one rounding. What is not trained
    gets zeros, or `None` if nothing can be added to it, as for a PRNG key.

    Examples:
        >>> import jax.numpy as jnp, nfopt
        >>> params = {"w": jnp.ones(2)}
        >>> tx = nfopt.to_optax(nfopt.SGD(params, lr=0.5))
        >>> tx.update({"w": jnp.array([1.0, 2.0])}, tx.init(params), params)[0]["w"].tolist()
        [-0.5, -1.0]

    Args:
        opt: Any optimizer.
        boxed: Whether to put each buffer in a metadata box like its parameter's, so that Flax's
            `get_partition_spec` finds its sharding. By default, only for NNX's
            `optimizer_sharding`. Params in linen's boxes that ask for a sharding need a choice.
    """
    if not isinstance(opt, Optimizer):
        raise NfoptError(f"to_optax takes an nfopt optimizer, got a {type(opt).__name__}.")

    is_boxed = bool(engine_of(opt).plan.tree.state_specs) if boxed is None else boxed

    def init(params: PyTree) -> Any:
        if boxed is None and boxes.specs(params).keys() & boxes.unboxed_paths(params).keys():
            raise NfoptError(
                "The params have partitioning metadata, and the optimizer's state would have none, "
                "so nn.get_partition_spec would replicate it. Pass boxed=True to to_optax, or "
                "boxed=False if you shard it otherwise or not at all."
            )
        states = opt.init(params)
        return _boxed_like(params, engine_of(opt).spec, states) if is_boxed else states

    def update(grads: PyTree, states: Any, params: PyTree = None, **extra: Any) -> Any:
        if params is None:
            raise NfoptError("This needs the params: call update(grads, state, params).")
        # Other keywords are for other links of a chain, as optax's convention has it.
        keywords = {name: value for name, value in extra.items() if name in _KEYWORDS}
        states = engine_of(opt).spec.with_observed(states)
        bare = boxes.unboxed(states) if is_boxed else states
        share = dither(bare[RESERVED]["count"])
        new, bare = opt.step(params, grads, bare, **keywords)
        if is_boxed:  # Each box holds one array, so the leaves are in the same order.
            bare = jax.tree.unflatten(jax.tree.structure(states), jax.tree.leaves(bare))
        old, after = Flat.of(params), Flat.of(new).leaves
        given, trained = Flat.of(grads).leaves, engine_of(opt).plan.trained
        updates = {
            path: _move(leaf, after[path], share)
            if path in trained
            else _no_change(leaf, given.get(path))
            for path, leaf in old.leaves.items()
        }
        return old.rebuild(updates), bare

    return import_optax().GradientTransformationExtraArgs(init, update)


def _move(old: jax.Array, new: jax.Array, share: jax.Array) -> jax.Array:
    """An update that takes `old` to `new`.

    In 16 bits, most are one unit in the last place, and half of that would always round away. So
    they vary, by as much as still rounds to `new`.
    """
    move = new - old
    if move.dtype.itemsize != 2:
        return move
    near, side = jax.lax.stop_gradient((new, -move))
    unit = jnp.abs(next_towards(near, side) - near).astype(jnp.float32)
    varied = round_to_nearest(widen(move) + (share - 0.5) * unit, move.dtype)[0]
    arrives = round_to_nearest(widen(old) + widen(varied), move.dtype)[0] == new
    return jnp.where(arrives & (move != 0), varied, move)


def _boxed_like(params: PyTree, spec: StateSpec, states: States) -> States:
    param_states, shared = spec.split(states)
    for path, box in boxes.boxes(params).items():
        if path in param_states:
            shape = spec.plan.trained[path].shape
            rebox = functools.partial(boxes.holding, box, shape)
            param_states[path] = jax.tree.map(rebox, param_states[path], spec.axes[path])
    return spec.join(param_states, shared)


def _no_change(leaf: Any, grad: Any) -> Any:
    """Zero where there is one, as `optax.apply_updates` cannot add `None`."""
    if not is_array(leaf):
        # Without a gradient, a Python number is a setting of a module, and must stay what it is.
        return 0 if isinstance(leaf, int | float) and grad is not None else None
    if not any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.number, jnp.bool_)):
        return None
    # Adding JAX's zeros would narrow NumPy's 64-bit values.
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.Array) else np.zeros_like(leaf)
