"""Choosing a form by the platform that a step is lowered for."""

from collections.abc import Callable
from typing import TypeVar

import jax

from nfopt.arrays.trees import PyTree

T = TypeVar("T")


def by_platform(*args: PyTree, gpu: Callable[..., T], other: Callable[..., T]) -> T:
    """`gpu(*args)` in a program for a GPU, and `other(*args)` in one for a CPU or TPU.

    Both are traced, but only one is lowered. So the choice is right where the process's default
    back end is another, as when compiling ahead of time or exporting.
    """
    return jax.lax.platform_dependent(*args, cuda=gpu, rocm=gpu, default=other)
