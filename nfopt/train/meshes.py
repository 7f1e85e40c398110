"""Running the loss on a mesh: on each slice of the batch, or with FSDP on all of it."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from nfopt.arrays import shardings
from nfopt.arrays.trees import PyTree
from nfopt.engine.placement import Placement
from nfopt.errors import UNBOUND_AXIS, NfoptError

Average = Callable[[PyTree, PyTree], PyTree]  # from what all slices share, and a batch
Seen = Callable[[PyTree], PyTree]

AS_THEY_ARE, ON_AUTO_AXES = "as they are", "on Auto axes"  # how a loss takes its weights

# JAX's ways of refusing a spec for the types of its axes. The group is the spec.
_REFUSED_SPEC = (
    r"(?:Auto axes of the mesh\. Got spec=|or Manual\. Got PartitionSpec: |^pspec )(.*?)"
)
_REFUSED_SPEC += r" (?:and mesh|with axis name|contains a manual)"


def as_they_are(arrays: PyTree) -> PyTree:
    return arrays


def over_slices(placement: Placement, average: Average, common: PyTree, batch: PyTree) -> PyTree:
    """`average` on each slice of the batch, as under pmap."""
    on_slices = jax.shard_map(
        average,
        mesh=placement.devices,
        in_specs=(PartitionSpec(), PartitionSpec(placement.axes)),
        out_specs=PartitionSpec(),
        axis_names=set(placement.axes),
        check_vma=False,  # With the check, autodiff would sum the slices' gradients itself.
    )
    return on_slices(_all_gather(placement, common), batch)


def over_whole_batch(
    placement: Placement,
    work: Callable[[PyTree, PyTree, Seen], PyTree],
    common: PyTree,
    batch: PyTree,
    result_specs: PyTree,
) -> tuple[list[str], PyTree]:
    """`work` as one program, in which XLA gathers each weight where it is used; and its form.

    On Explicit axes, JAX refuses products of split weights unless the model says how. So a model
    that does not say runs on Auto axes. One that needs Explicit axes, and still does not say, gets
    its weights whole. So `work` has a last argument, which gives arrays as the loss is to see them.
    """

    def average(common: PyTree, batch: PyTree) -> PyTree:
        return work(common, batch, as_they_are)

    if not (explicit := placement.devices.abstract_mesh.explicit_axes):
        return [AS_THEY_ARE], average(common, batch)

    def on_auto_axes(common: PyTree, batch: PyTree) -> PyTree:
        function = jax.sharding.auto_axes(average, axes=explicit, out_sharding=result_specs)
        return function(common, batch)

    def gathered(common: PyTree, batch: PyTree) -> PyTree:
        return work(common, batch, functools.partial(_all_gather, placement))

    # Under jits of their own, so that one that fails leaves nothing in the program.
    def run(name: str, form: Average) -> tuple[list[str], PyTree]:
        return [name], jax.jit(form)(common, batch)

    forms = {AS_THEY_ARE: average, ON_AUTO_AXES: on_auto_axes, "gathered": gathered}
    return _first_that_fits([functools.partial(run, *form) for form in forms.items()])


def for_the_loss(placement: Placement, forms: list[str], variables: PyTree) -> PyTree:
    """Arrays of an FSDP state, as the loss takes them outside the step if it ran in that form."""
    if not placement.devices.abstract_mesh.explicit_axes or forms == [AS_THEY_ARE]:
        return variables
    if forms != [ON_AUTO_AXES] or jax.sharding.get_abstract_mesh().explicit_axes:
        return _all_gather(placement, variables)
    mesh = shardings.with_auto_axes(placement.devices)
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.update(mesh=mesh)), variables)


def find_mesh_for(make: Callable[[jax.Array], PyTree], rng: Any, mesh: Mesh) -> tuple[Mesh, PyTree]:
    """A mesh on which `make` works, and its shapes. On Auto axes, no array is ever whole."""

    def on(mesh: Mesh) -> tuple[Mesh, PyTree]:
        with jax.set_mesh(mesh):
            return mesh, jax.eval_shape(make, rng)

    candidates = dict.fromkeys([shardings.with_auto_axes(mesh), mesh])
    with _explain(_about_constraints):
        return _first_that_fits([functools.partial(on, mesh) for mesh in candidates])


def explain_errors(placement: Placement) -> AbstractContextManager[None]:
    """Says what to do about an error of JAX's that comes from the way the loss is run."""
    return _explain(functools.partial(_about_the_loss, placement))


def _all_gather(placement: Placement, tree: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(shardings.without, placement.axes), tree)


def _first_that_fits(forms: list[Callable[[], Any]]) -> Any:
    """The result of the first whose shardings JAX accepts. If none is, the first one's error."""
    errors = []
    for form in forms:
        try:
            return form()
        except NfoptError:
            raise
        except Exception as error:  # JAX has several kinds for this.
            if not re.search(
                "(?i)shard|mesh|PartitionSpec|replicated", f"{type(error).__name__} {error}"
            ):
                raise
            errors.append(error)
    raise errors[0]


def _about_the_loss(placement: Placement, error: str) -> str | None:
    if unbound := UNBOUND_AXIS.search(error):
        return _about_a_collective(placement, unbound[1])
    if not placement.is_on_mesh:
        return None
    return _about_constraints(error) if placement.fsdp else _about_slices(placement, error)


def _about_slices(placement: Placement, error: str) -> str | None:
    if "should match the aval mesh" in error and "Manual" in error:
        return (
            "The loss sees one slice of the batch, so it cannot use a NamedSharding on the whole "
            "mesh. Give it a bare PartitionSpec. Pass fsdp=True to keep it as it is."
        )
    refused = re.search(_REFUSED_SPEC, error)
    if refused and any(repr(name) in refused[1] for name in placement.axes):
        return (
            f"The loss sees one slice of the batch, so it cannot shard arrays over "
            f"{placement.axes}, as its constraints or Flax's metadata ask. Pass fsdp=True to "
            "make_train_step."
        )
    return _about_constraints(error)


def _about_a_collective(placement: Placement, axis: str) -> str:
    if placement.fsdp:
        return (
            "With fsdp, the loss sees the whole batch, so it has no axis for a collective. Remove "
            "it, such as BatchNorm's cross_replica_axis: means are over the whole batch already."
        )
    fix = f"Pass {'' if placement.is_pmap else 'devices=1 and '}axis_name={axis!r} to it"
    if placement.is_on_mesh:
        fix = f"Use its data axis, {placement.axis_name!r}, in the model"
    return f"The loss has a collective over {axis!r}, an axis that make_train_step lacks. {fix}."


def _about_constraints(error: str) -> str | None:
    if re.search("can only refer to Auto axes|acts as an assert", error):
        return (
            "The model has a with_sharding_constraint, or Flax's metadata, on an Explicit axis of "
            "the mesh, which JAX refuses. Make the mesh with axis_types of AxisType.Auto, or use "
            "jax.sharding.reshard in the model."
        )
    return None


@contextmanager
def _explain(advice: Callable[[str], str | None]) -> Iterator[None]:
    try:
        yield
    except (ValueError, NameError, AssertionError) as error:
        if isinstance(error, NfoptError) or not (message := advice(str(error))):
            raise
        raise NfoptError(message) from error
