"""An nfopt optimizer where optax's is expected."""

from typing import Any

import jax.numpy as jnp

from nfopt.arrays.trees import Flat, PyTree, is_array
from nfopt.errors import NfoptError
from nfopt.optimizers.base import Optimizer
from nfopt.rules.optax_names import import_optax

_KEYWORDS = ("itr", "overrides", "grad_fn", "weight")


def to_optax(opt: Optimizer) -> Any:
    """An `optax.GradientTransformation`, for Flax's `TrainState` and `nnx.Optimizer`, or Equinox.

    Its state is the optimizer's states. Its `update` needs the params, and passes the keywords
    `itr`, `overrides`, `grad_fn` and `weight` on to `step`. Updates are differences of parameters,
    so they are dense, and adding them can differ from `step` by one rounding.

    Examples:
        >>> import jax.numpy as jnp, nfopt
        >>> params = {"w": jnp.ones(2)}
        >>> tx = nfopt.to_optax(nfopt.SGD(params, lr=0.5))
        >>> tx.update({"w": jnp.array([1.0, 2.0])}, tx.init(params), params)[0]["w"].tolist()
        [-0.5, -1.0]
    """
    if not isinstance(opt, Optimizer):
        raise NfoptError(f"to_optax takes an nfopt optimizer, got a {type(opt).__name__}.")

    def update(grads: PyTree, states: Any, params: PyTree = None, **extra: Any) -> Any:
        if params is None:
            raise NfoptError("This needs the params: call update(grads, state, params).")
        # Other keywords are for other links of a chain, as optax's convention has it.
        keywords = {name: value for name, value in extra.items() if name in _KEYWORDS}
        new, states = opt.step(params, grads, states, **keywords)
        old, after = Flat.of(params), Flat.of(new).leaves
        updates = {
            path: after[path] - leaf if path in opt._plan.trained else _nothing(leaf)
            for path, leaf in old.leaves.items()
        }
        return old.rebuild(updates), states

    return import_optax().GradientTransformationExtraArgs(lambda params: opt.init(params), update)


def _nothing(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if is_array(leaf) else None
