"""Where each array of a train state goes, under a `Placement`."""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from nfopt.arrays import devices, offload, shardings
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.engine import group_rules, packing
from nfopt.engine.packing import States
from nfopt.engine.placement import Placement
from nfopt.engine.state_shardings import fsdp_shardings, shardings_by_path
from nfopt.engine.state_spec import StateSpec
from nfopt.train import meshes
from nfopt.train.shared import Destination
from nfopt.train.state import TrainState

Maker = Callable[[jax.Array], tuple[PyTree, PyTree]]  # from a key to the params and model state


def place(
    placement: Placement, spec: StateSpec, state: TrainState, fresh: Collection[str] = ()
) -> TrainState:
    """A packed copy on the step's devices. The `fresh` fields are there already, and unshared."""
    state = state._replace(opt_states=spec.pack(spec.accept(state.opt_states)))
    if placement.is_pmap:
        return devices.replicate(state, placement.devices)
    fields = {name: tree for name, tree in state._asdict().items() if name not in fresh}
    if not placement.decides_shardings:
        return state._replace(**_copy(fields))
    places = _shardings(placement, spec, state)._asdict()
    return state._replace(**jax.tree.map(shardings.put, fields, {n: places[n] for n in fields}))


def leave_mesh(placement: Placement, state: TrainState) -> TrainState:
    """For a step on one device, a state whose weights are not split over Explicit axes.

    JAX refuses to multiply those, unless the model says how, under `jax.set_mesh`.
    """
    arrays = [x for x in jax.tree.leaves(state.params) if isinstance(x, jax.Array)]
    is_split = any(shardings.is_explicit(x) and not x.is_fully_replicated for x in arrays)
    if placement.mesh is not None or not is_split or not jax.sharding.get_abstract_mesh().empty:
        return state
    first = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return jax.tree.map(lambda x: shardings.put(x, first), state)


def gather(placement: Placement, state: TrainState) -> TrainState:
    """An unpacked copy without a device axis."""
    state = devices.gather(state) if placement.is_pmap else _copy(state)
    return state._replace(opt_states=packing.unpack(state.opt_states))


def abstract(placement: Placement, spec: StateSpec, state: TrainState) -> TrainState:
    """What `place` would return, as shapes."""
    state = state._replace(opt_states=spec.pack(state.opt_states))
    if not placement.is_pmap:
        return jax.tree.map(shardings.shape_on, _shardings(placement, spec, state), state)
    by_device, lead = placement.by_slice, placement.lead
    return jax.tree.map(lambda x: shardings.shape_on(by_device, x, lead + jnp.shape(x)), state)


def make_variables(
    placement: Placement, spec: StateSpec, make: Maker, rng: jax.Array, as_shapes: bool
) -> tuple[PyTree, PyTree]:
    """What `make(rng)` returns, each array made in its place; or only the shapes."""
    if not placement.is_on_mesh:
        return jax.eval_shape(make, rng) if as_shapes else jax.jit(make)(rng)
    mesh, (params, model_state) = meshes.find_mesh_for(make, rng, placement.devices)
    if as_shapes:
        return params, model_state
    places = _of_params(placement, spec, params), _of_others(placement, params, model_state)
    with jax.set_mesh(mesh):
        there = jax.tree.map(lambda own: own.update(mesh=mesh), places)
        rng = shardings.put(rng, NamedSharding(mesh, PartitionSpec()))
        made = jax.jit(make, out_shardings=there)(rng)
    return jax.device_put(made, places)


def state_shardings(placement: Placement, spec: StateSpec, params: PyTree) -> States | None:
    """Those of the optimizer's plain states, unless they simply follow their parameters."""
    return _of_states(placement, spec, params) if placement.decides_shardings else None


def destination(placement: Placement, state: TrainState) -> Destination:
    """Where the shared arrays of a call with that state must be."""
    if placement.is_on_mesh:
        return lambda x: shardings.on_mesh(devices.sharding_of(x), placement.devices)
    if placement.is_pmap:
        whole = NamedSharding(placement.devices, PartitionSpec())
        return lambda x: None if has_device_axis(placement, x) else whole
    home = shardings.follow(
        shardings.widest(map(devices.sharding_of, jax.tree.leaves(state.params)))
    )

    def unless_there(array: jax.Array) -> Sharding | None:
        own = devices.sharding_of(array)
        return None if home is None or (own and own.device_set == home.device_set) else home

    return unless_there


def has_device_axis(placement: Placement, array: jax.Array) -> bool:
    """Whether each of pmap's devices holds its own entry, as after `broadcast` or pmap."""
    own = devices.sharding_of(array)
    if not (isinstance(own, NamedSharding) and shardings.is_beside(own, placement.devices)):
        return False
    return own.spec[:1] == own.mesh.axis_names and array.shape[:1] == placement.lead


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: shardings.put(x, None), tree)


def _shardings(placement: Placement, spec: StateSpec, state: TrainState) -> TrainState:
    """Those of a packed state without a device axis."""
    return _of_others(placement, state.params, state._replace(opt_states={}))._replace(
        params=_of_params(placement, spec, state.params),
        opt_states=spec.pack(_of_states(placement, spec, state.params)),
    )


def _of_others(placement: Placement, params: PyTree, tree: PyTree) -> PyTree:
    """An array keeps its own sharding if it can, and is else whole on the params' devices."""
    if placement.is_on_mesh:
        mesh = placement.devices
        return jax.tree.map(lambda x: shardings.on_mesh(devices.sharding_of(x), mesh), tree)
    common = shardings.widest(map(devices.sharding_of, jax.tree.leaves(params)))
    first = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return jax.tree.map(lambda x: devices.sharding_of(x) or shardings.follow(common or first), tree)


def _of_params(placement: Placement, spec: StateSpec, params: PyTree) -> PyTree:
    if not placement.fsdp:
        return _of_others(placement, params, params)
    by_path = fsdp_shardings(spec.plan, params, placement.devices, placement.axes)
    return Flat.of(params).rebuild(by_path)


def _of_states(placement: Placement, spec: StateSpec, params: PyTree) -> States:
    of_params = shardings_by_path(Flat.of(_of_params(placement, spec, params)).leaves)
    places = spec.shardings(of_params, placement.mesh, placement.axes if placement.zero else None)
    if not placement.offloads:
        return places
    # The buffers go to the host. Counts and the wrappers' own numbers stay.
    moved = jax.tree.map(lambda x, own: offload.on_host(own) if x.ndim else own, spec.tree, places)
    small = {name: x for name, x in places[RESERVED].items() if not group_rules.is_own(name)}
    return {**moved, RESERVED: moved[RESERVED] | small}
