"""The record that passes through the wrappers to the engine, and back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax

from nfopt.backend.branches import Gate

Entry = dict[str, Any]  # one parameter's state: `step` and its buffers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Run:
    """All that an update reads and writes, by path. Only trained parameters are in it."""

    params: dict[str, jax.Array]
    grads: dict[str, Any]  # without the gradients that are None
    entries: dict[str, Entry]
    shared: dict[str, Any]  # the whole-tree values
    # What `grad_fn` returned, once it has been called. They take the place of `grads` further in.
    nearby_grads: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Where it is false, every stage must leave all that it is given as it is.
    gate: Gate = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_buffers(self, buffers: Mapping[str, Entry]) -> Self:
        entries = {path: {**entry, **buffers.get(path, {})} for path, entry in self.entries.items()}
        return self.replace(entries=entries)

    def without_gradients(self) -> Self:
        """What a step returns."""
        return self.replace(grads={}, nearby_grads={}, gate=None)

    def with_shared(self, **values: Any) -> Self:
        return self.replace(shared={**self.shared, **values})
