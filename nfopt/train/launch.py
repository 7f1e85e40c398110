"""Running a train step on one device, or under pmap. `meshes` has the other ways."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from nfopt.arrays import devices, offload, shardings
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.engine import group_rules, packing
from nfopt.engine.placement import placements
from nfopt.engine.state_spec import States
from nfopt.errors import NfoptError
from nfopt.optimizers.holder import engine_of
from nfopt.train import batches
from nfopt.train.body import PureStep, TrainState
from nfopt.train.shared import Destination, Shared


def is_local(device: Any) -> bool:
    """Whether it is one of this process's devices, even one that can only be compiled for."""
    return isinstance(device, jax.Device) and device.process_index == jax.process_index()


def _is_with(leaf: Any, home: Any) -> bool:
    """Whether an array was placed on the devices of that sharding."""
    own = devices.placement(leaf)
    return own is not None and own.device_set == home.device_set


class OneDevice:
    """Plain jit. The base of the others.

    Attributes:
        lead: The device axis of the state, as a shape.
        parts: The number of slices that this process's batch is cut into.
        devices: The devices that take part, if there are several.
    """

    lead: tuple[int, ...] = ()

    def __init__(self, body: PureStep, offloads: bool) -> None:
        self.body, self.offloads, self.parts = body, offloads, 1
        self.devices: list[Any] = []
        self._compiled: Any = jax.jit(body.run, donate_argnums=0)

        # Told nothing, JAX may give a donated buffer of the host's to a result on the device.
        @functools.cache
        def keeping(treedef: Any, places: tuple[Any, ...]) -> Any:
            return jax.jit(
                body.run, out_shardings=(treedef.unflatten(places), None), donate_argnums=0
            )

        self._keeping = keeping

    def shapes_from(self, make: Callable[[Any], Any], rng: Any) -> Any:
        """The shapes of the `(params, model_state)` that `make(rng)` returns."""
        return jax.eval_shape(make, rng)

    def made_by(self, make: Callable[[Any], Any], rng: Any) -> Any:
        return jax.jit(make)(rng)

    def fresh_states(self, params: PyTree) -> States:
        places = self.places_of_states(params)
        return self.body.opt.init(params, **{} if places is None else {"shardings": places})

    def places_of_states(self, params: PyTree) -> States | None:
        """The shardings of the optimizer's states, unless they simply follow their parameters."""
        return self._state_shardings(params) if self.offloads else None

    def place(self, state: TrainState, fresh: Collection[str] = ()) -> TrainState:
        """A copy on the step's devices. The `fresh` fields are there already, and nobody else's."""
        if not self.offloads:
            return self.gather(state)
        return self._put(state, self._shardings(state), fresh)

    def _put(self, state: TrainState, places: TrainState, fresh: Collection[str]) -> TrainState:
        if packing.packs_in(state.opt_states):
            raise NfoptError(
                "A step on a mesh takes no packed states, nor does offload. Use opt.unpack."
            )
        fields = [name for name in state._fields if name not in fresh]
        copies = (
            jax.tree.map(shardings.put, getattr(state, x), getattr(places, x)) for x in fields
        )
        return state._replace(**dict(zip(fields, copies, strict=True)))

    def gather(self, state: TrainState) -> TrainState:
        return jax.tree.map(lambda x: jnp.copy(jnp.asarray(x)), state)

    def abstract(self, state: TrainState) -> TrainState:
        """What `place` would return, as shapes."""
        return jax.tree.map(shardings.shape_on, self._shardings(state), state)

    def _elsewhere(self, params: PyTree) -> Any:
        """The sharding of whatever has none of its own."""
        common = shardings.widest(placements(Flat.of(params).leaves).values())
        first = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return shardings.follow(common or first)

    def _shardings(self, state: TrainState) -> TrainState:
        rest = self._elsewhere(state.params)
        places = jax.tree.map(lambda x: devices.placement(x) or rest, state)
        return places._replace(opt_states=self._state_shardings(state.params))

    def _state_shardings(self, params: PyTree) -> States:
        spec, rest = engine_of(self.body.opt).spec, self._elsewhere(params)
        places = spec.shardings(placements(Flat.of(params).leaves))
        return self._offloaded(jax.tree.map(lambda _, own: own or rest, spec.tree, places))

    def _offloaded(self, places: States) -> States:
        """With `offload`, the buffers go to the host. Counts and the wrappers' own numbers stay."""

        def place(x: Any, own: Any) -> Any:
            return offload.on_host(own) if self.offloads and x.ndim else own

        moved = jax.tree.map(place, engine_of(self.body.opt).spec.tree, places)
        small = {name: x for name, x in places[RESERVED].items() if not group_rules.is_own(name)}
        return {**moved, RESERVED: moved[RESERVED] | small}

    def destination(self, state: TrainState) -> Destination:
        """Where the shared arrays of a call with that state must be."""
        home = shardings.follow(
            shardings.widest(map(devices.placement, jax.tree.leaves(state.params)))
        )
        return lambda x: None if home is None or _is_with(x, home) else home

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared, lower: bool = False
    ) -> Any:
        """The new state and the metrics or, if `lower`, the program that would make them."""
        compiled = self._compiled
        if self.offloads:
            state = jax.tree.map(offload.for_lowering, state) if lower else state
            leaves, treedef = jax.tree.flatten(state)
            compiled = self._keeping(treedef, tuple(x.sharding for x in leaves))
        return (compiled.lower if lower else compiled)(state, batch, overrides, shared)


class Pmap(OneDevice):
    def __init__(self, body: PureStep, replicas: list[Any]) -> None:
        body = dataclasses.replace(body, sharing={"replicas": body.axis_name})
        self.body, self.devices, self.offloads = body, replicas, False
        self.parts, self.lead = len(replicas), (len(replicas),)
        self._line = devices.line(replicas, body.axis_name)
        self._compiled = functools.cache(self._compile)

    def _compile(self, treedef: Any, shared_axes: tuple[int | None, ...]) -> Any:
        return jax.pmap(
            self.body.run,
            self.body.axis_name,
            in_axes=(0, 0, None, treedef.unflatten(shared_axes)),
            out_axes=(0, None),
            # Left out, the devices are those of every host.
            devices=None if self.devices == jax.local_devices() else self.devices,
            donate_argnums=0,
        )

    def place(self, state: TrainState, fresh: Collection[str] = ()) -> TrainState:
        return devices.broadcast(state, self.devices, axis_name=self.body.axis_name)

    def gather(self, state: TrainState) -> TrainState:
        return devices.gather(state)

    def abstract(self, state: TrainState) -> TrainState:
        by_device = NamedSharding(self._line, PartitionSpec(self.body.axis_name))
        return jax.tree.map(
            lambda x: shardings.shape_on(by_device, x, (*self.lead, *jnp.shape(x))), state
        )

    def destination(self, state: TrainState) -> Destination:
        whole = NamedSharding(self._line, PartitionSpec())
        return lambda x: None if self._has_axis(x) else whole

    def _has_axis(self, leaf: Any) -> bool:
        """Whether each device holds its own entry, as `broadcast` and pmap leave an array."""
        own: Any = devices.placement(leaf)
        is_along = shardings.is_beside(own, self._line) and own.spec[:1] == own.mesh.axis_names
        return is_along and leaf.shape[:1] == self.lead

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared, lower: bool = False
    ) -> Any:
        leaves, treedef = jax.tree.flatten(shared)
        compiled = self._compiled(treedef, tuple(0 if self._has_axis(x) else None for x in leaves))
        batch = batches.split(batch, self.parts)
        return (compiled.lower if lower else compiled)(state, batch, overrides, shared)
