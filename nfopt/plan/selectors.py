"""Which parameters a group picks."""

import fnmatch
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from nfopt.errors import NfoptError, brief, located, nearest, some
from nfopt.hypers import Hyper
from nfopt.plan.params import ParamTree
from nfopt.plan.readings import Reading
from nfopt.plan.roles import ROLES

SELECTORS = ("params", "match", "regex", "min_ndim", "max_ndim", "where", "kind", "role")
BY_PATH = ("params", "match", "regex", "where")
_MOST_FOR_LINE = 450  # characters, so that a message has room for it
KINDS = Hyper(kind="static", choices=("vector", "matrix"))


def check(group: Mapping[str, Any]) -> None:
    """Raises if a selector is wrong whatever the model."""
    for key in (key for key in SELECTORS if key in group):
        with located("", key):
            if key in ("match", "regex"):
                if not listed(group[key]):
                    raise NfoptError(f"{key}=[] picks nothing. Give it a pattern.")
                for pattern in listed(group[key]):
                    if key == "regex" or not isinstance(pattern, str):  # Any text is a glob.
                        _compile(pattern, key)
            elif key.endswith("_ndim"):
                Hyper(within="[0, inf)", kind="whole").check(key, group[key])
            elif key == "kind":
                KINDS.check(key, group[key])
            elif key == "role":
                for role in listed(group[key]) or [group[key]]:
                    Hyper(kind="static", choices=ROLES).check(key, role)
            elif key == "where" and not callable(group[key]):
                raise NfoptError(
                    f"where must be a function of (path, array), got {brief(group[key])}."
                )


def listed(patterns: Any) -> Sequence[Any]:
    return patterns if isinstance(patterns, list | tuple) else [patterns]


def pick(
    group: Mapping[str, Any],
    tree: ParamTree,
    readings: Mapping[str, Reading],
    taken: Collection[str],
) -> list[str]:
    """The paths for which all the group's selectors hold. `params` is a collection of paths.

    Of those that are `taken`, it does not matter if the kind or role is not known.
    """
    check(group)
    shapes, paths = tree.shapes, list(tree.shapes)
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
                fits = matching(group[key], shapes, tree.unboxed, key)
            paths = [path for path in paths if path in fits]
    low, high = group.get("min_ndim", 0), group.get("max_ndim", float("inf"))
    paths = [path for path in paths if low <= len(shapes[path].shape) <= high]
    if "where" in group:
        paths = [path for path in paths if group["where"](path, shapes[path])]
    if "role" in group and not tree.verdicts:
        raise NfoptError(
            "role needs a Model. Pass nfopt.read_model(loss, params, ...) in place of the params.",
            keys=("role",),
        )
    for key in (key for key in ("kind", "role") if key in group):
        found = {path: getattr(readings[path], key) for path in paths}
        if doubtful := [path for path in paths if found[path] is None and path not in taken]:
            raise unknown(f"Its selector needs the {key}", doubtful, tree, readings)
        paths = [path for path in paths if found[path] in listed(group[key])]
    if not paths and "role" not in group:
        given = ", ".join(f"{key}={brief(group[key])}" for key in SELECTORS[1:] if key in group)
        arrays = some(f"{path} {shape.shape}" for path, shape in shapes.items())
        raise NfoptError(f"The selector picks nothing ({given}). The paths are {arrays}.")
    return paths


def unknown(
    need: str, paths: Sequence[str], tree: ParamTree, readings: Mapping[str, Reading]
) -> NfoptError:
    """The error for parameters whose layout is needed and not known."""
    guesses = {path: x.letters for path in paths if (x := readings[path].layout)}
    fix = (
        "Pass nfopt.read_model(loss, params, ...) in place of the params, or give it under layouts"
    )
    if tree.verdicts:
        line = layouts_line(guesses, tree)
        fix = f"Say which axes are layers (s), inputs (i) and outputs (o), as in {line}"
    others = f" (and of {len(paths) - 1} more)" * (len(paths) > 1)
    return NfoptError(
        f"{need} of {paths[0]!r}{others}, of shape {tree.shapes[paths[0]].shape}, and "
        f"{readings[paths[0]].doubt}. {fix}."
    )


def layouts_line(layouts: Mapping[str, str | None], tree: ParamTree) -> str:
    """The config's line that gives them to these paths. Numbered layers may share a glob."""
    by_glob: dict[str, str | None] = {}
    for path, letters in layouts.items():
        glob = re.sub("[0-9]+", "*", exact_glob(path))
        if glob not in by_glob:
            fits = matching(glob, tree.shapes, tree.unboxed, "glob")
            is_exact = all(x in layouts and layouts[x] == letters for x in fits)
            by_glob[glob if is_exact else exact_glob(path)] = letters
        if len(json.dumps(by_glob)) > _MOST_FOR_LINE and len(by_glob) > 1:
            by_glob.popitem()
            return f"layouts: {json.dumps(by_glob, ensure_ascii=False)}, and so on for the rest"
    return f"layouts: {json.dumps(by_glob, ensure_ascii=False)}"


def matching(
    patterns: Any, paths: Collection[str], unboxed: Mapping[str, str], key: str
) -> set[str]:
    """The paths that fit any of the globs, or regexes. Each pattern must fit some path.

    A path in `unboxed` also fits if it does without its box's suffix.
    """
    found: set[str] = set()
    for pattern in listed(patterns):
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
