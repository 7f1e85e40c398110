"""The loss and its gradients on one batch, averaged over micro-batches and devices."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.dtypes import widen
from nfopt.arrays.shardings import constrained
from nfopt.arrays.sparse import PADDING, SparseGrad, is_sparse, psum
from nfopt.arrays.trees import Flat, PyTree, is_trainable, map_floats
from nfopt.autodiff import differentiate
from nfopt.backend.memory_order import row_major
from nfopt.errors import NfoptError, some
from nfopt.plan.model import find_verdicts
from nfopt.plan.roles import Verdict
from nfopt.train import batches, scaling
from nfopt.train.loss import Loss

Arrays = dict[str, Any]  # by path


class Outcome(NamedTuple):
    grads: Arrays
    metrics: dict[str, jax.Array]  # with "loss"
    model_state: PyTree


@dataclass(frozen=True)
class Objective:
    """The user's loss as a function of the trained parameters alone."""

    loss: Loss
    params: Flat
    model_state: PyTree
    keywords: Mapping[str, PyTree]
    scale: jax.Array | None  # of the loss, for the backward pass alone
    compute_dtype: Any
    tables: Collection[str]  # the paths whose gradients are sparse
    on_dense: str
    specs: Mapping[str, Any]  # for FSDP, how each gradient is to be sharded

    def __call__(self, trained: Arrays, key: jax.Array, batch: PyTree) -> Outcome:
        batch, keywords = self._cast((batch, self.keywords))
        loss = functools.partial(self._loss, key=key, batch=batch, keywords=keywords)
        (_, (metrics, model_state)), grads = differentiate(
            loss, trained, self.tables, self.on_dense
        )
        for path in (path for path in grads if path in self.specs and not is_sparse(grads[path])):
            grads[path] = constrained(grads[path], self.specs[path])
        grads = grads if self.scale is None else scaling.unscaled(grads, self.scale)
        return Outcome(row_major(grads), metrics, model_state)

    def read(self, key: jax.Array, batch: PyTree) -> dict[str, Verdict]:
        """How the loss uses each parameter."""
        others = self.model_state, key, *self._cast((batch, self.keywords))
        params = self._cast(self.params.rebuild({}))
        return find_verdicts(lambda params, rest: self.loss(params, *rest), params, others)

    def _cast(self, tree: PyTree) -> PyTree:
        if self.compute_dtype is None:
            return tree
        return map_floats(lambda x: x.astype(self.compute_dtype), tree)

    def _loss(
        self, trained: Arrays, key: jax.Array, batch: PyTree, keywords: Any
    ) -> tuple[jax.Array, Any]:
        params = self._cast(self.params.rebuild(trained))
        loss, *rest = self.loss(params, self.model_state, key, batch, keywords)
        return loss if self.scale is None else loss * self.scale.astype(loss.dtype), rest


class Averager:
    """Takes weighted means over the parts of one batch: each device's micro-batches."""

    def __init__(
        self,
        parts: PyTree,
        key: jax.Array,
        weight_fn: Callable[[PyTree], Any] | None,
        axis_name: Any,
    ) -> None:
        self.parts, self.axis_name, micro_batches = parts, axis_name, batches.size_of(parts)
        self.count = micro_batches * (1 if axis_name is None else jax.lax.axis_size(axis_name))
        self.is_weighted = weight_fn is not None
        # A part's key goes by its place in the whole batch, however that is spread over devices.
        first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * micro_batches
        self.keys = jax.vmap(lambda i: jax.random.fold_in(key, first + i))(
            jnp.arange(micro_batches)
        )
        weights = jax.vmap(weight_fn or batches.size_of)(self.parts)
        if jnp.shape(weights) != (micro_batches,):
            raise NfoptError(
                "The weight function must return one number for a batch, such as mask.sum(); "
                f"got shape {jnp.shape(weights)[1:]}."
            )
        weights = jnp.asarray(weights, float)
        self.weight = self.count * weights[0]
        if self.is_weighted:
            self.weight = self._sum_over_devices(jnp.sum(weights))
        self.shares = weights / jnp.where(self.weight != 0, self.weight, 1)

    def first_part(self) -> tuple[jax.Array, PyTree]:
        """Its key, and its examples."""
        return jax.tree.map(lambda x: x[0], (self.keys, self.parts))

    def __call__(self, evaluate: Callable[[jax.Array, PyTree], Outcome]) -> Outcome:
        """The mean of `evaluate(key, part)`. What is not a float comes from the first part."""
        total = self._sum(evaluate)
        self._check_metrics(total.metrics)
        if self.is_weighted or self.count == 1:
            return total
        # Divided last, where XLA fuses it with the update. Before the sum, it is a pass of its own.
        return map_floats(lambda x: x / self.count, total)

    def _check_metrics(self, metrics: PyTree) -> None:
        size = jax.tree.leaves(self.parts)[0].shape[1]
        by_example = [p for p, x in Flat.of(metrics).leaves.items() if np.shape(x)[:1] == (size,)]
        if by_example and self.count > 1:
            warnings.warn(
                f"Metrics are averaged over the {self.count} parts of the batch, and "
                f"{some(by_example)} is as long as a part, so its examples are mixed. Return a "
                "mean over the examples, or work such values out apart from the train step.",
                stacklevel=2,
            )

    def _sum(self, evaluate: Callable[[jax.Array, PyTree], Outcome]) -> Outcome:
        inputs = (self.keys, self.parts, self.shares)

        def weighted(part: Any) -> Outcome:
            key, batch, share = part
            outcome = evaluate(key, batch)
            if self.is_weighted:
                return jax.tree.map(lambda x: _times(x, share), outcome, is_leaf=is_sparse)
            return map_floats(widen, outcome)

        first = jax.tree.map(lambda x: x[0], inputs)
        if len(self.shares) == 1:
            return self._sum_over_devices(weighted(first))

        # Under jit, the loss is traced once for both the shapes and the loop.
        compute = jax.jit(lambda part: _sparse_apart(weighted(part)))

        def add(total: Outcome, part: Any) -> tuple[Outcome, Arrays]:
            dense, sparse = compute(part)
            return jax.tree.map(_add_or_replace, total, dense), sparse

        zeros = jax.tree.map(jnp.zeros_like, compute.eval_shape(first)[0])
        total, stacked = jax.lax.scan(add, zeros, inputs, reverse=True)
        joined = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)
        return self._sum_over_devices(total._replace(grads={**total.grads, **joined}))

    def _sum_over_devices(self, tree: PyTree) -> PyTree:
        if self.axis_name is None:
            return tree

        def combine(leaf: Any) -> Any:
            if is_sparse(leaf) or is_trainable(leaf):
                return psum(leaf, self.axis_name)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                data = combine(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            return jax.lax.all_gather(leaf, self.axis_name)[0]

        return jax.tree.map(combine, tree, is_leaf=is_sparse)


def _sparse_apart(outcome: Outcome) -> tuple[Outcome, Arrays]:
    """Sparse gradients are summed by joining them, so the loop stacks them."""
    sparse = {path: grad for path, grad in outcome.grads.items() if is_sparse(grad)}
    dense = {path: grad for path, grad in outcome.grads.items() if path not in sparse}
    return outcome._replace(grads=dense), sparse


def _times(leaf: Any, share: jax.Array) -> Any:
    if is_sparse(leaf):
        return SparseGrad(jnp.where(share != 0, leaf.indices, PADDING), _times(leaf.values, share))
    if not is_trainable(leaf):
        return leaf
    leaf = widen(leaf)
    # Selected, not multiplied by 0: the mean loss of a part that is all padding is NaN.
    return jnp.where(share != 0, leaf * share.astype(leaf.dtype), 0)


def _add_or_replace(total: jax.Array, leaf: jax.Array) -> jax.Array:
    return total + leaf if is_trainable(leaf) else leaf
