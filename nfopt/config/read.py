"""Building an optimizer from a config."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nfopt.arrays.trees import PyTree
from nfopt.config.files import File
from nfopt.config.recipe import Recipe, read_recipe
from nfopt.errors import NfoptError, located, origin, placed
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.constructors import RULE_CLASSES, WRAPPER_CLASSES
from nfopt.optimizers.hybrid import Hybrid
from nfopt.optimizers.wrapped import Wrapped
from nfopt.plan.model import Model
from nfopt.wrappers.base import WRAPPERS


def from_config(
    params: PyTree,
    source: str | os.PathLike[str] | Mapping[str, Any] | Any,
    *,
    replicated: bool | None = None,
    layouts: Mapping[str, str | None] | None = None,
    tuned_on: Model | None = None,
) -> Optimizer:
    """Builds the optimizer that a config describes. A config never imports or runs anything.

    Examples:
        >>> import jax.numpy as jnp, nfopt
        >>> params = {"linear": {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}}
        >>> groups = [{"match": "*/b", "weight_decay": None}]
        >>> config = {"opt": "AdamW", "lr": 1e-3, "groups": groups}
        >>> opt = nfopt.from_config(params, config)
        >>> opt.get_hyper("linear/w", "weight_decay"), opt.get_hyper("linear/b", "weight_decay")
        (0.01, None)

    Args:
        params: As for `Optimizer`.
        source: The path of a YAML, JSON or TOML file, or a mapping (ConfigDict and OmegaConf too).
        replicated: As for `Optimizer`.
        layouts: The model's, for a config that has none of its own.
        tuned_on: As for `Optimizer`.
    """
    if not isinstance(source, str | os.PathLike):
        return build(params, read_recipe(source), replicated, layouts, tuned_on)
    with recipe_in(source) as recipe:
        return build(params, recipe, replicated, layouts, tuned_on)


@contextmanager
def recipe_in(path: str | os.PathLike[str]) -> Iterator[Recipe]:
    """What a file spells. An error raised inside gets the file's name and line."""
    file = None
    try:
        with located(""):
            opened = File(Path(path))
            data, file = opened.data(), opened
            yield read_recipe(data)
    except NfoptError as error:
        keys, line = origin(error)
        line = file.line_of(keys) if file else line
        place = os.fspath(path) + (f", line {line}" if line else "")
        raise NfoptError(placed(place, error), line=line) from error.__cause__


def build(
    params: PyTree,
    recipe: Recipe,
    replicated: bool | None = None,
    layouts: Any = None,
    tuned_on: Any = None,
) -> Optimizer:
    if tuned_on is not None and recipe.tuned_on is not None:
        raise NfoptError(
            "The config has its own factors under tuned_on. Remove them, or the argument.",
            keys=("tuned_on",),
        )
    layouts = layouts if recipe.layouts is None else recipe.layouts
    cls = RULE_CLASSES.get(recipe.rule, Optimizer) if recipe.rule else Hybrid
    top = {key: x for key, x in recipe.top.items() if key != "opt" or cls in (Optimizer, Hybrid)}
    opt = object.__new__(cls)
    options = {"groups": recipe.groups, "lr_scales": recipe.lr_scales, "layouts": layouts}
    options["tuned_on"] = recipe.tuned_on if tuned_on is None else tuned_on
    Optimizer.__init__(opt, params, top, replicated=replicated, **options)
    for key, (given, groups) in reversed(recipe.wrappers.items()):
        inner, opt = opt, object.__new__(WRAPPER_CLASSES[WRAPPERS[key]])
        with located("", key):
            Wrapped.__init__(opt, inner, given, groups)
    return opt
