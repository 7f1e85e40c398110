"""The trees that `step(..., shared=...)` passes to the loss: their checks, and their devices."""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import Sharding

from nfopt.arrays import devices, shardings
from nfopt.arrays.counts import would_wrap
from nfopt.arrays.trees import PyTree, is_array, key_name
from nfopt.errors import NfoptError, brief

Shared = dict[str, PyTree]  # by keyword
# From an array to the sharding that a step needs it to have, or `None` if it can take it as it is.
Destination = Callable[[Any], Sharding | None]


def checked(shared: Any, state: PyTree, taken: Mapping[str, str]) -> Shared:
    """`shared` as a plain dict. `taken` has the keywords that are not free, and who has each."""
    if shared is None:
        return {}
    if not (isinstance(shared, Mapping) and all(isinstance(name, str) for name in shared)):
        raise NfoptError(
            "shared must be a dict from the loss's keywords to their values, such as "
            f"{{'teacher': params}}; got {brief(shared)}."
        )
    for name in shared.keys() & taken.keys():
        raise NfoptError(f"shared has the key {name!r}, which {taken[name]} uses. Rename it.")
    donated = {id(leaf) for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)}
    for keys, leaf in jax.tree.leaves_with_path(dict(shared)):
        if fault := _fault(leaf, donated):
            raise _refusal(keys, fault)
    return dict(shared)


def _fault(leaf: Any, donated: set[int]) -> str | None:
    if id(leaf) in donated:
        return "is also in the state, which the step donates. Pass a copy, as from step.gather."
    if devices.is_deleted(leaf):
        return "was donated to an earlier step. Keep a copy, as from step.gather."
    if isinstance(leaf, int) and would_wrap(leaf):
        return f"is {brief(leaf)}, which JAX's integers cannot hold. Pass a float."
    if isinstance(leaf, int | float | complex) or (is_array(leaf) and _is_numeric(leaf)):
        return None
    return (
        f"is {brief(leaf)}, and a compiled step takes only arrays and numbers. Bind it to the "
        "loss with functools.partial."
    )


def _is_numeric(array: Any) -> bool:
    return getattr(array.dtype, "kind", "f") not in "OSUMm"  # NumPy's objects, texts and times


def _refusal(keys: Any, fault: str) -> NfoptError:
    return NfoptError(f"In shared, {'/'.join(map(key_name, keys))!r} {fault}")


@contextmanager
def explaining_aliases(shared: Shared) -> Iterator[None]:
    """Two arrays may be one in memory, as after `jax.device_put`. Only the runtime sees that."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (shared and re.search("donated? .*in the same call", str(error))):
            raise
        raise NfoptError(
            "An array in shared has the same memory as one in the state, which the step donates. "
            "Pass a copy, as from step.gather."
        ) from error


class Mover:
    """Brings shared arrays to a step's devices, each once.

    A JAX array never changes, so its copy serves for as long as it lives. A NumPy array may, so it
    is left for jit to send at each call.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Sharding, jax.Array]] = {}  # by the original's id

    def moved(self, shared: Shared, destination: Destination, as_shapes: bool) -> Shared:
        def move(keys: Any, leaf: Any) -> Any:
            can_move = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
            if not can_move or isinstance(leaf, jax.core.Tracer):
                return leaf
            own, wanted = devices.sharding_of(leaf), destination(leaf)
            if wanted is None or wanted == own:
                return leaf
            if own is not None and not own.is_fully_replicated:
                raise _refusal(
                    keys,
                    f"is split as {brief(own)}, which this step cannot keep. Place it on the "
                    "step's own mesh or devices, with jax.device_put.",
                )
            return shardings.shape_on(wanted, leaf) if as_shapes else self._copy(leaf, wanted)

        return jax.tree.map_with_path(move, shared)

    def _copy(self, array: jax.Array, sharding: Sharding) -> jax.Array:
        copies, key = self._copies, id(array)
        if key not in copies or copies[key][1] != sharding:
            put = jax.device_put if sharding.is_fully_addressable else shardings.put
            with jax.ensure_compile_time_eval():  # Under a caller's jit, it would be a tracer.
                copy = put(array, sharding)
            copies[key] = weakref.ref(array, _forgetting(weakref.ref(self), key)), sharding, copy
        return copies[key][2]

    def forget(self, key: int) -> None:
        self._copies.pop(key, None)


def _forgetting(mover: Callable[[], Mover | None], key: int) -> Callable[[Any], None]:
    """It holds the mover weakly, so that the copies go as soon as the step does."""
    return lambda _: alive.forget(key) if (alive := mover()) else None
