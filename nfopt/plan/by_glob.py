"""The settings that go by glob, across groups: `layouts` and `lr_scales`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays.layouts import Layout, checked_pattern
from nfopt.errors import NfoptError, brief, located
from nfopt.hypers import NON_NEGATIVE
from nfopt.plan import selectors
from nfopt.plan.containers import Unordered
from nfopt.plan.group import Group
from nfopt.plan.params import ParamTree


def checked_layouts(given: Any) -> dict[str, str | None]:
    if not isinstance(given, Mapping):
        raise NfoptError(
            f'Give a mapping from glob to layout, as in {{"*": i*o}}; not {brief(given)}.'
        )
    checked = {}
    for glob, pattern in given.items():
        with located(brief(glob), glob):
            checked[glob] = None if pattern is None else checked_pattern(pattern)
    return checked


def layouts_by_path(given: Any, tree: ParamTree) -> dict[str, Layout | None]:
    """The layout of each path that a glob fits. `None` is for one given none on purpose."""
    layouts: dict[str, Layout | None] = {}
    owners: dict[str, str] = {}
    for glob, pattern in checked_layouts(given).items():
        with located("", glob):
            picked = sorted(selectors.matching(glob, tree.shapes, tree.unboxed, "glob"))
            shared = [path for path in picked if path in owners]
            if shared and isinstance(given, Unordered):
                raise NfoptError(
                    f"{owners[shared[0]]!r} and {glob!r} both fit {shared[0]!r}, and a ConfigDict "
                    "does not keep their order. Make the globs disjoint, or use a dict or a file."
                )
            if shared == picked:
                raise NfoptError(
                    f"{glob!r} picks nothing: {owners[picked[0]]!r} comes first and takes "
                    f"{picked[0]!r}, and the first glob that fits wins. Move it up, or remove it."
                )
            for path in (path for path in picked if path not in owners):
                with located(f"{glob!r} picks {path!r}"):
                    shape, owners[path] = tree.shapes[path].shape, glob
                    layouts[path] = None if pattern is None else Layout.of(pattern, shape)
    return layouts


def checked_factors(given: Any) -> dict[str, Any]:
    """`lr_scales`, with a list for each factor that goes by layer."""
    if not isinstance(given, Mapping):
        raise NfoptError(f"Give a mapping from glob to factor, not {brief(given)}.")
    checked = {}
    for glob, factor in given.items():
        is_list = isinstance(factor, list | tuple) or getattr(factor, "ndim", 0) == 1
        checked[glob] = list(factor) if is_list else factor
        with located("", glob):
            for number in checked[glob] if is_list else [factor]:
                NON_NEGATIVE.check_number(f"the factor for {glob!r}", number)
    return checked


def scales_by_path(factors: Mapping[str, Any], tree: ParamTree, groups: Sequence[Group]) -> Any:
    """The product of each path's factors: a number, or an array with the shape of its stack."""
    group_of = {path: group for group in groups for path in group.paths}
    scales: dict[str, Any] = {}
    for glob, factor in factors.items():
        with located("", glob):
            picked = selectors.matching(glob, group_of, tree.unboxed, "glob")
        for path in sorted(picked):
            group = group_of[path]
            with located("", glob):
                if group.rule and group.hypers.get("lr") is None:
                    raise NfoptError(f"{glob!r} picks {path!r}, whose rule has no lr to scale.")
                with located(f"{glob!r} picks {path!r}"):
                    own = _by_layer(factor, group.layouts.get(path), tree.shapes[path].shape)
            scales[path] = scales.get(path, 1.0) * own
    return scales


def _by_layer(factor: Any, layout: Layout | None, shape: tuple[int, ...]) -> Any:
    if not isinstance(factor, list):
        return factor
    stack = layout.lengths("s", shape) if layout else ()
    if not stack:
        raise NfoptError(
            "A list has a factor for each layer of a stack, and this has no layout with an s. Add "
            "one under layouts, such as si*o, or narrow the glob."
        )
    if len(factor) not in (stack[0], math.prod(stack)):
        raise NfoptError(
            f"It has {' x '.join(map(str, stack))} layers, and the list has {len(factor)} factors. "
            f"Give {stack[0]}."
        )
    library: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in factor) else np
    repeats = math.prod(stack) // max(len(factor), 1)
    return library.repeat(library.asarray(factor, float), repeats).reshape(stack)
