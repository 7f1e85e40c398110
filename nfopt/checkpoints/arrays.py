"""Single arrays on their way to and from a checkpoint."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices, shardings


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_impl(key: Any) -> str:
    """The name of the generator of a key, which may be just a shape."""
    names = []
    jax.eval_shape(lambda key: names.append(str(jax.random.key_impl(key))), key)
    return names[0]


def raw(leaf: Any) -> Any:
    """The numbers that are stored for a leaf."""
    if not hasattr(leaf, "dtype") or isinstance(leaf, np.generic):
        return np.asarray(leaf)
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def storable(array: Any) -> Any:
    """The array as Orbax can take it, and safe from changes during a background save."""
    is_one_hosts = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    return np.array(array) if is_one_hosts or isinstance(array, np.ndarray) else array


def checksum(array: Any) -> jax.Array:
    """32 bits that any change to one word alters, computed where the array is.

    It is a sum, so it does not depend on how the array is sharded.
    """
    if isinstance(array, np.ndarray) and array.dtype.itemsize > 4:
        # Split here, since JAX would round 64-bit numbers unless they are enabled.
        array = np.ascontiguousarray(array).reshape(-1).view(np.uint32)
    return _checksum(array)


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    return shardings.like_input(_sum_of_hashes, jnp.uint32(0), array)


def _sum_of_hashes(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype == bool:
        array = array.astype(jnp.uint8)
    bits = jax.dtypes.itemsize_bits(array.dtype)
    words = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(bits, 32)}"))
    x = words.astype(jnp.uint32)
    for axis in range(x.ndim):  # adds each word's place in row-major order, times a constant
        stride = math.prod(x.shape[axis + 1 :]) * 0x9E3779B9 % 2**32
        x = x + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * np.uint32(stride)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return jnp.sum(x ^ (x >> 13), dtype=jnp.uint32)


def is_for_devices(like: Any) -> bool:
    """Whether an array goes to devices. Not if JAX would round it, as float64 by default."""
    is_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and (is_key(like) or like.dtype == jax.dtypes.canonicalize_dtype(like.dtype))


def read_sharding(like: Any) -> jax.sharding.Sharding | None:
    """The sharding to read an array into directly. `None` reads it into the host's memory."""
    sharding = devices.placement(like)
    if sharding is None or (jax.process_count() > 1 and sharding.is_fully_addressable):
        return None
    return sharding


def shaped_like(array: Any, like: Any, key_impl: str | None) -> Any:
    """A stored array as the kind of leaf that `like` is, and where it is."""
    if isinstance(like, bool | int | float):
        return type(like)(array)
    if isinstance(like, np.ndarray | np.generic):
        return np.asarray(array) if isinstance(like, np.ndarray) else np.asarray(array)[()]
    if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
        return array  # JAX would round it.
    sharding = devices.placement(like)
    array = jax.device_put(array) if sharding is None else jax.device_put(array, sharding)
    return jax.random.wrap_key_data(array, impl=key_impl) if key_impl else array
