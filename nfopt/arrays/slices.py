"""One of the equal slices of an array, such as a layer of a stack."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax

from nfopt.arrays import offload
from nfopt.arrays.layouts import Shape
from nfopt.arrays.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slice:
    """Number `index` of `count`, along an axis that it keeps. Without one, it is the whole."""

    index: Any = 0
    count: int = field(default=1, metadata={"static": True})
    axis: int | None = field(default=None, metadata={"static": True})

    def along(self, axis: int | None) -> Self:
        return dataclasses.replace(self, axis=axis)

    def whole_shape(self, shape: Shape) -> Shape:
        """That of an array whose slice has this one."""
        return tuple(n * self.count if i == self.axis else n for i, n in enumerate(shape))

    def shape_in(self, whole: Shape) -> Shape:
        return tuple(n // self.count if i == self.axis else n for i, n in enumerate(whole))

    def take(self, array: Any) -> Any:
        if self.axis is None:
            return array
        size = array.shape[self.axis] // self.count
        start = offload.send_back(self.index * size, array)
        return jax.lax.dynamic_slice_in_dim(
            array, start, size, self.axis, allow_negative_indices=False
        )

    def put(self, array: Any, part: Any) -> Any:
        """The array with that slice, in the memory that it is in."""
        part = offload.send_back(part, array)
        if self.axis is None:
            return part
        start = offload.send_back(self.index * part.shape[self.axis], array)
        return jax.lax.dynamic_update_slice_in_dim(
            array, part, start, self.axis, allow_negative_indices=False
        )


WHOLE = Slice()


class Slices(NamedTuple):
    """A slice of a parameter, and by name the matching one of each array of its state."""

    param: Slice
    state: dict[str, PyTree]
