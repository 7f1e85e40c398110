"""What a trained parameter is: the meaning of its axes, its store, and how its state starts."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nfopt.arrays.dtypes import maths_dtype, widen
from nfopt.arrays.layouts import Layout
from nfopt.arrays.shardings import guess_axes
from nfopt.arrays.slices import Slices
from nfopt.arrays.trees import PyTree, is_array
from nfopt.errors import NfoptError, located
from nfopt.hypers import Hypers
from nfopt.jaxprs.mixing import mixing
from nfopt.jaxprs.trace import Trace
from nfopt.modifiers.hyperball import RADIUS, UNKNOWN
from nfopt.plan.group import Group, in_group
from nfopt.plan.layers import Layers, view_layers
from nfopt.rules.base import Buffers, Rule
from nfopt.storage.hashing import seed_of
from nfopt.storage.precision import COMPENSATION, SCALE, Format
from nfopt.storage.sketch_store import ERROR, EXACT, SketchStore, choose_kinds
from nfopt.storage.store import Store
from nfopt.wrappers.data import ParamState

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Leaf:
    """One trained parameter.

    Parameters that differ only in the last three fields are *twins*, and share the other fields.

    Attributes:
        layout: Its group's, or else the rule's reading of the shape. `None` is the array as stored.
        layers: How the rule sees the arrays, which is as they are if the layout changes nothing.
        init_buffers: From the weights to the rule's first buffers, on the stored axes.
        starts_from_weights: Whether those depend on the values of the weights.
        declared_axes: For the buffers whose axes the rule or the layout tells, the parameter's.
        factors: On its hyperparameters, from `tuned_on`.
        scale: The factor on the rate from `lr_scales`: `None`, a number, or one for each layer.
        seed: For stochastic rounding.
        slices: If it is given one slice of each array, which that is.
    """

    group: Group
    layout: Layout | None
    layers: Layers
    store: Store
    init_buffers: Callable[[Array], Buffers]
    starts_from_weights: bool
    declared_axes: Mapping[str, PyTree]
    factors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scale: Any = None
    seed: Any = None
    slices: Slices | None = None

    def on(self, slices: Slices | None) -> "Leaf":
        """The leaf for these slices of its arrays."""
        if slices is None:
            return self
        scale, stack = self.scale, self.layout.axes("s") if self.layout else ()
        if np.ndim(scale) and slices.param.axis in stack:
            scale = slices.param.along(stack.index(slices.param.axis)).take(jnp.asarray(scale))
        return dataclasses.replace(self, scale=scale, slices=slices)

    def takes_apart(self, axis: int | None) -> bool:
        """Whether its rule is known to treat the slices along that axis alike, and each alone."""
        is_stack = self.layout is not None and axis in self.layout.axes("s")
        return axis is None or is_stack or self.group.cls.elementwise

    def init(self, param: Array) -> ParamState:
        """Its state before the first update, without the wrappers' buffers."""
        weights = widen(param)
        buffers = self.init_buffers(weights)
        if COMPENSATION in self.store.formats:
            buffers[COMPENSATION] = jnp.zeros_like(weights)
        if self.group.modifiers.hyperball:
            stack = self.layout.lengths("s", param.shape) if self.layout else ()
            buffers[RADIUS] = jnp.full(stack, UNKNOWN, weights.dtype)
        return {"step": jnp.zeros((), jnp.int32), **self.store.init(buffers)}

    def axes(self, shape: tuple[int, ...], state: ParamState) -> dict[str, PyTree]:
        """For each array of the state of a parameter of that shape, which of its axes that has."""
        axes = jax.tree.map(lambda x: guess_axes(x.shape, shape), state) | dict(self.declared_axes)
        for name in filter(lambda name: name + SCALE in state, list(axes)):
            # An int8 buffer's scales have its axes, unless its blocks span several.
            ndim = state[name + SCALE].ndim
            own = axes[name] if ndim == state[name].ndim else (*axes[name], None)[:1]
            axes[name + SCALE] = (*own, None)[:ndim]
        return axes

    def unit_flags(self, hypers: Hypers, weights: Array, grad: Array) -> Mapping[str, Array]:
        """The rule's, for each layer. They have the stack's axes first."""
        function, layout = (
            self.group.make_rule(hypers, weights.dtype).unit_flags,
            self.layers.layout,
        )
        for _ in layout.axes("s") if layout else ():
            function = jax.vmap(function)
        arrays = weights, grad.astype(weights.dtype)
        return function(*(map(layout.to_layers, arrays) if layout else arrays))

    def rule_buffers(self, buffers: Buffers) -> Buffers:
        """Loaded buffers, without those of the modifiers."""
        others = (RADIUS,) if self.group.modifiers.hyperball else ()
        return {name: x for name, x in buffers.items() if name not in others}

    def spread(self, by_layer: Any) -> Any:
        """A number, or one for each layer, in a shape that broadcasts against the parameter."""
        return self.layout.spread(by_layer) if self.layout and np.ndim(by_layer) else by_layer


def jit_for_twins(function: Callable[..., T]) -> Callable[..., T]:
    """`function(leaf, static, *arrays)` under jit, so that it is traced once for twins."""
    twins: dict[int, Leaf] = {}

    @jax.jit(static_argnums=(0, 1))
    def traced(store: int, static: Hashable, own: dict[str, Any], *arrays: PyTree) -> T:
        return function(dataclasses.replace(twins[store], **own), static, *arrays)

    def call(leaf: Leaf, static: Hashable, *arrays: PyTree) -> T:
        twins[id(leaf.store)] = leaf  # By its id, as JAX's caches would keep the leaf itself alive.
        own = {"scale": leaf.scale, "seed": leaf.seed, "slices": leaf.slices}
        return traced(id(leaf.store), static, own, *arrays)

    return call


def resolve(
    group: Group,
    params: Mapping[str, jax.ShapeDtypeStruct],
    scales: Mapping[str, Any],
    factors: Mapping[str, Mapping[str, float]],
) -> dict[str, Leaf]:
    """The leaves of a trained group, by path."""
    twins: dict[Any, Leaf] = {}
    leaves = {}
    for path in group.paths:
        alike = params[path], group.layouts.get(path), group.readings[path].is_vector
        own = factors.get(path, {})
        kind = path if group.cls.reads_path else (*alike, *own.items())
        if kind not in twins:
            with in_group(group, path):
                twins[kind] = dataclasses.replace(_resolve(group, path, params[path]), factors=own)
        leaves[path] = dataclasses.replace(twins[kind], scale=scales.get(path), seed=seed_of(path))
    return leaves


def _resolve(group: Group, path: str, param: jax.ShapeDtypeStruct) -> Leaf:
    weights = jax.ShapeDtypeStruct(param.shape, maths_dtype(param))
    rule = group.make_rule(group.values(0, {}), weights.dtype)
    layout = group.layouts.get(path) or rule.default_layout(param.shape)
    init_layer = functools.partial(_init_layer, group, path)
    layers, declared = view_layers(rule, layout, weights, init_layer)
    init_buffers = functools.partial(layers.init, init_layer)
    start = Trace(init_buffers, weights)
    starts_from_weights = any(jax.tree.leaves(start.dependent_results()))
    group.modifiers.check(rule, start.shapes)
    if group.has_matrix_rule and layout and layout.is_matrix:
        _check_parts(rule, weights.update(shape=layout.layer_shape(param.shape)), init_layer)
    declared = {name: axes for name, axes in declared.items() if name in start.shapes}
    if group.modifiers.hyperball:
        is_flat = not layout.is_matrix if layout else group.readings[path].is_vector
        _check_hyperball(param.shape, bool(is_flat), start.shapes)
        declared[RADIUS] = layout.axes("s") if layout else ()
    if group.sketch and starts_from_weights:
        with located("sketch", "sketch"):
            raise NfoptError("Buffers that start from the parameter's values cannot be sketched.")
    store = _store(group, param, start.shapes, init_buffers)
    return Leaf(group, layout, layers, store, init_buffers, starts_from_weights, declared)


def _init_layer(group: Group, path: str, layer: Array) -> Buffers:
    rule, name = group.make_rule(group.values(0, {}), layer.dtype), group.cls.__name__
    buffers = rule.init_at(path, layer, group.hypers)
    if not isinstance(buffers, Mapping):
        raise NfoptError(f"{name}.init must return a dict of buffers, got {buffers!r}.")
    derived = {f"{x}{end}" for x in (*buffers, COMPENSATION) for end in (SCALE, EXACT, ERROR)}
    for taken in buffers.keys() & {"step", COMPENSATION, *derived}:
        raise NfoptError(
            f"{name}.init returns a buffer named {taken!r}, which nfopt keeps for its own use. "
            "Rename it."
        )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), dict(buffers))


def _check_parts(rule: Rule, layer: jax.ShapeDtypeStruct, init: Callable[[Array], Buffers]) -> None:
    """Several devices run the first part of a rule for matrices on whole stacks, as they lie."""
    name, buffers = type(rule).__name__, jax.eval_shape(init, layer)
    if not all(map(is_array, buffers.values())):
        raise NfoptError(f"{name} has a matrix_part, so each of its buffers must be one array.")
    trace = Trace(rule.elementwise_part, layer, buffers)
    read = [x for key, x in buffers.items() if trace.used_arguments()[1][key]]
    if any(x.shape != layer.shape for x in read) or mixing(trace, [layer.shape]):
        raise NfoptError(
            f"{name}.elementwise_part must work element by element, on buffers of the weight's "
            "shape. Move the rest into matrix_part."
        )


def _check_hyperball(shape: tuple[int, ...], is_vector: bool, buffers: Buffers) -> None:
    if is_vector:
        raise NfoptError(
            f"hyperball is for matrices, and this has shape {shape}. Add a group "
            "before this one: {kind: vector, hyperball: false}."
        )
    if RADIUS in buffers:
        raise NfoptError(f"hyperball keeps a buffer {RADIUS!r}, as the rule does. Rename that.")


def _store(
    group: Group,
    param: jax.ShapeDtypeStruct,
    buffers: Buffers,
    init_buffers: Callable[[Array], Buffers],
) -> Store:
    rule, precision, dtype = group.cls, group.precision, maths_dtype(param)
    if precision.compensates(param):
        buffers = {**buffers, COMPENSATION: param.update(dtype=dtype)}
    formats = precision.formats(buffers, rule.non_negative, rule.full_precision)
    exact = {RADIUS: Format(RADIUS, signed=True)} if group.modifiers.hyperball else {}
    if group.sketch is None:
        return Store(formats | exact, precision.rounding)
    with located("sketch", "sketch"):
        if param.ndim == 0:
            raise NfoptError("A scalar has no rows. Sketch a group of tables only.")
        first_row = functools.partial(_first_row, init_buffers, param.update(dtype=dtype))
        kinds = choose_kinds(group.sketch, jax.eval_shape(first_row), rule.non_negative)
        formats = {name: form for name, form in formats.items() if name not in kinds}
        if not formats and "state_dtype" in precision.changes():
            raise NfoptError("A sketch is float32. Set state_dtype: float32 in this group.")
    return SketchStore(formats | exact, precision.rounding, group.sketch, kinds, first_row)


def _first_row(init_buffers: Callable[[Array], Buffers], table: jax.ShapeDtypeStruct) -> Buffers:
    return init_buffers(jnp.zeros((1, *table.shape[1:]), table.dtype))
