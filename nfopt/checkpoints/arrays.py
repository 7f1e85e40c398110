"""Single arrays on their way to and from a checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_impl(key: Any) -> str:
    """The name of the generator of a key, which may be just a shape."""
    names = []
    jax.eval_shape(lambda key: names.append(str(jax.random.key_impl(key))), key)
    return names[0]


def storable(leaf: Any) -> Any:
    """A leaf's numbers as Orbax can take them, and safe from changes during a background save."""
    if not isinstance(leaf, jax.Array):
        return np.array(leaf)
    array = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return np.array(array) if jax.process_count() > 1 and array.is_fully_addressable else array


def is_for_devices(like: Any) -> bool:
    """Whether an array goes to devices. Not if JAX would round it, as float64 by default."""
    is_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and (is_key(like) or like.dtype == jax.dtypes.canonicalize_dtype(like.dtype))


def read_sharding(like: Any) -> jax.sharding.Sharding | None:
    """The sharding to read an array into directly. `None` reads it into the host's memory."""
    sharding = devices.sharding_of(like)
    if sharding is None or (jax.process_count() > 1 and sharding.is_fully_addressable):
        return None
    return sharding


def shaped_like(array: Any, like: Any, key_impl: str | None) -> Any:
    """A stored array as the kind of leaf that `like` is, and where it is."""
    if isinstance(like, bool | int | float):
        return type(like)(array)
    if isinstance(like, np.ndarray | np.generic):
        return np.asarray(array) if isinstance(like, np.ndarray) else np.asarray(array)[()]
    if not is_key(array) and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
        return array  # JAX would round it.
    sharding = devices.sharding_of(like)
    array = jax.device_put(array) if sharding is None else jax.device_put(array, sharding)
    return jax.random.wrap_key_data(array, impl=key_impl) if key_impl else array
