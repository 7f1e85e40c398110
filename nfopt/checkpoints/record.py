"""The optimizer as a checkpoint records it."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from nfopt.checkpoints import samples
from nfopt.engine.needs import Needs
from nfopt.errors import NfoptError
from nfopt.hypers import declared
from nfopt.plan.export import as_data, write_config
from nfopt.plan.group import Group
from nfopt.plan.plan import Plan

Json = dict[str, Any]


@functools.lru_cache(maxsize=8)  # Taking the samples compiles.
def record(plan: Plan) -> Json:
    """`config` is for people and `from_config`. The rest says what each parameter gets.

    A setting that one record lacks counts as the value that the other has under `defaults`. So a
    new setting must be listed there, or older checkpoints will seem to have another optimizer.
    """
    kept = tuple(wrapper for wrapper in plan.wrappers if not wrapper.cls.observes)
    plan = dataclasses.replace(plan, wrappers=kept)  # An observer changes no step.
    try:
        config = write_config(plan)
    except NfoptError:  # The wrappers are in an order that no config has.
        config = None
    wrappers = [
        {
            "name": wrapper.cls.__name__,
            "settings": {**wrapper.hypers, "groups": wrapper.groups},
            "defaults": _defaults(wrapper.cls, wrapper.hypers, *wrapper.groups.values()),
            "samples": {
                **samples.of_schedules(wrapper.cls, wrapper.hypers),
                "groups": {
                    k: samples.of_schedules(wrapper.cls, x) for k, x in wrapper.groups.items()
                },
            },
        }
        for wrapper in plan.wrappers
    ]
    groups = [
        {
            "name": group.name,
            "paths": group.paths,
            "settings": _settings(group),
            "defaults": _group_defaults(group),
            "samples": _samples(plan, group),
        }
        for group in plan.groups
    ]
    scales = {path: x.tolist() if np.ndim(x) else x for path, x in plan.scales.items()}
    content: Json = {"config": config, "groups": groups, "lr_scales": scales, "wrappers": wrappers}
    content["layouts"] = {p: x.letters for group in plan.active for p, x in group.layouts.items()}
    content["model"] = {
        path: [x.letters, x.role, x.doubt, x.guess] for path, x in plan.tree.verdicts.items()
    }
    content["tuned_on"] = plan.factors
    content["boxed"] = list(plan.tree.unboxed)
    return json.loads(json.dumps(as_data(content), default=_name_of))


def as_read_by(plan: Plan, saved: Json) -> Json:
    """A saved record, with the plan's layouts wherever the other would make the same step."""
    needs, now, layouts = Needs(plan), record(plan)["layouts"], dict(saved["layouts"])
    for path in plan.tree.shapes:
        if layouts.get(path) != now.get(path) and needs.steps_alike(path, layouts.get(path)):
            layouts[path] = now.get(path)
    return saved | {"layouts": layouts}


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
        **group.modifiers.changes(),
    }


def _samples(plan: Plan, group: Group) -> Json:
    if group.rule is None or not group.paths:
        return {}
    of_functions = samples.of_transformation(plan, group) | samples.of_projection(plan, group)
    return samples.of_schedules(group.rule, group.settings) | of_functions


def _group_defaults(group: Group) -> Json:
    if group.rule is None:
        return {}
    own = _defaults(group.rule, group.hypers, {"sketch": group.sketch})
    engine = _field_defaults(group.precision) | _field_defaults(group.modifiers)
    return {"sketch": None, **engine, **own}


def _defaults(cls: type, *values: Mapping[str, Any]) -> Json:
    """Those of a rule or wrapper, and of the schedules among its values, as in `lr/min_val`."""
    hypers = declared(cls).items()
    defaults = {name: x.default for name, x in hypers if x.default is not dataclasses.MISSING}
    for name, value in (item for given in values for item in given.items()):
        defaults |= {f"{name}/{field}": x for field, x in _field_defaults(value).items()}
    return defaults


def _field_defaults(value: Any) -> Json:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {x.name: x.default for x in fields if x.default is not dataclasses.MISSING}


def _name_of(value: Any) -> str:
    return value.__name__ if isinstance(value, type) else "<a Python object>"
