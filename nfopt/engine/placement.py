"""Where a step runs."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nfopt.arrays import devices, shardings
from nfopt.plan.plan import Plan

# Pairs of (path, the name of a buffer or None for the parameter) and a spec.
Specs = tuple[tuple[tuple[str, str | None], PartitionSpec], ...]


@dataclass(frozen=True)
class Placement:
    """By default, a step runs wherever its arrays are.

    Attributes:
        mesh: The devices. Under pmap, they are in a line.
        axis_name: The axis of the mesh over which the batch is split, or a tuple of several.
        is_pmap: Whether every array of the state has a leading axis over the devices.
        zero: Whether the optimizer's buffers are split over that axis too (ZeRO-1).
        fsdp: Whether the params are, and the loss sees the whole batch.
        offloads: Whether the buffers are kept in the host's memory.
        specs: The known shardings of the arrays whose rule is for matrices.
    """

    mesh: Mesh | None = None
    axis_name: Hashable = None
    is_pmap: bool = False
    zero: bool = False
    fsdp: bool = False
    offloads: bool = False
    specs: Specs = ()

    @property
    def devices(self) -> Mesh:
        """The mesh of a step that has one."""
        assert self.mesh is not None
        return self.mesh

    @property
    def is_on_mesh(self) -> bool:
        """Whether one program runs on the whole mesh."""
        return self.mesh is not None and not self.is_pmap

    @property
    def decides_shardings(self) -> bool:
        """Whether the state goes elsewhere than its params are."""
        return self.is_on_mesh or self.offloads

    @property
    def pmap_axis(self) -> Hashable:
        """The axis along which devices have the same arrays, and so may share the work on them."""
        return self.axis_name if self.is_pmap else None

    @property
    def slice_axis(self) -> Hashable:
        """The axis along which the loss sees one slice of the batch on each device, if any."""
        return None if self.fsdp else self.axis_name

    @functools.cached_property
    def axes(self) -> tuple[Hashable, ...]:
        return () if self.mesh is None else shardings.axis_names(self.mesh, self.axis_name)

    @functools.cached_property
    def by_slice(self) -> NamedSharding:
        """That of an array whose first axis is split as the batch is."""
        return NamedSharding(self.devices, PartitionSpec(self.axes))

    @functools.cached_property
    def lead(self) -> tuple[int, ...]:
        """The device axis of the state, as a shape."""
        return (self.slices,) if self.is_pmap else ()

    @functools.cached_property
    def slices(self) -> int:
        """How many the whole batch is cut into."""
        return 1 if self.mesh is None else shardings.parts(self.mesh, self.axes)

    @functools.cached_property
    def local_slices(self) -> int:
        """How many of those this process has."""
        if self.mesh is None:
            return 1
        # Not `mesh.local_mesh`, which needs this host's devices to be one block.
        order = [self.mesh.axis_names.index(name) for name in self.axes]
        by_slice = np.moveaxis(self.mesh.devices, order, range(len(order))).reshape(self.slices, -1)
        return sum(any(map(devices.is_local, one)) for one in by_slice)


def find_specs(plan: Plan, params: Mapping[str, Any], states: Mapping[str, Any]) -> Specs:
    """For `Placement.specs`, from arrays or their shardings by path."""
    found, meshes = [], set()
    for path in (x for group in plan.active if group.has_matrix_rule for x in group.paths):
        for name, x in {None: params.get(path), **states.get(path, {})}.items():
            is_typed = isinstance(x, jax.core.Tracer) and shardings.is_explicit(x)
            sharding = jax.typeof(x).sharding if is_typed else devices.sharding_of(x)
            if isinstance(sharding, NamedSharding) and name != "step":
                found.append(((path, name), sharding.spec))
                meshes.add(sharding.mesh.shape_tuple)
    return tuple(found) if len(meshes) == 1 else ()
