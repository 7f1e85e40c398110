"""A parameter and its buffers, between their stored form and the one that a rule sees."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nfopt.arrays.dtypes import cast_like, maths_dtype, widen, with_derivative_of
from nfopt.arrays.trees import map_floats
from nfopt.backend.branches import Gate, detach_unless, select
from nfopt.backend.recompute import recompute, recompute_after, wait_for
from nfopt.backend.scalars import prevent_folding, share_kernel
from nfopt.errors import NfoptError
from nfopt.hypers import Scalar
from nfopt.storage import precision
from nfopt.storage.hashing import random_bits
from nfopt.storage.precision import COMPENSATION, Arrays, BFloat16, Format, Int8, RandomBits
from nfopt.storage.rows import Rows

Bound = Callable[
    [Array, Arrays], Arrays
]  # from the weights and buffers to a rule's `bound` of those


class Step(NamedTuple):
    """The new values of the rows that an update touches, in float32 or wider.

    Attributes:
        rate, direction, decay: Before it was rounded, the move was rate * direction + decay * p.
        layer_mask: If some layers must keep their every bit, false for those.
    """

    weights: Array
    buffers: Arrays
    rate: Scalar
    direction: Array
    decay: Scalar | None = None
    layer_mask: Array | None = None


class Update(NamedTuple):
    """What `Store.save` writes, and how it came about.

    Attributes:
        t: The number of the update, from 1.
        take_step: From the weights, the gradient and the buffers to the `Step`.
    """

    rows: Rows
    t: Array
    take_step: Callable[[Array, Array, Arrays], Step]
    weights: Array
    grad: Array
    buffers: Arrays
    step: Step


@dataclass(frozen=True, eq=False)
class Store:
    """Keeps each buffer in its format.

    Attributes:
        formats: By name. A 16-bit parameter's `compensation` is among them if it has one.
        rounding: How a 16-bit parameter is rounded.
    """

    formats: Mapping[str, Format]
    rounding: str

    def init(self, buffers: Arrays) -> Arrays:
        if self._int8:
            buffers = prevent_folding(buffers)
        return self._encode(buffers, precision.half_way, None, {})

    def clean(self, state: Arrays, count: Array, gate: Gate) -> Arrays:
        """The state, with its sketches cleaned if that is due at update number `count`."""
        return state

    def load(self, param: Array, state: Arrays, rows: Rows, bound: Bound) -> tuple[Array, Arrays]:
        """Those rows of the weights and of the buffers, as a rule sees them."""
        if self._int8 and rows.indices is not None and len(rows.shape) == 1:
            raise NfoptError("int8 blocks span a vector's rows, so it takes no SparseGrad.")
        return detach_unless(rows.gate, self._decode(rows.take(param), self._take(state, rows)))

    def save(
        self, param: Array, state: Arrays, seed: Array, update: Update
    ) -> tuple[Array, Arrays]:
        """The parameter and its state after the update."""
        rows, t, step = update.rows, update.t, update.step
        bits, old = random_bits(t, seed, rows), self._take(state, rows)
        weights, rest = self._round(step.weights, param.dtype, bits)
        if step.layer_mask is not None:
            before = {name: self.formats[name].decode(old) for name in rest}
            weights, rest = select(step.layer_mask, (weights, rest), (rows.take(param), before))
        again = functools.partial(self._step_again, rows.take(param), update)
        buffers, recomputed = step.buffers, {}
        if self._int8:  # A block's scale reads one copy, and its codes the other.
            recomputed = recompute(buffers, again, old, t)
        elif any(isinstance(form, BFloat16) for form in self.formats.values()):
            buffers = recompute_after(weights, buffers, again, old)
        new = self._encode(buffers | rest, bits, old, recomputed)
        weights = wait_for(weights, [form.decode(new) for form in self._int8])
        if COMPENSATION in new:  # One that 0.1 or 0.2 made stays float32.
            new[COMPENSATION] = new[COMPENSATION].astype(state[COMPENSATION].dtype)
        new = jax.tree.map(rows.put, {key: state[key] for key in new}, new)
        weights = share_kernel(state["step"], cast_like(weights, param), rows.take(param))
        return rows.put(param, weights), state | new | {"step": select(rows.gate, t, state["step"])}

    def read(self, param: Array, state: Arrays) -> Array:
        """All the weights that a parameter and its state stand for, in float32 or wider."""
        form = self.formats.get(COMPENSATION)
        return widen(param) if form is None else widen(param) + form.decode(state)

    def write(self, weights: Array, dtype: DTypeLike, bits: RandomBits) -> tuple[Array, Arrays]:
        """The parameter, and the part of its state, from which `read` gives these weights."""
        param, rest = self._round(weights, dtype, bits)
        return param, self.formats[COMPENSATION].encode(rest[COMPENSATION], bits) if rest else {}

    @property
    def _int8(self) -> list[Format]:
        return [form for form in self.formats.values() if isinstance(form, Int8)]

    def _take(self, state: Arrays, rows: Rows) -> Arrays:
        keys = (key for form in self.formats.values() for key in form.keys)
        return {key: jax.tree.map(rows.take, state[key]) for key in keys}

    def _decode(self, param: Array, stored: Arrays) -> tuple[Array, Arrays]:
        forms = (form for name, form in self.formats.items() if name != COMPENSATION)
        buffers = {form.name: form.decode(stored) for form in forms}
        return self.read(param, stored), map_floats(lambda x: x.astype(maths_dtype(param)), buffers)

    def _encode(
        self, buffers: Arrays, bits: RandomBits, old: Arrays | None, recomputed: Arrays
    ) -> Arrays:
        parts = (
            x.encode(buffers[n], bits, recomputed.get(n), old) for n, x in self.formats.items()
        )
        return {key: array for part in parts for key, array in part.items()}

    def _round(self, weights: Array, dtype: DTypeLike, bits: RandomBits) -> tuple[Array, Arrays]:
        """The weights, ready for the parameter's dtype, and any buffer with what is left over."""
        is_16 = jnp.dtype(dtype).itemsize == 2
        if COMPENSATION in self.formats:
            pair = precision.round_to_nearest(weights, dtype) if is_16 else (weights, 0 * weights)
            return pair[0], {COMPENSATION: pair[1]}
        if is_16 and self.rounding == "stochastic":
            drawn = precision.round_stochastically(weights, dtype, bits("", weights.shape))
            return with_derivative_of(weights.astype(dtype), drawn), {}
        return weights, {}

    def _step_again(self, param: Array, update: Update, stored: Arrays) -> Arrays:
        """The new buffers, from the stored ones."""
        weights, loaded = self._decode(param, stored)
        return update.take_step(weights, update.grad, update.buffers | loaded).buffers
