"""The loss on one part of a batch, in its compute dtype, and what a trace of it shows."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nfopt.arrays.trees import Flat, PyTree
from nfopt.errors import NfoptError, some
from nfopt.jaxprs.precision import Widener, find_exact_numbers, find_feeding
from nfopt.jaxprs.terms import Source
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.uses import find_uses
from nfopt.plan.roles import Verdict, judge
from nfopt.train.batches import BatchAxes, size_of
from nfopt.train.loss import Loss, Results


class Arguments(NamedTuple):
    """The loss's. `examples` and `whole` are the two halves of its batch: see `BatchAxes`."""

    params: PyTree
    model_state: PyTree
    key: Any
    examples: PyTree
    whole: PyTree
    keywords: PyTree


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


class Program:
    """It calls the loss itself, until something needs its trace. From then on it runs that.

    With a 16-bit `compute_dtype`, the trained params are rounded. Other floats are traced in that
    dtype only if they have a product after them, and are rounded only once that needs it.

    Attributes:
        types: Those of the arguments' leaves, as the loss sees them.
        size: The number of examples in a part.
        wide: The numbers of the leaves that are passed in their own dtype, and not in that type's.
    """

    def __init__(
        self, loss: Loss, axes: BatchAxes, dtype: Any, trained: Collection[str], like: Arguments
    ) -> None:
        self.loss, self.axes, self.like = loss, axes, like
        self.paths = [path for path, x in Flat.of(like.params).leaves.items() if x is not None]
        self.trained = {i for i, path in enumerate(self.paths) if path in trained}
        leaves, self.structure = jax.tree.flatten(like)
        self.fields = [name for name, x in like._asdict().items() for _ in jax.tree.leaves(x)]
        self.types = self._own_types = list(map(jax.typeof, leaves))
        self.size, self._dtype = size_of(like.examples), dtype
        self.wide: set[int] = set()
        self._traces: dict[int, Trace] = {}
        if dtype is not None:
            self._choose_dtypes(jnp.dtype(dtype))

    def __call__(self, args: Arguments) -> Results:
        leaves = self.cast(args)
        if not self._traces:
            return self._apply(*leaves)
        trace = self.trace()
        results = trace.walk(self.widener(), leaves) if self.wide else trace(*leaves)
        return trace.as_results(list(map(jnp.asarray, jax.tree.leaves(results))))

    def results_from(self, leaves: list[Any]) -> Results:
        """Once the loss has been called."""
        return jax.tree.unflatten(self._results, leaves)

    def cast(self, args: Arguments) -> list[Any]:
        """The leaves, as a trace is to be given them."""
        return [
            x if i in self.wide or jax.typeof(x).dtype == own.dtype else x.astype(own.dtype)
            for i, (x, own) in enumerate(zip(jax.tree.leaves(args), self.types, strict=True))
        ]

    def trace(self, size: int | None = None) -> Trace:
        """For a batch of that size, or of a part's."""
        size = self.size if size is None else size
        if size not in self._traces:
            self._traces[size] = Trace(self._apply, *self._resized(self.types, size))
        return self._traces[size]

    def widener(self, size: int | None = None) -> Widener:
        """What evaluates that trace."""
        trace = self.trace(size)

        @functools.cache
        def exact_numbers() -> Mapping[Any, float]:
            try:
                exact = Trace(self._apply, *self._resized(self._own_types, size or self.size))
            except Exception:  # The model runs in 16 bits only, as some kernels do.
                return {}
            return find_exact_numbers(trace, exact, self._dtype)

        return Widener(find_feeding(trace).places, exact_numbers if self.wide else dict)

    def _resized(self, types: list[Any], size: int) -> list[Any]:
        return [
            x.update(shape=(size, *x.shape[1:])) if field == "examples" else x
            for x, field in zip(types, self.fields, strict=True)
        ]

    @functools.cached_property
    def sources(self) -> list[Source]:
        """What each leaf of the arguments is."""
        by_field = {"params": Source.PARAMS, "examples": Source.BATCH, "key": Source.KEY}
        return [
            (Source.KEY if is_key(x) else by_field.get(field, Source.NONE))
            | (Source.GRADIENT if i in self.trained else Source.NONE)
            for i, (x, field) in enumerate(zip(self.types, self.fields, strict=True))
        ]

    @functools.cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """How the loss uses each parameter."""
        floats = [i for i in range(len(self.paths)) if _is_float(self.types[i])]
        verdicts = judge(find_uses(self.trace(), floats))
        return {self.paths[i]: verdict for i, verdict in zip(floats, verdicts, strict=True)}

    def find_keys(self, field: str) -> list[int]:
        """The numbers, within that field, of its leaves that are keys which the loss draws from."""
        own = [i for i, name in enumerate(self.fields) if name == field]
        typed = {i for i in own if is_key(self.types[i])}
        raw = {
            i for i in own if (self.types[i].dtype, self.types[i].shape[-1:]) == ("uint32", (2,))
        }
        if not typed | raw:
            return []
        drawn, wrapped = map(self.trace().arguments_of, ("random_bits", "random_wrap"))
        return [i - own[0] for i in own if drawn[i] and (i in typed or (i in raw and wrapped[i]))]

    def refuse_keys_in_params(self) -> None:
        if paths := [self.paths[i] for i in self.find_keys("params")]:
            raise NfoptError(
                f"The loss draws random numbers from {some(paths, 2)}, which is in the params and "
                "so never changes: every step would draw the same. Pass it in the model state, as "
                "after graph, params, rest = nnx.split(model, nnx.Param, ...)."
            )

    def _apply(self, *leaves: Any) -> Results:
        args = jax.tree.unflatten(self.structure, leaves)
        batch = self.axes.put_together(args.examples, args.whole)
        results = self.loss(args.params, args.model_state, args.key, batch, args.keywords)
        self._results = jax.tree.structure(results)
        return results

    def _choose_dtypes(self, dtype: Any) -> None:
        own = self.types
        cast = {
            i
            for i, x in enumerate(own)
            if _is_float(x)
            and self.fields[i] != "model_state"
            and (i in self.trained or not x.weak_type)
        }
        self.types = [
            x.update(dtype=dtype, weak_type=False) if i in cast else x for i, x in enumerate(own)
        ]
        wider = {i for i in cast if own[i].dtype.itemsize > dtype.itemsize == 2}
        if not wider:
            return
        feeds = find_feeding(self.trace()).arguments
        last = {i for i in wider if not feeds[i]}
        # A bias after the last product is what lets a prediction be exact.
        self.wide = (wider - self.trained) | (last if any(feeds) else set())
        # A backward rule of the user's own may count on one dtype, and is not in the trace.
        has_rule = self.trace().arguments_of("custom_vjp_call")
        if plain := {i for i in last - self.trained if not has_rule[i]}:
            narrow = self.types, self._traces
            self.types = [own[i] if i in plain else x for i, x in enumerate(self.types)]
            self._traces = {}
            try:
                self.trace()
                self.wide -= plain
            except TypeError:  # The model asks for equal dtypes, as the functions of lax do.
                self.types, self._traces = narrow


def _is_float(kind: Any) -> bool:
    return jnp.issubdtype(kind.dtype, jnp.floating)
