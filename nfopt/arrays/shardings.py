"""Where buffers go on a mesh, and keeping results where their inputs were."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from nfopt.arrays import offload
from nfopt.arrays.devices import sharding_of
from nfopt.arrays.trees import PyTree
from nfopt.errors import NfoptError, suggest

# For each axis of a buffer, the axis of its parameter that it is, or None if it is none of them.
Axes = tuple[int | None, ...]


def guess_axes(shape: tuple[int, ...], param_shape: tuple[int, ...]) -> Axes:
    """Those of a buffer that no rule has declared. A sketch has two axes in place of the rows."""
    if shape == param_shape:
        return tuple(range(len(shape)))
    has_columns = len(shape) > 2 and shape[2:] == param_shape[1:]
    return (None, None, *range(1, len(param_shape))) if has_columns else (None,) * len(shape)


def follow(sharding: Sharding | None, axes: Axes = (), ndim: int | None = None) -> Sharding | None:
    """The sharding of a buffer with those axes, from that of its parameter of rank `ndim`."""
    if not isinstance(sharding, NamedSharding) or (ndim is not None and axes == tuple(range(ndim))):
        return sharding
    spec = [None if axis is None else dict(enumerate(sharding.spec)).get(axis) for axis in axes]
    return sharding.update(spec=PartitionSpec(*spec) if any(spec) else PartitionSpec())


def widest(shardings: Iterable[Sharding | None]) -> Sharding | None:
    """The sharding on the most devices, which are those that the parameters share."""
    known = (sharding for sharding in shardings if sharding is not None)
    return max(known, key=lambda sharding: sharding.num_devices, default=None)


def on_mesh(sharding: Sharding | None, mesh: Mesh) -> NamedSharding:
    """`sharding` if it is on `mesh`, and else replicated over it."""
    if isinstance(sharding, NamedSharding) and sharding.mesh == mesh:
        return sharding
    return NamedSharding(mesh, PartitionSpec())


def is_beside(sharding: Sharding | None, mesh: Mesh) -> bool:
    """Whether it is on a mesh of the same devices in the same order, as one program needs."""
    own = getattr(sharding, "mesh", None)
    return isinstance(own, Mesh) and list(own.devices.flat) == list(mesh.devices.flat)


def put(array: Any, sharding: Sharding | None) -> jax.Array:
    """A copy of `array` with that sharding, or its own. Several hosts each pass the same array."""
    if isinstance(array, jax.core.Tracer):
        return jnp.array(array)
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        data = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    if offload.is_on_host(array) and next(iter(array.devices())).platform == "cpu":
        # JAX 0.12.2 cannot copy what a jit has put there, but another jit can read it.
        array, sharding = offload.fetch(array), sharding or array.sharding
    is_local = getattr(array, "is_fully_addressable", True)
    if sharding is not None and not sharding.is_fully_addressable and is_local:
        whole = np.array(jnp.asarray(array))
        return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])
    if not is_local:  # JAX wants a sharding for these. For the others, one would commit them.
        sharding = sharding or array.sharding
    # The first may share memory with `array`, which a donation would delete. Neither compiles.
    placed = jax.device_put(array, sharding)
    return jax.device_put(placed, None if is_local else sharding, may_alias=False)


def shape_on(sharding: Sharding | None, leaf: Any, shape: Any = None) -> jax.ShapeDtypeStruct:
    """An array, a number or a shape as a shape with that sharding, and maybe other lengths."""
    kind = jax.typeof(leaf)
    shape = kind.shape if shape is None else shape
    return jax.ShapeDtypeStruct(shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def axis_names(mesh: Any, axis: Hashable) -> tuple[Any, ...]:
    """One axis of the mesh, or a tuple or list of them, as a checked tuple."""
    is_several = isinstance(axis, tuple | list) and axis not in mesh.axis_names
    names = tuple(axis) if is_several else (axis,)  # type: ignore[arg-type]
    for name in names:
        if name not in mesh.axis_names:
            known = suggest(name, map(str, mesh.axis_names))
            raise NfoptError(f"The mesh has no axis {name!r}. {known}")
    if not names or len(set(names)) < len(names):
        raise NfoptError(f"Name one or more axes of the mesh, each once; got {axis!r}.")
    return names


def axes_in(spec: PartitionSpec) -> tuple[Any, ...]:
    """The mesh axes that it names."""
    return tuple(
        name for x in spec if x is not None for name in (x if isinstance(x, tuple) else [x])
    )


def parts(mesh: Any, axes: Any) -> int:
    """How many pieces one entry of a spec cuts a dimension into."""
    return math.prod(mesh.shape[name] for name in axes_in(PartitionSpec(axes)))


def _axes_by_dimension(sharding: NamedSharding, ndim: int) -> list[tuple[Any, ...]]:
    spec = [*sharding.spec, *[None] * ndim][:ndim]
    return [() if axes is None else axes if isinstance(axes, tuple) else (axes,) for axes in spec]


def also_over(names: tuple[Any, ...], shape: tuple[int, ...], sharding: Any) -> NamedSharding:
    """`sharding`, with the first dimension that divides evenly also split over those mesh axes."""
    spec = _axes_by_dimension(sharding, len(shape))
    names = tuple(x for x in names if x in sharding.mesh.shape and x not in axes_in(sharding.spec))
    for dimension, axes in enumerate(spec) if names else ():
        if shape[dimension] and shape[dimension] % parts(sharding.mesh, axes + names) == 0:
            spec[dimension] = axes + names
            return sharding.update(spec=PartitionSpec(*spec))
    return sharding


def restricted(spec: PartitionSpec, names: Collection[Any]) -> PartitionSpec:
    """The spec with only those mesh axes."""
    return PartitionSpec(
        *(tuple(x for x in axes_in(jax.P(axes)) if x in names) or None for axes in spec)
    )


def without(names: Collection[Any], array: jax.Array) -> jax.Array:
    """The array, whole along those mesh axes if its type says that it is split there."""
    sharding = jax.typeof(array).sharding
    others = set(axes_in(sharding.spec)) - set(names)
    if len(others) == len(axes_in(sharding.spec)):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=restricted(sharding.spec, others)))


def constrained(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Under jit, the array with that spec on the current mesh, whatever the types of its axes."""
    if explicit := jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.reshard(array, restricted(spec, explicit))
    return jax.lax.with_sharding_constraint(array, spec)


def with_auto_axes(mesh: Any) -> Any:
    return mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))


def spread_over(array: Any) -> Any:
    """The mesh over which XLA may split an array as it likes, if it has several devices."""
    mesh = jax.typeof(array).sharding.mesh
    return mesh if mesh.size > 1 and len(mesh.auto_axes) == len(mesh.axis_names) else None


def typed_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new`, split over Explicit axes as `old` is."""
    sharding = jax.typeof(old).sharding
    return jax.sharding.reshard(new, sharding) if sharding.mesh.explicit_axes else new


def is_explicit(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.mesh.explicit_axes)


@contextmanager
def on_auto_axes(function: Callable[..., PyTree], like: PyTree, args: Any) -> Iterator[Any]:
    """Gives `function` in a form to call on `args` under jit. Its results have the types of `like`.

    On a mesh with Explicit axes, it runs as if they were Auto. So no rule, wrapper or storage has
    to say how its gathers and products are sharded. `like` may be a prefix of the results.
    """
    found = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((like, args)))
    meshes = list(dict.fromkeys(mesh for mesh in found if not mesh.empty))
    if len(meshes) > 1 and not any(mesh.manual_axes for mesh in meshes):
        yield functools.partial(_across_meshes, meshes[0], function, like)
    elif mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        types = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like)
        with jax.sharding.use_abstract_mesh(mesh):
            yield jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=types)
    else:
        yield function


def _across_meshes(mesh: Any, function: Callable[..., PyTree], like: PyTree, *args: Any) -> PyTree:
    """JAX combines only arrays whose types have one mesh. On Auto axes, that moves no data."""
    auto = with_auto_axes(mesh)

    def retyped(array: Any, sharding: NamedSharding) -> Any:
        if sharding.mesh.empty:
            return array
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jax.sharding.reshard(array, sharding)

    args = jax.tree.map(lambda x: retyped(x, NamedSharding(auto, PartitionSpec())), args)
    with jax.sharding.use_abstract_mesh(auto):
        results = function(*args)
    like = jax.tree.broadcast(like, results)
    return jax.tree.map(lambda x, old: retyped(x, jax.typeof(old).sharding), results, like)


def move_like(new: PyTree, old: PyTree) -> PyTree:
    """Results of an eager call, moved back if XLA has spread them otherwise than their inputs."""

    def move(new: Any, old: Any) -> Any:
        wanted, got = sharding_of(old), sharding_of(new)
        return jax.device_put(new, wanted) if wanted and got and got != wanted else new

    return jax.tree.map(move, new, old)
