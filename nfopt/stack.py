"""The wrappers of a plan: adding one, and running them around the engine."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from nfopt import engine, hypers, single
from nfopt.dtypes import cast_like
from nfopt.engine import Run
from nfopt.errors import NfoptError, located, suggest
from nfopt.hypers import Hypers
from nfopt.plan import Layer, Plan
from nfopt.registry import WRAPPERS
from nfopt.wrappers import SAM, Accumulate, ClipGlobalNorm
from nfopt.wrappers.base import Call, Inner, Wrapper


def add_layer(plan: Plan, wrapper: type[Wrapper], given: Hypers, groups: Any) -> Plan:
    """The plan with `wrapper` around it."""
    if plan.layer(wrapper.key):
        raise NfoptError(f"The optimizer has a {wrapper.__name__} already. Use each wrapper once.")
    values = hypers.with_defaults(wrapper, hypers.check_all(wrapper, given))
    layer = Layer(wrapper, values, _by_group(plan, wrapper, {} if groups is None else groups))
    return dataclasses.replace(plan, layers=(layer, *plan.layers))


def _by_group(plan: Plan, wrapper: type[Wrapper], groups: Any) -> dict[str, Hypers]:
    if groups and not wrapper.per_group:
        raise NfoptError(f"{wrapper.__name__} acts on all groups together, so it takes no groups.")
    if not isinstance(groups, Mapping) or not all(isinstance(x, Mapping) for x in groups.values()):
        raise NfoptError(f"groups must map a group's name to its values, got {groups!r}.")
    names = [group.name for group in plan.active]
    checked: dict[str, Hypers] = {}
    for name, given in groups.items():
        if name not in names:
            raise NfoptError(f"No trained group has the name {name!r}. {suggest(name, names)}")
        with located(f"Group {name!r}"):
            checked[name] = hypers.check_all(wrapper, given)
    return checked


def bind(
    plan: Plan, layer: Layer, itr: Any, changes: Mapping[str, Hypers], **keywords: Any
) -> tuple[Any, Call]:
    """The wrapper at step `itr`, and what it is told about that step."""

    def of_group(name: str | None) -> Wrapper:
        given = {**layer.values(name), **changes.get(layer.scope(name), {})}
        return layer.wrapper(**hypers.evaluate(layer.wrapper, given, itr))

    groups = {group.name: of_group(group.name) for group in plan.active if layer.wrapper.per_group}
    return of_group(None), Call(keywords, lambda path: plan.group_of[path].name, groups)


def run_stack(
    plan: Plan,
    layers: Sequence[Layer],
    run: Run,
    itr: Any,
    changes: Mapping[str, Hypers],
    keywords: Mapping[str, Any],
) -> Run:
    """One call of `step`, through `layers` and the engine."""

    def update(run: Run) -> Run:
        values = {g.name: single.group_values(g, itr, changes.get(g.name, {})) for g in plan.active}
        return engine.update(plan, values, run)

    inner: Inner = update
    ordered = sorted(layers, key=lambda layer: layer.wrapper.follows_updates)
    for layer in reversed(ordered):
        wrapper, call = bind(plan, layer, itr, changes, **keywords)
        inner = functools.partial(wrapper.update, inner=inner, call=call)
    grads, nearby = (engine.coalesced(x, run.params) for x in (run.grads, run.nearby_grads))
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
    if SAM in wrappers:
        if not callable(keywords.get("grad_fn")):
            raise NfoptError(
                "SAM needs the gradients at a second point. Call step(..., grad_fn=f), where "
                "f(params) returns gradients for the same batch, or use nfopt.make_train_step."
            )
        for wrapper in wrappers[: wrappers.index(SAM)]:
            if wrapper in (Accumulate, ClipGlobalNorm):
                warnings.warn(
                    f"{wrapper.__name__} is outside SAM, so it acts on the first gradient only, "
                    f"and the update uses the second. Write SAM({wrapper.__name__}(opt, ...)).",
                    stacklevel=4,
                )
    if "weight" in keywords:
        hypers.NON_NEGATIVE.check_argument("weight", keywords["weight"])
