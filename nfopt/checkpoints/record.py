"""The optimizer as a checkpoint records it, and what differs between two such records."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from nfopt.checkpoints.manifest import Json
from nfopt.errors import NfoptError, some
from nfopt.hypers import declared
from nfopt.plan.export import as_data, write_config
from nfopt.plan.parts import Group, Plan


def record(plan: Plan) -> Json:
    """`config` is for people and `from_config`. The rest says what each parameter gets."""
    try:
        config = write_config(plan)
    except NfoptError:  # The wrappers are in an order that no config has.
        config = None
    wrappers = [
        {"name": layer.wrapper.__name__, "settings": {**layer.hypers, "groups": layer.groups}}
        for layer in plan.layers
    ]
    groups = [{"paths": group.paths, "settings": _settings(group)} for group in plan.groups]
    content = {"config": config, "groups": groups, "lr_scales": plan.scales, "wrappers": wrappers}
    return json.loads(json.dumps(as_data(content), default=_name_of))


def _settings(group: Group) -> Json:
    if group.rule is None:
        return {"opt": "frozen"}
    flags = {
        name: x for name, x in group.hypers.items() if declared(group.rule)[name].kind == "flag"
    }
    sketch = group.sketch and dataclasses.asdict(group.sketch)
    switches = {name: bool(value) for name, value in flags.items()}
    return {
        "opt": group.rule.__name__,
        **group.hypers,
        **switches,
        "sketch": sketch,
        **vars(group.precision),
    }


def _name_of(value: Any) -> str:
    return value.__name__ if isinstance(value, type) else "<a Python object>"


def differences(saved: Json, now: Json) -> list[str]:
    """What differs, in words. How the groups are named or selected makes no difference."""
    found = []
    stacks = [[wrapper["name"] for wrapper in side["wrappers"]] for side in (saved, now)]
    if stacks[0] != stacks[1]:
        found.append(f"the wrappers were {some(stacks[0], 6)} and are now {some(stacks[1], 6)}")
    else:
        for old, new in zip(saved["wrappers"], now["wrappers"], strict=True):
            found += [f"{old['name']}'s {x}" for x in _changes(old["settings"], new["settings"])]

    old_settings, new_settings = _by_path(saved), _by_path(now)
    paths_by_change: dict[str, list[str]] = {}
    for path in old_settings:
        for change in _changes(old_settings[path], new_settings.get(path, {})):
            paths_by_change.setdefault(change, []).append(path)
    return found + [f"{change} for {some(paths, 2)}" for change, paths in paths_by_change.items()]


def _by_path(side: Json) -> dict[str, Json]:
    return {
        path: {**group["settings"], "the factor from lr_scales": side["lr_scales"].get(path, 1)}
        for group in side["groups"]
        for path in group["paths"]
    }


def _changes(old: Json, new: Json) -> Iterator[str]:
    # Only names that both have: a later version may add a setting, whose default changes nothing.
    other_rule = old.get("opt") != new.get("opt")
    for name in ["opt"] if other_rule else old:
        if name in new and old[name] != new[name]:
            yield f"{name} was {old[name]} and is now {new[name]}"
