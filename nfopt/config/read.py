"""Building an optimizer from a config."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nfopt.arrays.trees import PyTree
from nfopt.config import files
from nfopt.errors import NfoptError, located, suggest
from nfopt.hypers import declared
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.hybrid import Hybrid
from nfopt.optimizers.shells import SHELLS, WRAPPER_SHELLS
from nfopt.optimizers.wrapped import Wrapped
from nfopt.plan.params import group_name
from nfopt.rules.optax_names import OptaxSchedule, is_optax_name
from nfopt.rules.registry import RULES, by_name, find_rule
from nfopt.schedules import SCHEDULES
from nfopt.wrappers import WRAPPERS

_TEXT_KEYS = ("name", "opt", "params", "match", "regex", "where")
# TOML has no null, and YAML 1.2 reads the others as text.
_WORDS = {"none": None, "null": None, "true": True, "yes": True, "false": False, "no": False}


def from_config(
    params: PyTree,
    source: str | os.PathLike[str] | Mapping[str, Any] | Any,
    *,
    replicated: bool | None = None,
) -> Optimizer:
    """Builds the optimizer that a config describes. A config never imports or runs anything.

    >>> import jax.numpy as jnp, nfopt
    >>> params = {"linear": {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}}
    >>> config = {"opt": "AdamW", "lr": 1e-3, "groups": [{"match": "*/b", "weight_decay": None}]}
    >>> opt = nfopt.from_config(params, config)
    >>> opt.get_hyper("linear/w", "weight_decay"), opt.get_hyper("linear/b", "weight_decay")
    (0.01, None)

    Args:
        params: As for `Optimizer`.
        source: The path of a YAML, JSON or TOML file, or a mapping (ConfigDict and OmegaConf too).
        replicated: As for `Optimizer`.
    """
    if not isinstance(source, str | os.PathLike):
        return _build(params, _plain(source), replicated)
    with located(os.fspath(source)):
        return _build(params, _plain(files.load(Path(source))), replicated)


def _plain(node: Any, depth: int = 0) -> Any:
    """Dicts and lists in place of other libraries' containers. Subtrees stay as they are."""
    if depth > files.MOST_LEVELS:
        raise NfoptError(files.TOO_DEEP)
    if hasattr(node, "items") and hasattr(node, "keys"):
        return {
            key: x if key in ("params", "mask") else _plain(x, depth + 1) for key, x in node.items()
        }
    if isinstance(node, Sequence) and not (
        isinstance(node, str | bytes) or hasattr(node, "_fields")
    ):
        return [_plain(item, depth + 1) for item in node]
    return node


def _build(params: PyTree, config: Any, replicated: bool | None) -> Optimizer:
    if not isinstance(config, dict) or not config:
        found = "is empty" if config in (None, {}) else f"is {config!r}"
        raise NfoptError(
            f"A config is a mapping such as {{opt: Adam, lr: 1e-3}}; this one {found}."
        )
    with located("Top level"):
        config = _unpack_kwargs(config, "opt")
        groups, lr_scales = config.pop("groups", None), config.pop("lr_scales", None)
        wrappers = {key: config.pop(key) for key in WRAPPERS if key in config}
        top = _settings(config)
        rule = find_rule(top.get("opt"))
    if isinstance(groups, list):
        groups = [_group(index, group) for index, group in enumerate(groups)]
    if isinstance(lr_scales, dict):
        lr_scales = {glob: _scalar(factor) for glob, factor in lr_scales.items()}

    cls = SHELLS.get(rule, Optimizer) if rule else Hybrid
    if cls._rule:
        del top["opt"]
    opt = object.__new__(cls)
    Optimizer.__init__(opt, params, top, groups=groups, lr_scales=lr_scales, replicated=replicated)
    for key in reversed(wrappers):
        with located(key):
            opt = _wrap(opt, WRAPPERS[key], _value(key, wrappers[key]))
    return opt


def _wrap(opt: Optimizer, wrapper: Any, entry: Any) -> Optimizer:
    """`entry` is a mapping, a switch, or the value of the wrapper's first hyperparameter."""
    if entry is None or entry is False:
        return opt
    if entry is True:
        entry = {}
    elif not isinstance(entry, dict):
        if not declared(wrapper):
            raise NfoptError(f"Give true or false, not {entry!r}.")
        entry = {next(iter(declared(wrapper))): entry}
    groups = entry.pop("groups", None)
    if isinstance(groups, dict):
        groups = {name: _settings(x) if isinstance(x, dict) else x for name, x in groups.items()}
    wrapped = object.__new__(WRAPPER_SHELLS[wrapper])
    Wrapped.__init__(wrapped, opt, _settings(entry), groups)
    return wrapped


def _group(index: int, group: Any) -> Any:
    if not isinstance(group, dict):
        return group
    with located(f"Group {group_name(group, index)!r}"):
        return _settings(group)


def _unpack_kwargs(config: dict[str, Any], name_key: str) -> dict[str, Any]:
    """Rewrites NFNets' spelling, `{name: X, kwargs: {...}}`, as ours."""
    config = dict(config)
    if "name" not in config or name_key in config:
        return config
    name, kwargs = config.pop("name"), config.pop("kwargs", None)
    if not isinstance(kwargs, dict | None):
        raise NfoptError(f"kwargs must be a mapping, got {kwargs!r}.")
    config[name_key] = name
    if twice := config.keys() & (kwargs or {}).keys():
        raise NfoptError(f"{twice.pop()!r} is given both in kwargs and beside it. Remove one.")
    return {**config, **(kwargs or {})}


def _settings(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: x if key in _TEXT_KEYS else _value(key, x) for key, x in entries.items()}


def _is_choice(key: str, text: str) -> bool:
    """Whether some rule takes that very text, such as "none", for that key."""
    return any(text in declared(r)[key].choices for r in RULES.values() if key in declared(r))


def _value(key: str, value: Any) -> Any:
    if isinstance(value, str) and _is_choice(key, value):
        return value
    if isinstance(value, list):
        return tuple(_value(key, item) for item in value)
    if isinstance(value, dict) and ("schedule" in value or "name" in value):
        with located(str(key)):
            return _schedule(_unpack_kwargs(value, "schedule"))
    return _settings(value) if key == "sketch" and isinstance(value, dict) else _scalar(value)


def _scalar(value: Any) -> Any:
    """The number, flag or `None` that a text spells, or else the value itself."""
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return _WORDS.get(value.lower(), value)


def _optax_argument(key: str, value: Any) -> Any:
    value = _value(key, value)
    # Some take a mapping from step numbers, which JSON and TOML spell as text.
    return {_scalar(k): _scalar(x) for k, x in value.items()} if isinstance(value, dict) else value


def _schedule(config: dict[str, Any]) -> Any:
    name = config.pop("schedule")
    if is_optax_name(name):
        return OptaxSchedule(name, {key: _optax_argument(key, x) for key, x in config.items()})
    cls = by_name(str(name), SCHEDULES)
    if cls is None:
        raise NfoptError(f"Unknown schedule {name!r}. {suggest(name, SCHEDULES)}")
    known = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    for key in config:
        if key not in known:
            raise NfoptError(f"Unknown key {key!r} for {cls.__name__}. {suggest(key, known)}")
    if missing := [key for key in known if key not in config]:
        raise NfoptError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
    return cls(**{key: _scalar(value) for key, value in config.items()})
