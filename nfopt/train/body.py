"""One train step as a pure function, as one device sees it."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from nfopt.arrays import offload, shardings
from nfopt.arrays.counts import LAST, increment
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.trees import RESERVED, Flat, PyTree, is_trainable, map_floats
from nfopt.backend import ordering
from nfopt.backend.branches import Gate, both, detach_unless, run_if_likely, select
from nfopt.backend.norms import is_finite
from nfopt.engine import in_backward, layout_checks, packing, stack
from nfopt.engine.compiled import Inputs
from nfopt.engine.packing import States
from nfopt.engine.placement import Placement
from nfopt.engine.state_spec import StateSpec
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.plan.group import WrapperSpec
from nfopt.plan.plan import Plan
from nfopt.train import batches, meshes, scaling
from nfopt.train.averaging import Arrays, Averager, Outcome, Part
from nfopt.train.batches import BatchAxes
from nfopt.train.gradients import Gradients, Objective
from nfopt.train.in_backward import trace_backward
from nfopt.train.loss import Loss
from nfopt.train.program import Arguments, Program
from nfopt.train.reductions import Reductions
from nfopt.train.shared import Shared
from nfopt.train.state import TrainState
from nfopt.wrappers.norms import all_finite, second_gradients


class _Learned(NamedTuple):
    """The update of one call. `fits` says if scaled gradients are finite, and is part of `gate`."""

    params: PyTree
    opt_states: States
    found: Gradients
    fits: Gate
    gate: Gate


@dataclass(frozen=True, eq=False)
class PureStep:
    """The checked arguments of `make_train_step`, and the function that it compiles."""

    loss: Loss
    opt: Optimizer
    micro_batches: int
    weight: Callable[[PyTree], Any] | None
    compute_dtype: Any
    starting_scale: float | None  # None without loss scaling
    share_perturbation: bool
    tables: frozenset[str]
    on_dense: str
    placement: Placement
    batch_axes: BatchAxes
    reduce: Mapping[str, str]
    in_backward: bool
    forms: list[str] = field(default_factory=list)  # for FSDP, that in which the loss last ran
    grad_specs: Mapping[str, PartitionSpec] = field(default_factory=dict)  # for FSDP, by path

    def run(
        self, state: TrainState, batch: PyTree, changes: tuple[Any, Any], shared: Shared
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """`changes` are the call's overrides, and the numbers that were set on the optimizer."""
        with engine_of(self.opt).following(changes[1]):
            return self._run(state, batch, changes[0], shared)

    def _run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        engine = engine_of(self.opt)
        learn = self._learn_in_backward if self.in_backward else self._learn
        params, opt_states, found, fits, gate = learn(
            state, batch, overrides, offload.fetch(shared)
        )
        weight, old = found.weight, state.model_state
        # Statistics of sharded activations come out sharded, however the old ones were.
        model_state = jax.tree.map(shardings.typed_like, found.model_state, old)
        model_state = jax.tree.map(_cast_back, model_state, old)

        before, after = state.opt_states[RESERVED], opt_states[RESERVED]
        counts = both(gate, weight != 0) & _none_skipped(engine.plan.wrappers, before, after)
        model_state, start = _choose(counts, model_state, old), state.window_model_state
        if start is not None:
            window, *inner = inside_window(engine.plan)
            start = _choose(before[str(window.cls.window_count)] == 0, old, start)
            model_state = _choose(_none_skipped(inner, before, after), model_state, start)
        averaged = state.ema_model_state
        if averaged is not None and (wrapper := model_state_averager(engine.plan)):
            arguments = engine.arguments(before["count"], overrides)
            ema = stack.make_wrapper(wrapper, arguments, None, None)
            count = _most_updates(engine.spec, state.opt_states) if ema.warmup else before["count"]
            moved = map_floats(lambda x, e: ema.average(e, x, count), model_state, averaged)
            updated = (after["count"] > before["count"]) | (counts & (before["count"] == LAST))
            averaged = _choose(updated, moved, averaged)

        scale, own = state.loss_scale, {}
        if gate is not None:
            # An overflow is routine. The wrappers hear only of what no scale can cure.
            overflows = False if fits is None else ~fits & is_finite(found.metrics["loss"])
            for wrapper in engine.plan.wrappers:
                after = after | wrapper.as_given().on_skip_outside(after, ~(gate | overflows))
            opt_states = packing.with_shared(opt_states, after)
            if scale is not None:
                scale = scaling.adjusted(scale, overflows, gate & (weight != 0))
                own["loss_scale"] = scale["scale"]

        if engine.plan.observer:
            own["batch_weight"] = weight

        # The rates that this step used, and the counters as it leaves them.
        own |= self.opt.metrics(opt_states, before["count"], overrides=overrides)
        step = increment(state.step)
        state = TrainState(params, model_state, opt_states, state.rng, step, averaged, scale, start)
        return state, own | found.metrics

    def _learn(self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared) -> _Learned:
        found = self._find_gradients(state, batch, overrides, shared)
        fits = None if state.loss_scale is None else all_finite(found.grads)
        gate = self._gate(state, found, fits)
        params, states = self._update(state, found.grads, found.weight, overrides, gate)
        return _Learned(params, states, found, fits, gate)

    def _learn_in_backward(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared
    ) -> _Learned:
        engine, placement = engine_of(self.opt), self.placement
        common = state, engine.arguments(None, overrides), shared
        if not placement.fsdp:
            return self._sweep(common, batch, meshes.as_they_are)
        specs = jax.tree.map(
            lambda x: jax.typeof(x).sharding.spec, (state.params, state.opt_states)
        )
        types = _Learned._make((*specs, *[PartitionSpec()] * 3))
        self.forms[:], learned = meshes.over_whole_batch(
            placement, self._sweep, common, batch, types
        )
        return learned

    def _sweep(self, common: PyTree, batch: PyTree, seen: meshes.Seen) -> _Learned:
        """The forward pass, a backward pass for the norm if need be, and one that updates."""
        (state, arguments, shared), engine = common, engine_of(self.opt)
        tree, plan = Flat.of(state.params), engine.plan
        objective = self._objective(seen(state._replace(opt_states={})), batch, seen(shared))
        inputs = engine.read(tree, state.opt_states)
        backward = trace_backward(engine.spec, objective, inputs.params, seen)
        found, squares = backward.forward(), None
        # Each pass waits for all else that reads the weights, or XLA would keep a copy of them.
        one = ordering.one_after_on_cpu(found)
        if state.loss_scale is not None or plan.wrapper_with(lambda cls: cls.judges_by_norm):
            squares = in_backward.find_squares(plan, backward, one)
            one = ordering.one_after(squares.total())
        fits = squares.all_finite() if squares and state.loss_scale is not None else None
        gate = self._gate(state, found, fits)
        inputs = inputs._replace(
            gate=gate if self.weight is None else both(gate, found.weight != 0)
        )
        job = stack.Job(plan, self.placement, plan.wrappers, arguments)
        params, states = in_backward.update(engine.spec, job, inputs, backward, one, squares)
        return _Learned(tree.rebuild(params), states, found, fits, gate)

    def _gate(self, state: TrainState, found: Gradients, fits: Gate) -> Gate:
        """Whether the gradients fit their dtype and, where that is asked, the model state does."""
        plan, old = engine_of(self.opt).plan, state.model_state
        if fits is None and not plan.wrapper_with(lambda cls: cls.skips_non_finite):
            return None
        stays_finite = _stays_finite(jax.tree.map(_cast_back, found.model_state, old), old)
        return fits if stays_finite is None else both(fits, stays_finite)

    def _update(
        self, state: TrainState, grads: Arrays, weight: jax.Array, overrides: Any, gate: Gate
    ) -> Any:
        """The new params and optimizer states. `grads` is a flat dict from path to gradient."""
        opt, engine, old = self.opt, engine_of(self.opt), (state.params, state.opt_states)
        takes_weight = engine.plan.wrapper_with(lambda cls: "weight" in cls.keywords)
        keywords = {"weight": weight} if takes_weight else {}
        gate = gate if keywords or self.weight is None else both(gate, weight != 0)
        if type(opt).step is Optimizer.step or engine.plan.wrappers:
            # The gradients are those at the nearby point already.
            wrappers = [wrapper for wrapper in engine.plan.wrappers if not wrapper.cls.perturbs]
            tree, arguments = Flat.of(state.params), engine.arguments(None, overrides, **keywords)
            inputs = engine.read(tree, state.opt_states, Flat.of(grads))._replace(gate=gate)
            params, states = engine.run(stack.update, wrappers, inputs, arguments, self.placement)
            return tree.rebuild(params), states

        def own_step(old: tuple[PyTree, States], gate: Gate) -> tuple[PyTree, States]:
            """Calls the `step` of a subclass, which knows nothing of gates or packing."""
            params, gradients, states = detach_unless(gate, (old[0], grads, packing.unpack(old[1])))
            params, states = opt.step(params, gradients, states, overrides=overrides)
            return select(gate, (params, packing.pack(states, packing.packing_of(old[1]))), old)

        return own_step(old, None) if gate is None else run_if_likely(gate, own_step, old)

    def _find_gradients(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared
    ) -> Gradients:
        placement, count = self.placement, {"count": state.opt_states[RESERVED]["count"]}
        common = (state._replace(opt_states={RESERVED: count}), overrides, shared)
        if not placement.is_on_mesh:
            return self._average(common, batch)
        if placement.fsdp:
            params, whole = Flat.of(state.params).leaves, PartitionSpec()
            specs = {
                p: jax.typeof(params[p]).sharding.spec for p in engine_of(self.opt).plan.trained
            }
            types = Gradients._make((specs | dict.fromkeys(self.tables, whole), *[whole] * 3))
            self.forms[:], found = meshes.over_whole_batch(
                placement, self._average, common, batch, types
            )
            return found
        return meshes.over_slices(placement, self._average, common, batch)

    def _average(
        self, common: PyTree, batch: PyTree, seen: meshes.Seen = meshes.as_they_are
    ) -> Gradients:
        """The gradients to step with, and the metrics and model state at the params themselves."""
        (state, overrides, shared), engine = seen(common), engine_of(self.opt)
        objective = self._objective(state, batch, shared)
        trained = engine.plan.select("parameter", Flat.of(state.params))

        def on_batch(at: Arrays) -> Outcome:
            return objective.on_batch(functools.partial(objective.on_part, at))

        def perturbed(evaluate: Callable[[Arrays], Outcome]) -> Outcome:
            first, arguments = evaluate(trained), engine.arguments(None, overrides)
            inputs = Inputs(trained, state.opt_states, first.grads)
            second = evaluate(engine.find_params(stack.find_nearby, perturbs, inputs, arguments))
            return first._replace(grads=second_gradients(first.grads, second.grads))

        def perturbed_part(part: Part) -> Outcome:
            return perturbed(lambda at: objective.on_part(at, part))

        perturbs = [wrapper for wrapper in engine.plan.wrappers if wrapper.cls.perturbs]
        if perturbs and not self.share_perturbation:
            return objective.finish(objective.on_batch(perturbed_part))
        return objective.finish(perturbed(on_batch) if perturbs else on_batch(trained))

    def _objective(self, state: TrainState, batch: PyTree, shared: Shared) -> Objective:
        """The loss on this batch, once all that a trace of it can show has been checked."""
        placement, plan, keywords = self.placement, engine_of(self.opt).plan, dict(shared)
        parts = batches.split(batch, self.micro_batches, placement.axes if placement.fsdp else None)
        averager = Averager(parts, jax.random.fold_in(state.rng, state.step), placement.slice_axis)
        whole, (_, key, examples) = keywords.pop(batches.WHOLE, None), averager.first
        keywords |= {"step": state.step} if self.loss.with_step else {}
        like = Arguments(state.params, state.model_state, key, examples, whole, keywords)
        program = Program(self.loss, self.batch_axes, self.compute_dtype, plan.trained, like)
        program.refuse_keys_in_params()
        if layout_checks.inferred_paths(plan):
            layout_checks.check_against(plan, program.verdicts)

        def weigh(examples: PyTree) -> Any:
            return self.weight and self.weight(self.batch_axes.put_together(examples, whole))

        reductions = None
        if averager.count > 1:
            sizes = averager.count, self.micro_batches
            reductions = Reductions(program, *sizes, self.reduce, self.weight is not None)
        scale = None if state.loss_scale is None else state.loss_scale["scale"]
        settings = self.weight and weigh, scale, self.tables, self.on_dense, self.grad_specs
        return Objective(program, averager, reductions, *settings)


def model_state_averager(plan: Plan) -> WrapperSpec | None:
    return plan.wrapper_with(lambda cls: cls.averages_model_state)


def inside_window(plan: Plan) -> Sequence[WrapperSpec]:
    """A wrapper that gathers calls, and those inside it, if one of them can drop its window."""
    inner = list(itertools.dropwhile(lambda x: not x.cls.window_count, plan.wrappers))
    return inner if any(wrapper.cls.skip_count for wrapper in inner) else ()


def _none_skipped(wrappers: Sequence[WrapperSpec], before: States, after: States) -> Any:
    names = filter(None, (wrapper.cls.skip_count for wrapper in wrappers))
    return functools.reduce(operator.and_, (after[x] == before[x] for x in names), True)


def _cast_back(new: jax.Array, old: jax.Array) -> jax.Array:
    """A mean of integers is a float."""
    if is_trainable(old):
        return cast_like(new, old)
    return jnp.round(new).astype(old.dtype) if is_trainable(new) else new


def _stays_finite(new: PyTree, old: PyTree) -> jax.Array | None:
    """`None` if a model state has no floats. A running minimum, say, may start as infinite."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    each = [jnp.all(jnp.isfinite(a) | ~jnp.isfinite(b)) for a, b in pairs if is_trainable(b)]
    return jnp.all(jnp.stack(each)) if each else None


def _most_updates(spec: StateSpec, states: States) -> jax.Array:
    """Of any parameter. Their averages warm up by these counts, which `adopt`'s `count` leaves."""
    counts = [state["step"] for state in spec.split(packing.unpack(states))[0].values()]
    return jnp.max(jnp.stack(counts)) if counts else states[RESERVED]["count"]


def _choose(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
