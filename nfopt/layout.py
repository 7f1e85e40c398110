"""The states: their nesting, shapes and placement."""

import functools
import logging
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, Sharding

from nfopt import devices, engine, shardings
from nfopt.dtypes import widen
from nfopt.engine import Entry
from nfopt.errors import NfoptError, some
from nfopt.params import RESERVED, shape_message
from nfopt.plan import Plan
from nfopt.registry import WRAPPERS
from nfopt.storage.store import ERROR, EXACT
from nfopt.trees import Flat, PyTree, lookup, nest

States = dict[str, Any]

logger = logging.getLogger("nfopt")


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
        self.shared = jax.eval_shape(self._fresh_shared)
        self.tree = self.join(self.entries, self.shared)
        self._treedef: Any = jax.tree.structure(self.tree)
        self._shapes = [leaf.shape for leaf in jax.tree.leaves(self.tree)]

    def join(self, entries: Mapping[str, Entry], shared: Entry) -> States:
        keys = self.plan.model.keys
        return nest([*((keys[path], entries[path]) for path in entries), ((RESERVED,), shared)])

    def split(self, states: States) -> tuple[dict[str, Entry], Entry]:
        entries = {path: self._entry_in(states, path) for path in self.entries}
        return entries, dict(states[RESERVED])

    def _entry_in(self, states: Any, path: str) -> Entry:
        entry = lookup(states, self.plan.model.keys[path])
        if not isinstance(entry, Mapping):
            return {}
        return {name: value for name, value in entry.items() if name != RESERVED}

    def check(self, states: Any, lead: tuple[int, ...] = ()) -> None:
        """Raises unless `states` have this layout, under the leading axes `lead`."""
        leaves, treedef = jax.tree.flatten(states)
        shapes = [lead + shape for shape in self._shapes] if lead else self._shapes
        if self._treedef == treedef and [getattr(x, "shape", ()) for x in leaves] == shapes:
            return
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
        return self._treedef == jax.tree.structure(tree)

    def sketch_errors(self, states: States) -> dict[str, jax.Array]:
        errors = {}
        for group in self.plan.active:
            for path in group.paths if group.sketch and group.sketch.track_error else ():
                for name, value in self._entry_in(states, path).items():
                    if name.endswith(ERROR):
                        errors[f"sketch_error/{path}/{name.removesuffix(ERROR)}"] = value
        return devices.gather(errors) if device_axis(states) else errors

    def shardings(
        self, of_params: Mapping[str, Any], mesh: Mesh | None = None, shard_over: Hashable = None
    ) -> States:
        """A sharding, or `None`, for each array of the states."""
        common = shardings.widest(of_params.values())
        mesh = getattr(common, "mesh", None) if mesh is None else mesh
        if shard_over is not None:
            if mesh is None:
                raise NfoptError("shard_over needs a mesh. Pass mesh=, or params that are on one.")
            shardings.check_axis(mesh, shard_over)

        def place(entry: Entry, param: Any, sharding: Sharding | None) -> Entry:
            def place_buffer(buffer: jax.ShapeDtypeStruct) -> Sharding | None:
                own = shardings.follow(buffer.shape, param, sharding)
                if mesh is None:
                    return own
                own = shardings.on_mesh(own, mesh)
                return (
                    own
                    if shard_over is None
                    else shardings.also_over(shard_over, buffer.shape, own)
                )

            return jax.tree.map(place_buffer, entry)

        trained = self.plan.trained
        entries = {
            p: place(entry, trained[p], of_params.get(p)) for p, entry in self.entries.items()
        }
        return self.join(entries, place(self.shared, None, common))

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
                param = jnp.zeros_like(self.plan.trained[path]) if param is None else param
                return jax.tree.map(jnp.copy, self._fresh_entry(path, param))

            if not places:
                return jax.jit(make)
            return jax.jit(
                make,
                out_shardings=jax.tree.unflatten(jax.tree.structure(self.entries[path]), places),
            )

        entries = {}
        for path, model in self._models.items():
            make = maker(model, tuple(jax.tree.leaves(places[path])))
            entries[path] = make(None if params is None else params[path])
        return self.join(entries, jax.tree.map(shardings.put, self._fresh_shared(), shared_places))

    def _fresh_entry(self, path: str, param: jax.Array) -> Entry:
        entry = engine.init_entry(self.plan.group_of[path], path, param)
        if not self.plan.layers:
            return entry
        # Zeros, as in `states()`: wrappers take the weights that come into the first update.
        added = self._wrapper_buffers(path, jnp.zeros_like(param))
        for name in entry.keys() & added.keys():
            raise NfoptError(f"The rule of {path!r} has a buffer {name!r}, as a wrapper does.")
        return {**entry, **added}

    def _wrapper_buffers(self, path: str, param: jax.Array) -> Entry:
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

    def adopt(self, params: Mapping[str, Any], old: Mapping[str, Any]) -> States:
        """States of this layout, with all of `old` that still fits."""
        entries, carried = {}, {}
        wrapper_names = {name for wrapper in WRAPPERS.values() for name in wrapper.buffers}
        for path, shapes in self.entries.items():
            entry, added = self._entry_in(old, path), self._wrapper_buffers(path, params[path])
            own = {name: shape for name, shape in shapes.items() if name not in added}
            spare = {n for n in entry if n in wrapper_names or n.endswith((EXACT, ERROR))}
            old_own = {n: x for n, x in entry.items() if n in own or n not in spare}
            if _fits(old_own, own):
                usable = {n: entry[n] for n in added if n in entry and _fits(entry[n], added[n])}
                carried[path] = {**old_own, **usable}
                entry = jax.tree.map(_retyped, {**added, **carried[path]}, shapes)
            else:
                entry = {**self._fresh_entry(path, params[path]), **added}
            entries[path] = entry
        shared = {name: old[RESERVED].get(name, x) for name, x in self._fresh_shared().items()}
        states = jax.tree.map(
            shardings.put, self.join(entries, shared), self.shardings(placements(params))
        )

        kept, made = list(carried), [path for path in entries if path not in carried]
        made += [f"{path}/{n}" for path in kept for n in entries[path] if n not in carried[path]]
        left = Flat.of(self.join(carried, shared)).leaves
        dropped = [path for path in Flat.of(old).leaves if path not in left]
        for verb, paths in (("kept", kept), ("made", made), ("dropped", dropped)):
            logger.info("adopt %s %d: %s", verb, len(paths), some(paths, most=20))
        return states


def device_axis(states: Any) -> tuple[int, ...]:
    """The leading device axis that `states` carry, as a shape: `(n,)` or `()`."""
    return getattr(lookup(states, (RESERVED, "count")), "shape", ())[:1]


def _fits(entry: PyTree, shapes: PyTree) -> bool:
    return jax.tree.map(jnp.shape, entry) == jax.tree.map(jnp.shape, shapes)


def placements(params: Mapping[str, Any]) -> dict[str, Sharding | None]:
    return {path: devices.placement(param) for path, param in params.items()}


def _retyped(array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.asarray(array, like.dtype)
