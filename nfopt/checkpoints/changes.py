"""What differs between two records of an optimizer."""

from collections.abc import Iterator
from typing import Any

from nfopt.checkpoints import samples
from nfopt.checkpoints.record import Json
from nfopt.errors import some

_ABSENT = "absent"


def differences(saved: Json, now: Json) -> list[str]:
    """What differs, in words. How the groups are named or selected makes no difference."""
    found = []
    paths_by_change: dict[str, list[str]] = {}

    def compare(old: Json, new: Json, owner: str = "") -> None:
        for path in (path for path in old if path in new):
            for change in _changes(old[path], new[path]):
                paths_by_change.setdefault(owner + change, []).append(path)

    stacks = [[wrapper["name"] for wrapper in side["wrappers"]] for side in (saved, now)]
    if stacks[0] != stacks[1]:
        found.append(f"the wrappers were {some(stacks[0], 6)} and are now {some(stacks[1], 6)}")
    else:
        for old, new in zip(saved["wrappers"], now["wrappers"], strict=True):
            owner = f"{old['name']}'s "
            found += [owner + x for x in _changes(_in_group(old, None), _in_group(new, None))]
            if old["settings"]["groups"] or new["settings"]["groups"]:
                compare(_wrapper_by_path(old, saved, now), _wrapper_by_path(new, now, now), owner)
    compare(_by_path(saved), _by_path(now))
    by_path = [
        f"{x} for {some(paths, 2)}" for x, paths in paths_by_change.items() if x not in found
    ]
    return found + by_path


def changed_paths(saved: Json, now: Json) -> set[str]:
    """Those whose rule, settings or layout differ."""
    old, new = _by_path(saved), _by_path(now)
    return {path for path in old.keys() & new.keys() if not is_alike(old[path], new[path])}


def is_alike(old: Json, new: Json) -> bool:
    """Whether two groups have the same settings."""
    return not any(_changes(old, new))


def _by_path(side: Json) -> dict[str, Json]:
    def own(path: str) -> Json:
        scale, layout = side["lr_scales"].get(path, 1), side["layouts"].get(path)
        factors = side["tuned_on"].get(path, {}).items()
        width = ", ".join(f"{name} x {x:.6g}" for name, x in sorted(factors)) or _ABSENT
        return {"the factor from lr_scales": scale, "the layout": layout, "tuned_on": width}

    return {
        path: {**group, "settings": group["settings"] | own(path)}
        for group in side["groups"]
        for path in group["paths"]
    }


def _in_group(wrapper: Json, group: str | None) -> Json:
    """A wrapper's record, with the settings and samples that one group gets."""

    def own(values: Json) -> Json:
        rest = dict(values)
        by_group = rest.pop("groups", {})
        return rest | by_group.get(group, {})

    return {**wrapper, "settings": own(wrapper["settings"]), "samples": own(wrapper["samples"])}


def _wrapper_by_path(wrapper: Json, side: Json, now: Json) -> dict[str, Json]:
    """A group whose name is not on record has that of its parameter's group today."""
    names = {path: group["name"] for group in now["groups"] for path in group["paths"]}
    return {
        path: _in_group(wrapper, group["name"] or names.get(path))
        for group in side["groups"]
        if group["settings"]["opt"] != "frozen"
        for path in group["paths"]
    }


def _changes(old: Json, new: Json) -> Iterator[str]:
    """How the settings of two groups or wrappers differ."""
    before, after = old["settings"], new["settings"]
    old_defaults, new_defaults, changed = old["defaults"], new["defaults"], set()
    for name in ["opt"] if before.get("opt") != after.get("opt") else before | after:
        was = before.get(name, new_defaults.get(name, _ABSENT))
        now = after.get(name, old_defaults.get(name, _ABSENT))
        if _filled(name, was, now, new_defaults) != _filled(name, now, was, old_defaults):
            changed.add(name)
            yield f"{name} was {was} and is now {now}"
    if changed or old.get("paths") != new.get("paths"):  # A transformation's samples show both.
        changed |= old["samples"].keys() - after.keys()
    for name, values in old["samples"].items():
        is_comparable = name in new["samples"] and name not in changed
        if is_comparable and (change := samples.first_change(values, new["samples"][name])):
            yield "project is another function" if name == "project" else f"{name} {change}"


def _filled(name: str, value: Any, other: Any, defaults: Json) -> Any:
    """A schedule or sketch, with the defaults of the fields that only the other has."""
    if not (isinstance(value, dict) and isinstance(other, dict)):
        return value
    return {field: defaults.get(f"{name}/{field}", _ABSENT) for field in other} | value
