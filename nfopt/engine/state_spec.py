"""The states: their nesting, shapes and shardings."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from nfopt.arrays.dtypes import widen, widest
from nfopt.arrays.trees import RESERVED, Flat, PyTree, lookup, map_floats, nest
from nfopt.engine import forms, group_rules
from nfopt.engine.packing import Packed, Packing, States, pack, unpack
from nfopt.engine.state_shardings import Placer
from nfopt.errors import NfoptError, some
from nfopt.jaxprs.trace import Trace
from nfopt.plan.group import Group, in_group
from nfopt.plan.params import shape_message
from nfopt.plan.plan import Plan
from nfopt.storage.sketch_store import ERROR
from nfopt.wrappers.data import OBSERVED, ParamState, StepData


class _Shapes(NamedTuple):
    """A tree of shapes, in a form that is quick to compare."""

    treedef: Any
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, tree: States) -> "_Shapes":
        leaves, treedef = jax.tree.flatten(tree)
        return cls(treedef, [x.shape for x in leaves])

    def fits(self, states: Any, lead: tuple[int, ...]) -> bool:
        try:
            found = [x.shape for x in self.treedef.flatten_up_to(states)]
        except (AttributeError, TypeError, ValueError):
            return False
        return found == ([lead + shape for shape in self.shapes] if lead else self.shapes)


class Start(NamedTuple):
    """How a parameter's state starts, without what a group rule adds. Twins share one.

    Attributes:
        path: That of the first twin.
        fills: For each array in turn, the number that all its elements are, if that is known.
    """

    path: str
    shapes: ParamState
    fills: list[np.ndarray | None]


class StateSpec:
    """What the states of one plan look like, worked out from shapes alone.

    Attributes:
        param_states, shared, tree: The shapes by path, of the whole-tree values, and of all.
        axes: By path, which of the parameter's axes each array of its state has.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.starts = plan, self._trace_starts(plan)
        self._averages: dict[str, bool] = {}
        self.param_states = {path: start.shapes for path, start in self.starts.items()}
        self.shared = jax.eval_shape(functools.partial(fresh_shared, plan))
        for group in filter(lambda group: group.has_group_rule, plan.active):
            init = functools.partial(group_rules.init, plan, group, group.values(0, {}))
            state = jax.eval_shape(init, {path: plan.trained[path] for path in group.paths})
            group_rules.merge(group, state, self.param_states, self.shared)
            if group.modifiers.project is not None and self.has_average(group):
                with in_group(group):
                    group.modifiers.refuse_projection(group.cls.__name__)
            if (scaled := plan.scales.keys() & set(group.paths)) and self.has_average(group):
                with in_group(group):
                    raise NfoptError(
                        f"lr_scales would scale the steps of {some(sorted(scaled))}, and not the "
                        f"average that {group.cls.__name__} keeps. Give them a group with their "
                        "own lr, or use ScheduleFreeAdamW."
                    )
        for group in plan.active:
            with in_group(group):
                group.precision.check_applied([self.param_states[path] for path in group.paths])
        self.axes = {
            path: plan.leaves[path].axes(plan.trained[path].shape, state)
            for path, state in self.param_states.items()
        }
        self.tree = self.join(self.param_states, self.shared)
        self._shapes = _Shapes.of(self.tree)

    @staticmethod
    def _trace_starts(plan: Plan) -> dict[str, Start]:
        twins: dict[object, Start] = {}
        for path, leaf in plan.leaves.items():
            if leaf.store not in twins:
                trace = Trace(functools.partial(fresh_state, plan, path), plan.trained[path])
                twins[leaf.store] = Start(path, trace.shapes, trace.fills())
        return {path: twins[leaf.store] for path, leaf in plan.leaves.items()}

    def has_average(self, group: Group) -> bool:
        """Whether the group's rule keeps other weights for evaluation."""
        if group.has_group_rule and group.name not in self._averages:
            params: dict[str, Any] = self.plan.trained
            data = StepData(params, self.param_states, self.shared)
            find = functools.partial(group_rules.find_averages, self.plan, group)
            self._averages[group.name] = bool(jax.eval_shape(find, data))
        return bool(self._averages.get(group.name, group.cls.eval_offset))

    def for_same_buffers(self, plan: Plan) -> "StateSpec":
        """This spec, for a plan that differs only in numbers."""
        twin = copy.copy(self)
        twin.plan = plan
        return twin

    @functools.cached_property
    def _packing(self) -> Packing:
        dtypes: dict[str, Any] = {}

        def vector_for(path: str, name: str, x: PyTree) -> PyTree:
            # A scalar parameter's buffers are not the numbers that every parameter has.
            is_number = name == "step" or (self.plan.trained[path].ndim and _is_number(x))
            fits = is_number and dtypes.setdefault(name, x.dtype) == x.dtype
            return name if fits else jax.tree.map(lambda _: "", x)

        names = self.join(
            {
                p: {n: vector_for(p, n, x) for n, x in own.items()}
                for p, own in self.param_states.items()
            },
            {},
        )
        del names[RESERVED]
        return Packing(jax.tree.structure(names), tuple(x or None for x in jax.tree.leaves(names)))

    @functools.cached_property
    def _packed_shapes(self) -> _Shapes:
        return _Shapes.of(self.pack(self.tree))

    def pack(self, states: States) -> States:
        """The states, or their shapes or shardings, packed. They may be so already."""
        return states if isinstance(states, Packed) else pack(states, self._packing)

    def join(self, param_states: Mapping[str, ParamState], shared: ParamState) -> States:
        """States from their parts."""
        keys = self.plan.tree.keys
        return nest([*((keys[path], x) for path, x in param_states.items()), ((RESERVED,), shared)])

    def split(self, states: States) -> tuple[dict[str, ParamState], ParamState]:
        """The parts that `join` takes: the states by path, and the whole-tree values."""
        found = {path: x for path in self.param_states if (x := self.state_in(states, path))}
        return found, dict(states[RESERVED])

    def state_in(self, states: Any, path: str) -> ParamState:
        state = lookup(states, self.plan.tree.keys[path])
        if not isinstance(state, Mapping):
            return {}
        return {name: value for name, value in state.items() if name != RESERVED}

    def with_observed(self, states: PyTree) -> PyTree:
        """The states, with the numbers of this plan's observer and of no other."""
        return forms.with_observed(states, self.shared.get(OBSERVED, {}))

    def accept(self, states: PyTree, lead: tuple[int, ...] = ()) -> States:
        """The states, `with_observed`. Raises unless they fit, under the leading axes `lead`."""
        states = self.with_observed(states)
        is_packed = isinstance(states, Packed)
        if (self._packed_shapes if is_packed else self._shapes).fits(states, lead):
            return states
        self._check(plain := unpack(states), lead)
        plain = self.join(*self.split(plain))  # They may be in other mappings than dicts.
        return self.pack(plain) if is_packed else plain

    def _check(self, states: PyTree, lead: tuple[int, ...]) -> None:
        if not isinstance(states, Mapping):
            raise NfoptError(
                f"The states must be the dict from opt.states(), got a {type(states).__name__}. "
                "Convert another library's with opt.adopt(params, states)."
            )
        got, expected = Flat.of(states).leaves, Flat.of(self.tree).leaves
        fix = "If the states come from another optimizer or model, convert them with adopt."
        arrays = [path for path, shape in expected.items() if shape is not None]
        if missing := [path for path in arrays if got.get(path) is None]:
            raise NfoptError(f"The state at {some(missing)} is missing. {fix}")
        if extra := [path for path in got if path not in expected]:
            raise NfoptError(f"Extra state at {some(extra)}. {fix}")
        for path, x in got.items():
            if x is not None and jnp.shape(x) != (shape := lead + expected[path].shape):
                raise NfoptError(shape_message(f"state at {path!r}", jnp.shape(x), shape))

    def has_structure(self, tree: Any) -> bool:
        return self._shapes.treedef == jax.tree.structure(tree)

    def sketch_errors(self, states: States) -> dict[str, jax.Array]:
        errors = {}
        for group in (x for x in self.plan.active if x.sketch and x.sketch.track_error):
            plain = unpack(states)
            for path in group.paths:
                for name, value in self.state_in(plain, path).items():
                    if name.endswith(ERROR):
                        errors[f"sketch_error/{path}/{name.removesuffix(ERROR)}"] = value
        return forms.first_replica(errors, states)

    def shardings(self, of_params: Any, mesh: Mesh | None = None, shard_over: Any = None) -> States:
        """A sharding, or `None`, for each array of the states."""
        placer = Placer(self.plan, of_params, mesh, shard_over)
        param_states = {
            path: jax.tree.map(functools.partial(placer.of_buffer, path), state, self.axes[path])
            for path, state in self.param_states.items()
        }
        shared = {
            name: jax.tree.map(functools.partial(placer.of_shared, group_rules.is_own(name)), value)
            for name, value in self.shared.items()
        }
        return self.join(param_states, shared)


def fresh_state(plan: Plan, path: str, param: jax.Array) -> ParamState:
    """A parameter's first state, without what a group rule adds."""
    with in_group(plan.group_of[path], path):
        state = plan.leaves[path].init(param)
    # Zeros, as in `states()`: wrappers take the weights that come into the first update.
    added = wrapper_buffers(plan, path, jnp.zeros_like(param) if plan.wrappers else param)
    for name in state.keys() & added.keys():
        raise NfoptError(f"The rule of {path!r} has a buffer {name!r}, as a wrapper does.")
    return {**state, **added}


def wrapper_buffers(plan: Plan, path: str, param: jax.Array) -> ParamState:
    buffers = {}
    for wrapper in plan.wrappers:
        own = wrapper.as_given(plan.group_of[path].name).init(widen(param))
        assert own.keys() <= set(wrapper.cls.buffers), f"{wrapper.cls.__name__}.buffers lacks some"
        buffers.update(own)
    return buffers


def fresh_shared(plan: Plan) -> ParamState:
    """The first whole-tree values, without those of group rules."""
    shared: ParamState = {"count": jnp.zeros((), jnp.int32)}
    for wrapper in plan.wrappers:
        levels = (wrapper.as_given(group).init_shared() for group in (None, *wrapper.groups))
        own = {name: value for level in levels for name, value in level.items()}
        assert not own.keys() & shared.keys(), f"{wrapper.cls.__name__} has another's shared name"
        shared.update(own)
    if plan.observer:
        shared[OBSERVED] = {n: jnp.zeros(x, jnp.float32) for n, x in plan.observer.shapes().items()}
    dtype = widest(plan.trained.values())
    return map_floats(lambda x: x.astype(dtype), shared)


def _is_number(x: PyTree) -> bool:
    return getattr(x, "shape", None) == () and jnp.issubdtype(x.dtype, jnp.number)
