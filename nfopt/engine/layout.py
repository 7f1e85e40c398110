"""The states: their nesting, shapes and placement."""

import copy
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from nfopt.arrays import devices, shardings
from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import RESERVED, Flat, Keys, PyTree, lookup, nest
from nfopt.engine import joint, packing, single
from nfopt.engine.packing import PACKS, Pack, States, is_packed
from nfopt.errors import NfoptError, some
from nfopt.plan.params import shape_message
from nfopt.plan.parts import Group, Plan, in_group
from nfopt.rules.base import JointState
from nfopt.storage.store import ERROR
from nfopt.wrappers.run import Entry


class _Spec(NamedTuple):
    """A tree of shapes, in a form that is quick to compare."""

    tree: States
    treedef: Any
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, tree: States) -> "_Spec":
        leaves, treedef = jax.tree.flatten(tree)
        return cls(tree, treedef, [leaf.shape for leaf in leaves])

    def fits(self, states: Any, lead: tuple[int, ...]) -> bool:
        try:
            found = [leaf.shape for leaf in self.treedef.flatten_up_to(states)]
        except (AttributeError, TypeError, ValueError):
            return False
        return found == ([lead + shape for shape in self.shapes] if lead else self.shapes)


class Layout:
    """What the states of one plan look like, worked out from shapes alone."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._models: dict[str, str] = {}  # by path, the first path whose state is made alike
        self.entries: dict[str, Entry] = {}
        seen: dict[Any, str] = {}
        for path, shape in plan.trained.items():
            group = plan.group_of[path]
            key = path if group.rule and group.rule._reads_path else (group, shape)
            model = self._models[path] = seen.setdefault(key, path)
            self.entries[path] = self.entries.get(model) or jax.eval_shape(
                functools.partial(self._fresh_entry, path), shape
            )
        self._single = dict(self.entries)  # without what joint groups add
        self.shared = jax.eval_shape(self._fresh_shared)
        self._joint = [group for group in plan.active if joint.is_joint(group)]
        for group in self._joint:
            shapes = {path: plan.trained[path] for path in group.paths}
            state = jax.eval_shape(functools.partial(self._fresh_joint, group), shapes)
            _merge(group, state, self.entries, self.shared)
        for group in plan.active:
            with in_group(group):
                group.precision.check_applied([self.entries[path] for path in group.paths])
        self.tree = self.join(self.entries, self.shared)
        self._spec = _Spec.of(self.tree)

    def for_same_buffers(self, plan: Plan) -> "Layout":
        """This layout, for a plan that differs only in numbers."""
        twin = copy.copy(self)
        twin.plan, twin._joint = plan, [group for group in plan.active if joint.is_joint(group)]
        return twin

    @functools.cached_property
    def members(self) -> list[tuple[Keys, ...]]:
        """The keys of each stack's parameters."""
        return [
            tuple(self.plan.model.keys[p] for p in paths) for paths in self.plan.stacks.values()
        ]

    @functools.cached_property
    def _packed_spec(self) -> "_Spec":
        return _Spec.of(packing.pack(self.tree, self.members))

    def join(self, entries: Mapping[str, Entry], shared: Entry) -> States:
        """States from their parts. Entries that are stacks make packed states."""
        keys, stacks = self.plan.model.keys, self.plan.stacks
        if is_packed(self.plan, entries, shared):
            packs = list(map(Pack, (entries[path] for path in stacks), self.members))
            shared = {**shared, PACKS: packs}
            entries = {path: entry for path, entry in entries.items() if path not in stacks}
        return nest([*((keys[path], entries[path]) for path in entries), ((RESERVED,), shared)])

    def split(self, states: States) -> tuple[dict[str, Entry], Entry]:
        """The entries by path, where a stack's is under its first, and the whole-tree values."""
        entries = {path: entry for path in self.entries if (entry := self.entry_in(states, path))}
        entries.update(
            zip(self.plan.stacks, (x.entry for x in packing.packs_in(states)), strict=False)
        )
        return entries, packing.whole_tree_values(states)

    def entry_in(self, states: Any, path: str) -> Entry:
        entry = lookup(states, self.plan.model.keys[path])
        if not isinstance(entry, Mapping):
            return {}
        return {name: value for name, value in entry.items() if name != RESERVED}

    def check(self, states: Any, lead: tuple[int, ...] = ()) -> None:
        """Raises unless `states` have this layout, under the leading axes `lead`."""
        if (self._packed_spec if packing.packs_in(states) else self._spec).fits(states, lead):
            return
        if packing.packs_in(states):
            self.check(packing.unpack(states), lead)
            raise NfoptError(
                "These states were packed by an optimizer with other groups. Pass them through "
                "this one's pack."
            )
        if not isinstance(states, Mapping):
            raise NfoptError(
                f"The states must be the dict from opt.states(), got a {type(states).__name__}."
            )
        got, expected = Flat.of(states).leaves, Flat.of(self.tree).leaves
        fix = "If the states come from another optimizer or model, convert them with adopt."
        arrays = [path for path, shape in expected.items() if shape is not None]
        if missing := [path for path in arrays if got.get(path) is None]:
            raise NfoptError(f"The state at {some(missing)} is missing. {fix}")
        if extra := [path for path in got if path not in expected]:
            raise NfoptError(f"Extra state at {some(extra)}. {fix}")
        for path, leaf in got.items():
            if leaf is not None and jnp.shape(leaf) != (shape := lead + expected[path].shape):
                raise NfoptError(shape_message(f"state at {path!r}", jnp.shape(leaf), shape))

    def has_structure(self, tree: Any) -> bool:
        return self._spec.treedef == jax.tree.structure(tree)

    def sketch_errors(self, states: States) -> dict[str, jax.Array]:
        errors = {}
        for group in self.plan.active:
            for path in group.paths if group.sketch and group.sketch.track_error else ():
                for name, value in self.entry_in(states, path).items():
                    if name.endswith(ERROR):
                        errors[f"sketch_error/{path}/{name.removesuffix(ERROR)}"] = value
        return devices.gather(errors) if device_axis(states) else errors

    def shardings(
        self, of_params: Mapping[str, Any], mesh: Mesh | None = None, shard_over: Hashable = None
    ) -> States:
        """A sharding, or `None`, for each array of the states."""
        common = shardings.widest(of_params.values())
        is_given, mesh = mesh is not None, getattr(common, "mesh", None) if mesh is None else mesh
        if shard_over is not None:
            assert mesh is not None
            shardings.check_axis(mesh, shard_over)

        def place_entry(entry: Entry, param: Any, sharding: Sharding | None) -> Entry:
            def place_buffer(buffer: jax.ShapeDtypeStruct) -> Sharding | None:
                own = shardings.follow(buffer.shape, param, sharding)
                if mesh is None:
                    return own
                if is_given or not shardings.is_beside(own, mesh):
                    own = shardings.on_mesh(own, mesh)
                assert isinstance(own, NamedSharding)
                if shard_over is None or shard_over not in own.mesh.axis_names:
                    return own
                return shardings.also_over(shard_over, buffer.shape, own)

            return jax.tree.map(place_buffer, entry)

        trained = self.plan.trained
        entries = {
            p: place_entry(entry, trained[p], of_params.get(p)) for p, entry in self.entries.items()
        }
        return self.join(entries, place_entry(self.shared, None, common))

    def fresh(
        self, params: Mapping[str, Any] | None = None, layout: States | None = None
    ) -> States:
        """New states with the shardings `layout`. By default, they follow their parameters."""
        if layout is None:
            layout = self.shardings(
                self.plan.model.shardings if params is None else placements(params)
            )
        places, shared_places = self.split(layout)

        @functools.cache
        def maker(path: str, places: tuple[Any, ...]) -> Any:
            """Makes each buffer in place, so that a sharded one is never whole on one device."""

            def make(param: jax.Array | None) -> Entry:
                return jax.tree.map(jnp.copy, self._fresh_entry(path, self._stand_in(path, param)))

            treedef = jax.tree.structure(self._single[path])
            return _jit(make, jax.tree.unflatten(treedef, places) if places else None)

        # Zeros stand in for params on Explicit axes, which rules know nothing of. Whatever starts
        # from the values is made again at the first update.
        given = dict.fromkeys(self.entries)
        given.update({p: x for p, x in (params or {}).items() if not shardings.is_explicit(x)})
        entries = {}
        for path, model in self._models.items():
            own_places = {name: places[path][name] for name in self._single[path]}
            entries[path] = maker(model, tuple(jax.tree.leaves(own_places)))(given[path])
        shared = self._fresh_shared()
        shared = jax.tree.map(shardings.put, shared, {name: shared_places[name] for name in shared})
        for group in self._joint:
            wanted = {RESERVED: shared_places[joint.shared_key(group)]}
            for path in group.paths:
                wanted[path] = {n: x for n, x in places[path].items() if n not in entries[path]}
            make = _jit(functools.partial(self._fresh_joint, group), wanted)
            _merge(group, make({path: given[path] for path in group.paths}), entries, shared)
        return self.join(entries, shared)

    def _stand_in(self, path: str, param: jax.Array | None) -> jax.Array:
        """The parameter as the plan knows it; zeros if there is none."""
        shape = self.plan.trained[path]
        return jnp.zeros_like(shape) if param is None else jnp.asarray(param, shape.dtype)

    def _fresh_joint(self, group: Group, params: Mapping[str, Any]) -> JointState:
        params = {path: self._stand_in(path, params[path]) for path in group.paths}
        state = joint.init(self.plan, group, single.group_values(group, 0, {}), params)
        return jax.tree.map(jnp.copy, state)

    def _fresh_entry(self, path: str, param: jax.Array) -> Entry:
        entry = single.init(self.plan.group_of[path], path, param)
        if not self.plan.layers:
            return entry
        # Zeros, as in `states()`: wrappers take the weights that come into the first update.
        added = self.wrapper_buffers(path, jnp.zeros_like(param))
        for name in entry.keys() & added.keys():
            raise NfoptError(f"The rule of {path!r} has a buffer {name!r}, as a wrapper does.")
        return {**entry, **added}

    def wrapper_buffers(self, path: str, param: jax.Array) -> Entry:
        group, buffers = self.plan.group_of[path].name, {}
        for layer in self.plan.layers:
            buffers.update(layer.wrapper(**layer.values(group)).init(widen(param)))
        return buffers

    def _fresh_shared(self) -> Entry:
        shared = {"count": jnp.zeros((), jnp.int32)}
        for layer in self.plan.layers:
            for group in (None, *layer.groups):
                shared.update(layer.wrapper(**layer.values(group)).init_shared())
        return shared


def device_axis(states: Any) -> tuple[int, ...]:
    """The leading device axis that `states` carry, as a shape: `(n,)` or `()`."""
    return getattr(lookup(states, (RESERVED, "count")), "shape", ())[:1]


def _jit(function: Any, places: Any) -> Any:
    return jax.jit(function, out_shardings=places) if jax.tree.leaves(places) else jax.jit(function)


def _merge(group: Group, state: JointState, entries: dict[str, Entry], shared: Entry) -> None:
    entries.update({path: {**entries[path], **state[path]} for path in group.paths})
    shared[joint.shared_key(group)] = state[RESERVED]


def shardings_of(plan: Plan, params: PyTree, mesh: Mesh | None) -> Mapping[str, Any]:
    """By path, from a tree of arrays or shardings; without one, those that the plan has seen."""
    placed: Mapping[str, Any] = plan.model.shardings
    if params is not None:
        leaves = Flat.of(params).leaves
        if missing := [path for path in plan.trained if path not in leaves]:
            raise NfoptError(
                f"state_shardings takes a tree like the params; it lacks {some(missing)}."
            )
        if any(isinstance(leaf, PartitionSpec) for leaf in leaves.values()):
            raise NfoptError("Pass NamedSharding(mesh, spec) for each parameter, not a bare spec.")
        placed = placements(leaves)
    if mesh is None and not any(isinstance(x, NamedSharding) for x in placed.values()):
        raise NfoptError("The params are on no mesh. Pass mesh=, or params that are sharded.")
    return placed


def placements(params: Mapping[str, Any]) -> dict[str, Sharding | None]:
    return {path: devices.placement(param) for path, param in params.items()}
