"""What a config spells: numbers for its texts, and schedules for their mappings."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from nfopt.config.plain import plain
from nfopt.config.words import TEXT_KEYS, scalar
from nfopt.errors import NfoptError, brief, located, suggest
from nfopt.hypers import Hyper, declared
from nfopt.plan.build import our_keys
from nfopt.plan.params import group_name
from nfopt.rules.base import Rule
from nfopt.rules.optax_names import OptaxSchedule, is_optax_name
from nfopt.rules.registry import by_name, find_rule
from nfopt.schedules import SCHEDULES
from nfopt.wrappers import WRAPPERS


class Recipe(NamedTuple):
    """A config as the arguments of the optimizer classes. The plan checks them."""

    rule: type[Rule] | None
    top: dict[str, Any]  # with "opt"
    groups: Any
    lr_scales: Any
    wrappers: dict[str, tuple[dict[str, Any], Any]]  # by key, outermost first: values and groups


def read_recipe(config: Any) -> Recipe:
    config = plain(config)
    if not isinstance(config, dict) or not config:
        found = "is empty" if config is None or config == {} else f"is {brief(config)}"
        raise NfoptError(
            f"A config is a mapping such as {{opt: Adam, lr: 1e-3}}; this one {found}."
        )
    with located("Top level"):
        config = _unpack_kwargs(config, "opt")
        rule = _rule_of(config, None)
        config = _in_lower_case(config, declared(rule) if rule else ())
        config.pop("$schema", None)  # how a JSON file names its schema to an editor
        groups, lr_scales = config.pop("groups", None), config.pop("lr_scales", None)
        entries = {key: config.pop(key) for key in our_keys(WRAPPERS, rule) if key in config}
        top = _settings(config, rule)
    if isinstance(groups, list):
        groups = [_group(index, group, rule) for index, group in enumerate(groups)]
    with located("lr_scales", "lr_scales"):
        lr_scales = _scalars(lr_scales)
    wrappers = {}
    for key, entry in entries.items():
        with located(key, key):
            if wrapper := _wrapper(WRAPPERS[key], _value(key, entry)):
                wrappers[key] = wrapper
    return Recipe(rule, top, _scalars(groups), lr_scales, wrappers)


def _in_lower_case(entries: dict[Any, Any], exact: Collection[str] = ()) -> dict[Any, Any]:
    """With every key in lower case, except those in `exact`."""
    lowered: dict[Any, Any] = {}
    for key, value in entries.items():
        name = key.lower() if isinstance(key, str) and key not in exact else key
        if name in lowered:
            raise NfoptError(
                f"Found duplicate key {brief(name)}, in two letter cases. Remove one.", keys=(key,)
            )
        lowered[name] = value
    return lowered


def _entry(entries: dict[Any, Any], name: str) -> Any:
    """The key that is `name` in some letter case, or `None`."""
    return next((key for key in entries if str(key).lower() == name), None)


def _rule_of(entries: dict[Any, Any], inherited: type[Rule] | None) -> type[Rule] | None:
    if (key := _entry(entries, "opt")) is None:
        return inherited
    with located("", key):
        return find_rule(entries[key])


def _wrapper(wrapper: Any, entry: Any) -> tuple[dict[str, Any], Any] | None:
    """`entry` is a mapping, a switch, or the value of the wrapper's first hyperparameter."""
    if entry is None or entry is False:
        return None
    if entry is True:
        entry = {}
    elif not isinstance(entry, dict):
        if not declared(wrapper):
            raise NfoptError(f"Give true or false, not {brief(entry)}.")
        entry = {next(iter(declared(wrapper))): entry}
    entry = _in_lower_case(entry)
    groups = entry.pop("groups", None)
    if isinstance(groups, dict):
        groups = {n: _settings(x, wrapper) if isinstance(x, dict) else x for n, x in groups.items()}
    return _settings(entry, wrapper), groups


def _group(index: int, group: Any, top_rule: type[Rule] | None) -> Any:
    if not isinstance(group, dict):
        return group
    with located(f"Group {brief(group_name(group, index))}", "groups", index):
        return _settings(group, _rule_of(group, top_rule))


def _unpack_kwargs(config: dict[str, Any], name_key: str) -> dict[str, Any]:
    """Rewrites NFNets' spelling, `{name: X, kwargs: {...}}`, as ours."""
    config = dict(config)
    if _entry(config, "name") is None or _entry(config, name_key):
        return config
    name, kwargs = config.pop(_entry(config, "name")), config.pop(_entry(config, "kwargs"), None)
    if not isinstance(kwargs, dict | None):
        raise NfoptError(f"kwargs must be a mapping, got {brief(kwargs)}.", keys=("kwargs",))
    config[name_key] = name
    for key in config.keys() & (kwargs or {}).keys():
        raise NfoptError(
            f"{brief(key)} is given both in kwargs and beside it. Remove one.", keys=(key,)
        )
    return {**config, **(kwargs or {})}


def _settings(entries: dict[str, Any], owner: Any = None) -> dict[str, Any]:
    """`owner` is the rule or wrapper whose hyperparameters they are, if one is known."""
    known, settings = declared(owner) if owner else {}, {}
    for key, value in _in_lower_case(entries, known).items():
        with located("", key):
            settings[key] = (
                value if key in TEXT_KEYS else _setting(key, value, known.get(key, Hyper()))
            )
    return settings


def _setting(key: str, value: Any, hyper: Hyper) -> Any:
    if isinstance(value, str):
        choices = {str(choice): choice for choice in hyper.choices}
        if (choice := choices.get(value, by_name(value, choices))) is not None:
            return choice
        if hyper.is_text and not (hyper.optional and value.lower() in ("none", "null")):
            return value
    value = _value(key, value)
    if hyper.kind == "flag" and isinstance(value, int) and value not in (0, 1):
        raise NfoptError(f"{key} is a flag: give true or false, not {value}.")
    return value


def _value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_value(key, item) for item in value)
    if isinstance(value, dict) and (_entry(value, "schedule") or _entry(value, "name")):
        with located(str(key)):
            return _schedule(_in_lower_case(_unpack_kwargs(value, "schedule")))
    return _settings(value) if key == "sketch" and isinstance(value, dict) else scalar(value)


def _scalars(values: Any) -> Any:
    if not isinstance(values, dict):
        return scalar(values)
    read = {}
    for key, value in values.items():
        with located("", key):
            read[key] = scalar(value)
    return read


def _optax_argument(key: str, value: Any) -> Any:
    value = _value(key, value)
    if isinstance(value, tuple):  # `sgdr_schedule` takes a list of mappings.
        return tuple(map(_scalars, value))
    # Some take a mapping from step numbers, which files spell as text.
    return {scalar(k): scalar(x) for k, x in value.items()} if isinstance(value, dict) else value


def _schedule(config: dict[str, Any]) -> Any:
    name = config.pop("schedule")
    if is_optax_name(name):
        return OptaxSchedule(name, {key: _optax_argument(key, x) for key, x in config.items()})
    cls = by_name(str(name), SCHEDULES)
    if cls is None:
        raise NfoptError(
            f"Unknown schedule {brief(name)}. {suggest(name, SCHEDULES)}", keys=("schedule",)
        )
    known = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    for key in config:
        if key not in known:
            raise NfoptError(
                f"Unknown key {brief(key)} for {cls.__name__}. {suggest(key, known)}", keys=(key,)
            )
    if missing := [key for key in known if key not in config]:
        raise NfoptError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
    return cls(**_scalars(config))
