"""Calling the user's loss, whichever arguments it takes, and checking what it returns."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like, widen
from nfopt.arrays.trees import PyTree, is_trainable
from nfopt.errors import NfoptError


class Results(NamedTuple):
    loss: jax.Array
    metrics: dict[str, PyTree]
    model_state: PyTree


@dataclass(frozen=True, eq=False)
class Loss:
    """A function like Haiku's `apply`.

    Attributes:
        has_state: Whether it takes a model state. `None` for a plain function, which does not say.
        with_step: Whether it gets the keyword `step`.
    """

    function: Callable[..., Any]
    has_state: bool | None
    takes_rng: bool
    with_step: bool

    @classmethod
    def of(cls, loss_fn: Any, with_step: bool) -> Self:
        # By name, so that Haiku need not be installed.
        has_state = {"Transformed": False, "TransformedWithState": True}.get(type(loss_fn).__name__)
        function = getattr(loss_fn, "apply", loss_fn)
        return cls(function, has_state, _takes_rng(function), with_step)

    @property
    def taken_keywords(self) -> dict[str, str]:
        """The keywords that the user cannot pass to it, each with who has it."""
        taken = {"step": "with_step=True"} if self.with_step else {}
        if _is_haikus(self.function):
            taken |= dict.fromkeys(("params", "state", "rng"), "Haiku's apply")
        return taken

    def __call__(
        self, params: PyTree, model_state: PyTree, key: jax.Array, batch: PyTree, keywords: Any
    ) -> Results:
        state = {} if model_state is None else {"model_state": model_state}
        rng = {"rng": key} if self.takes_rng else {}
        out = self._apply({"params": params, **state, **rng, "batch": batch}, keywords)
        if state:
            out, new = _with_state(out)
            model_state = _like(new, model_state)
        loss, metrics = out if isinstance(out, tuple) and len(out) == 2 else (out, {})
        if getattr(loss, "shape", None) != () or not isinstance(metrics, Mapping):
            raise NfoptError(
                "loss_fn must return one number, the loss, or that and a dict of metrics; "
                f"got {jax.tree.map(jnp.shape, out)} (as shapes)."
            )
        if "loss" in metrics:
            raise NfoptError("The train step reports 'loss' itself. Rename that metric.")
        return Results(widen(loss), jax.tree.map(jnp.asarray, dict(metrics)), model_state)

    def _apply(self, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> Any:
        try:
            return self.function(*arguments.values(), **keywords)
        except TypeError as error:
            # Asked only now: a decorator may take other arguments than its signature says.
            if not (misfit := _misfit(self.function, len(arguments), keywords)):
                raise
            call = ", ".join([*arguments, *(f"{name}=..." for name in keywords)])
            raise NfoptError(
                f"The step calls loss_fn({call}), which does not fit it: {misfit}. Its keywords "
                "are the keys of step(..., shared={...}), and `step` if make_train_step has "
                "with_step=True."
            ) from error


def _is_haikus(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("haiku.")


def _takes_rng(function: Any) -> bool:
    """`hk.without_apply_rng` keeps the type of what it is given, and changes only the signature."""
    if not (_is_haikus(function) and hasattr(function, "__signature__")):
        return True
    return [name for name in function.__signature__.parameters if name != "state"][1:2] == ["rng"]


def _misfit(function: Any, count: int, keywords: Mapping[str, Any]) -> str | None:
    """Why the function cannot take that many arguments and those keywords, if it cannot."""
    try:
        inspect.signature(function).bind(*range(count), **keywords)
    except TypeError as error:
        return str(error)
    except ValueError:  # It has no signature.
        pass
    return None


def _with_state(result: Any) -> tuple[Any, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise NfoptError("With a model state, loss_fn must return (loss, new_model_state).")
    return result


def _like(new: PyTree, old: PyTree) -> PyTree:
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        raise NfoptError(
            f"loss_fn got a model state of shapes {jax.tree.map(jnp.shape, old)}, and returned "
            f"{jax.tree.map(jnp.shape, new)}. Return (loss, state) or ((loss, metrics), state)."
        )
    return jax.tree.map(lambda a, b: cast_like(a, b) if is_trainable(b) else a, new, old)
