"""Which parameters a group picks."""

import fnmatch
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from nfopt.arrays.layouts import Layout, is_vector
from nfopt.errors import NfoptError, brief, located, nearest, some
from nfopt.hypers import Hyper
from nfopt.plan.params import Model

SELECTORS = ("params", "match", "regex", "min_ndim", "max_ndim", "where", "kind")
KINDS = Hyper(kind="static", choices=("vector", "matrix"))


def check(group: Mapping[str, Any]) -> None:
    """Raises if a selector is wrong whatever the model."""
    for key in (key for key in SELECTORS if key in group):
        with located("", key):
            if key in ("match", "regex"):
                if not _listed(group[key]):
                    raise NfoptError(f"{key}=[] picks nothing. Give it a pattern.")
                for pattern in _listed(group[key]):
                    if key == "regex" or not isinstance(pattern, str):  # Any text is a glob.
                        _compile(pattern, key)
            elif key.endswith("_ndim"):
                Hyper(within="[0, inf)", kind="whole").check(key, group[key])
            elif key == "kind":
                KINDS.check(key, group[key])
            elif key == "where" and not callable(group[key]):
                raise NfoptError(
                    f"where must be a function of (path, array), got {brief(group[key])}."
                )


def _listed(patterns: Any) -> Sequence[Any]:
    return patterns if isinstance(patterns, list | tuple) else [patterns]


def pick(group: Mapping[str, Any], model: Model, layouts: Mapping[str, Layout | None]) -> list[str]:
    """The paths for which all the group's selectors hold. `params` is a collection of paths."""
    check(group)
    shapes, paths = model.shapes, list(model.shapes)
    if "params" in group:
        if strays := [path for path in group["params"] if path not in shapes]:
            raise NfoptError(
                f"Its params hold {some(strays)}, which the model's do not. Keep the model's "
                f"nesting in the subtree. {nearest(strays[0], shapes)}"
            )
        paths = list(group["params"])
        if not paths:
            return paths
    for key in ("match", "regex"):
        if key in group:
            with located("", key):
                found = matching(group[key], shapes, model.unboxed, key)
            paths = [path for path in paths if path in found]
    low, high = group.get("min_ndim", 0), group.get("max_ndim", float("inf"))
    paths = [path for path in paths if low <= len(shapes[path].shape) <= high]
    if "kind" in group:
        wanted = group["kind"] == "vector"
        paths = [x for x in paths if is_vector(shapes[x].shape, layouts.get(x)) == wanted]
    if "where" in group:
        paths = [path for path in paths if group["where"](path, shapes[path])]
    if not paths:
        given = ", ".join(f"{key}={brief(group[key])}" for key in SELECTORS[1:] if key in group)
        arrays = some(f"{path} {shape.shape}" for path, shape in shapes.items())
        raise NfoptError(f"The selector picks nothing ({given}). The paths are {arrays}.")
    return paths


def matching(
    patterns: Any, paths: Collection[str], unboxed: Mapping[str, str], key: str
) -> set[str]:
    """The paths that fit any of the globs, or regexes. Each pattern must fit some path.

    A path in `unboxed` also fits if it does without its box's suffix.
    """
    found: set[str] = set()
    for pattern in _listed(patterns):
        if key != "regex" and isinstance(pattern, str) and _is_exact(pattern) and pattern in paths:
            found.add(pattern)
            continue
        fit = _compile(pattern, key)
        # A regex that spells the suffix out may do so to exclude it.
        short = {} if key == "regex" and "value" in str(pattern) else unboxed
        fits = [path for path in paths if fit(path) or (path in short and fit(short[path]))]
        if not fits:
            raise NfoptError(
                f"{key} {brief(pattern)} picks nothing: it must fit a whole path. "
                + nearest(str(pattern), paths)
            )
        found.update(fits)
    return found


def exact_glob(path: str) -> str:
    """The glob that fits `path` alone."""
    return re.sub(r"[*?[]", r"[\g<0>]", path)


def _is_exact(glob: str) -> bool:
    return exact_glob(glob) == glob


def _compile(pattern: Any, key: str) -> Callable[[str], object]:
    if key == "regex" and isinstance(pattern, re.Pattern):
        return pattern.fullmatch
    if not isinstance(pattern, str):
        raise NfoptError(f"{key} takes text or a list of texts, got {brief(pattern)}.")
    try:
        return re.compile(pattern if key == "regex" else fnmatch.translate(pattern)).fullmatch
    except (re.error, OverflowError, RecursionError) as error:
        raise NfoptError(
            f"regex {brief(pattern)} is not valid: {error}. For a glob, use match."
        ) from None
