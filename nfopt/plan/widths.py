"""`tuned_on`: the factors that carry each parameter's hyperparameters over from a smaller model."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from nfopt.arrays.layouts import Layout, Shape
from nfopt.errors import NfoptError, brief, located, some, suggest
from nfopt.hypers import Hyper, declared
from nfopt.plan import selectors, sources
from nfopt.plan.group import Group, in_group
from nfopt.plan.model import Model
from nfopt.plan.params import ParamTree, read_params
from nfopt.plan.readings import Reading
from nfopt.rules.base import Growth

Factors = dict[str, float]  # by hyperparameter, without those that are 1
FACTOR = Hyper(within="(0, inf)")
_NUMBER = re.compile(r"_?\d+")


def factors_by_path(given: Any, tree: ParamTree, groups: Sequence[Group]) -> dict[str, Factors]:
    """From a `Model`, or from the factors by glob that `to_config` writes."""
    group_of = {path: group for group in groups for path in group.paths}
    found: dict[str, Factors] = {}
    if isinstance(given, Model):
        for path, growth in _growths(given, tree, group_of).items():
            with in_group(group_of[path], path):
                found[path] = _by_law(group_of[path], growth)
    for glob, factors in {} if isinstance(given, Model) else checked(given).items():
        with located("", glob):
            for path in sorted(selectors.matching(glob, group_of, tree.unboxed, "glob")):
                own = found.setdefault(path, {})
                own |= {name: own.get(name, 1) * x for name, x in factors.items()}
                _require_numbers(group_of[path], path, factors)
    return {path: factors for path, factors in found.items() if factors}


def checked(given: Any) -> Mapping[str, Factors]:
    """Factors by glob, or none."""
    given = {} if given is None else given
    is_by_glob = isinstance(given, Mapping) and all(isinstance(x, Mapping) for x in given.values())
    if not is_by_glob or any(hasattr(x, "shape") for own in given.values() for x in own.values()):
        raise NfoptError(
            "Give what nfopt.read_model returns for the small model; or in a config, factors by "
            f'glob, as in {{"*/w": {{lr: 0.25}}}}. Got a {type(given).__name__}.'
        )
    for glob, factors in given.items():
        with located(brief(glob), glob):
            for name, x in factors.items():
                FACTOR.check_number(f"the factor on {name}", x)
    return given


def _require_numbers(group: Group, path: str, factors: Factors) -> None:
    hypers = {} if group.rule is None or group.has_group_rule else declared(group.rule)
    known = [name for name, x in hypers.items() if x.kind == "number"]
    for name in (x for x in factors if x not in known or x in group.cls.init_only):
        raise NfoptError(f"{path!r} has no number {name!r} to scale. {suggest(name, known)}")


def _by_law(group: Group, growth: Growth) -> Factors:
    """Those of its rule, and that which keeps the decay of one step as it was."""
    if growth.small == growth.large:
        return {}
    rule = group.make_rule(group.values(0, {}), jnp.float32)
    law = None if group.modifiers.hyperball else rule.width_law(growth)
    if law is None:
        raise NfoptError(
            f"{'hyperball' if group.modifiers.hyperball else group.cls.__name__} has no law for "
            f"its rate at another width, and this grows from {growth.small} to {growth.large}. "
            "Take a rule that has one, such as AdamW or Muon, or give yours a width_law."
        )
    factors = {name: float(x) for name, x in law.items()}
    if "weight_decay" in group.hypers:
        factors.setdefault("weight_decay", 1 / factors.get("lr", 1))
    _require_numbers(group, "It", factors)
    return {name: x for name, x in factors.items() if not math.isclose(x, 1)}


def _growths(small: Model, tree: ParamTree, group_of: Mapping[str, Group]) -> dict[str, Growth]:
    """Those of the trained parameters."""
    if not tree.verdicts:
        raise NfoptError("Pass what nfopt.read_model returns for this model too, not its params.")
    theirs = read_params(small, None, None)[0]
    ours = {path: group.readings[path] for path, group in group_of.items()}
    ours_kinds, their_kinds = _kinds(ours), _kinds(sources.read_all(theirs, {}))
    trained = [path for path, group in group_of.items() if group.rule]
    alike = {path: _counterparts(path, ours_kinds[path], their_kinds) for path in trained}
    patterns = {_NUMBER.sub("", path) for path in ours}
    lone = {
        "this model": [path for path in trained if not alike[path]],
        "the small one": [path for path in theirs.shapes if _NUMBER.sub("", path) not in patterns],
    }
    if any(lone.values()):
        listed = "; ".join(f"{some(paths, 8)} in {name}" for name, paths in lone.items() if paths)
        raise NfoptError(
            f"These have no counterpart of their name and role: {listed}. The models may differ "
            "in their sizes and the numbers of their layers alone."
        )
    found = {}
    for path, paths in alike.items():
        reading, shape = ours[path], tree.shapes[path].shape
        if reading.doubt or reading.layout is None:
            raise NfoptError(f"The inputs and outputs of {path!r} are not known. Give it a layout.")
        shapes = {theirs.shapes[x].shape for x in paths}
        if len(shapes) > 1 or len(min(shapes)) != len(shape):
            raise NfoptError(
                f"{path!r}, of shape {shape}, has no one counterpart: {some(paths)} have the "
                f"shapes {sorted(shapes)}. Name the modules, so that like layers have like paths."
            )
        layout, role = reading.layout, str(reading.role)
        found[path] = Growth(_sides(min(shapes), layout, role), _sides(shape, layout, role), role)
    return found


def _kinds(readings: Mapping[str, Reading]) -> dict[str, tuple[Any, ...]]:
    """What like parameters share. The roles in its module tell a head's bias from the others."""
    by_module: dict[str, set[str | None]] = {}
    for path, reading in readings.items():
        by_module.setdefault(path.rpartition("/")[0], set()).add(reading.role)
    return {
        path: (_NUMBER.sub("", path), x.role, by_module[path.rpartition("/")[0]])
        for path, x in readings.items()
    }


def _counterparts(path: str, kind: Any, kinds: Mapping[str, Any]) -> list[str]:
    """The paths of that kind that have the most parts in common with this one."""

    def in_common(other: str) -> int:
        return sum(a == b for a, b in zip(path.split("/"), other.split("/"), strict=True))

    alike = [other for other, own in kinds.items() if own == kind]
    most = max(map(in_common, alike), default=0)
    return [other for other in alike if in_common(other) == most]


def _sides(shape: Shape, layout: Layout, role: str) -> tuple[int, int]:
    """One layer's inputs and outputs. A vector has one input, and so has a table: one row."""
    inputs, outputs = (math.prod(layout.lengths(letter, shape)) for letter in "io")
    return (1 if role == "embedding" else inputs), outputs
