"""Finding how a traced model uses each weight: in products, in lookups, or element by element."""

import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp

from nfopt.jaxprs import axes
from nfopt.jaxprs.axes import EMPTY, Dims, Label, Labels, Shape, shapes_of, union
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.walk import Equation, Flow, source_of

_LOST = Label(source=-1, axis=0, size=2)  # on the axes of what an unknown primitive has made
_ADDS = ("add", "sub", "concatenate", "dynamic_update_slice")


@dataclass
class Uses:
    """What is done with one weight. A set of axes holds their numbers.

    Attributes:
        stacked: The axes that are taken apart whole, by a scan or a batched product.
        scanned: Those that a scan takes apart; or `None` if none takes an array made of it.
        picked: Those of which a part is, as by an index.
        summed, free: Those that a product sums over, and those that go on to its result.
        indexed: Those that a lookup indexes.
        along_data: Those that are added along an axis of the data.
        beside: For each axis, the weights' axes that it is lined up with, element by element.
        partners: Where it is multiplied with another weight: its summed axes, that weight's number
            and that weight's summed axes.
        before: A bit for each weight on which what it is applied to depends.
        is_used: Whether any equation reads it.
        lost: Where it could not be followed.
    """

    shape: Shape
    stacked: set[int] = field(default_factory=set)
    scanned: set[int] | None = None
    picked: set[int] = field(default_factory=set)
    summed: set[int] = field(default_factory=set)
    free: set[int] = field(default_factory=set)
    indexed: set[int] = field(default_factory=set)
    along_data: set[int] = field(default_factory=set)
    beside: dict[int, set[Label]] = field(default_factory=dict)
    partners: set[tuple[frozenset[int], int, frozenset[int]]] = field(default_factory=set)
    before: int = 0
    is_used: bool = False
    lost: str | None = None


class Found(NamedTuple):
    """The uses of each weight, and the labels on the batch axes of matrices' products."""

    uses: list[Uses]
    batched: set[Label]


def find_uses(trace: Trace, weights: Sequence[int]) -> Found:
    """Those of the arguments that have these numbers."""
    shapes = [x.shape for x in trace.types]
    values = [_Value((EMPTY,) * len(shape), kind=_Kind.DATA) for shape in shapes]
    for i, argument in enumerate(weights):
        values[argument] = _Value(axes.labelled(i, shapes[argument]), frozenset({i}), before=1 << i)
    reader = _Reader([Uses(shapes[argument]) for argument in weights])
    trace.walk(reader, values)
    return Found(reader.uses, reader.batched)


class _Kind(enum.IntEnum):
    FIXED = 0  # made from weights and constants alone
    DATA = 1
    ACTIVATION = 2  # made by a product with a weight, or by a lookup in one


class _Value(NamedTuple):
    """`weights` are those that it still stands for: cast, reshaped, masked or standardized."""

    dims: Dims
    weights: frozenset[int] = frozenset()
    kind: _Kind = _Kind.FIXED
    before: int = 0
    is_one_hot: bool = False


class _Operand(NamedTuple):
    """One side of a product, and the labels on its axes. `free` leaves out those of length 1."""

    value: _Value
    summed: Labels
    batched: Labels
    free: Dims


def _merged(inputs: Sequence[_Value], dims: Dims) -> _Value:
    """A weight that meets an activation element by element becomes a part of that."""
    activations = [x for x in inputs if x.kind is _Kind.ACTIVATION]
    kept = [x.weights for x in activations or inputs] if len(activations) < 2 else []
    return _Value(
        dims,
        frozenset().union(*kept),
        max((x.kind for x in inputs), default=_Kind.FIXED),
        functools.reduce(operator.or_, (x.before for x in inputs), 0),
        is_one_hot=len(inputs) == 1 and inputs[0].is_one_hot,
    )


def _own(weight: int, labels: Iterable[Label]) -> set[int]:
    return {x.axis for x in labels if x.source == weight}


class _Reader(Flow[_Value]):
    def __init__(self, uses: list[Uses]) -> None:
        self.uses = uses
        self.batched: set[Label] = set()

    def constant(self, array: Any) -> _Value:
        is_data = jnp.ndim(array) and jnp.issubdtype(array.dtype, jnp.inexact)
        return _Value((EMPTY,) * jnp.ndim(array), kind=_Kind.DATA if is_data else _Kind.FIXED)

    def join(self, one: _Value, other: _Value) -> _Value:
        dims = tuple(map(operator.or_, one.dims, other.dims))
        return _merged([one, other], dims)._replace(is_one_hot=one.is_one_hot and other.is_one_hot)

    def take_apart(self, value: _Value) -> _Value:
        self._note_taken_apart(value, value.dims[0])
        for weight in value.weights if value.kind is _Kind.FIXED else ():
            uses = self.uses[weight]
            uses.scanned = (uses.scanned or set()) | _own(weight, value.dims[0])
        return value._replace(dims=value.dims[1:])

    def put_together(self, value: _Value) -> _Value:
        return value._replace(dims=(EMPTY, *value.dims))

    def primitive(self, equation: Equation, inputs: list[_Value]) -> list[_Value]:
        name, dims = equation.primitive.name, axes.move(equation, [x.dims for x in inputs])
        for weight in (weight for x in inputs for weight in x.weights):
            self.uses[weight].is_used = True
        if dims is None:
            return self._unknown(equation, inputs)
        if name in axes.ONE_FOR_EACH:
            return inputs
        if name in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
            return [self._multiply(equation, inputs, dims[0])]
        if name in ("gather", "dynamic_slice") and inputs[0].weights:
            return [self._look_up(equation, inputs, dims[0])]
        if name in ("squeeze", "reshape", "unstack") and inputs[0].weights and dims:
            self._note_indexed(inputs[0], dims[0])
        if name.startswith("scatter"):
            self._unknown(equation, inputs[1:])  # The labels of what is written are not followed.
        if len(inputs) > 1 and (name in axes.ELEMENTWISE or name in _ADDS):
            dims = [self._meet(equation, inputs, dims[0])]
        results = [_merged(inputs, own) for own in dims]
        return [x._replace(is_one_hot=True) for x in results] if name == "eq" else results

    def _length(self, label: Label) -> int:
        return self.uses[label.source].shape[label.axis]

    def _unknown(self, equation: Equation, inputs: list[_Value]) -> list[_Value]:
        made = _merged(inputs, ())
        for value in (x for x in inputs if x.kind < _Kind.ACTIVATION and equation.outvars):
            for weight in value.weights & {x.source for x in union(value.dims)}:
                self._lose(weight, equation)
                self.uses[weight].before |= made.before & ~value.before
        labels = frozenset({_LOST}) if made.before else EMPTY
        if made.before and made.kind is not _Kind.FIXED:
            made = made._replace(weights=frozenset(), kind=_Kind.ACTIVATION)
        return [made._replace(dims=(labels,) * len(x)) for x in shapes_of(equation.outvars)]

    def _lose(self, weight: int, equation: Equation) -> None:
        uses = self.uses[weight]
        uses.lost = uses.lost or f"{equation.primitive.name} at {source_of(equation)}"

    def _note_taken_apart(self, value: _Value, labels: Iterable[Label]) -> None:
        for x in (x for x in labels if x.source in value.weights):
            is_whole = x.size == self._length(x) and value.kind is _Kind.FIXED
            (self.uses[x.source].stacked if is_whole else self.uses[x.source].picked).add(x.axis)

    def _note_indexed(self, value: _Value, after: Dims) -> None:
        """An axis that an array no longer has `after` an equation was indexed, or unstacked."""
        left = axes.origins(after)
        gone = (x for x in union(value.dims) if x.source in value.weights and x.origin not in left)
        for label in (x for x in gone if self._length(x) > 1):
            self.uses[label.source].picked.add(label.axis)

    def _meet(self, equation: Equation, inputs: list[_Value], dims: Dims) -> Dims:
        """Notes what lines up with the weights. Positions leave no label on the data's axis."""
        for value in (x for x in inputs if x.weights and x.dims and x.kind is _Kind.FIXED):
            others = [x for x in inputs if x is not value and x.dims]
            theirs = [union(x.dims[axis] for x in others) for axis in range(len(dims))]
            kind = max((x.kind for x in others), default=_Kind.FIXED)
            for weight in value.weights:
                own = [(x, axis) for axis, labels in enumerate(value.dims) for x in labels]
                own = [(x, axis) for x, axis in own if x.source == weight and self._length(x) > 1]
                for x, axis in own:
                    alike = (y for y in theirs[axis] if (y.size, y.stride) == (x.size, x.stride))
                    self.uses[weight].beside.setdefault(x.axis, set()).update(alike)
                if equation.primitive.name in _ADDS and kind > _Kind.FIXED:
                    along = self._note_added(equation, weight, own, theirs)
                    dims = axes.dropped(dims, along) if kind is _Kind.ACTIVATION else dims
        return tuple(dims)

    def _note_added(
        self, equation: Equation, weight: int, own: list[tuple[Label, int]], theirs: list[Labels]
    ) -> Labels:
        """A bias lies along other weights' axes alone. Returns the labels that do not."""
        if len({x.axis for x, _ in own}) < 2:
            return EMPTY
        if any(y.source < 0 for _, axis in own for y in theirs[axis]):
            self._lose(weight, equation)
        joined = equation.params.get("dimension")
        along = [(x, axis) for x, axis in own if not theirs[axis] or axis == joined]
        along = along[:-1] if len(along) == len(own) else along  # Raw data has its features last.
        self.uses[weight].along_data.update(x.axis for x, _ in along)
        return frozenset(x for x, _ in along)

    def _look_up(self, equation: Equation, inputs: list[_Value], dims: Dims) -> _Value:
        """A fixed index picks a layer, and as many as there are rows only reorder those."""
        table, *indices = inputs
        shape, sizes = shapes_of(equation.invars)[0], equation.params["slice_sizes"]
        numbers: Any = equation.params.get("dimension_numbers")  # A dynamic slice has none.
        batched = numbers.operand_batching_dims if numbers else ()
        count = shapes_of(equation.invars)[1][:-1] if numbers else ()  # the indices' shape
        cut = [
            axis for axis, size in enumerate(sizes) if size < shape[axis] and axis not in batched
        ]
        read, made = union(table.dims[axis] for axis in cut), _merged(inputs, dims)
        self._note_taken_apart(table, union(table.dims[axis] for axis in batched))

        is_fixed = all(x.kind is _Kind.FIXED for x in indices)
        if is_fixed and count == ():
            self._note_indexed(table, dims)
            return made
        if is_fixed and len(cut) == 1 and count == (shape[cut[0]],):
            own = (x if i in numbers.offset_dims else read for i, x in enumerate(dims))
            return made._replace(dims=tuple(own))
        for weight in table.weights if table.kind < _Kind.ACTIVATION else ():
            self.uses[weight].indexed |= _own(weight, read)
        return made._replace(
            dims=axes.dropped(dims, read), weights=table.weights, kind=_Kind.ACTIVATION
        )

    def _multiply(self, equation: Equation, inputs: list[_Value], dims: Dims) -> _Value:
        """The side that is most like a weight is the matrix. If they tie, both are its factors."""
        sides, made = _operands(equation, inputs), _merged(inputs, dims)
        for weight in (x for side in sides for x in side.value.weights if self.uses[x].lost):
            self.uses[weight].before |= made.before & ~(1 << weight)
        ranks = [{weight: self._rank(weight, x) for weight in x.value.weights} for x in sides]
        best = [max(own.values(), default=()) for own in ranks]
        matrices = [
            [w for w in own if own[w] and x == max(best)]
            for own, x in zip(ranks, best, strict=True)
        ]
        if not any(matrices):
            return made if not any(x.summed for x in sides) else made._replace(weights=frozenset())
        if all(matrices):
            return self._note_factors(equation, sides, matrices, made)
        side, other = sides if matrices[0] else sides[::-1]
        for weight in matrices[0] or matrices[1]:
            uses, summed = self.uses[weight], _own(weight, side.summed)
            if other.value.is_one_hot:
                uses.indexed |= summed
                continue
            uses.summed |= summed
            uses.free |= _own(weight, union(side.free))
            uses.stacked |= _own(weight, side.batched)
            uses.before |= other.value.before
        if side.free:
            self.batched |= side.batched | other.batched
        for weight in other.value.weights if other.value.kind is _Kind.FIXED else ():
            if _own(weight, other.summed):  # Learned queries are the matrix's data.
                self.uses[weight].along_data |= _own(weight, union(other.free))
        rows = side.value.weights if other.value.is_one_hot else frozenset()
        return made._replace(weights=rows, kind=_Kind.ACTIVATION)

    def _rank(self, weight: int, side: _Operand) -> tuple[bool, ...]:
        """How much like a matrix the weight is here. A gain that is folded in is not at all."""
        free = [bool(_own(weight, labels)) for labels in side.free]
        is_fixed, is_factor = side.value.kind is _Kind.FIXED, bool(self.uses[weight].partners)
        has_both = any(free) or is_factor
        if not _own(weight, side.summed) or not (has_both or (is_fixed and not free)):
            return ()
        return has_both, is_fixed, all(free) or is_factor

    def _note_factors(
        self, equation: Equation, sides: list[_Operand], matrices: list[list[int]], made: _Value
    ) -> _Value:
        """Which factor comes first shows only when their product is used."""
        if not all(side.free for side in sides):  # as in a norm
            return made._replace(weights=frozenset())
        inner, *outer = (
            math.prod(x.size for x in labels if x.source == matrices[i][0])
            for i, labels in ((0, sides[0].summed), *enumerate(union(x.free) for x in sides))
        )
        if inner >= min(outer) and matrices[0] != matrices[1]:  # One may be learned queries.
            for weight in (*matrices[0], *matrices[1]):
                self._lose(weight, equation)
            return made._replace(weights=frozenset(), kind=_Kind.ACTIVATION)
        for ours, theirs in ((0, 1), (1, 0)):
            side, other = sides[ours], sides[theirs]
            for weight in matrices[ours]:
                uses, summed = self.uses[weight], frozenset(_own(weight, side.summed))
                uses.stacked |= _own(weight, side.batched)
                uses.partners |= {
                    (summed, x, frozenset(_own(x, other.summed))) for x in matrices[theirs]
                }
        return made


def _operands(equation: Equation, inputs: list[_Value]) -> list[_Operand]:
    """The two sides of a product or a convolution."""
    shapes, params = shapes_of(equation.invars), equation.params
    if "feature_group_count" not in params:
        return [
            _Operand(
                value,
                union(value.dims[i] for i in own.summed),
                union(value.dims[i] for i in own.batched),
                tuple(
                    x for i, x in enumerate(value.dims) if shape[i] > 1 and i not in sum(own, ())
                ),
            )
            for value, shape, own in zip(inputs, shapes, axes.product_axes(equation), strict=False)
        ]

    def members(side: int, axis: int) -> Labels:
        """Under vmap, the members of an ensemble become groups, and the channels' major part."""
        labels, length = inputs[side].dims[axis], shapes[side][axis]
        major = (x for x in labels if x.stride > 1 and x.stride * x.size == length)
        return frozenset(x for x in major if params["feature_group_count"] % x.size == 0)

    (_, channels, *_), (outputs, *summed), _ = params["dimension_numbers"]
    kernel, batched = inputs[1], members(1, outputs)
    free = (kernel.dims[outputs] - batched,) * (shapes[1][outputs] > 1)
    return [
        _Operand(inputs[0], EMPTY, members(0, channels), ()),
        _Operand(kernel, union(kernel.dims[axis] for axis in summed), batched, free),
    ]
