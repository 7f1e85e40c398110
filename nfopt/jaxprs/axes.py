"""Following the axes of some arguments through the primitives that only move or combine them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nfopt.jaxprs.walk import Equation

Shape = tuple[int, ...]


class Label(NamedTuple):
    """An axis of an argument, as it lies in an axis of another array.

    A reshape may join it with others. It then runs through `size` values, `stride` elements apart.
    """

    source: int
    axis: int
    size: int
    stride: int = 1

    @property
    def origin(self) -> tuple[int, int]:
        return self.source, self.axis


Labels = frozenset[Label]
Dims = tuple[Labels, ...]  # for each axis of an array
EMPTY: Labels = frozenset()

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite layout_constraint le le_to lgamma log log1p
    logistic lt lt_to max min mul name ne neg nextafter not or pow pvary real reduce_precision rem
    reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
_IN_PLACE = """
    all_gather all_gather_invariant concatenate cumlogsumexp cummax cummin cumprod cumsum
    dynamic_slice dynamic_update_slice pad pmax pmin ppermute psum psum_invariant reduce_scatter
    reduce_window_max reduce_window_min reduce_window_sum rev slice sort split tile top_k
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
IN_PLACE = frozenset(_IN_PLACE.split())  # Each axis stays where it is, and may change its length.
ONE_FOR_EACH = frozenset({"device_put", "optimization_barrier"})  # Each result is one operand.


def labelled(source: int, shape: Shape) -> Dims:
    """An argument's own axes."""
    return tuple(frozenset({Label(source, axis, size)}) for axis, size in enumerate(shape))


def union(dims: Iterable[Labels]) -> Labels:
    return EMPTY.union(*dims)


def origins(dims: Iterable[Labels]) -> set[tuple[int, int]]:
    return {label.origin for labels in dims for label in labels}


def dropped(dims: Dims, labels: Labels) -> Dims:
    """Without any label of the axes that these stand for."""
    gone = origins([labels])
    return tuple(frozenset(x for x in own if x.origin not in gone) for own in dims)


def without(dims: Sequence[Labels], axes: Iterable[int]) -> Dims:
    dropped = set(axes)
    return tuple(labels for axis, labels in enumerate(dims) if axis not in dropped)


def shapes_of(variables: Sequence[Any]) -> list[Shape]:
    return [getattr(var.aval, "shape", ()) for var in variables]


def move(equation: Equation, inputs: Sequence[Dims]) -> list[Dims] | None:
    """The labels of an equation's results. `None` if it is not known what becomes of them."""
    name, results = equation.primitive.name, shapes_of(equation.outvars)
    if name in ONE_FOR_EACH:
        return list(inputs)
    if name in ELEMENTWISE or name in IN_PLACE or name.startswith("scatter"):
        operands = list(zip(inputs, shapes_of(equation.invars), strict=True))
        operands = operands[:1] if name.startswith("scatter") else operands
        if all(len(shape) in (0, len(results[0])) for _, shape in operands):
            return [_by_position(operands, result) for result in results]
    if name in _MOVES:
        return [_MOVES[name](equation, *inputs)] * len(results)
    return None


def is_plain(name: str) -> bool:
    """Whether that primitive works alike in any float dtype."""
    return name in ELEMENTWISE or name in IN_PLACE or name in _MOVES


def resized(labels: Labels, old: int, new: int) -> Labels:
    """Those of an axis whose length changes. Along one that is broadcast, nothing varies."""
    if old == new:
        return labels
    return frozenset(x._replace(size=new, stride=1) for x in labels) if old > 1 else EMPTY


def _by_position(operands: Sequence[tuple[Dims, Shape]], result: Shape) -> Dims:
    return tuple(
        union(resized(dims[axis], shape[axis], length) for dims, shape in operands if shape)
        for axis, length in enumerate(result)
    )


def _broadcast(equation: Equation, dims: Dims) -> Dims:
    (old,), (new,) = shapes_of(equation.invars), shapes_of(equation.outvars)
    source = {axis: i for i, axis in enumerate(equation.params["broadcast_dimensions"])}
    return tuple(
        resized(dims[source[axis]], old[source[axis]], length) if axis in source else EMPTY
        for axis, length in enumerate(new)
    )


def _reshape(equation: Equation, dims: Dims) -> Dims:
    """Each label goes to the axes whose range of strides overlaps its own."""
    (old,), (new,) = shapes_of(equation.invars), shapes_of(equation.outvars)
    if order := equation.params["dimensions"]:
        dims, old = tuple(dims[axis] for axis in order), tuple(old[axis] for axis in order)
    if 0 in old:
        return (EMPTY,) * len(new)
    spans = [
        (x, step * x.stride, step * min(x.stride * x.size, old[axis]))
        for axis, labels in enumerate(dims)
        for step in [math.prod(old[axis + 1 :])]
        for x in labels
    ]

    def between(low: int, high: int) -> Labels:
        overlaps = ((x, max(start, low), min(stop, high)) for x, start, stop in spans)
        return frozenset(
            x._replace(size=-(-stop // start), stride=start // low)
            for x, start, stop in overlaps
            if start < stop
        )

    return tuple(between(math.prod(new[i + 1 :]), math.prod(new[i:])) for i in range(len(new)))


def _stack(equation: Equation, *inputs: Dims) -> Dims:
    dims, axis = tuple(map(union, zip(*inputs, strict=True))), equation.params["axis"]
    return (*dims[:axis], EMPTY, *dims[axis:])


def _gather(equation: Equation, operand: Dims, indices: Dims) -> Dims:
    """An axis that is looked up loses its labels, and those of the indices take its place."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    (shape, _), (result,) = shapes_of(equation.invars), shapes_of(equation.outvars)
    sliced = map(resized, operand, shape, sizes)
    kept = iter(without(list(sliced), numbers.collapsed_slice_dims + numbers.operand_batching_dims))
    by_index = list(indices[:-1])
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for own, axis in pairs:
        by_index[axis] |= operand[own]
    others = iter(by_index)
    return tuple(next(kept if i in numbers.offset_dims else others) for i in range(len(result)))


class Product(NamedTuple):
    """The axes of one operand of a matrix product. The rest are *free*, and go on to the result."""

    summed: tuple[int, ...]
    batched: tuple[int, ...]


def product_axes(equation: Equation) -> tuple[Product, Product]:
    """Those of a `dot_general`, or of a ragged one, whose groups are like a batch."""
    ragged = equation.params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"]
    left, right = (Product(tuple(x), tuple(y)) for x, y in zip(*numbers, strict=True))
    groups = tuple(ragged.rhs_group_dimensions) if ragged else ()
    return left, right._replace(batched=right.batched + groups)


def _product(equation: Equation, left: Dims, right: Dims, *_: Dims) -> Dims:
    ours, theirs = product_axes(equation)
    batch = [left[a] | right[b] for a, b in zip(ours.batched, theirs.batched, strict=False)]
    free = without(left, ours.summed + ours.batched) + without(
        right, theirs.summed + theirs.batched
    )
    rank = len(shapes_of(equation.outvars)[0])  # A ragged sum has its groups first.
    return (EMPTY,) * (rank - len(batch) - len(free)) + (*batch, *free)


def _convolution(equation: Equation, images: Dims, kernel: Dims) -> Dims:
    of_images, of_kernel, of_result = equation.params["dimension_numbers"]
    (old, _), (new,) = shapes_of(equation.invars), shapes_of(equation.outvars)
    dims = {
        b: resized(images[a], old[a], new[b]) for a, b in zip(of_images, of_result, strict=True)
    }
    dims[of_result[1]] = kernel[of_kernel[0]]
    return tuple(dims[axis] for axis in range(len(new)))


def _reduce(equation: Equation, dims: Dims) -> Dims:
    return without(dims, equation.params["axes"])


_REDUCTIONS = ("sum", "prod", "max", "min", "and", "or", "xor")
_MOVES: dict[str, Callable[..., Dims]] = {
    **dict.fromkeys(("argmax", "argmin", *(f"reduce_{name}" for name in _REDUCTIONS)), _reduce),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "gather": _gather,
    "ragged_dot_general": _product,
    "reshape": _reshape,
    "squeeze": lambda equation, dims: without(dims, equation.params["dimensions"]),
    "stack": _stack,
    "transpose": lambda equation, dims: tuple(dims[i] for i in equation.params["permutation"]),
    "unstack": lambda equation, dims: without(dims, [equation.params["axis"]]),
}
