"""`nfopt schema`: a JSON Schema of configs, made from the registries."""

import math
from collections.abc import Iterable
from typing import Any

from nfopt.arrays.layouts import PATTERN
from nfopt.cli.listing import summary
from nfopt.hypers import NON_NEGATIVE, Hyper, declared, required
from nfopt.modifiers.projection import BOUND, BOUNDS, KEEP_ZEROS
from nfopt.modifiers.settings import DECAY_RATE, FLAGS, SHARE
from nfopt.names import is_built_in
from nfopt.plan.roles import ROLES
from nfopt.plan.selectors import KINDS
from nfopt.plan.widths import FACTOR
from nfopt.rules.registry import RULES
from nfopt.schedules import SCHEDULES
from nfopt.storage.precision import DTYPES, ROUNDINGS
from nfopt.storage.sketch import Sketch
from nfopt.wrappers.base import WRAPPERS

Schema = dict[str, Any]
_OFF = {"enum": [None, "none"]}  # TOML has no null.
_OPTAX = {"type": "string", "pattern": r"^optax\."}
_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}
_RANK = {"type": "integer", "minimum": 0}
_ROLE = {"enum": list(ROLES)}
_GROUP_KEYS = {
    **{"name": {"type": "string"}, "frozen": {"type": "boolean"}},
    **{"match": _TEXTS, "regex": _TEXTS, "min_ndim": _RANK, "max_ndim": _RANK},
    "kind": {"enum": list(KINDS.choices)},
    "role": {"anyOf": [_ROLE, {"type": "array", "items": _ROLE, "minItems": 1}]},
}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any_case(name: str) -> Schema:
    letters = (f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in name)
    return {"type": "string", "pattern": f"^{''.join(letters)}$"}


def _names(names: Iterable[str]) -> Schema:
    """The `enum` is for completion."""
    names = list(names)
    return {"anyOf": [{"enum": names}, *map(_any_case, names), _OPTAX]}


def _when(key: str, name: str, then: Schema) -> Schema:
    return {"if": {"required": [key], "properties": {key: _any_case(name)}}, "then": then}


def _object(properties: Schema, needed: Iterable[str] = ()) -> Schema:
    closed = {"type": "object", "properties": properties, "additionalProperties": False}
    return closed | {"required": list(needed)}


def _by_glob(*forms: Schema) -> Schema:
    return {"type": "object", "additionalProperties": {"anyOf": list(forms)}}


def _each(group: Schema) -> Schema:
    """For groups, in a list or by name."""
    return {"items": group, "additionalProperties": group}


def _number(hyper: Hyper) -> Schema:
    number: Schema = {"type": "integer" if hyper.kind == "whole" else "number"}
    if math.isfinite(hyper.low):
        number["minimum" if hyper.within[0] == "[" else "exclusiveMinimum"] = hyper.low
    if math.isfinite(hyper.high):
        number["maximum" if hyper.within[-1] == "]" else "exclusiveMaximum"] = hyper.high
    return number


def _value(hyper: Hyper) -> Schema:
    forms: list[Schema] = {
        "flag": [{"type": "boolean"}],
        "whole": [_number(hyper)],
        "number": [_number(hyper), _ref("schedule")],
    }.get(hyper.kind, [{"enum": list(hyper.choices)} if hyper.choices else {}])
    is_data = isinstance(hyper.default, int | float | str | None)
    default = {"default": hyper.default} if is_data else {}
    return {"anyOf": forms + [_OFF] * (hyper.optional or hyper.kind == "flag"), **default}


def _values(cls: Any) -> Schema:
    return {name: _value(hyper) for name, hyper in declared(cls).items()}


def _settings(rule: Any) -> Schema:
    """What a level with that rule may hold, besides its structure."""
    values, dtype = _values(rule), {"enum": list(DTYPES.choices)}
    if "beta1" in values and "beta2" in values:
        values["betas"] = {"type": "array", "items": values["beta1"], "minItems": 2, "maxItems": 2}
    if rule.rowwise:
        sketch = _object(_values(Sketch), required(Sketch))
        values["sketch"] = {"anyOf": [_number(declared(Sketch)["size"]), sketch, _OFF]}
    bounds = [_object({key: _number(BOUND)}, [key]) for key in BOUNDS]
    return {
        "state_dtype": {"anyOf": [dtype, {"type": "object", "additionalProperties": dtype}, _OFF]},
        "rounding": {"enum": list(ROUNDINGS.choices)},
        **dict.fromkeys(FLAGS, _value(Hyper(False, kind="flag"))),
        DECAY_RATE: _value(SHARE),
        "project": {"anyOf": [*bounds, {"const": KEEP_ZEROS}, _OFF]},
        **values,
    }


def _wrapper(wrapper: Any) -> Schema:
    values = _values(wrapper)
    by_group = {"type": "object", "additionalProperties": _object(values)}
    mapping = _object(
        values | ({"groups": by_group} if wrapper.per_group else {}), required(wrapper)
    )
    switch = {"const": False} if required(wrapper) else {"type": "boolean"}
    forms = [switch, _OFF, mapping, *list(values.values())[:1]]
    return {"description": summary(wrapper), "anyOf": forms}


def _schedule() -> Schema:
    kinds = []
    for name, cls in SCHEDULES.items():
        numbers = {
            key: {"anyOf": [_number(x), _OFF]} if x.optional else _number(x)
            for key, x in declared(cls).items()
            if x.kind == "number"
        }
        fields = _values(cls) | (numbers if is_built_in(cls) else {})
        kinds.append(_when("schedule", name, _object({"schedule": {}, **fields}, required(cls))))
    named = {"properties": {"schedule": _names(SCHEDULES)}, "required": ["schedule"]}
    return {"type": "object", **named, "allOf": kinds}


def schema() -> Schema:
    """It describes the usual spelling, and leaves the settings of optax's optimizers open."""
    shared = {
        "$schema": {"type": "string"},
        "opt": _names([*RULES, "Hybrid"]),
        "groups": {"type": ["array", "object"], **_each(_ref("group"))},
        "lr_scales": _by_glob(
            _number(NON_NEGATIVE), {"type": "array", "items": _number(NON_NEGATIVE)}
        ),
        "layouts": _by_glob({"type": "string", "pattern": f"^{PATTERN}$"}, _OFF),
        "tuned_on": _by_glob({"type": "object", "additionalProperties": _number(FACTOR)}),
        **{key: _wrapper(wrapper) for key, wrapper in WRAPPERS.items()},
    }
    definitions, tops, groups = {"schedule": _schedule()}, [], []
    for name, rule in RULES.items():
        own: Schema = {key: {} for key in ("opt", *_GROUP_KEYS)} | _settings(rule)
        # Another rule's hyperparameter may be switched off in a group.
        foreign = {key: _OFF for other in RULES.values() for key in declared(other)}
        definitions[name] = _object(foreign | own) | {"description": summary(rule)}
        groups.append(_when("opt", name, {"allOf": [_ref(name)], "required": required(rule)}))
        heirs = _each({"if": {"required": ["opt"]}, "else": _ref(name)})
        top: Schema = {key: {} for key in shared} | _settings(rule) | {"groups": heirs}
        tops.append(_when("opt", name, _object(top)))
    properties = {"opt": _names(RULES), **_GROUP_KEYS}
    definitions["group"] = {"type": "object", "properties": properties, "allOf": groups}
    no_rule = {"properties": {"opt": _any_case("Hybrid")}}
    tops.append({"if": no_rule, "then": _object({key: {} for key in shared})})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nfopt config",
        "type": "object",
        "properties": shared,
        "allOf": tops,
        "definitions": definitions,
    }
