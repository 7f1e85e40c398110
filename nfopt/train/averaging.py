"""Running the loss on each part of a batch, over devices and in a loop, and joining the results."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import widen
from nfopt.arrays.sparse import PADDING, SparseGrad, is_sparse, psum
from nfopt.arrays.trees import PyTree, is_trainable, map_floats
from nfopt.backend.memory_order import row_major
from nfopt.errors import NfoptError
from nfopt.jaxprs.backward import Backward
from nfopt.jaxprs.takers import Adder
from nfopt.train import batches
from nfopt.train.reductions import Reduction

Arrays = dict[Any, Any]


class Part(NamedTuple):
    """One part of the batch; or one device's, along a first axis.

    Its `index` and `key` go by its place in the whole batch, however that is spread over devices.
    """

    index: Any
    key: Any
    examples: PyTree


class Outcome(NamedTuple):
    """`grads` are by path, and the leaves of the loss's `results` by their number."""

    grads: Arrays
    results: Arrays


class Averager:
    """Joins the outcomes of one batch's parts: each device's micro-batches.

    Attributes:
        parts: This device's.
        count: That of all the parts.
    """

    def __init__(self, examples: PyTree, key: jax.Array, axis_name: Any) -> None:
        self.axis_name, self.local = axis_name, batches.size_of(examples)
        self.count = self.local * (1 if axis_name is None else jax.lax.axis_size(axis_name))
        first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * self.local
        indices = first + jnp.arange(self.local)
        self.parts = Part(
            indices, jax.vmap(lambda i: jax.random.fold_in(key, i))(indices), examples
        )

    @property
    def first(self) -> Part:
        return jax.tree.map(lambda x: x[0], self.parts)

    def map(self, function: Callable[[Part], jax.Array]) -> jax.Array:
        """One number for each of this device's parts, which are taken in turn."""
        if self.local == 1:
            return function(self.first).reshape(1)
        return jax.lax.map(function, self.parts).reshape(self.local)

    def weigh(self, weight_fn: Callable[[PyTree], Any]) -> jax.Array:
        weights = jax.vmap(weight_fn)(self.parts.examples)
        if jnp.shape(weights) != (self.local,):
            raise NfoptError(
                "The weight function must return one number for a batch, such as mask.sum(); "
                f"got shape {jnp.shape(weights)[1:]}."
            )
        return jnp.asarray(weights, float)

    def total(self, weights: jax.Array) -> jax.Array:
        return self._sum_over_devices(jnp.sum(weights))

    def __call__(
        self,
        evaluate: Callable[[Part], Outcome],
        shares: jax.Array | None,
        apart: Mapping[int, Any],
    ) -> Outcome:
        """The mean of `evaluate(part)`, by these shares if any. What is no float is the first's.

        The results whose numbers are `apart` come back as they are, for `combine`.
        """

        def weighted(part: Part, share: jax.Array | None) -> tuple[Outcome, Outcome]:
            """What is added up, and what is stacked: sparse gradients add up by being joined."""
            grads, results = evaluate(part)
            summed = Outcome(grads, {i: x for i, x in results.items() if i not in apart})
            if share is None:
                summed = map_floats(widen, summed)
            else:
                summed = jax.tree.map(lambda x: _times(x, share), summed, is_leaf=is_sparse)
            sparse = {path: grad for path, grad in summed.grads.items() if is_sparse(grad)}
            dense = {path: grad for path, grad in summed.grads.items() if path not in sparse}
            return summed._replace(grads=dense), Outcome(sparse, {i: results[i] for i in apart})

        total, stacked = self._sum(weighted, (self.parts, shares))
        grads = total.grads | jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked.grads)
        grads = grads if self.axis_name is None else row_major(grads)
        total = self._sum_over_devices(total._replace(grads=grads))
        if shares is None and self.count > 1:
            # Last, where XLA fuses it with the update. Before the sum, it is a pass of its own.
            total = map_floats(lambda x: x / self.count, total)
        return total._replace(results=total.results | stacked.results)

    def _sum(self, weighted: Callable[..., tuple[Outcome, Outcome]], inputs: Any) -> Any:
        first = jax.tree.map(lambda x: x[0], inputs)
        if self.local == 1:
            total, rest = weighted(*first)
            return total, jax.tree.map(lambda x: x[None], rest)
        compute = jax.jit(weighted)  # So it is traced once, for both the shapes and the loop.

        def add(total: Outcome, own: Any) -> tuple[Outcome, Outcome]:
            def differentiate(*_: Any) -> tuple[Arrays, Any]:
                summed, rest = compute(*own)
                return summed.grads | rest.grads, (summed.results, rest.results)

            # A scan's gradients go into the sum layer by layer, and are never whole beside it.
            backward = Backward(differentiate, {}, lambda *_: True)
            results, apart = backward.forward()
            grads, _ = backward(Adder(), total.grads | no_rows, jnp.ones(()))
            rest = Outcome({path: grads.pop(path) for path in no_rows}, apart)
            return Outcome(grads, jax.tree.map(_add_or_replace, total.results, results)), rest

        zeros, (no_rows, _) = jax.tree.map(jnp.zeros_like, compute.eval_shape(*first))
        return jax.lax.scan(add, zeros, inputs, reverse=True)

    def combine(
        self, stack: jax.Array, how: Reduction, shares: jax.Array | None, offset: Any
    ) -> Any:
        """The whole batch's result, from those of this device's parts."""
        if how.way == "first":
            return self._of_first_device(stack[0])
        if how.way == "sum":
            stack = widen(stack) if is_trainable(stack) else stack
            return offset + self._psum(jnp.sum(stack - offset, 0, stack.dtype))
        if how.way == "mean":
            if shares is None:
                return self._psum(jnp.sum(widen(stack), 0)) / self.count
            return self._psum(jnp.sum(jax.vmap(_times)(widen(stack), shares), 0))
        if self.axis_name is not None:
            stack = jax.lax.all_gather(stack, self.axis_name, tiled=True)
        if how.way != "join":
            return jnp.max(stack, 0) if how.way == "max" else jnp.min(stack, 0)
        stack = jnp.moveaxis(stack, 0, how.axis)
        return jax.lax.collapse(stack, how.axis, how.axis + 2)

    def _psum(self, x: Any) -> Any:
        return x if self.axis_name is None else psum(x, self.axis_name)

    def _of_first_device(self, leaf: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = self._of_first_device(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return jax.lax.all_gather(leaf, self.axis_name)[0]

    def _sum_over_devices(self, tree: PyTree) -> PyTree:
        def combine(leaf: Any) -> Any:
            is_summed = is_sparse(leaf) or is_trainable(leaf)
            return self._psum(leaf) if is_summed else self._of_first_device(leaf)

        return jax.tree.map(combine, tree, is_leaf=is_sparse)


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
