"""What an update rule is."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nfopt.hypers import Scalar

Buffers = dict[str, jax.Array]
JointState = dict[str, Buffers]  # by path, and under RESERVED what belongs to no one parameter


class Rule(abc.ABC):
    """The maths for one array: a frozen dataclass whose fields are its hyperparameters.

    A rule sees schedules already evaluated, and arrays in float32 or wider. It knows nothing of
    trees, groups or devices. To refuse a combination of flags, raise `ValueError` in
    `__post_init__`; to refuse a shape, raise it in `init`. Both run when the optimizer is built.

    Attributes:
        non_negative: The names of the buffers that never go below zero.
        rowwise: Whether a row's update depends on that row alone.
        full_precision: The buffers that a group's one `state_dtype` leaves alone.
    """

    non_negative: ClassVar[tuple[str, ...]] = ()
    rowwise: ClassVar[bool] = False
    full_precision: ClassVar[tuple[str, ...]] = ()

    # True where `_init_at` reads the path, so that equal shapes cannot share its result.
    _reads_path: ClassVar[bool] = False
    _init_only: ClassVar[tuple[str, ...]] = ()  # the hyperparameters that `update` never reads
    _needs: ClassVar[Mapping[str, str]] = {}  # those that do nothing while another is off

    def init(self, param: jax.Array) -> Buffers:
        """The buffers before the first update."""
        return {}

    @abc.abstractmethod
    def update(
        self, param: jax.Array, grad: jax.Array, buffers: Buffers, t: jax.Array
    ) -> tuple[jax.Array, Buffers]:
        """The new parameter and buffers. `t` is 1, 2, ..., as a float."""

    def bound(self, buffers: Buffers) -> Buffers:
        """Buffers that a sketch has estimated, moved to values that the rule could have made.

        Each buffer is estimated apart. A rule that divides one by another must restore their
        relation here, or a row that inherits a numerator without its denominator blows up.
        """
        return buffers

    def _init_at(self, path: str, param: jax.Array, given: Mapping[str, Any]) -> Buffers:
        return self.init(param)


class JointRule(Rule):
    """Works out the moves of a whole group at once. Each then arrives in place of a gradient."""

    @abc.abstractmethod
    def init_all(
        self,
        params: Mapping[str, jax.Array],
        keys: Mapping[str, Any],
        scheduled: Collection[str] = (),
    ) -> JointState:
        """The state before the first update.

        `keys` has each path's keys in the tree, and `scheduled` the hyperparameters that change.
        """

    @abc.abstractmethod
    def update_all(
        self, params: Any, grads: Any, state: JointState, keys: Mapping[str, Any]
    ) -> tuple[Mapping[str, jax.Array], JointState]:
        """What to add to each parameter, and the new state."""

    def update(
        self, param: jax.Array, grad: jax.Array, buffers: Buffers, t: jax.Array
    ) -> tuple[jax.Array, Buffers]:
        return param + grad, buffers


def decayed(grad: jax.Array, param: jax.Array, weight_decay: Scalar | None) -> jax.Array:
    """The gradient with that of an L2 penalty added."""
    return grad if weight_decay is None else grad + weight_decay * param


def bias_correction(beta: Scalar, t: jax.Array) -> jax.Array:
    """1 - beta^t. Written directly, it loses three of float32's seven digits at beta = 0.999."""
    return -jnp.expm1(t * jnp.log1p(beta - 1.0))
