"""Running a plan's wrappers around the update."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from nfopt import hypers
from nfopt.arrays.dtypes import cast_like
from nfopt.backend.branches import Gate, shielded
from nfopt.backend.scalars import pooled
from nfopt.engine import single
from nfopt.engine.update import coalesced, rewriter, update
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers
from nfopt.plan.parts import Layer, Plan
from nfopt.wrappers import WRAPPERS
from nfopt.wrappers.base import Call, Inner, Wrapper, update_when
from nfopt.wrappers.run import Run


def bind(
    plan: Plan,
    layer: Layer,
    itr: Any,
    changes: Mapping[str, Hypers],
    gate: Gate = None,
    **keywords: Any,
) -> tuple[Any, Call]:
    """The wrapper at step `itr`, and what it is told about that step."""

    def of_group(name: str | None) -> Wrapper:
        given = {**layer.values(name), **changes.get(layer.scope(name), {})}
        return layer.wrapper(**shielded(gate, hypers.evaluate(layer.wrapper, given, itr)))

    groups = {group.name: of_group(group.name) for group in plan.active if layer.wrapper.per_group}
    call = Call(
        keywords, lambda path: plan.group_of[path].name, groups, functools.partial(rewriter, plan)
    )
    return of_group(None), call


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

    def through(layer: Layer, inner: Inner, run: Run) -> Run:
        wrapper, call = bind(plan, layer, itr, changes, run.gate, **keywords)
        return wrapper.update(run, inner, call)

    def around(inner: Inner, layers: Sequence[Layer]) -> Inner:
        for layer in reversed(layers):
            inner = functools.partial(through, layer, inner)
        return inner

    def with_pooled_counts(run: Run) -> Run:
        steps = pooled({path: run.entries[path]["step"] for path in run.grads})
        run = run.with_buffers({path: {"step": step} for path, step in steps.items()})
        return around(innermost, [x for x in layers if x.wrapper.follows_updates])(run)

    stack = around(with_pooled_counts, [x for x in layers if not x.wrapper.follows_updates])
    grads, nearby = (coalesced(x, run.params) for x in (run.grads, run.nearby_grads))
    gate, run = run.gate, run.replace(grads=grads, nearby_grads=nearby, gate=None)
    return stack(run) if gate is None else update_when(gate, stack, run)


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
