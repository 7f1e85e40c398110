"""Weights in Haiku's layouts, seen as matrices."""

import math

import jax

from nfopt.errors import NfoptError


def matrix_shape(shape: tuple[int, ...], stack_axes: int | None) -> tuple[int, ...] | None:
    """The shape `(*stack, inputs, outputs)` of a weight, or `None` for vectors and scalars.

    Rank 2 is IO, and from rank 4 all but the last axis are inputs, as in HWIO. Rank 3 is a stack of
    IO. `stack_axes` says otherwise: the number of leading axes that index separate layers.
    """
    stack = int(len(shape) == 3) if stack_axes is None else stack_axes
    if stack > len(shape):
        raise NfoptError(f"stack_axes={stack} is more than the axes of shape {shape}.")
    inputs = math.prod(shape[stack:-1])
    # With one input it is a vector, also in the shape (1, 1, 1, C) of BatchNorm's gains.
    return None if inputs == 1 else (*shape[:stack], inputs, shape[-1])


def product(*matrices: jax.Array) -> jax.Array:
    """From left to right, in full float32 also where a device would round by default."""
    result, *rest = matrices
    for matrix in rest:
        result = jax.numpy.matmul(result, matrix, precision="highest")
    return result
