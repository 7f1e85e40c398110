"""The gradients, the metrics and the new model state for one batch, however it is split."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import widen
from nfopt.arrays.shardings import constrained
from nfopt.arrays.sparse import is_sparse
from nfopt.arrays.trees import Flat, PyTree
from nfopt.autodiff import differentiate
from nfopt.jaxprs.terms import Count
from nfopt.train import batches, scaling
from nfopt.train.averaging import Arrays, Averager, Outcome, Part
from nfopt.train.program import Arguments, Program, is_key
from nfopt.train.reductions import Reduction, Reductions


class Gradients(NamedTuple):
    """The whole batch's. `weight` is its count of examples, or what the step's `weight` gives."""

    grads: Arrays
    metrics: dict[str, jax.Array]  # with "loss"
    model_state: PyTree
    weight: jax.Array


@dataclass(frozen=True)
class Objective:
    """The user's loss on one batch, as a function of the trained parameters alone.

    Attributes:
        reductions: `None` if the batch is not split.
        weight_fn: The step's `weight`, for a part's examples.
        scale: That of the loss, for the backward pass alone.
        tables: The paths whose gradients are sparse.
        specs: For FSDP, how each gradient is to be sharded.
    """

    program: Program
    averager: Averager
    reductions: Reductions | None
    weight_fn: Callable[[PyTree], Any] | None
    scale: jax.Array | None
    tables: Collection[str]
    on_dense: str
    specs: Mapping[str, Any]

    def on_part(self, trained: Arrays, part: Part, factor: jax.Array | None = None) -> Outcome:
        """`factor` is one on the gradients alone."""
        loss = functools.partial(self._loss, part=part, factor=factor)
        (_, results), grads = differentiate(loss, trained, self.tables, self.on_dense)
        for path in (path for path in grads if path in self.specs and not is_sparse(grads[path])):
            grads[path] = constrained(grads[path], self.specs[path])
        grads = grads if self.scale is None else scaling.unscaled(grads, self.scale)
        return Outcome(grads, results)

    def on_batch(self, evaluate: Callable[[Part], Outcome]) -> Outcome:
        """The whole batch's outcome, from that of each part."""
        each = self.reductions.each if self.reductions else [Reduction("mean", self._given)]
        main = Reduction("mean") if each[0].way == "sum" else each[0]  # See `_loss`.
        alike = (main, Reduction("first"))
        apart = {
            i: how for i, how in enumerate(each) if i and (how not in alike or self._is_odd(i, how))
        }
        outcome = self.averager(evaluate, self._shares(main.weight), apart)
        for i, how in apart.items():
            stack, offset = outcome.results[i], self._offset(i, how)
            outcome.results[i] = self.averager.combine(stack, how, self._shares(how.weight), offset)
        return outcome

    def finish(self, outcome: Outcome) -> Gradients:
        loss, metrics, model_state = self.program.results_from(
            [outcome.results[i] for i in range(len(outcome.results))]
        )
        metrics = jax.tree.map(widen, {"loss": loss, **metrics})
        if self.weight_fn:
            weight = self.averager.total(self._given_weights)
        else:
            weight = jnp.asarray(
                self.averager.count * batches.size_of(self.averager.first.examples), float
            )
        return Gradients(outcome.grads, metrics, model_state, weight)

    @property
    def _given(self) -> str | None:
        return "given" if self.weight_fn else None

    @functools.cached_property
    def _given_weights(self) -> jax.Array:
        assert self.weight_fn is not None
        return self.averager.weigh(self.weight_fn)

    def _is_odd(self, index: int, how: Reduction) -> bool:
        """The loop averages floats, and takes the first of all else."""
        is_float = jnp.issubdtype(
            jax.tree.leaves(self.program.trace().shapes)[index].dtype, jnp.inexact
        )
        return is_float != (how.way == "mean")

    def _shares(self, weight: Count | str | None) -> jax.Array | None:
        """Those of this device's parts in a mean. `None` is for equal ones."""
        if weight is None:
            return None
        if isinstance(weight, str):
            total = self.averager.total(self._given_weights)
            return self._given_weights / jnp.where(total != 0, total, 1)
        reductions: Any = self.reductions
        weights = self.averager.map(
            lambda part: reductions.weight(weight, self._arguments({}, part))
        )
        total, least = self.averager.total(weights), weight.least or 0
        # A part that has less than `least` has divided by that.
        shares = jnp.where(weights != 0, jnp.maximum(weights, least), 0) if least else weights
        shares /= jnp.where(total != 0, jnp.maximum(total, least) if least else total, 1)
        # Over nothing, each part gives what the whole would.
        return jnp.where(total != 0, shares, 1 / self.averager.count)

    @functools.cached_property
    def _rests(self) -> list[Any]:
        assert self.reductions is not None
        return self.reductions.rests(self._arguments({}, self.averager.first))

    def _offset(self, index: int, how: Reduction) -> Any:
        if how.offset == "old":
            old = jax.tree.leaves(self.program.like.model_state)
            return old[index - len(jax.tree.leaves(self.program.trace().shapes))]
        return self._rests[index] if how.offset else 0

    def _arguments(self, trained: Arrays, part: Part) -> Arguments:
        like = self.program.like
        leaves, structure = jax.tree.flatten(like.model_state)
        for i in self.program.find_keys("model_state") if self.reductions else ():
            leaves[i] = _own_keys(leaves[i], part.index)
        return like._replace(
            params=Flat.of(like.params).rebuild(trained),
            model_state=jax.tree.unflatten(structure, leaves),
            key=part.key,
            examples=part.examples,
        )

    def _loss(
        self, trained: Arrays, part: Part, factor: jax.Array | None
    ) -> tuple[jax.Array, Arrays]:
        args = self._arguments(trained, part)
        loss, *others = jax.tree.leaves(self.program(args))
        if self.reductions and (how := self.reductions.each[0]).way == "sum":
            # The mean of these is the sum over all examples, with one of whatever else is added.
            rest = self.reductions.rests(args)[0] if how.offset else 0
            loss = self.averager.count * (loss - rest) + rest
        scaled = loss if self.scale is None else loss * self.scale.astype(loss.dtype)
        scaled = scaled if factor is None else scaled * factor.astype(loss.dtype)
        return scaled, dict(enumerate([loss, *others]))


def _own_keys(keys: jax.Array, index: jax.Array) -> jax.Array:
    """Keys from a model state, for that part. The first keeps them, and its new state is kept."""
    typed = keys if is_key(keys) else jax.random.wrap_key_data(keys)
    folded = jax.vmap(jax.random.fold_in, (0, None))(typed.ravel(), index).reshape(typed.shape)
    data = jnp.where(index == 0, jax.random.key_data(typed), jax.random.key_data(folded))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys)) if is_key(keys) else data
