"""Buffers in bfloat16 or int8, and small updates to 16-bit parameters.

Rounded to nearest, a slow moving average stalls: in bfloat16, Adam's v stops at a quarter of its
value. So all of these round stochastically, which is right on average.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp

from nfopt import names
from nfopt.errors import NfoptError, located, suggest
from nfopt.hypers import Hyper
from nfopt.storage import blocks

Arrays = dict[str, Any]
RandomBits = Callable[[str, tuple[int, ...]], jax.Array]  # (name, shape) -> 32 for each element

COMPENSATION = "compensation"
SCALE = "_scale"  # the ending of the name of an int8 buffer's scales
_ONE, _INFINITY, _COARSE = 1016, 2040, 2048  # two levels, and the bit above them
DTYPES = Hyper(kind="static", choices=("float32", "bfloat16", "int8"))
ROUNDINGS = Hyper(kind="static", choices=("compensated", "stochastic", "nearest"))


@dataclass(frozen=True)
class Precision:
    """A group's `state_dtype` and `rounding`."""

    state_dtype: str | Mapping[str, str] = field(default="float32", hash=False)
    rounding: str = "compensated"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        dtype, rounding = given.get("state_dtype"), given.get("rounding")
        rounding = cls.rounding if rounding is None else _choice("rounding", rounding, ROUNDINGS)
        if isinstance(dtype, Mapping):
            return cls({name: _dtype_name(value) for name, value in dtype.items()}, rounding)
        return cls(cls.state_dtype if dtype is None else _dtype_name(dtype), rounding)

    def changes(self) -> dict[str, Any]:
        """The settings that are not the defaults."""
        return {name: x for name, x in vars(self).items() if x != getattr(Precision, name)}

    def check_applied(self, entries: Collection[Mapping[str, Any]]) -> None:
        """Raises if a buffer that is named has that dtype in none of the group's states."""
        for name, dtype in () if isinstance(self.state_dtype, str) else self.state_dtype.items():
            found = {getattr(entry[name], "dtype", None) for entry in entries if name in entry}
            if not found or (dtype != "float32" and jnp.dtype(dtype) not in found):
                known = [key for state in entries for key in state if key not in ("step", name)]
                raise NfoptError(
                    f"state_dtype names {name!r}, which is no buffer that can be narrowed here. "
                    + suggest(name, known),
                    keys=("state_dtype",),
                )

    def compensates(self, param: Any) -> bool:
        return self.rounding == "compensated" and param.dtype.itemsize == 2

    def formats(
        self, buffers: Mapping[str, Any], non_negative: Collection[str], exempt: Collection[str]
    ) -> dict[str, "Format"]:
        """The format of each buffer. One dtype for the group leaves the `exempt` ones alone."""
        floats = [
            name
            for name, x in buffers.items()
            if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        ]
        if isinstance(self.state_dtype, str):
            wanted = {n: self.state_dtype for n in floats if n not in exempt}
        else:
            wanted = {n: dtype for n, dtype in self.state_dtype.items() if n in floats}
        if COMPENSATION in floats and (self.state_dtype == "float32" or COMPENSATION not in wanted):
            wanted[COMPENSATION] = "bfloat16"  # unless it is named
        kinds = {"float32": Format, "bfloat16": BFloat16, "int8": Int8}
        return {
            name: kinds[wanted.get(name, "float32")](
                name, name not in non_negative, getattr(x, "dtype", None)
            )
            for name, x in buffers.items()
        }


def _dtype_name(dtype: Any) -> str:
    return _choice("state_dtype", getattr(dtype, "__name__", dtype), DTYPES)


def _choice(key: str, value: Any, hyper: Hyper) -> str:
    with located("", key):
        hyper.check(key, choice := names.find(value, hyper.choices) or str(value))
    return choice


@dataclass(frozen=True)
class Format:
    """Keeps a buffer as it is."""

    name: str
    signed: bool
    dtype: Any = jnp.float32  # in which the rule sees it

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.name,)

    def encode(self, value: Any, draw: RandomBits, twin: Any = None, old: Any = None) -> Arrays:
        """For any scales: `twin` is the same value computed apart, and `old` what was stored."""
        return {self.name: value}

    def decode(self, stored: Arrays) -> Any:
        return stored[self.name]


class BFloat16(Format):
    def encode(self, value: Any, draw: RandomBits, twin: Any = None, old: Any = None) -> Arrays:
        bits = draw(self.name, value.shape)
        return {self.name: round_stochastically(value, jnp.bfloat16, bits)}

    def decode(self, stored: Arrays) -> Any:
        return stored[self.name].astype(self.dtype)


class Int8(Format):
    """Floats with three mantissa bits, counted down from the largest in their block.

    A magnitude's *level* is the top 11 bits of its float32. A block's scale is its highest level,
    rounded up, so a new scale never moves a value off the grid. The codes reach 16 octaves down for
    a signed buffer, below which it is at random 0 or the lowest code. They reach 32 for a
    non-negative one, below which it rounds up: a denominator must not vanish.

    An outlier would push the rest of its block below those bounds. So the block turns *coarse*,
    with one code for each octave, until the outlier has faded. An outlier leaves the other half of
    the block nearly out of reach, or is over 2^32 (2^64 if non-negative). A coarse block's
    scale has `_COARSE` added.
    """

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.name, self.name + SCALE)

    @property
    def _top(self) -> int:
        return 127 if self.signed else 255

    def encode(self, value: Any, draw: RandomBits, twin: Any = None, old: Any = None) -> Arrays:
        before = 0 if old is None else old[self.name + SCALE]
        scale = self._scale(_level(value if twin is None else twin, 2**20 - 1), before)
        lowest, shift = self._grid(scale, value)
        noise = draw(self.name, value.shape)
        level = _level(value, noise >> (12 - shift).astype(jnp.uint32))
        code = jnp.clip(((level - lowest) >> shift) + 1, 1, self._top)
        is_kept = level > 0
        if self.signed:
            # A coarse block's lowest code may still dwarf a value, so it is no gamble worth taking.
            share = jnp.where(shift > 0, 0.5, ((noise >> 12).astype(jnp.float32) + 0.5) * 2.0**-20)
            is_kept &= jnp.abs(value).astype(jnp.float32) / _size(jnp.maximum(lowest, 8)) > share
            is_kept |= level >= _INFINITY  # and NaN
        code, zero = (jnp.where(value < 0, -code, code), 0) if self.signed else (code - 128, -128)
        # Selected in int8: XLA would repeat a final cast, and all before it, for every reader.
        code = jnp.where(is_kept, code.astype(jnp.int8), jnp.int8(zero))
        return {self.name: code, self.name + SCALE: scale}

    def decode(self, stored: Arrays) -> Any:
        code = stored[self.name].astype(jnp.int32) + (0 if self.signed else 128)
        lowest, shift = self._grid(stored[self.name + SCALE], code)
        size = _size(jnp.where(code == 0, 0, lowest + ((jnp.abs(code) - 1) << shift)))
        return jnp.where(code < 0, -size, size).astype(self.dtype)

    def _scale(self, level: jax.Array, before: Any) -> jax.Array:
        first, second = blocks.half_maxima(level, jnp.int16)
        top, other = jnp.maximum(first, second), jnp.minimum(first, second)
        is_large, is_huge = top > _ONE, top > _ONE + 2 * self._top
        is_apart = (other > 0) & (top - other > self._top - 32)
        is_fading = top + _COARSE <= before
        is_outlier = is_huge | is_apart | (is_fading & is_large)
        is_coarse = is_outlier & (top <= _INFINITY)
        return jnp.where(is_coarse, ((top + 7) & -8) + _COARSE, top)

    def _grid(self, scale: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each element, the level of its lowest code, and log2 of the levels between codes."""
        shift = 3 * (scale >> 11)
        lowest = (scale & (_COARSE - 1)) - ((self._top - 1) << shift)
        lowest, shift = (blocks.spread(x.astype(jnp.int32), like) for x in (lowest, shift))
        return lowest, shift


def _level(value: jax.Array, carry: Any) -> jax.Array:
    """Rounded up by `carry`, which is added to the bits before the low 20 are dropped."""
    level = (_bits(jnp.abs(value.astype(jnp.float32))) + carry) >> 20
    return jnp.minimum(level.astype(jnp.int32), 2047)  # still NaN


def _size(level: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(level << 20, jnp.float32)


def _bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.uint32)


def half_way(name: str, shape: tuple[int, ...]) -> jax.Array:
    """The `RandomBits` that round to nearest."""
    return jnp.full(shape, 2**31, jnp.uint32)


def round_stochastically(value: jax.Array, dtype: Any, bits: jax.Array) -> jax.Array:
    """To one of its two neighbours in a 16-bit dtype, the nearer the likelier."""
    value, info = value.astype(jnp.float32), jnp.finfo(dtype)
    dropped = 23 - info.nmant
    noisy = (_bits(value) + (bits >> (32 - dropped))) >> dropped << dropped
    rounded = jax.lax.bitcast_convert_type(noisy, jnp.float32)
    if info.minexp > -126:  # float16's subnormals are evenly spaced, and normal in float32
        unit, share = float(info.smallest_subnormal), (bits >> 20).astype(jnp.float32) / 4096
        small = jnp.abs(value) < float(info.smallest_normal)
        rounded = jnp.where(small, jnp.floor(value / unit + share) * unit, rounded)
    return jnp.where(jnp.isfinite(value), rounded, value).astype(dtype)


def round_to_nearest(value: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The value in a 16-bit dtype, and what that leaves over."""
    info = jnp.finfo(dtype)
    # Not a cast there and back, which XLA may drop as excess precision.
    near = jax.lax.reduce_precision(value, info.nexp, info.nmant)
    if info.minexp > -126:
        unit = float(info.smallest_subnormal)
        small = jnp.abs(value) < float(info.smallest_normal)
        near = jnp.where(small, jnp.round(value / unit) * unit, near)
    near = near.astype(dtype)
    return near, value - near.astype(value.dtype)
