"""How the results of a batch's parts make those of the whole batch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nfopt.arrays.trees import Flat
from nfopt.errors import NfoptError, brief, located, some
from nfopt.hypers import Hyper
from nfopt.jaxprs import examples, extract, terms as algebra
from nfopt.jaxprs.examples import MismatchError
from nfopt.jaxprs.terms import GROWING, MEAN, PLAIN, SIZE, TOTAL, Count, Over, Source, Term
from nfopt.jaxprs.values import Value
from nfopt.plan.selectors import matching
from nfopt.train.loss import Results
from nfopt.train.program import Arguments, Program

WAYS = Hyper(kind="static", choices=("mean", "sum", "max", "min", "join", "first"))
_LOOP = "a loop in Python"
_SUMS = {TOTAL, SIZE}


class Reduction(NamedTuple):
    """That of one result.

    Attributes:
        way: One of `WAYS`.
        weight: For a mean: a divisor in the loss; "given", for the step's `weight`; or `None`.
        offset: For a sum, what each part has and the whole has once: the "rest" without any sum
            over examples, the "old" value of a model state, or nothing.
        axis: For a join.
    """

    way: str
    weight: Count | str | None = None
    offset: str | None = None
    axis: int = 0


def checked(reduce: Any) -> dict[str, str]:
    """The argument of `make_train_step`."""
    if not isinstance(reduce, Mapping) or not all(isinstance(name, str) for name in reduce):
        raise NfoptError(f'reduce must be a dict such as {{"tokens": "sum"}}, got {brief(reduce)}.')
    for name, way in reduce.items():
        (WAYS if name != "loss" else Hyper(kind="static", choices=WAYS.choices[:2])).check(
            f"reduce[{name!r}]", way
        )
    return dict(reduce)


def names_of(results: Results) -> list[str]:
    """For each leaf in turn: `loss`, a metric's name, or a path in the model state."""
    trees = (Flat.of(tree).leaves for tree in results[1:])
    return ["loss", *(path for tree in trees for path, x in tree.items() if x is not None)]


class Reductions:
    """For each leaf of the loss's results, the first of which is the loss.

    Args:
        parts, micro_batches: How many the whole batch is cut into, and each device's slice.
        given: What the user has said, by name or glob.
        has_weight: Whether the user has given the loss's weight.
    """

    def __init__(
        self,
        program: Program,
        parts: int,
        micro_batches: int,
        given: Mapping[str, str],
        has_weight: bool,
    ) -> None:
        self.program, self.parts, self.micro_batches = program, parts, micro_batches
        self.usual = Reduction("mean", "given" if has_weight else None)
        shapes = Results(*program.trace().shapes)
        names, kinds = names_of(shapes), jax.tree.leaves(shapes)
        self._first_state = len(kinds) - len(jax.tree.leaves(shapes.model_state))
        with located("reduce"):
            chosen = {
                x: way
                for glob, way in reversed(list(given.items()))
                for x in matching(glob, names, {}, "glob")
            }
        self._size, values = self._follow()
        if "loss" not in chosen:
            _refuse_recurrence(
                {x: value for x, value in zip(names, values, strict=True) if x not in chosen}
            )
        self.each = [
            self._choose(i, name, value, kind.dtype, chosen.get(name))
            for i, (name, value, kind) in enumerate(zip(names, values, kinds, strict=True))
        ]

    def _follow(self) -> tuple[int, list[Value]]:
        """The results' values, and the size of the batch in the trace that they are of.

        That is the first of some pairs of sizes for which the loss can be traced, and alike. A part
        of one example is traced otherwise than a larger one, so it comes last.
        """
        program, growths = self.program, 0
        part, whole = program.size, program.size * self.parts
        pairs = [(part, whole), (whole, 2 * whole), (part, part // 2 if part > 3 else part + 1)]
        for size, other in pairs if part > 1 else [pairs[1], (2, 3), pairs[0]]:
            try:
                traces = program.trace(size), program.trace(other)
            except Exception:  # The model is not written for that size.
                continue
            try:
                values, self._summands = examples.follow(*traces, other / size, program.sources)
                return size, values
            except MismatchError:
                more = traces[1].count_equations() - traces[0].count_equations()
                growths += more * (other - size) > 0
        values, self._summands = examples.follow(
            program.trace(), program.trace(), 1, program.sources
        )
        return part, [_unfollowed(x, _LOOP if growths > 1 else None) for x in values]

    def _choose(
        self, index: int, name: str, value: Value, dtype: Any, way: str | None
    ) -> Reduction:
        is_state = index >= self._first_state
        found = self._place(value, is_state)
        if way is not None:
            return self._as_given(index, way, found, value)
        if index == 0:
            return self._of_loss(found, value)
        is_whole = not jnp.issubdtype(dtype, jnp.inexact) and (is_state or dtype != jnp.bool_)
        if is_whole and (found is None or found.way == "mean"):
            return self._of_integer(name, value, is_state)
        if (
            found is None
            and len(known := _known(value)) > 1
            and (known & _SUMS or not self.usual.weight)
        ):
            raise NfoptError(
                f"{name!r} adds up terms that the batch's parts make in different ways, as a sum "
                f'and a mean. Return each apart, or pass reduce={{"{name}": "mean"}}.'
            )
        return found or self.usual

    def _place(self, value: Value, is_state: bool) -> Reduction | None:
        rest = value.terms - {PLAIN}
        if value.axes:
            return Reduction("join", axis=value.axes[0]) if len(value.axes) == 1 else None
        if over := algebra.extreme(value.terms):
            return Reduction("max" if over is Over.MAX else "min")
        if rest and rest <= _SUMS:
            return Reduction("sum", offset="rest" if PLAIN in value.terms else None)
        if rest == {MEAN}:  # BatchNorm's statistics leave out a part that is all padding.
            return self.usual if is_state else Reduction("mean")
        divisors = {x.divisor for x in _known(value)}
        is_ratio = all(x.over is Over.OTHER or (x.over, x.power) == (Over.SUM, 0) for x in rest)
        if (
            is_ratio
            and len(divisors) == 1
            and (divisor := divisors.pop())
            and self._can_weigh(divisor)
        ):
            return Reduction("mean", divisor)
        return None

    def _as_given(self, index: int, way: str, found: Reduction | None, value: Value) -> Reduction:
        if way == "mean":  # It may only say that a recurrence is meant.
            keeps = value.through and found and found.way == way and not self.usual.weight
            return found if found and keeps else self.usual
        if found and found.way == way:
            return found
        offset = None
        if way == "sum" and index >= self._first_state:
            argument = self.program.fields.index("model_state") + index - self._first_state
            depends = jax.tree.leaves(self.program.trace().dependent_results(argument))
            offset = "old" if depends[index] else None
        return Reduction(way, offset=offset, axis=min(value.axes, default=0))

    def _of_loss(self, found: Reduction | None, value: Value) -> Reduction:
        if found and found.way == "sum":
            return found
        if value.terms & {*_SUMS, GROWING}:
            raise NfoptError(
                "The batch is split, and the loss has a sum over the examples beside a mean, or "
                "inside another function, so the parts' losses do not tell the whole's. Make it a "
                'mean, or pass reduce={"loss": "sum"} or {"loss": "mean"} to say how they add up.'
            )
        if self.usual.weight or (found is None and _known(value) <= {MEAN}):
            return self.usual
        if found and found.way == "mean":
            return found
        raise NfoptError(
            "The batch is split, and the loss is no mean with one divisor, so the parts' losses do "
            "not tell the whole's. Pass weight=, a function from a batch to what the loss is a "
            "mean over, such as mask.sum(). To weigh the parts alike, pass "
            'reduce={"loss": "mean"}.'
        )

    def _of_integer(self, name: str, value: Value, is_state: bool) -> Reduction:
        is_same = Source.COLLECTIVE in value.sources and self.micro_batches == 1
        if is_same or (algebra.is_constant(value.terms) and Source.BATCH not in value.sources):
            return Reduction("first") if is_state else self.usual
        raise NfoptError(
            f"The batch is split, and {name!r} is an integer or a flag that is no sum, maximum or "
            "minimum over its examples. Say what the parts' make, as in "
            f'reduce={{"{name}": "sum"}}; or '
            f"{some(WAYS.choices[:1] + WAYS.choices[2:])}."
        )

    def _can_weigh(self, divisor: Count) -> bool:
        """A part that is repeated has a multiple of its count, unless that is of random draws."""
        if not divisor.place or (
            self._size != self.program.size and divisor.sources & (Source.KEY | Source.PARAMS)
        ):
            return False
        found = jax.eval_shape(functools.partial(self.weight, divisor), self.program.like)
        return found is not None and found.size == 1

    def weight(self, divisor: Count, args: Arguments) -> jax.Array | None:
        """A part's count."""
        program, leaves = self.program, self._leaves(args)
        trace, widener = program.trace(self._size), program.widener(self._size)
        find = functools.partial(extract.value_at, trace, widener, divisor.place, divisor.index)
        skipped = Source.PARAMS & ~divisor.sources
        pairs = zip(leaves, program.sources, strict=True)
        found = find([None if own & skipped else x for x, own in pairs])
        found = find(leaves) if found is None else found
        repeats = self._size // program.size
        return None if found is None else jax.lax.stop_gradient(jnp.asarray(found, float)) / repeats

    def rests(self, args: Arguments) -> list[Any]:
        """The results' leaves, without any sum over examples."""
        trace, widener = self.program.trace(self._size), self.program.widener(self._size)
        return extract.without_sums(trace, widener, self._summands, self._leaves(args))

    def _leaves(self, args: Arguments) -> Sequence[Any]:
        repeats = self._size // self.program.size
        repeated = jax.tree.map(lambda x: jnp.concatenate([x] * repeats), args.examples)
        return self.program.cast(args._replace(examples=repeated))


def _unfollowed(value: Value, through: str | None) -> Value:
    """One trace alone tells whether it goes by the batch, and is divided by a number of that."""
    if Source.BATCH not in value.sources:
        return Value(sources=value.sources)
    has_divisor = Source.RATIO in value.sources and Source.COLLECTIVE not in value.sources
    divisor = Count(-1, (), 0, value.sources, 0) if has_divisor else None
    return Value(algebra.only(Term(Over.OTHER, 0, divisor)), (), value.sources, through)


def _known(value: Value) -> set[Term]:
    """Its terms that depend on the batch in a known way, or have a divisor."""
    return {x for x in value.terms - {PLAIN} if x.over is not Over.OTHER or x.divisor}


def _refuse_recurrence(values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        if value.through:
            more = ", and weight= for a masked mean" if value.through == _LOOP else ""
            raise NfoptError(
                f"The batch would be cut along an axis that the model runs through, in "
                f"{value.through}, which changes {name!r}. If the examples are on another axis, as "
                "in (time, examples), pass batch_axis=1 to make_train_step. If each part is meant "
                f'to run alone, pass reduce={{"{name}": "mean"}}{more}.'
            )
