"""What a weight's axes mean, and seeing it as a stack of matrices, vectors or scalars."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from nfopt.arrays.shardings import axes_in
from nfopt.errors import NfoptError, brief

Shape = tuple[int, ...]
PATTERN = r"[sio]*([sio]\*[sio]*)?"


def checked_pattern(pattern: Any) -> str:
    """A layout as users write it, such as `si*o`, in lower case."""
    text = pattern.strip().lower() if isinstance(pattern, str) else None
    if text is None or not re.fullmatch(PATTERN, text):
        raise NfoptError(
            f"{brief(pattern)} is no layout. Give a letter for each axis: s for separate layers, i "
            "for inputs, o for outputs. One letter may have a *, for none or more, as in si*o."
        )
    return text


@dataclass(frozen=True)
class Layout:
    """The meaning of each of a parameter's axes. Its methods also take arrays with fewer rows.

    Attributes:
        letters: For each axis, `s` if it indexes layers, `i` for inputs, or `o` for outputs.
        is_matrix: Whether a layer has more than one input.
    """

    letters: str
    is_matrix: bool

    @classmethod
    def of(cls, pattern: str, shape: Shape) -> Self:
        """The layout that a checked pattern gives an array of that shape."""
        fixed = re.sub(r".\*", "", pattern)
        spare = len(shape) - len(fixed)
        if len(shape) == fixed.count("s"):  # a stack of scalars
            letters = "s" * len(shape)
        elif spare == 0 or (spare > 0 and "*" in pattern):
            letters = re.sub(r"(.)\*", lambda starred: starred[1] * spare, pattern)
        else:
            least = "at least " * ("*" in pattern)
            raise NfoptError(
                f"The layout {pattern!r} is for {least}{len(fixed)} axes, and this has shape "
                f"{shape}. Give it a line of its own before this one."
            )
        return cls(
            letters, math.prod(n for n, x in zip(shape, letters, strict=True) if x == "i") != 1
        )

    @classmethod
    def of_matrices(cls, shape: Shape, stack_axes: int | None = None) -> Self:
        """Haiku's order: rank 2 is IO, rank 3 a stack of IO, and a higher rank is as HWIO.

        `stack_axes` says otherwise how many leading axes index separate layers.
        """
        stack = int(len(shape) == 3) if stack_axes is None else stack_axes
        if stack > len(shape):
            raise NfoptError(f"stack_axes={stack} is more than the axes of shape {shape}.")
        return cls.of("s" * stack + "i*o", shape)

    def axes(self, letters: str) -> tuple[int, ...]:
        """Those that have each of these letters in turn."""
        return tuple(axis for one in letters for axis, x in enumerate(self.letters) if x == one)

    def lengths(self, letters: str, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes(letters))

    def without_ones(self, shape: Shape) -> str:
        """The letters of the axes that are longer than 1. The others change no step."""
        return "".join(x for x, length in zip(self.letters, shape, strict=True) if length > 1)

    def layer_shape(self, shape: Shape) -> Shape:
        """One layer as a rule sees it: `(inputs, outputs)`, `(n,)` or `()`."""
        parts = ("i", "o") if self.is_matrix else ("io",) if self.axes("io") else ()
        return tuple(math.prod(self.lengths(part, shape)) for part in parts)

    def is_as_stored(self, shape: Shape) -> bool:
        """Whether a rule sees the same array with this layout as without."""
        return self.layer_shape(shape) == shape and self.letters != "oi"

    def to_layers(self, x: Any) -> Any:
        """The array with the stack's axes first, and then those of `layer_shape`."""
        shape = self.lengths("s", x.shape) + self.layer_shape(x.shape)
        return jnp.transpose(x, self.axes("sio")).reshape(shape)

    def from_layers(self, x: Any, shape: Shape) -> Any:
        """The inverse of `to_layers`, for an array that had that shape."""
        order = np.argsort(self.axes("sio")).tolist()
        return jnp.transpose(x.reshape(self.lengths("sio", shape)), order)

    def flat_spec(self, spec: PartitionSpec) -> PartitionSpec:
        """How a matrix's layers, inputs and outputs are sharded, if its stored axes are so."""
        stored = dict(enumerate(spec))
        return PartitionSpec(
            *(axes_in(jax.P(*map(stored.get, self.axes(x)))) or None for x in "sio")
        )

    def spread(self, by_layer: Any) -> Any:
        """A number for each layer, with axes of length 1, to broadcast against the array."""
        return jnp.expand_dims(by_layer, self.axes("io"))


def require_rows(layout: Layout | None, feature: str) -> None:
    if layout and not re.fullmatch("io*", layout.letters):
        raise NfoptError(
            f"With the layout {layout.letters!r}, it cannot have {feature}: the first axis must be "
            "the only i, and there must be no s. An embedding table is io in every framework."
        )


def is_vector(shape: Shape, layout: Layout | None) -> bool:
    """Whether the selector `kind` takes it for a vector. So it does for a scalar."""
    return not layout.is_matrix if layout else sum(length > 1 for length in shape) <= 1
