"""What a config spells: numbers for its texts, and schedules for their mappings."""

from collections.abc import Collection
from typing import Any, NamedTuple

from nfopt import hypers, names
from nfopt.compat.nfnets_configs import unpack_kwargs
from nfopt.config.plain import plain
from nfopt.config.words import TEXT_KEYS, scalar
from nfopt.errors import NfoptError, brief, located, suggest
from nfopt.hypers import Hyper, declared
from nfopt.plan.build import our_keys
from nfopt.plan.containers import listed_groups
from nfopt.plan.params import group_name
from nfopt.plan.roles import ROLES
from nfopt.plan.selectors import KINDS, listed
from nfopt.rules.base import Rule
from nfopt.rules.optax_names import OptaxSchedule, is_optax_name
from nfopt.rules.registry import find_rule
from nfopt.schedules import SCHEDULES
from nfopt.wrappers.base import WRAPPERS


class Recipe(NamedTuple):
    """A config as the arguments of the optimizer classes. The plan checks them."""

    rule: type[Rule] | None
    top: dict[str, Any]  # with "opt"
    groups: Any
    lr_scales: Any
    layouts: Any
    tuned_on: Any
    wrappers: dict[str, tuple[dict[str, Any], Any]]  # by key, outermost first: values and groups


def read_recipe(config: Any) -> Recipe:
    config = plain(config)
    if not isinstance(config, dict) or not config:
        found = "is empty" if config is None or config == {} else f"is {brief(config)}"
        raise NfoptError(
            f"A config is a mapping such as {{opt: Adam, lr: 1e-3}}; this one {found}."
        )
    with located("Top level"):
        config = unpack_kwargs(config, "opt")
        rule = _rule_of(config, None)
        config = _in_lower_case(config, declared(rule) if rule else ())
        config.pop("$schema", None)  # how a JSON file names its schema to an editor
        groups, lr_scales = config.pop("groups", None), config.pop("lr_scales", None)
        layouts = config.pop("layouts", None) if our_keys(["layouts"], rule) else None
        tuned_on = config.pop("tuned_on", None) if our_keys(["tuned_on"], rule) else None
        entries = {key: config.pop(key) for key in our_keys(WRAPPERS, rule) if key in config}
        top = _settings(config, rule)
    if isinstance(groups := listed_groups(groups), list):
        groups[:] = [_group(index, group, rule) for index, group in enumerate(groups)]
    with located("lr_scales", "lr_scales"):
        lr_scales = _scalars(lr_scales)
    with located("tuned_on", "tuned_on"):
        if isinstance(tuned_on, dict):
            tuned_on = {glob: _scalars(factors) for glob, factors in tuned_on.items()}
    if isinstance(layouts, dict):  # TOML has no null.
        layouts.update(
            {glob: None for glob, x in layouts.items() if names.find(x, ("none", "null"))}
        )
    else:
        layouts = scalar(layouts)
    wrappers = {}
    for key, entry in entries.items():
        with located(key, key):
            if wrapper := _wrapper(WRAPPERS[key], _value(key, entry)):
                wrappers[key] = wrapper
    return Recipe(rule, top, _scalars(groups), lr_scales, layouts, tuned_on, wrappers)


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


def _rule_of(entries: dict[Any, Any], inherited: type[Rule] | None) -> type[Rule] | None:
    if (key := names.find("opt", entries)) is None:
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
        settings = _settings(group, rule := _rule_of(group, top_rule))
    if "kind" in our_keys(settings, rule):
        settings["kind"] = names.find(settings["kind"], KINDS.choices) or settings["kind"]
    if "role" in our_keys(settings, rule):
        roles = [names.find(role, ROLES) or role for role in listed(settings["role"])]
        settings["role"] = roles if isinstance(settings["role"], list | tuple) else roles[0]
    return settings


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
        if (choice := choices.get(names.find(value, choices))) is not None:
            return choice
        if hyper.is_text and not (hyper.optional and names.find(value, ("none", "null"))):
            return value
    value = _value(key, value)
    if hyper.kind == "flag" and isinstance(value, int) and value not in (0, 1):
        raise NfoptError(f"{key} is a flag: give true or false, not {value}.")
    return value


def _value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_value(key, item) for item in value)
    if isinstance(value, dict) and (names.find("schedule", value) or names.find("name", value)):
        with located(str(key)):
            return _schedule(unpack_kwargs(value, "schedule"))
    is_nested = key in ("sketch", "project") and isinstance(value, dict)
    return _settings(value) if is_nested else scalar(value)


def _scalars(values: Any) -> Any:
    if not isinstance(values, dict):
        return scalar(values)
    read = {}
    for key, value in values.items():
        with located("", key):
            read[key] = list(map(scalar, value)) if isinstance(value, list) else scalar(value)
    return read


def _optax_argument(key: str, value: Any) -> Any:
    value = _value(key, value)
    if isinstance(value, tuple):  # `sgdr_schedule` takes a list of mappings.
        return tuple(map(_scalars, value))
    # Some take a mapping from step numbers, which files spell as text.
    return {scalar(k): scalar(x) for k, x in value.items()} if isinstance(value, dict) else value


def _schedule(config: dict[str, Any]) -> Any:
    cls = SCHEDULES.get(names.find(config[names.find("schedule", config)], SCHEDULES))
    config = _in_lower_case(config, declared(cls) if cls else ())
    name = config.pop("schedule")
    if is_optax_name(name):
        return OptaxSchedule(name, {key: _optax_argument(key, x) for key, x in config.items()})
    if cls is None:
        raise NfoptError(
            f"Unknown schedule {brief(name)}. {suggest(name, SCHEDULES)}", keys=("schedule",)
        )
    for key in (key for key in config if key not in declared(cls)):
        raise NfoptError(
            f"Unknown key {brief(key)} for {cls.__name__}. {suggest(key, declared(cls))}",
            keys=(key,),
        )
    if missing := [key for key in hypers.required(cls) if key not in config]:
        raise NfoptError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
    if names.is_built_in(cls):  # It checks its own arguments.
        texts = {key: x for key, x in config.items() if isinstance(x, str)}
        chosen = {key: names.find(x, declared(cls)[key].choices) or x for key, x in texts.items()}
        return cls(**_scalars(config | chosen))
    return cls(**hypers.check_all(cls, _settings(config, cls)))
