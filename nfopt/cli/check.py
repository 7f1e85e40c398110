"""`nfopt check`: building a config's optimizer, with or without a model, and reporting on it."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.trees import PyTree, count_bytes
from nfopt.checkpoints import record
from nfopt.config.read import build, from_config, recipe_in
from nfopt.config.recipe import Recipe
from nfopt.engine import describe
from nfopt.engine.layout import Layout
from nfopt.errors import NfoptError, located
from nfopt.plan import selectors
from nfopt.plan.build import check_factors
from nfopt.plan.params import group_name
from nfopt.plan.parts import Plan

_MOST_AXES = 8


def check(path: str, params: PyTree, saved: record.Json | None) -> tuple[Plan, str]:
    """The plan and the report. `saved` is a checkpoint's record of its optimizer."""
    if params is None:
        with recipe_in(path) as recipe:
            plan = _without_model(recipe)
        return plan, "\n".join([*_groups(plan, recipe), "", _valid(path, alone=True)])
    opt = from_config(params, path)
    if saved and (found := record.differences(saved, record.record(opt._plan))):
        warnings.warn(
            f"The checkpoint was saved with another optimizer: {'; '.join(found[:6])}. To resume "
            "with this one, call restore(state, adopt=True).",
            stacklevel=1,
        )
    lines = [*_parameters(opt._layout), "", describe.describe(opt._layout, with_paths=False), ""]
    return opt._plan, "\n".join([*lines, _memory(opt._layout), _valid(path, alone=False)])


def _valid(path: str, alone: bool) -> str:
    rest = " To see what its patterns pick, add --model or --checkpoint." if alone else ""
    return f"{path} is valid.{rest}"


def _without_model(recipe: Recipe) -> Plan:
    """The plan for a model that has one parameter for each group, of a shape that suits it."""
    params, groups = {}, recipe.groups
    if isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
        groups = []
        for index, group in enumerate(recipe.groups):
            with located(f"Group {group_name(group, index)!r}", "groups", index):
                selectors.check(group)
                if "params" in group:
                    raise NfoptError("A file cannot hold params. Use match.", keys=("params",))
                if group.get("min_ndim", 0) > group.get("max_ndim", float("inf")):
                    raise NfoptError("min_ndim is above max_ndim, so it picks nothing.")
            params[path := f"(stand-in {index})"] = _stand_in(recipe.top, group)
            rest = {key: value for key, value in group.items() if key not in selectors.SELECTORS}
            groups.append(rest | {"match": path} if len(rest) < len(group) else rest)
    if recipe.rule or not params:
        params["(stand-in)"] = _stand_in(recipe.top, {})
    if recipe.lr_scales is not None:
        with located("lr_scales", "lr_scales"):
            check_factors(recipe.lr_scales)
    return build(params, recipe._replace(groups=groups, lr_scales=None))._plan


def _stand_in(top: dict[str, Any], group: dict[str, Any]) -> jax.ShapeDtypeStruct:
    given = group if "opt" in group else top | group
    stacked, unit = (
        int(x) if isinstance(x, int | float) and abs(x) < _MOST_AXES else 0
        for x in (given.get("stack_axes"), given.get("unit_axis"))
    )
    rank = max(2 + max(stacked, 0), abs(unit) + 1, group.get("min_ndim", 0))
    rank = min(rank, group.get("max_ndim", rank), _MOST_AXES)
    return jax.ShapeDtypeStruct((4,) * int(rank), jnp.float32)


def _groups(plan: Plan, recipe: Recipe) -> list[str]:
    rows = [("group", "rule", "picks")]
    details: list[list[str]] = [[]]
    for index, group in enumerate(plan.groups):
        given = recipe.groups[index] if group.keys else {}
        picks = describe.settings({key: given.get(key) for key in selectors.SELECTORS})
        rows.append((group.name, describe.rule_name(group), picks or "all that is left"))
        details.append(describe.wrap(describe.group_settings(group)))
    lines = describe.with_details(describe.table(rows, numbers=0), details)
    scales = [f"lr x {factor:g} for {glob}" for glob, factor in (recipe.lr_scales or {}).items()]
    return [*lines, *scales, *map(describe.layer_settings, plan.layers)]


def _parameters(layout: Layout) -> list[str]:
    plan, rows = layout.plan, [("parameter", "shape", "group", "rule", "lr x", "state bytes")]
    for path, shape in plan.model.shapes.items():
        group, scale = plan.group_of[path], plan.scales.get(path)
        factor = "" if scale is None or not group.rule else f"{scale:g}"
        size = f"{count_bytes(layout.entries.get(path)):,}"
        rows.append((path, str(shape.shape), group.name, describe.rule_name(group), factor, size))
    return describe.table(rows, numbers=2)


def _memory(layout: Layout) -> str:
    state, params = count_bytes(layout.tree), count_bytes(layout.plan.model.shapes)
    return f"State memory: {_size(state)}, beside {_size(params)} of params."


def _size(count: float) -> str:
    unit = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**unit:.4g} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}"
