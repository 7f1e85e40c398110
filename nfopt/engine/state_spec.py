"""The states: their nesting, shapes and placement."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from nfopt.arrays import devices, offload, shardings
from nfopt.arrays.dtypes import widen, widest
from nfopt.arrays.shardings import Axes
from nfopt.arrays.trees import RESERVED, Flat, Keys, lookup, map_floats, nest
from nfopt.backend.placement import alike
from nfopt.engine import group_rules, packing, placement
from nfopt.engine.leaf_state import LeafState
from nfopt.engine.packing import PACKS, Pack, States
from nfopt.errors import NfoptError, some
from nfopt.plan.params import shape_message
from nfopt.plan.parts import Group, Plan, in_group
from nfopt.rules.base import GroupState, traits
from nfopt.storage.store import ERROR
from nfopt.wrappers.data import ParamState
from nfopt.wrappers.stats_table import STATS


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


class StateSpec:
    """What the states of one plan look like, worked out from shapes alone."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._twins: dict[str, str] = {}  # by path, the first path whose state is made alike
        self.param_states: dict[str, ParamState] = {}
        seen: dict[Any, str] = {}
        for path, shape in plan.trained.items():
            group = plan.group_of[path]
            is_apart = traits(group.rule).reads_path
            key = path if is_apart else (group, shape, group.layout_in_use(path))
            twin = self._twins[path] = seen.setdefault(key, path)
            self.param_states[path] = self.param_states.get(twin) or jax.eval_shape(
                functools.partial(self._fresh_state, path), shape
            )
        self._leaf_states = dict(self.param_states)  # without what group rules add
        self.shared = jax.eval_shape(self._fresh_shared)
        for group in filter(lambda group: group.has_group_rule, self.plan.active):
            shapes = {path: plan.trained[path] for path in group.paths}
            state = jax.eval_shape(functools.partial(self._fresh_group_state, group), shapes)
            _merge(group, state, self.param_states, self.shared)
        for group in plan.active:
            with in_group(group):
                group.precision.check_applied([self.param_states[path] for path in group.paths])
        self.tree = self.join(self.param_states, self.shared)
        self._shapes = _Shapes.of(self.tree)

    def for_same_buffers(self, plan: Plan) -> "StateSpec":
        """This spec, for a plan that differs only in numbers."""
        twin = copy.copy(self)
        twin.plan = plan
        return twin

    @functools.cached_property
    def axes(self) -> dict[str, dict[str, Any]]:
        """By path, which of the parameter's axes each array of its state has."""
        return {
            path: LeafState(self.plan.group_of[path], path, param).axes(self.param_states[path])
            for path, param in self.plan.trained.items()
        }

    @functools.cached_property
    def members(self) -> list[tuple[Keys, ...]]:
        """The keys of each pack's parameters."""
        return [tuple(self.plan.model.keys[p] for p in paths) for paths in self.plan.packs.values()]

    @functools.cached_property
    def _packed_shapes(self) -> "_Shapes":
        return _Shapes.of(packing.pack(self.tree, self.members))

    def join(self, param_states: Mapping[str, Any], shared: Any, packed: bool = False) -> States:
        """States from their parts. If they are `packed`, a pack's is under its first path."""
        keys, packs = self.plan.model.keys, self.plan.packs if packed else {}
        if packs:
            stacked = (param_states[path] for path in packs)
            shared = shared | {PACKS: list(map(Pack, stacked, self.members))}
        loose = ((keys[path], x) for path, x in param_states.items() if path not in packs)
        return nest([*loose, ((RESERVED,), shared)])

    def split(self, states: States) -> tuple[dict[str, ParamState], ParamState]:
        """The parts that `join` takes: the states by path, and the whole-tree values."""
        loose = {path: x for path in self.param_states if (x := self.state_in(states, path))}
        packed = zip(self.plan.packs, packing.packs_in(states), strict=False)
        return loose | {path: x.entry for path, x in packed}, packing.whole_tree_values(states)

    def state_in(self, states: Any, path: str) -> ParamState:
        state = lookup(states, self.plan.model.keys[path])
        if not isinstance(state, Mapping):
            return {}
        return {name: value for name, value in state.items() if name != RESERVED}

    def check(self, states: Any, lead: tuple[int, ...] = ()) -> None:
        """Raises unless `states` fit this spec, under the leading axes `lead`."""
        if (self._packed_shapes if packing.packs_in(states) else self._shapes).fits(states, lead):
            return
        if packing.packs_in(states):
            self.check(packing.unpack(states), lead)
            raise NfoptError(
                "These states were packed by an optimizer with other groups. Pass them through "
                "this one's pack."
            )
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
        for group in self.plan.active:
            for path in group.paths if group.sketch and group.sketch.track_error else ():
                for name, value in self.state_in(states, path).items():
                    if name.endswith(ERROR):
                        errors[f"sketch_error/{path}/{name.removesuffix(ERROR)}"] = value
        return devices.gather(errors) if device_axis(states) else errors

    def shardings(self, of_params: Any, mesh: Mesh | None = None, shard_over: Any = None) -> States:
        """A sharding, or `None`, for each array of the states."""
        placer = placement.Placer(self.plan, of_params, mesh, shard_over)
        param_states = {
            path: jax.tree.map(functools.partial(placer.of_buffer, path), state, self.axes[path])
            for path, state in self.param_states.items()
        }
        shared = {
            name: jax.tree.map(functools.partial(placer.of_shared, group_rules.is_own(name)), value)
            for name, value in self.shared.items()
        }
        return self.join(param_states, shared)

    def fresh(self, params: Mapping[str, Any] | None = None, placed: Any = None) -> States:
        """New states with the shardings `placed`. By default, they follow their parameters."""
        follows = placed is None
        if follows:
            of_params = (
                self.plan.model.shardings if params is None else placement.placements(params)
            )
            placed = self.shardings(of_params)
        places, shared_places = self.split(placed)

        @functools.cache
        def maker(path: str, places: tuple[Any, ...]) -> Any:
            """Makes each buffer in place, so that a sharded one is never whole on one device."""

            def make(param: jax.Array | None) -> ParamState:
                return jax.tree.map(jnp.copy, self._fresh_state(path, self._stand_in(path, param)))

            treedef = jax.tree.structure(self._leaf_states[path])
            return _jit(make, jax.tree.unflatten(treedef, places) if places else None)

        # Zeros stand in for params on Explicit axes, which rules know nothing of. Whatever starts
        # from the values is made again at the first update.
        given = dict.fromkeys(self.param_states)
        given.update({p: x for p, x in (params or {}).items() if not shardings.is_explicit(x)})
        param_states = {}
        for path, twin in self._twins.items():
            own_places = {name: places[path][name] for name in self._leaf_states[path]}
            param_states[path] = maker(twin, tuple(jax.tree.leaves(own_places)))(given[path])
        shared = self._fresh_shared()
        shared = jax.tree.map(shardings.put, shared, {name: shared_places[name] for name in shared})
        for group in filter(lambda group: group.has_group_rule, self.plan.active):
            wanted = {RESERVED: shared_places[group_rules.shared_key(group)]}
            for path in group.paths:
                own = param_states[path]
                wanted[path] = {name: x for name, x in places[path].items() if name not in own}
            make = _jit(functools.partial(self._fresh_group_state, group), wanted)
            _merge(group, make({path: given[path] for path in group.paths}), param_states, shared)
        for path, param in (params or {}).items() if follows else ():
            if isinstance(param, jax.core.Tracer):  # whose sharding only XLA may know
                tie = functools.partial(_tied, param)
                param_states[path] = jax.tree.map(tie, param_states[path], self.axes[path])
        return self.join(param_states, shared)

    def _stand_in(self, path: str, param: jax.Array | None) -> jax.Array:
        """The parameter as the plan knows it; zeros if there is none."""
        shape = self.plan.trained[path]
        return jnp.zeros_like(shape) if param is None else jnp.asarray(param, shape.dtype)

    def _fresh_group_state(self, group: Group, params: Mapping[str, Any]) -> GroupState:
        params = {path: self._stand_in(path, params[path]) for path in group.paths}
        state = group_rules.init(self.plan, group, group.values(0, {}), params)
        return jax.tree.map(jnp.copy, state)

    def _fresh_state(self, path: str, param: jax.Array) -> ParamState:
        state = LeafState(self.plan.group_of[path], path, param).fresh()
        # Zeros, as in `states()`: wrappers take the weights that come into the first update.
        added = self.wrapper_buffers(path, jnp.zeros_like(param))
        for name in state.keys() & added.keys():
            raise NfoptError(f"The rule of {path!r} has a buffer {name!r}, as a wrapper does.")
        return {**state, **added}

    def wrapper_buffers(self, path: str, param: jax.Array) -> ParamState:
        group, buffers = self.plan.group_of[path].name, {}
        for wrapper in self.plan.wrappers:
            buffers.update(wrapper.cls(**wrapper.values(group)).init(widen(param)))
        return buffers

    def _fresh_shared(self) -> ParamState:
        shared: ParamState = {"count": jnp.zeros((), jnp.int32)}
        for wrapper in self.plan.wrappers:
            for group in (None, *wrapper.groups):
                shared.update(wrapper.cls(**wrapper.values(group)).init_shared())
        shared |= {STATS: table.fresh()} if (table := self.plan.stats_table) else {}
        dtype = widest(self.plan.trained.values())
        return map_floats(lambda x: x.astype(dtype), shared)

    def with_own_stats(self, states: Any) -> Any:
        """`states`, with fresh statistics if they lack this plan's, and without any others."""
        shared = lookup(states, (RESERVED,))
        if not isinstance(shared, Mapping) or "count" not in shared:
            return states
        lead = device_axis(states)
        shapes = {name: lead + x.shape for name, x in self.shared.get(STATS, {}).items()}
        if shapes == {name: jnp.shape(x) for name, x in shared.get(STATS, {}).items()}:
            return states
        if not shapes:
            return without_stats(states)
        fresh = {n: jnp.broadcast_to(x, shapes[n]) for n, x in self._fresh_shared()[STATS].items()}
        beside = functools.partial(packing.placed_beside, count=shared["count"])
        return {**states, RESERVED: {**shared, STATS: jax.tree.map(beside, fresh)}}


def device_axis(states: Any) -> tuple[int, ...]:
    """The leading device axis that `states` carry, as a shape: `(n,)` or `()`."""
    return getattr(lookup(states, (RESERVED, "count")), "shape", ())[:1]


def without_stats(states: Any) -> Any:
    """The states as they are saved and adopted."""
    if lookup(states, (RESERVED, STATS)) is None:
        return states
    return {**states, RESERVED: {name: x for name, x in states[RESERVED].items() if name != STATS}}


def _jit(function: Any, places: Any) -> Any:
    if not jax.tree.leaves(places):
        return jax.jit(function)
    return jax.jit(
        lambda x: jax.tree.map(offload.typed_for, function(x), places), out_shardings=places
    )


def _tied(param: jax.Array, buffer: jax.Array, axes: Axes) -> jax.Array:
    """Under jit, a new buffer that has its parameter's axes, sharded as that is."""
    if axes != tuple(range(param.ndim)) or buffer.shape != param.shape:
        return buffer
    return shardings.typed_like(alike(buffer, param), param)


def _merge(group: Group, state: GroupState, param_states: Any, shared: ParamState) -> None:
    param_states.update({path: {**param_states[path], **state[path]} for path in group.paths})
    shared[group_rules.shared_key(group)] = state[RESERVED]
