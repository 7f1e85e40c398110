"""The tasks that a compiled step runs. `update` goes through the wrappers to the groups."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from nfopt import hypers
from nfopt.arrays import offload
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.sparse import Grad, is_sparse
from nfopt.backend.branches import Gate, detach_unless, select
from nfopt.backend.scalars import pool_scalars
from nfopt.engine import group, group_rules
from nfopt.engine.leaf import project
from nfopt.engine.placement import Placement
from nfopt.errors import NfoptError
from nfopt.modifiers.projection import KEEP_ZEROS
from nfopt.plan.group import WrapperSpec
from nfopt.plan.leaves import Leaf, jit_for_twins
from nfopt.plan.overrides import Changes
from nfopt.plan.plan import Plan
from nfopt.storage.hashing import random_bits
from nfopt.storage.rows import Rows, coalesce
from nfopt.wrappers.base import WRAPPERS, Inner, StepContext, update_when
from nfopt.wrappers.data import ParamState, StepData

Wrappers = Sequence[WrapperSpec]  # outermost first


class StepArguments(NamedTuple):
    """What `step` is given besides its arrays, checked. An `itr` of `None` is the update count."""

    itr: Any
    changes: Changes
    keywords: Mapping[str, Any]


class Job(NamedTuple):
    """What a task is given besides its arrays. `wrappers` are those that take part."""

    plan: Plan
    placement: Placement
    wrappers: Wrappers
    arguments: StepArguments


def update(job: Job, data: StepData) -> StepData:
    """One call of `step`."""
    plan, (itr, changes, keywords) = job.plan, job.arguments
    if "grad_fn" in keywords:
        keywords = {**keywords, "grad_fn": coalesced(plan, keywords["grad_fn"])}
    job = job._replace(arguments=StepArguments(itr, changes, keywords))
    following = [x for x in job.wrappers if x.cls.follows_updates]
    inner = functools.partial(_with_pooled_counts, around(job, following, on_groups(job)))
    outer = sorted(job.wrappers, key=lambda wrapper: not wrapper.cls.perturbs)
    stack = around(job, [x for x in outer if x not in following], inner)

    gate = data.gate
    data = data.replace(grads=coalesced(plan, data.grads), gate=None, observer=plan.observer)
    data = plan.observer.start(data) if plan.observer else data
    return stack(data) if gate is None else update_when(gate, stack, data)


def on_groups(job: Job, has_deltas: bool = False) -> Inner:
    """The innermost stage."""
    itr, changes, _ = job.arguments
    return functools.partial(group.update, job.plan, job.placement, itr, changes, has_deltas)


def around(job: Job, wrappers: Wrappers, inner: Inner) -> Inner:
    """The stages of these wrappers, and then `inner`."""
    for wrapper in reversed(wrappers):
        inner = functools.partial(_through, job, wrapper, inner)
    return inner


def _through(job: Job, wrapper: WrapperSpec, inner: Inner, data: StepData) -> StepData:
    stage = make_wrapper(wrapper, job.arguments, None, data.gate)
    return stage.update(data, inner, _context(job, wrapper, data))


def _with_pooled_counts(inner: Inner, data: StepData) -> StepData:
    """A GPU then reads the parameters' counts from one vector, and merges their kernels."""
    if data.observer:  # The merged kernels would have several sums, and so copy their results.
        return inner(data)
    counts = pool_scalars({path: data.param_states[path]["step"] for path in data.grads})
    return inner(data.with_buffers({path: {"step": count} for path, count in counts.items()}))


def coalesced(plan: Plan, grads: Mapping[str, Grad]) -> dict[str, Grad]:
    rows = {path: plan.trained[path].shape[0] for path, x in grads.items() if is_sparse(x)}
    return {path: coalesce(x, rows[path]) if path in rows else x for path, x in grads.items()}


def make_wrapper(
    wrapper: WrapperSpec, arguments: StepArguments, group_name: str | None, gate: Gate
) -> Any:
    """The wrapper with its values at this step: its own, or those for the group of that name."""
    given = {**wrapper.values(group_name), **arguments.changes.get(wrapper.scope(group_name), {})}
    return wrapper.cls(**detach_unless(gate, hypers.evaluate(wrapper.cls, given, arguments.itr)))


def _context(job: Job, wrapper: WrapperSpec, data: StepData) -> StepContext:
    plan, groups = job.plan, job.plan.active if wrapper.cls.per_group else []
    by_group = {x: make_wrapper(wrapper, job.arguments, x.name, data.gate) for x in groups}
    write = jit_for_twins(_write_weights)

    def leaf(path: str) -> Leaf:
        return plan.leaves[path].on(data.slices.get(path))

    return StepContext(
        job.arguments.keywords,
        at=lambda path: by_group[plan.group_of[path]],
        read_weights=lambda path, param, state: plan.leaves[path].store.read(param, state),
        write_weights=lambda path, *args: write(leaf(path), None, *args),
        project=lambda path, *args: project(leaf(path), *args),
    )


def _write_weights(
    leaf: Leaf, _: None, param: jax.Array, state: ParamState, weights: jax.Array, due: jax.Array
) -> tuple[jax.Array, ParamState]:
    bits = random_bits(
        state["step"], leaf.seed, Rows(param.shape, None, None, leaf.slices), prefix="rewrite "
    )
    new = leaf.store.write(weights, param.dtype, bits)
    param, rest = select(due, new, (param, {name: state[name] for name in new[1]}))
    return param, state | rest


def find_nearby(job: Job, data: StepData) -> StepData:
    """Replaces the params with those at which a wrapper that `perturbs` wants gradients."""
    (wrapper,), data = job.wrappers, data.replace(grads=coalesced(job.plan, data.grads))
    stage = make_wrapper(wrapper, job.arguments, None, None)
    return data.replace(params=stage.nearby(data, _context(job, wrapper, data)))


def find_eval_weights(job: Job, data: StepData) -> StepData:
    """Replaces the params with the wrapper's `eval_weights`, or else with their rules' averages."""
    params = dict(data.params)
    for path, param in data.params.items():
        leaf, state = job.plan.leaves[path], data.param_states[path]
        if job.wrappers:
            wrapper = job.wrappers[0].as_given(leaf.group.name)
            average = wrapper.eval_weights(param, state, data.shared)
            if leaf.group.modifiers.project == KEEP_ZEROS:  # It may have been pruned since.
                average = project(leaf, average, param)
            params[path] = cast_like(average, param)
        elif name := leaf.group.cls.eval_offset:
            offset = leaf.store.formats[name].decode(offload.fetch(state))
            params[path] = cast_like(leaf.store.read(param, state) + offset, param)
    for own in (x for x in job.plan.active if x.has_group_rule and not job.wrappers):
        averages = group_rules.find_averages(job.plan, own, data)
        params.update({path: cast_like(x, params[path]) for path, x in averages.items()})
    return data.replace(params=params)


def sync_now(job: Job, data: StepData) -> StepData:
    """Has a wrapper that `writes_weights` do so now."""
    (wrapper,) = job.wrappers
    return wrapper.as_given().sync_now(data, _context(job, wrapper, data))


def check_keywords(wrappers: Wrappers, keywords: Mapping[str, Any]) -> None:
    """Raises if a keyword of `step` would be ignored, is missing or is bad."""
    used = [wrapper.cls for wrapper in wrappers]
    for cls in WRAPPERS.values():
        for keyword in keywords.keys() & cls.keywords if cls not in used else ():
            raise NfoptError(
                f"step got {keyword}, which only {cls.__name__} reads. Add it or drop that."
            )
    for cls in used:
        cls.check_call(keywords)
