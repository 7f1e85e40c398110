"""Checksums and other checks that read whole arrays.

A check on the devices compiles once for each shape, which takes as long as NumPy needs for hundreds
of megabytes. So small arrays are checked on the host, with the same result.
"""

import collections
import concurrent.futures
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import offload, shardings

WORTH_COMPILING = 2**26  # bytes, in all the arrays of one shape and dtype
_BLOCK = 2**16  # words that NumPy takes at once, so that its temporaries stay in the cache
_STRIDE = 0x9E3779B9  # A word's place in row-major order, times this, is added to the word.


def checksums(arrays: Mapping[str, Any]) -> dict[str, int]:
    """For each array, 32 bits that any change to one word alters, however it is sharded."""
    return _check_each(arrays, _checksum_on_host, _checksum)


def are_finite(arrays: Mapping[str, Any]) -> dict[str, bool]:
    """For each floating-point array, whether it is free of NaN and infinity."""
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    return _check_each(floats, lambda x: bool(np.isfinite(x).all()), _is_finite)


def same_rows(array: Any) -> bool:
    """Whether the entries of an array's leading axis are known to have the same bits."""
    if array.shape[0] == 1 or array.size == 0:
        return True
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array | np.ndarray):
        return False
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return same_rows(jax.random.key_data(array))
    if _goes_to_host(array, array.nbytes):
        rows = np.asarray(array)
        first = rows[:1].tobytes()
        return all(rows[row : row + 1].tobytes() == first for row in range(1, len(rows)))
    same = _same_rows(array)
    return not isinstance(same, jax.core.Tracer) and bool(same)


def _goes_to_host(array: Any, nbytes: int) -> bool:
    if isinstance(array, np.ndarray):
        return True
    return nbytes < WORTH_COMPILING and (array.is_fully_addressable or array.is_fully_replicated)


def _check_each(
    arrays: Mapping[str, Any],
    on_host: Callable[[np.ndarray], Any],
    on_devices: Callable[[jax.Array], jax.Array],
) -> dict[str, Any]:
    alike = collections.Counter((x.shape, x.dtype) for x in arrays.values())
    later, queued = {}, {}
    for name, array in arrays.items():
        if _goes_to_host(array, array.nbytes * alike[array.shape, array.dtype]):
            later[name] = array
        else:
            queued[name] = on_devices(array)
            if array.sharding.num_devices > 1:  # Queued collectives can deadlock on CPUs.
                queued[name].block_until_ready()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(lambda array: on_host(np.asarray(array)), later.values())
        return dict(zip(later, results, strict=True)) | {k: x.item() for k, x in queued.items()}


def _hashed(words: Any) -> Any:
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    return words ^ (words >> 13)


def _checksum_on_host(array: np.ndarray) -> int:
    bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{max(bits // 8, 1)}")
    if bits < 8:  # NumPy gives each a byte.
        words = words & np.uint8(2**bits - 1)
    places = np.arange(min(words.size, _BLOCK), dtype=np.uint32) * np.uint32(_STRIDE)
    total = 0
    for start in range(0, words.size, _BLOCK):
        block = words[start : start + _BLOCK]
        total += int(_hashed(block + places[: block.size]).sum(dtype=np.uint32))
        places += np.uint32(_BLOCK * _STRIDE % 2**32)
    return total % 2**32


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    array = offload.fetch(array)
    with shardings.on_auto_axes(_sum_of_hashes, jnp.uint32(0), array) as function:
        return function(array)


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(offload.fetch(array)).all()


@jax.jit
def _same_rows(array: jax.Array) -> jax.Array:
    def compare(array: jax.Array) -> jax.Array:
        sums = jax.vmap(_sum_of_hashes)(array)
        return sums.min() == sums.max()

    with shardings.on_auto_axes(compare, jnp.bool_(True), array) as function:
        return function(array)


def _sum_of_hashes(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype == bool:
        array = array.astype(jnp.uint8)
    bits = jax.dtypes.itemsize_bits(array.dtype)
    words = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(bits, 32)}"))
    x = words.astype(jnp.uint32)
    for axis in range(x.ndim):
        stride = math.prod(x.shape[axis + 1 :]) * _STRIDE % 2**32
        x = x + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * np.uint32(stride)
    return jnp.sum(_hashed(x), dtype=jnp.uint32)
