"""Hashes and random bits that need no state. Saved runs depend on their exact values."""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.slices import WHOLE, Slice
from nfopt.storage.precision import RandomBits
from nfopt.storage.rows import Rows


def mix(x: jax.Array, seed: Any) -> jax.Array:
    """A 32-bit hash, with the constants of MurmurHash3's finalizer."""
    x = x + (seed + 1) * jnp.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def seed_of(text: str) -> np.uint32:
    return np.uint32(zlib.crc32(text.encode(errors="surrogatepass")))


def random_bits(count: jax.Array, seed: Any, rows: Rows, prefix: str = "") -> RandomBits:
    """The bits for update number `count`. Each `prefix` gives other ones."""
    seed = mix(count.astype(jnp.uint32), seed)

    def draw(name: str, shape: tuple[int, ...]) -> jax.Array:
        part = rows.slices.state.get(name, rows.slices.param) if rows.slices else WHOLE
        return mix(_places(rows, part, shape), mix(seed ^ seed_of(prefix + name), 0))

    return draw


def _places(rows: Rows, part: Slice, shape: tuple[int, ...]) -> jax.Array:
    """Each element's place in the whole array, however that is sharded or sliced."""
    place, whole = jnp.zeros(shape, jnp.uint32), part.whole_shape(shape)
    for axis in range(len(shape)):
        index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        if axis == 0 and rows.indices is not None and shape[:1] == rows.indices.shape:
            index = rows.ids.astype(jnp.uint32).reshape(shape[:1] + (1,) * (len(shape) - 1))
        if axis == part.axis:
            index += jnp.asarray(part.index * shape[axis], jnp.uint32)
        place = place + index * np.uint32(math.prod(whole[axis + 1 :]) % 2**32)
    return place
