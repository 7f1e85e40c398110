"""Running a train step on a mesh: with the loss on each slice of the batch, or with FSDP."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from nfopt.arrays import devices, shardings
from nfopt.arrays.trees import Flat, PyTree
from nfopt.engine.dealing import known_specs
from nfopt.engine.placement import fsdp_shardings
from nfopt.engine.state_spec import States
from nfopt.errors import NfoptError
from nfopt.optimizers.holder import engine_of
from nfopt.train.body import PureStep, TrainState
from nfopt.train.gradients import Outcome
from nfopt.train.launch import OneDevice, is_local
from nfopt.train.shared import Destination, Shared

# JAX's ways of refusing a spec for the types of its axes. The group is the spec.
_REFUSED_SPEC = (
    r"(?:Auto axes of the mesh\. Got spec=|or Manual\. Got PartitionSpec: |^pspec )(.*?)"
)
_REFUSED_SPEC += r" (?:and mesh|with axis name|contains a manual)"


class OnMesh(OneDevice):
    """Gradients for each slice of the data axes, as under pmap; then one update for the mesh."""

    def __init__(self, body: PureStep, mesh: Mesh, shard_states: bool, offloads: bool) -> None:
        self.body, self.mesh, self.devices = body, mesh, list(mesh.devices.flat)
        self.offloads, self.axes = offloads, shardings.axis_names(mesh, body.axis_name)
        # Not `mesh.local_mesh`, which needs this host's devices to be one block.
        order = [mesh.axis_names.index(name) for name in self.axes]
        slices = np.moveaxis(mesh.devices, order, range(len(order)))
        slices = slices.reshape(shardings.parts(mesh, self.axes), -1)
        self.parts, self._slices = sum(any(map(is_local, one)) for one in slices), len(slices)
        self._shard_over = self.axes if shard_states else None
        self._by_example = NamedSharding(mesh, PartitionSpec(self.axes))
        self._compiled = functools.cache(self._compile)

    def _param_shardings(self, params: PyTree) -> PyTree:
        return jax.tree.map(self._sharding_of, params)

    def _sharding_of(self, leaf: Any) -> NamedSharding:
        return shardings.on_mesh(devices.placement(leaf), self.mesh)

    def _state_shardings(self, params: PyTree) -> States:
        of_params = Flat.of(self._param_shardings(params)).leaves
        spec = engine_of(self.body.opt).spec
        return self._offloaded(spec.shardings(of_params, self.mesh, self._shard_over))

    def _shardings(self, state: TrainState) -> TrainState:
        return jax.tree.map(self._sharding_of, state)._replace(
            params=self._param_shardings(state.params),
            opt_states=self._state_shardings(state.params),
        )

    def _traced_on(self, make: Callable[[Any], Any], rng: Any) -> tuple[Mesh, Any]:
        """A mesh on which `make` works, and its shapes. On Auto axes, no array is ever whole."""

        def on(mesh: Mesh) -> tuple[Mesh, Any]:
            with jax.set_mesh(mesh):
                return mesh, jax.eval_shape(make, rng)

        meshes = dict.fromkeys([shardings.with_auto_axes(self.mesh), self.mesh])
        with _explained(_about_constraints):
            return _first_that_fits([functools.partial(on, mesh) for mesh in meshes])

    def shapes_from(self, make: Callable[[Any], Any], rng: Any) -> Any:
        return self._traced_on(make, rng)[1]

    def made_by(self, make: Callable[[Any], Any], rng: Any) -> Any:
        mesh, (params, model_state) = self._traced_on(make, rng)
        places = self._param_shardings(params), jax.tree.map(self._sharding_of, model_state)
        with jax.set_mesh(mesh):
            there = jax.tree.map(lambda own: own.update(mesh=mesh), places)
            made = jax.jit(make, out_shardings=there)(
                shardings.put(rng, NamedSharding(mesh, jax.P()))
            )
        return jax.device_put(made, places)

    def fresh_states(self, params: PyTree) -> States:
        return engine_of(self.body.opt).spec.fresh(placed=self._state_shardings(params))

    def places_of_states(self, params: PyTree) -> States | None:
        return self._state_shardings(params)

    def place(self, state: TrainState, fresh: Collection[str] = ()) -> TrainState:
        return self._put(state, self._shardings(state), fresh)

    def destination(self, state: TrainState) -> Destination:
        return self._sharding_of

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared, lower: bool = False
    ) -> Any:
        leaves, treedef = jax.tree.flatten(state)
        compiled = self._compiled(treedef, tuple(getattr(x, "sharding", None) for x in leaves))
        batch = jax.tree.map(self._batch_shape if lower else self._spread_batch, batch)
        with jax.set_mesh(self.mesh), _explained(self._advice):
            return (compiled.lower if lower else compiled)(state, batch, overrides, shared)

    def _advice(self, error: str) -> str | None:
        """What to do about an error of JAX's that comes from the way the loss is run."""
        if "should match the aval mesh" in error and "Manual" in error:
            return (
                "The loss sees one slice of the batch, so it cannot use a NamedSharding on the "
                "whole mesh. Give it a bare PartitionSpec. Pass fsdp=True to keep it as it is."
            )
        refused = re.search(_REFUSED_SPEC, error)
        if refused and any(repr(name) in refused[1] for name in self.axes):
            return (
                f"The loss sees one slice of the batch, so it cannot shard arrays over "
                f"{self.axes}, as its constraints or Flax's metadata ask. Pass fsdp=True to "
                "make_train_step."
            )
        return _about_constraints(error)

    def _batch_shape(self, leaf: Any) -> jax.ShapeDtypeStruct:
        """That of `_spread_batch(leaf)`."""
        size, *rest = jnp.shape(leaf)
        if getattr(devices.placement(leaf), "is_fully_addressable", True):
            size = size // self.parts * self._slices
        return shardings.shape_on(self._by_example, leaf, (size, *rest))

    def _spread_batch(self, leaf: Any) -> jax.Array:
        if self.mesh.is_multi_process and getattr(leaf, "is_fully_addressable", True):
            shape = self._batch_shape(leaf).shape
            return jax.make_array_from_process_local_data(self._by_example, np.asarray(leaf), shape)
        return jax.device_put(leaf, self._by_example)

    def _compile(self, treedef: Any, leaves: tuple[Any, ...]) -> Any:
        # The buffers of an `abstract` state with offload may have an abstract mesh.
        real = [x for x in leaves if not isinstance(getattr(x, "mesh", None), AbstractMesh)]
        if any(sharding is None or sharding.device_set != set(self.devices) for sharding in real):
            raise NfoptError(
                "The state is not on the mesh. It must come from this step's init or place, or "
                "its last call."
            )
        places = treedef.unflatten(leaves)
        body = self._body_for(places)
        return jax.jit(
            functools.partial(body.run, by_slice=self._gradients),
            out_shardings=(places, NamedSharding(self.mesh, PartitionSpec())),
            donate_argnums=0,
        )

    def _body_for(self, places: TrainState) -> PureStep:
        """The body, told how the state is sharded."""
        spec, params = engine_of(self.body.opt).spec, Flat.of(places.params).leaves
        specs = known_specs(spec.plan, params, spec.split(places.opt_states)[0])
        return dataclasses.replace(self.body, sharing={"specs": specs})

    def _gradients(self, average: Callable[..., Any], common: PyTree, batch: PyTree) -> Any:
        on_slices = jax.shard_map(
            average,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), PartitionSpec(self.axes)),
            out_specs=PartitionSpec(),
            axis_names=set(self.axes),
            check_vma=False,  # With the check, autodiff would sum the slices' gradients itself.
        )
        outcome, weight = on_slices(self._gathered(common), batch)
        return self._like_state(outcome, common[0]), weight

    def _gathered(self, tree: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(shardings.without, self.axes), tree)

    def _like_state(self, outcome: Outcome, state: TrainState) -> Outcome:
        """Statistics of sharded activations come out sharded, however the old ones were."""
        model_state = jax.tree.map(shardings.typed_like, outcome.model_state, state.model_state)
        return outcome._replace(model_state=model_state)


class FullySharded(OnMesh):
    """One program for the whole batch, in which XLA gathers each weight where it is used."""

    def _param_shardings(self, params: PyTree) -> PyTree:
        plan = engine_of(self.body.opt).plan
        return Flat.of(params).rebuild(fsdp_shardings(plan, params, self.mesh, self.axes))

    def _body_for(self, places: TrainState) -> PureStep:
        specs = {path: x.spec for path, x in Flat.of(places.params).leaves.items() if x is not None}
        body = super()._body_for(places)
        return dataclasses.replace(body, axis_name=None, spread_over=self.axes, specs=specs)

    def _advice(self, error: str) -> str | None:
        if "unbound axis name" not in error:
            return _about_constraints(error)
        return (
            "With fsdp, the loss sees the whole batch, so it has no axis for a collective. Remove "
            "it, such as BatchNorm's cross_replica_axis: means are over the whole batch already."
        )

    def _gradients(self, average: Callable[..., Any], common: PyTree, batch: PyTree) -> Any:
        """On Explicit axes, JAX refuses products of split weights unless the model says how.

        So a model that does not say runs on Auto axes. One that needs Explicit axes, and still
        does not say, gets its weights whole.
        """

        def on_auto_axes(common: PyTree, batch: PyTree) -> Any:
            params, plan = Flat.of(common[0].params).leaves, engine_of(self.body.opt).plan
            specs = {path: jax.typeof(params[path]).sharding.spec for path in plan.trained}
            whole: Any = PartitionSpec()
            types = Outcome(specs | dict.fromkeys(self.body.tables, whole), whole, whole), whole
            return jax.sharding.auto_axes(average, axes=explicit, out_sharding=types)(common, batch)

        def gathered(common: PyTree, batch: PyTree) -> Any:
            return average(self._gathered(common), batch)

        explicit = self.mesh.abstract_mesh.explicit_axes
        # Under jits of their own, so that one that fails leaves nothing in the program.
        forms = list(map(jax.jit, (average, on_auto_axes, gathered))) if explicit else [average]
        outcome, weight = _first_that_fits([functools.partial(x, common, batch) for x in forms])
        return self._like_state(outcome, common[0]), weight


def _first_that_fits(forms: list[Callable[[], Any]]) -> Any:
    """The result of the first whose shardings JAX accepts. If none is, the first one's error."""
    errors = []
    for form in forms:
        try:
            return form()
        except NfoptError:
            raise
        except Exception as error:  # JAX has several kinds for this.
            if not re.search("(?i)shard|mesh|PartitionSpec", f"{type(error).__name__} {error}"):
                raise
            errors.append(error)
    raise errors[0]


def _about_constraints(error: str) -> str | None:
    if re.search("can only refer to Auto axes|acts as an assert", error):
        return (
            "The model has a with_sharding_constraint, or Flax's metadata, on an Explicit axis of "
            "the mesh, which JAX refuses. Make the mesh with axis_types of AxisType.Auto, or use "
            "jax.sharding.reshard in the model."
        )
    return None


@contextmanager
def _explained(advice: Callable[[str], str | None]) -> Iterator[None]:
    try:
        yield
    except (ValueError, NameError, AssertionError) as error:
        if isinstance(error, NfoptError) or not (message := advice(str(error))):
            raise
        raise NfoptError(message) from error
