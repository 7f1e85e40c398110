"""The update, for gradients that a backward pass hands over a few at a time, or in slices."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import offload, shardings
from nfopt.arrays.dtypes import widest
from nfopt.arrays.slices import WHOLE, Slice, Slices
from nfopt.arrays.sparse import values_of
from nfopt.arrays.trees import PyTree
from nfopt.backend import norms, ordering
from nfopt.backend.placement import fetch_after
from nfopt.engine import group_rules, packing, stack
from nfopt.engine.compiled import Inputs, Params
from nfopt.engine.packing import States
from nfopt.engine.sliced_groups import SlicedGroup
from nfopt.engine.stack import Job
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError
from nfopt.jaxprs.backward import Backward
from nfopt.jaxprs.takers import ByPath, Parts, Report, Taker
from nfopt.jaxprs.walk import source_of
from nfopt.plan.plan import Plan
from nfopt.wrappers.data import GRAD_NORM, OBSERVED, Numbers, StepData
from nfopt.wrappers.norms import scaled


def find_squares(plan: Plan, backward: Backward, one: jax.Array) -> norms.Squares:
    """The gradients' sums of squares, from a pass that keeps nothing else."""
    if node := backward.find_write():
        raise NfoptError(
            f"The backward pass changes a jax.Ref, at {source_of(node.equation)}. For the norm of "
            "the gradients, update_in_backward would run it twice. Drop one of the two."
        )
    if not plan.trained:
        return plan.observer.find_squares({}) if plan.observer else norms.squares({})
    reports = backward(_Squarer(plan), dict.fromkeys(plan.trained), one)[1]
    sums = {p: _joined(plan, p, x.parts[p], x.found[p]) for x in reports for p in x.found}
    join = plan.observer.column if plan.observer else lambda x: jnp.stack(list(x.values()))
    return norms.Squares(*(join({p: sums[p][i] for p in plan.trained}) for i in range(2)))


def update(
    spec: StateSpec,
    job: Job,
    inputs: Inputs,
    backward: Backward,
    one: jax.Array,
    squares: norms.Squares | None,
) -> tuple[Params, States]:
    """`stack.update`, with a pass of `backward` inside the wrappers that see the whole tree."""
    param_states, shared = spec.split(packing.unpack(inputs.states))
    job = job._replace(arguments=job.arguments._replace(itr=shared["count"]))
    outer = [x for x in job.wrappers if x.cls.judges_by_norm or x.cls.observes]
    inner = job._replace(wrappers=[x for x in job.wrappers if x not in outer])
    stages = stack.around(job, outer, functools.partial(_sweep, spec, inner, backward, one))
    # With a gate from the start, no stage branches, so the pass is traced once.
    gate = jnp.ones((), bool) if inputs.gate is None and squares else inputs.gate
    data = StepData(inputs.params, param_states, offload.fetch(shared), {}, gate, squares)
    data = data.replace(observer=job.plan.observer)
    if data.observer and gate is not None:
        data = data.observer.note_skip(data, ~gate)
    data = stages(data)
    states = spec.join(data.param_states, offload.send_back(data.shared, shared))
    return data.params, packing.pack(states, packing.packing_of(inputs.states))


def slices_of(spec: StateSpec, path: str, part: Slice) -> Slices:
    """That slice of the parameter, and those of its state."""

    def of_array(_: Any, axes: shardings.Axes) -> Slice:
        has_axis = part.axis is not None and part.axis in axes
        return part.along(axes.index(part.axis)) if has_axis else WHOLE

    return Slices(part, jax.tree.map(of_array, spec.param_states[path], spec.axes[path]))


def _sweep(
    spec: StateSpec, job: Job, backward: Backward, one: jax.Array, data: StepData
) -> StepData:
    """The innermost stage."""
    if not data.params:
        return stack.on_groups(job)(data)
    held = {path: (x, data.param_states[path]) for path, x in data.params.items()}
    held, reports = backward(_Updater(spec, job, data), held, one)
    shared = {name: x for report in reports for name, x in report.found[0].items()}
    return data.replace(
        params={path: pair[0] for path, pair in held.items()},
        param_states={path: pair[1] for path, pair in held.items()},
        shared=data.shared | jax.tree.map(lambda x: x[0], shared),
        measures=_measures(job.plan, reports) if data.observer else {},
    )


class _Prompt(Taker):
    def before(self, done: PyTree, operand: jax.Array) -> tuple[PyTree, jax.Array]:
        """Left alone, XLA may keep every gradient until the pass has ended."""
        return ordering.all_first((done, operand))


@dataclass(frozen=True)
class _Squarer(_Prompt):
    """Holds nothing, and reports the sums of squares."""

    plan: Plan

    def read(self, held: ByPath, parts: Parts) -> ByPath:
        return held

    def take(self, grads: ByPath, parts: Parts, slices: ByPath) -> tuple[ByPath, ByPath]:
        return slices, _squares(self.plan, stack.coalesced(self.plan, grads))

    def write(self, held: ByPath, parts: Parts, slices: ByPath, others: Any) -> tuple[ByPath, Any]:
        return held, others


class _Updater(_Prompt):
    """Holds each parameter with its state. It reports the whole-tree values, and for an observer
    the measures and any sums of squares that it lacks."""

    def __init__(self, spec: StateSpec, job: Job, data: StepData) -> None:
        self.spec, self.job, self.data = spec, job, data
        itr, changes, _ = job.arguments
        self.groups = [
            SlicedGroup(job.plan, group, group.values(itr, changes.get(group.name, {})), data)
            for group in job.plan.active
            if group.has_group_rule
        ]

    def read(self, held: ByPath, parts: Parts) -> ByPath:
        # What has no such axis is the same for every slice, and each starts from the old value.
        old = {path: (self.data.params[path], self.data.param_states[path]) for path in parts}
        slices = jax.tree.map(_read, held, old, self._by_array(parts))
        part = next(iter(parts.values()))
        return slices if part.axis is None else ordering.read_now(slices, part.index)

    def weights_in(self, slices: ByPath) -> ByPath:
        return {path: pair[0] for path, pair in slices.items()}

    def take(self, grads: ByPath, parts: Parts, slices: ByPath) -> tuple[ByPath, Any]:
        plan, data = self.job.plan, self.data
        which = {path: slices_of(self.spec, path, part) for path, part in parts.items()}
        piece = StepData(
            self.weights_in(slices),
            fetch_after({path: pair[1] for path, pair in slices.items()}, grads),
            {name: x for name, x in data.shared.items() if _is_shared_by(plan, name, grads)},
            stack.coalesced(plan, grads),
            data.gate,
            slices={path: x for path, x in which.items() if x.param.axis is not None},
            observer=data.observer,
        )
        is_lacking = data.observer and not (data.squares or data.clipping)
        squares = _squares(plan, piece.grads) if is_lacking else {}
        if data.clipping:
            factors = data.clipping.factors
            piece = piece.replace(grads={p: scaled(x, *factors) for p, x in piece.grads.items()})
        for group in self.groups:
            piece = group.with_deltas(piece, which)
        piece = _update_piece(self.job, piece)
        new = {path: (piece.params[path], piece.param_states[path]) for path in grads}
        return new, (piece.shared, piece.measures, squares)

    def write(self, held: ByPath, parts: Parts, slices: ByPath, others: Any) -> tuple[ByPath, Any]:
        if next(iter(parts.values())).axis is not None:  # Each stack has been read by then.
            held, slices, others = ordering.all_first((held, slices, others))
        return jax.tree.map(_write, held, slices, self._by_array(parts)), others

    def _by_array(self, parts: Parts) -> ByPath:
        return {path: tuple(slices_of(self.spec, path, part)) for path, part in parts.items()}


def _read(current: jax.Array, old: jax.Array, part: Slice) -> jax.Array:
    return old if part.axis is None else part.take(current)


def _write(current: jax.Array, new: jax.Array, part: Slice) -> jax.Array:
    return part.put(current, new)


def _is_shared_by(plan: Plan, name: str, paths: Collection[str]) -> bool:
    """Whether the update of these parameters may read that whole-tree value."""
    if not group_rules.is_own(name):
        return name != OBSERVED
    return any(name == group_rules.shared_key(plan.group_of[path]) for path in paths)


def _update_piece(job: Job, piece: StepData) -> StepData:
    """Its params, states and measures after the update, whatever the types of the mesh's axes."""

    def run(piece: StepData, arguments: stack.StepArguments) -> tuple[StepData, Any]:
        own = job._replace(arguments=arguments)
        done = stack.around(own, own.wrappers, stack.on_groups(own, has_deltas=True))(piece)
        return done.results(), done.measures

    like, args = (piece.results(), piece.shared["count"]), (piece, job.arguments)
    with shardings.on_auto_axes(run, like, args) as call:
        done, measures = call(*args)
    return done.replace(measures=measures)


def _squares(plan: Plan, grads: ByPath) -> dict[str, norms.Squares]:
    dtype = widest(plan.trained.values())
    return {
        path: norms.squares_of_part(values_of(x), dtype, _summed_axes(plan, path))
        for path, x in grads.items()
    }


def _summed_axes(plan: Plan, path: str) -> tuple[int, ...]:
    every = tuple(range(plan.trained[path].ndim))
    return plan.observer.summed_axes(path) if plan.observer else every


def _joined(plan: Plan, path: str, part: Slice, sums: Any) -> Any:
    """A parameter's sums, from those of its slices along a first axis."""
    kept = [x for x in range(plan.trained[path].ndim) if x not in _summed_axes(plan, path)]
    if part.axis not in kept:
        return jax.tree.map(lambda x: jnp.sum(x, 0), sums)
    at = kept.index(part.axis)
    return jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, at), at, at + 2), sums)


def _measures(plan: Plan, reports: list[Report]) -> dict[str, Numbers]:
    found: dict[str, Numbers] = {}
    for slices, (_, measures, squares) in reports:
        for path, part in slices.items():
            found[path] = _joined(plan, path, part, measures[path])
            if path in squares:
                found[path][GRAD_NORM] = _joined(plan, path, part, squares[path]).each()
    return found
