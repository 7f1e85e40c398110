"""The containers of config libraries: OmegaConf's, which Hydra passes, and ml_collections'.

Neither is ever imported here: a value can only be theirs if the user has imported them.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nfopt.errors import NfoptError, brief
from nfopt.schedules import Schedule

_WITH_MAPPINGS = ("params", "sketch", "state_dtype", "project")  # our keys whose values may be one


class Unordered(dict[str, Any]):
    """A mapping from a container that has lost the order of its keys."""


class UnorderedGroups(list[Any]):
    """Groups from such a mapping."""


def opened(node: Any) -> Any:
    """A dict, a list or a value in place of one of their containers. Its items stay as they are."""
    collections, omegaconf = map(sys.modules.get, ("ml_collections", "omegaconf"))
    if collections and isinstance(node, collections.FieldReference):
        return opened(node.get())
    if collections and isinstance(node, collections.ConfigDict):  # which sorts its keys
        return Unordered(node.items())
    if omegaconf and isinstance(node, omegaconf.ListConfig):
        return list(node)
    if omegaconf and isinstance(node, omegaconf.DictConfig):
        # A dataclass that is put in a config becomes a mapping, as a schedule does under Hydra.
        is_schedule = issubclass(omegaconf.OmegaConf.get_type(node) or dict, Schedule)
        return omegaconf.OmegaConf.to_object(node) if is_schedule else dict(node.items())
    return node


def plain_argument(value: Any) -> Any:
    """An argument of a constructor, without their containers at any depth."""
    node = opened(value)
    if type(node) in (dict, Unordered):
        return type(node)((key, plain_argument(item)) for key, item in node.items())
    return type(node)(map(plain_argument, node)) if type(node) in (list, tuple) else node


def plain_settings(level: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a top level or a group. A mapping that is for a user's rule keeps its type."""

    def plain(key: str, value: Any) -> Any:
        is_theirs = key not in _WITH_MAPPINGS and isinstance(opened(value), Mapping)
        return value if is_theirs else plain_argument(value)

    return {key: plain(key, value) for key, value in level.items()}


def plain_groups(groups: Any) -> Any:
    """`groups` as a list of plain dicts, if it has the form of groups."""
    if not isinstance(listed := listed_groups(opened(groups)), list | tuple):
        return listed
    levels = (plain_settings(x) if isinstance(x, Mapping) else x for x in map(opened, listed))
    return UnorderedGroups(levels) if isinstance(listed, UnorderedGroups) else list(levels)


def listed_groups(groups: Any) -> Any:
    """A mapping from names to groups, as a list of named groups; and any sequence as a list."""
    if isinstance(groups, Sequence) and not isinstance(groups, list | str | bytes):
        return list(groups)
    if not isinstance(groups, Mapping):
        return groups
    listed = UnorderedGroups() if isinstance(groups, Unordered) else []
    for name, group in zip(groups, map(opened, groups.values()), strict=True):
        if not isinstance(group, Mapping):
            fix = "Start each group with a dash, or indent its keys under a name."
            if group is None:
                fix = f"To do without it, remove its key, as with Hydra's ~groups.{name}."
            raise NfoptError(
                f"groups must be a list of mappings, or a mapping from names to them, and "
                f"{brief(name)} holds {brief(group)}. {fix}",
                keys=("groups", name),
            )
        own = next((key for key in group if str(key).lower() == "name"), "name")
        if group.get(own, name) != name:
            raise NfoptError(
                f"Group {brief(name)} has a second name, {brief(group[own])}. Remove that.",
                keys=("groups", name, own),
            )
        listed.append({**group, own: name})
    return listed
