"""Keeping the weights in a set: a group's `project`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from nfopt import names
from nfopt.arrays.layouts import Layout, is_vector
from nfopt.backend import norms
from nfopt.errors import NfoptError, brief
from nfopt.hypers import Hyper

KEEP_ZEROS = "keep_zeros"
BOUNDS = ("clip", "max_norm", "norm")
BOUND = Hyper(within="(0, inf)")


def parse(given: Any) -> Any:
    """`None`, `KEEP_ZEROS`, a function, or a dict with one of the `BOUNDS`."""
    if given is None or given is False:
        return None
    if callable(given):
        return given
    if names.find(given, [KEEP_ZEROS]):
        return KEEP_ZEROS
    if not (isinstance(given, Mapping) and len(given) == 1 and next(iter(given)) in BOUNDS):
        raise NfoptError(
            "project must be one of {clip: x}, {max_norm: x}, {norm: x}, keep_zeros and, in "
            f"Python, a function of the array; got {brief(given)}."
        )
    BOUND.check_number(*next(iter(given.items())))
    return dict(given)


def is_by_unit(project: Any) -> bool:
    return isinstance(project, dict) and "clip" not in project


def projected(project: Any, weights: Array, before: Array, layout: Layout | None) -> Array:
    """The new `weights`, in the set. `before` is the stored parameter."""
    if callable(project):
        if jnp.shape(result := project(weights)) != weights.shape:
            raise NfoptError(
                f"project must return an array of the shape that it gets, {weights.shape}; got "
                f"{brief(result)}."
            )
        return jnp.asarray(result, weights.dtype)
    if project == KEEP_ZEROS:
        return jnp.where(before == 0, 0, weights)
    ((kind, bound),) = project.items()
    bound = jnp.asarray(bound, weights.dtype)
    if kind == "clip":
        return jnp.clip(weights, -bound, bound)
    norm = norms.norm(weights, _within_unit(weights, layout)).value
    is_moved = norm > (bound if kind == "max_norm" else 0)
    return weights * (bound / jnp.where(is_moved, norm, bound))


def _within_unit(weights: Array, layout: Layout | None) -> tuple[int, ...]:
    """The axes of a unit's inputs. A vector is one unit."""
    if layout:
        return layout.axes("i" if layout.is_matrix else "io")
    return tuple(range(weights.ndim - (not is_vector(weights.shape, None))))
