"""Where the params and their buffers go on a mesh."""

import math
from collections.abc import Mapping
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec, Sharding

from nfopt.arrays import boxes, devices, shardings
from nfopt.arrays.shardings import Axes
from nfopt.arrays.trees import Flat, PyTree
from nfopt.errors import NfoptError, located, some
from nfopt.plan.plan import Plan
from nfopt.plan.readings import Need

MOST_KEPT_WHOLE = 4096  # elements in one layer. Gathering so few costs more than keeping them.


def shardings_by_path(params: Mapping[str, Any]) -> dict[str, Sharding | None]:
    return {path: devices.sharding_of(param) for path, param in params.items()}


def param_shardings(plan: Plan, params: PyTree, mesh: Any) -> Mapping[str, Any]:
    """By path, from a tree of arrays, shardings or boxes; without one, those that the plan has."""
    placed: dict[str, Any] = dict(plan.tree.shardings)
    if params is not None:
        given = Flat.of(params).leaves  # `nn.get_sharding` has no boxes, so its paths no suffix.
        leaves = given | {x: given[y] for x, y in plan.tree.unboxed.items() if y in given}
        if missing := [path for path in plan.trained if path not in leaves]:
            raise NfoptError(
                f"state_shardings takes a tree like the params; it lacks {some(missing)}."
            )
        if any(isinstance(x, PartitionSpec) for x in leaves.values()):
            raise NfoptError("Pass NamedSharding(mesh, spec) for each parameter, not a bare spec.")
        placed = shardings_by_path(leaves)
    if mesh is not None:
        specs = plan.tree.specs if params is None else boxes.specs(params)
        for path in specs.keys() & plan.trained.keys():
            if placed.get(path) is None and isinstance(specs[path], boxes.Logical):
                raise NfoptError(
                    f"Parameter {path!r} has the logical axes {tuple(specs[path])}, and no rules "
                    "say what they stand for. Call state_shardings(params, mesh=mesh) inside "
                    "nn.logical_axis_rules(rules)."
                )
            if placed.get(path) is None:
                placed[path] = _checked(path, plan.trained[path].shape, mesh, specs[path])
    elif not any(isinstance(x, NamedSharding) for x in placed.values()):
        raise NfoptError("The params are on no mesh. Pass mesh=, or params that are sharded.")
    return placed


def _checked(path: str, shape: tuple[int, ...], mesh: Any, spec: Any) -> NamedSharding:
    with located(f"Parameter {path!r}, sharded as {spec}"):
        for name in shardings.axes_in(spec):
            shardings.axis_names(mesh, name)
        for length, axes in zip(shape, spec, strict=False):
            if length % (parts := shardings.parts(mesh, axes)):
                raise NfoptError(
                    f"Its shape is {shape}, and {length} does not divide over the {parts} devices "
                    f"of {axes!r}. Pad it, or change the mesh."
                )
    return NamedSharding(mesh, spec)


def fsdp_shardings(plan: Plan, params: PyTree, mesh: Any, names: tuple[Any, ...]) -> dict[str, Any]:
    """By path: a param's own sharding if that names a mesh axis, and else a split over `names`."""
    specs, parts = boxes.on_mesh_axes(boxes.specs(params)), shardings.parts(mesh, names)
    found, undivided = {}, []
    for path, leaf in Flat.of(params).leaves.items():
        if leaf is None:
            continue
        spec = getattr(getattr(leaf, "sharding", None), "spec", PartitionSpec())
        if not (shardings.axes_in(spec) and set(shardings.axes_in(spec)) <= set(mesh.axis_names)):
            spec = specs.get(path, PartitionSpec())
        if not shardings.axes_in(spec) and (candidates := _splittable(plan, path, leaf.shape)):
            axis = next((axis for axis in candidates if leaf.shape[axis] % parts == 0), None)
            spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)
            undivided += [f"{path} {leaf.shape}"] * (axis is None)
        found[path] = _checked(path, leaf.shape, mesh, spec)
    if undivided and not any(shardings.axes_in(x.spec) for x in found.values()):
        raise NfoptError(
            f"fsdp can split no parameter over {parts} devices, as no axis of {some(undivided, 3)} "
            "divides by that. Change the mesh, or the model's widths."
        )
    return found


def _splittable(plan: Plan, path: str, shape: tuple[int, ...]) -> list[int]:
    """The axes along which a parameter may be split, best first. None if it is small."""
    reading = plan.readings.get(path)
    layout = (
        reading.layout
        if reading and (not reading.doubt or reading.suffices is Need.STACK)
        else None
    )
    if path in plan.trained and plan.group_of[path].has_matrix_rule:
        layout = plan.leaves[path].layout
    # Unless it is the longest, the first of three or more axes may well index layers.
    is_likely = len(shape) > 2 and shape[0] < max(shape)
    stack = layout.axes("s") if layout else range(is_likely)
    axes = [axis for axis in range(len(shape)) if axis not in stack]
    size = math.prod(shape[axis] for axis in axes) if layout else math.prod(shape)
    return sorted(axes, key=lambda axis: -shape[axis]) if size > MOST_KEPT_WHOLE else []


class Placer:
    """Gives each array of the states a sharding, from those of the params by path.

    Args:
        mesh: If given, what is not on it counts as replicated over it.
        shard_over: Mesh axes over which to split the buffers as well.
    """

    def __init__(
        self, plan: Plan, of_params: Mapping[str, Any], mesh: Any, shard_over: Any
    ) -> None:
        self.plan, self.of_params, self.is_given = plan, of_params, mesh is not None
        self.common = shardings.widest(of_params.values())
        self.mesh = getattr(self.common, "mesh", None) if mesh is None else mesh
        self.shard_over = () if shard_over is None else shardings.axis_names(self.mesh, shard_over)

    def of_shared(self, may_split: bool, value: Any) -> Sharding | None:
        return self._finished(shardings.follow(self.common), value.shape if may_split else ())

    def of_buffer(self, path: str, buffer: Any, axes: Axes) -> Sharding | None:
        of_param: Any = self.of_params.get(path)
        param = self.plan.trained[path]
        if self.mesh is not None and (asked := self.plan.tree.state_specs.get(path)) is not None:
            of_param = _checked(path, param.shape, self.mesh, asked)
        own = shardings.follow(of_param, axes, param.ndim)
        if isinstance(own, NamedSharding) and (own is not of_param or buffer.shape != param.shape):
            # An axis may have become shorter, as from values to their blocks' scales.
            lengths = zip(buffer.shape, own.spec, strict=False)
            spec = [None if n % shardings.parts(own.mesh, x) else x for n, x in lengths]
            own = own.update(spec=PartitionSpec(*spec) if any(spec) else PartitionSpec())
            if self.plan.group_of[path].has_matrix_rule:  # Preconditioners are as large as weights.
                own = shardings.also_over(shardings.axes_in(of_param.spec), buffer.shape, own)
        return self._finished(own, buffer.shape)

    def _finished(self, own: Any, shape: tuple[int, ...]) -> Sharding | None:
        if self.mesh is None:
            return own
        if self.is_given or not shardings.is_beside(own, self.mesh):
            own = shardings.on_mesh(own, self.mesh)
        return shardings.also_over(self.shard_over, shape, own)
