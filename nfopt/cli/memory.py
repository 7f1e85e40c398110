"""`nfopt check --devices`: what each device would hold."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from nfopt.arrays import boxes, shardings
from nfopt.arrays.trees import Flat, PyTree, count_bytes
from nfopt.engine import describe
from nfopt.engine.state_shardings import fsdp_shardings
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, some, table


def report(spec: StateSpec, params: PyTree, devices: int, fsdp: bool) -> list[str]:
    plan, leaves = spec.plan, Flat.of(params).leaves
    own = {path: getattr(leaves[path], "sharding", None) for path in plan.tree.shapes}
    own = {path: x for path, x in own.items() if shardings.axes_in(getattr(x, "spec", jax.P()))}
    asked = boxes.on_mesh_axes(plan.tree.specs) if fsdp else {}
    mesh = _mesh(own, asked, devices)
    if fsdp:
        arrays = Flat.of(params).rebuild(dict.fromkeys(leaves.keys() - plan.tree.shapes))
        placed = fsdp_shardings(plan, arrays, mesh, mesh.axis_names[:1])
    else:
        specs = (getattr(own.get(path), "spec", PartitionSpec()) for path in plan.tree.shapes)
        placed = {x: NamedSharding(mesh, y) for x, y in zip(plan.tree.shapes, specs, strict=True)}

    names = [*(group.name for group in plan.groups), "total"]
    found = describe.bytes_for_each_device(spec, placed, mesh)
    rows = [(name, *(f"{n:,}" for n in (*x, sum(x)))) for name, x in zip(names, found, strict=True)]
    title = f"Bytes on each of {devices} devices{', with FSDP' * fsdp}, without activations:"
    held = table([("group", "params", "gradients", "state", "all"), *rows], numbers=4)

    whole = {p: x for p, x in plan.tree.shapes.items() if not shardings.axes_in(placed[p].spec)}
    by_size = sorted(whole, key=lambda path: -whole[path].size)
    listed = f"Replicated: {size(count_bytes(whole))} of params, in {some(by_size, 8)}."
    total = f"That is {size(sum(found[-1]))} on each."
    lines = [title, *held, f"{total} {listed if whole else 'No parameter stays replicated.'}"]
    if fsdp and (own or asked):
        lines.append(
            f"This takes the mesh to be {dict(mesh.shape)}, and {mesh.axis_names[0]!r} to be its "
            "data axis. For another, return shapes that have a NamedSharding on a "
            "jax.sharding.AbstractMesh, with the data axis first."
        )
    return lines


def _mesh(own: dict[str, Any], specs: Any, devices: int) -> AbstractMesh:
    """That of the params, if they are sharded. Otherwise it has one axis."""
    if own:
        mesh = next(iter(own.values())).mesh.abstract_mesh
        if mesh.size != devices:
            raise NfoptError(
                f"The params are on a mesh of {mesh.size}. Pass --devices {mesh.size}."
            )
        return mesh
    names = sorted({name for spec in specs.values() for name in shardings.axes_in(spec)})
    if len(names) > 1:
        raise NfoptError(
            f"Flax's metadata names the mesh axes {some(names)}, and --devices does not give their "
            "sizes. Return shapes that have a NamedSharding on a jax.sharding.AbstractMesh."
        )
    return AbstractMesh((devices,), (*names, "data")[:1])


def size(count: float) -> str:
    unit = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**unit:.4g} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}"
