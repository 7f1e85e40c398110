"""What an update rule is, and what the engine may ask of one."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from nfopt.arrays.dtypes import root
from nfopt.arrays.layouts import Layout, Shape
from nfopt.arrays.shardings import Axes
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers, Scalar

Buffers = dict[str, Array]
Result = tuple[Array, Buffers]
GroupState = dict[str, Buffers]  # by path, and under RESERVED what belongs to no one parameter
Law = Mapping[str, float] | None  # factors by hyperparameter, or None if there is no law


class Growth(NamedTuple):
    """A layer's (inputs, outputs) where it was tuned, and here. A vector or table has one input."""

    small: tuple[int, int]
    large: tuple[int, int]
    role: str

    @property
    def inputs(self) -> float:
        """How many times as many it has."""
        return self.large[0] / self.small[0]

    @property
    def outputs(self) -> float:
        return self.large[1] / self.small[1]


class Rule(abc.ABC):  # noqa: B024
    """The maths for one array: a frozen dataclass whose fields are its hyperparameters.

    It defines `direction`, or `matrix_part`, or `update`. It sees schedules already evaluated, and
    arrays in float32 or wider. It knows nothing of trees, groups or devices. To refuse some flags
    together, raise `ValueError` in `__post_init__`; to refuse a shape, raise it in `init`. Both run
    when the optimizer is built.

    Attributes:
        elementwise: Whether each element steps alone, whatever the shape, so needs no layout.
        rowwise: Whether a row's update depends on that row alone.
        non_negative: The names of the buffers that never go below zero.
        full_precision: The buffers that a group's one `state_dtype` leaves alone.
        decay_name: The hyperparameter for its weight decay.
        couples_decay: Whether `direction` adds that decay to the gradient, as an L2 penalty.
        eval_offset: The buffer that `eval_params` adds to the parameter.
        has_branches: Whether `matrix_part` has a `cond`, both sides of which vmap would run.
        init_only: The hyperparameters that only `init` reads.
        needs: For a hyperparameter that does nothing while another is off, that other.
        layout_name: The hyperparameter that, if it is set, gives `default_layout` the last word.
        unfit_roles: The roles that it refuses, unless a group names them.
        optional_buffers: Those that `adopt` may drop, each with the one from which it may start.
        reads_path: Whether `init_at` reads the path, so that equal shapes cannot share its result.
    """

    elementwise: ClassVar[bool] = False
    rowwise: ClassVar[bool] = False
    non_negative: ClassVar[tuple[str, ...]] = ()
    full_precision: ClassVar[tuple[str, ...]] = ()
    decay_name: ClassVar[str] = "weight_decay"
    couples_decay: ClassVar[bool] = False
    eval_offset: ClassVar[str | None] = None
    has_branches: ClassVar[bool] = False
    init_only: ClassVar[tuple[str, ...]] = ()
    needs: ClassVar[Mapping[str, str]] = {}
    layout_name: ClassVar[str | None] = None
    unfit_roles: ClassVar[tuple[str, ...]] = ()
    optional_buffers: ClassVar[Mapping[str, str]] = {}
    reads_path: ClassVar[bool] = False

    def init(self, param: Array) -> Buffers:
        """The buffers before the first update."""
        return {}

    def direction(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        """The direction u, without the rate, and the new buffers. `t` is 1, 2, ..., as a float.

        nfopt then makes p <- p * (1 - lr * weight_decay) - lr * u. The rule needs a field `lr`;
        without a field `weight_decay`, there is no decay.
        """
        x, done = self.elementwise_part(grad, buffers)
        u, rest = self.matrix_part(x, {n: b for n, b in buffers.items() if n not in done}, t)
        for name in done.keys() & rest.keys():
            raise NfoptError(f"matrix_part returns {name!r}, as elementwise_part does. Drop one.")
        return u, done | rest

    def matrix_part(self, x: Array, buffers: Buffers, t: Array) -> Result:
        """The direction for one whole matrix, and the buffers that `elementwise_part` has left.

        A rule that defines this in place of `direction` sees every matrix as (inputs, outputs). On
        several devices, each works on its own share of the matrices.
        """
        return x, buffers

    def elementwise_part(self, grad: Array, buffers: Buffers) -> Result:
        """The input of `matrix_part`, and the new values of the buffers that it does not need."""
        return grad, {}

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        """The new parameter and buffers, for a rule that is not a step along a direction.

        If a rule defines it, nfopt calls it in place of `direction`, and applies no rate or decay.
        """
        u, new = self.direction(param, grad, buffers, t)
        return descend(param, u, self.lr, self.decay_share(buffers, t)), new  # type: ignore[attr-defined]

    def bound(self, buffers: Buffers) -> Buffers:
        """Buffers that a sketch has estimated, moved to values that the rule could have made.

        Each buffer is estimated apart. A rule that divides one by another must restore their
        relation here, or a row that inherits a numerator without its denominator blows up.
        """
        return buffers

    def has_direction(self) -> bool:
        """Whether, with these hyperparameters, nfopt calls `direction` and not `update`."""
        return type(self).update is Rule.update

    def decay_share(self: Any, buffers: Buffers, t: Array) -> Scalar | None:
        """The share of the parameter that decoupled decay takes in this update."""
        decay = None if self.couples_decay else getattr(self, self.decay_name, None)
        return None if decay is None else self.lr * decay

    def width_law(self, growth: Growth) -> Law:
        """For `tuned_on`: the factors with which a step moves a wider layer's outputs as far.

        Without one for `weight_decay`, that gets the inverse of the rate's.
        """
        return None

    def default_layout(self, shape: Shape) -> Layout | None:
        """How it reads an array that has no layout. With `None`, it sees that as it is stored."""
        return Layout.of_matrices(shape) if is_for_matrices(type(self)) else None

    def ignores_layout(self, layout: Layout, shape: Shape) -> bool:
        """Whether it is sure to step alike with this layout and without any."""
        return layout.is_as_stored(shape)

    def buffer_axes(self, shape: Shape) -> Mapping[str, Axes]:
        """For a buffer that is not laid out like its parameter, that one's axis for each axis."""
        return {}

    def unit_flags(self, param: Array, grad: Array) -> Mapping[str, Array]:
        """Booleans by name. `Stats` reports the share of each that is true."""
        return {}

    def init_at(self, path: str, param: Array, given: Hypers) -> Buffers:
        """`init`, for a rule that `reads_path`. `given` has its schedules unevaluated."""
        return self.init(param)


def is_for_matrices(rule: type[Rule]) -> bool:
    """Whether all its work on more than single elements is in `matrix_part`."""
    is_plain = rule.direction is Rule.direction and rule.update is Rule.update
    return is_plain and rule.matrix_part is not Rule.matrix_part


def descend(param: Array, u: Array, lr: Scalar, shrinkage: Scalar | None) -> Array:
    """The parameter after its decoupled decay and a step along `u`."""
    return (param if shrinkage is None else param * (1 - shrinkage)) - lr * u


class GroupRule(Rule):
    """Works out the moves of a whole group at once. Each then arrives in place of a gradient."""

    elementwise = True  # as its `update` is

    @classmethod
    def is_alike_for_all(cls, values: Hypers) -> bool:
        """Whether it is sure to take no notice of a parameter's path."""
        return False

    @abc.abstractmethod
    def init_all(self, params: Any, keys: Any, scheduled: Collection[str]) -> GroupState:
        """The first state. `keys` has each path's keys in the tree. The `scheduled` vary."""

    @abc.abstractmethod
    def update_all(
        self, params: Any, grads: Any, state: GroupState, keys: Any
    ) -> tuple[Mapping[str, Array], GroupState]:
        """What to add to each parameter, and the new state."""

    @abc.abstractmethod
    def find_averages(self, params: Any, state: GroupState, keys: Any) -> Mapping[str, Array]:
        """The weights to evaluate, by path, if it keeps an average. Otherwise, nothing."""

    def update(self, param: Array, grad: Array, buffers: Buffers, t: Array) -> Result:
        return param + grad, buffers


def adaptive_law(growth: Growth, has_l2: bool, **powers: int) -> dict[str, float]:
    """That of a rule whose step has the same size in every element, whatever the gradient's.

    A gradient's elements shrink as 1 / outputs. `powers` has the power of the gradient beside
    which each eps stands. An L2 penalty is divided by the gradient's size too.

    Yang et al., "Tensor Programs V", 2022. Everett et al., "Scaling Exponents Across
    Parameterizations and Optimizers", ICML 2024.
    """
    law = {name: growth.outputs**-power for name, power in powers.items()}
    decay = {"weight_decay": growth.inputs / growth.outputs} if has_l2 else {}
    return {"lr": 1 / growth.inputs, **law, **decay}


def decayed(grad: Array, param: Array, weight_decay: Scalar | None) -> Array:
    """The gradient with that of an L2 penalty added."""
    return grad if weight_decay is None else grad + weight_decay * param


def decayed_again(grad: Array, param: Array, weight_decay: Scalar | None) -> Array:
    """The same, for a second use. On a CPU, XLA stores a sum that feeds two outputs."""
    return -decayed(-grad, -param, weight_decay)


def bias_correction(beta: Scalar, t: Array) -> Array:
    """1 - beta^t. Written directly, it loses three of float32's seven digits at beta = 0.999."""
    return -jnp.expm1(t * jnp.log1p(beta - 1.0))


def corrected(average: Array, beta: Scalar, t: Array) -> Array:
    """`average / (1 - beta^t)`. XLA would merge a division with the next, and underflow."""
    return average * (1 / bias_correction(beta, t))


def trust_ratio(param: Array, length: Array, coefficient: Scalar = 1, eps: Scalar = 0) -> Array:
    """coefficient * |p| / (length + eps), or 1 if |p| or the length is 0."""
    size = root(jnp.sum(param * param))
    is_zero = (size == 0) | (length == 0)
    return jnp.where(is_zero, 1, coefficient * size / jnp.where(is_zero, 1, length + eps))


def largest(g: Array) -> float:
    """2^48 in float32. Sums of the squares of such values stay finite."""
    return 2.0 ** (3 * jnp.finfo(g.dtype).maxexp // 8)


def squared(g: Array) -> Array:
    """The square of `capped(g)`. An average of it would stay infinite once it had overflowed."""
    return jnp.minimum(g**2, largest(g) ** 2)


def capped(g: Array) -> Array:
    """Finite values are cut off at `largest`."""
    return jnp.where(jnp.isfinite(g), jnp.clip(g, -largest(g), largest(g)), g)
