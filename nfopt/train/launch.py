"""Compiling a train step for its `Placement`, and bringing it the batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from nfopt.arrays import devices, offload, shardings
from nfopt.arrays.trees import Flat, PyTree
from nfopt.engine.packing import without_scalars
from nfopt.engine.placement import find_specs
from nfopt.errors import NfoptError
from nfopt.optimizers.holder import engine_of
from nfopt.train import batches, meshes
from nfopt.train.body import PureStep
from nfopt.train.placing import has_device_axis
from nfopt.train.shared import Shared
from nfopt.train.state import TrainState


class Launcher:
    """Holds a step's compiled forms: one for each way in which its arguments lie."""

    def __init__(self, body: PureStep) -> None:
        self.body, self.placement = body, body.placement
        self._start()

    def _start(self) -> None:
        """Forgets what was compiled. JAX would find that again by the body, so this is a copy."""
        body, self._version = dataclasses.replace(self.body), engine_of(self.body.opt).version
        self._plain = jax.jit(body.run, donate_argnums=0)
        self._pmapped = functools.cache(functools.partial(_pmap, body))
        self._keeping = functools.cache(functools.partial(_jit_keeping_shardings, body))

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared, lower: bool = False
    ) -> Any:
        """The new state and the metrics or, if `lower`, the program that would make them."""
        engine = engine_of(self.body.opt)
        engine.note_trace()
        if engine.version != self._version:
            self._start()
        placement, compiled, changes = self.placement, self._plain, (overrides, engine.live)
        if placement.is_pmap:
            leaves, treedef = jax.tree.flatten(shared)
            axes = tuple(0 if has_device_axis(placement, x) else None for x in leaves)
            compiled, batch = self._pmapped(treedef, axes), batches.split(batch, placement.slices)
        elif placement.decides_shardings:
            state = jax.tree.map(offload.for_lowering, state) if lower else state
            leaves, treedef = jax.tree.flatten(state)
            compiled = self._keeping(treedef, tuple(getattr(x, "sharding", None) for x in leaves))
        call = compiled.lower if lower else compiled
        with meshes.explain_errors(placement):
            if not placement.is_on_mesh:
                return call(state, batch, changes, shared)
            batch = jax.tree.map(self._batch_shape if lower else self._spread_batch, batch)
            with jax.set_mesh(placement.devices):
                return call(state, batch, changes, shared)

    def _batch_shape(self, leaf: Any) -> jax.ShapeDtypeStruct:
        """That of `_spread_batch(leaf)`."""
        placement, (size, *rest) = self.placement, jnp.shape(leaf)
        if getattr(devices.sharding_of(leaf), "is_fully_addressable", True):
            size = size // placement.local_slices * placement.slices
        return shardings.shape_on(placement.by_slice, leaf, (size, *rest))

    def _spread_batch(self, leaf: Any) -> jax.Array:
        by_slice = self.placement.by_slice
        if self.placement.devices.is_multi_process and getattr(leaf, "is_fully_addressable", True):
            shape = self._batch_shape(leaf).shape
            return jax.make_array_from_process_local_data(by_slice, np.asarray(leaf), shape)
        return jax.device_put(leaf, by_slice)


def _pmap(body: PureStep, treedef: PyTreeDef, shared_axes: tuple[int | None, ...]) -> Any:
    replicas = list(body.placement.devices.devices.flat)
    return jax.pmap(
        body.run,
        body.placement.axis_name,
        in_axes=(0, 0, None, treedef.unflatten(shared_axes)),
        out_axes=(0, None),
        # Left out, the devices are those of every host.
        devices=None if replicas == jax.local_devices() else replicas,
        donate_argnums=0,
    )


def _jit_keeping_shardings(body: PureStep, treedef: PyTreeDef, leaves: tuple[Sharding, ...]) -> Any:
    """Told nothing, XLA may shard results otherwise, or put them in another memory."""
    places, mesh = treedef.unflatten(leaves), body.placement.mesh
    if mesh is None:
        return jax.jit(body.run, out_shardings=(places, None), donate_argnums=0)
    # The buffers of an `abstract` state with offload may have an abstract mesh.
    real = [x for x in leaves if not isinstance(getattr(x, "mesh", None), AbstractMesh)]
    if any(sharding is None or sharding.device_set != set(mesh.devices.flat) for sharding in real):
        raise NfoptError(
            "The state is not on the mesh. It must come from this step's init or place, or its "
            "last call."
        )
    spec, params = engine_of(body.opt).spec, Flat.of(places.params).leaves
    specs = find_specs(spec.plan, params, spec.split(without_scalars(places.opt_states))[0])
    body = dataclasses.replace(body, placement=dataclasses.replace(body.placement, specs=specs))
    if body.placement.fsdp:
        of_grads = {path: x.spec for path, x in params.items() if x is not None}
        body = dataclasses.replace(body, grad_specs=of_grads)
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.jit(body.run, out_shardings=(places, whole), donate_argnums=0)
