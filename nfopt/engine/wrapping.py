"""Running a plan's wrappers around the update."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from nfopt import hypers
from nfopt.arrays.dtypes import cast_like
from nfopt.engine import single
from nfopt.engine.update import coalesced, update
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers
from nfopt.plan.parts import Layer, Plan
from nfopt.wrappers import WRAPPERS
from nfopt.wrappers.base import Call, Inner, Wrapper
from nfopt.wrappers.run import Run


def bind(
    plan: Plan, layer: Layer, itr: Any, changes: Mapping[str, Hypers], **keywords: Any
) -> tuple[Any, Call]:
    """The wrapper at step `itr`, and what it is told about that step."""

    def of_group(name: str | None) -> Wrapper:
        given = {**layer.values(name), **changes.get(layer.scope(name), {})}
        return layer.wrapper(**hypers.evaluate(layer.wrapper, given, itr))

    groups = {group.name: of_group(group.name) for group in plan.active if layer.wrapper.per_group}
    return of_group(None), Call(keywords, lambda path: plan.group_of[path].name, groups)


def run_layers(
    plan: Plan,
    layers: Sequence[Layer],
    run: Run,
    itr: Any,
    changes: Mapping[str, Hypers],
    keywords: Mapping[str, Any],
) -> Run:
    """One call of `step`, through `layers` and the engine."""

    def innermost(run: Run) -> Run:
        values = {g.name: single.group_values(g, itr, changes.get(g.name, {})) for g in plan.active}
        return update(plan, values, run)

    inner: Inner = innermost
    ordered = sorted(layers, key=lambda layer: layer.wrapper.follows_updates)
    for layer in reversed(ordered):
        wrapper, call = bind(plan, layer, itr, changes, **keywords)
        inner = functools.partial(wrapper.update, inner=inner, call=call)
    grads, nearby = (coalesced(x, run.params) for x in (run.grads, run.nearby_grads))
    return inner(run.replace(grads=grads, nearby_grads=nearby))


def trailing_weights(plan: Plan, layer: Layer, run: Run) -> Run:
    """`run`, with the weights that `layer` keeps as its params."""
    params = {}
    for path, param in run.params.items():
        wrapper = layer.wrapper(**layer.values(plan.group_of[path].name))
        params[path] = cast_like(wrapper.weights(param, run.entries[path], run.shared), param)
    return run.replace(params=params)


def sync_lookahead(plan: Plan, layer: Layer, run: Run) -> Run:
    wrapper, call = bind(plan, layer, run.shared["count"], {})
    return wrapper.sync_now(run, call)


def check_keywords(layers: Sequence[Layer], keywords: Mapping[str, Any]) -> None:
    """Raises if a keyword of `step` would be ignored, is missing or is bad."""
    wrappers = [layer.wrapper for layer in layers]
    for wrapper in WRAPPERS.values():
        for keyword in wrapper.keywords if wrapper not in wrappers else ():
            if keyword in keywords:
                raise NfoptError(
                    f"step got {keyword}, which only {wrapper.__name__} reads. Add it or drop that."
                )
    for depth, wrapper in enumerate(wrappers):
        wrapper.check_call(keywords, outer=wrappers[:depth])
