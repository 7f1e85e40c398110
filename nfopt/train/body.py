"""One train step as a pure function, as one device sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from nfopt.arrays import offload, shardings
from nfopt.arrays.counts import LAST, increment
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.trees import RESERVED, Flat, PyTree, map_floats
from nfopt.backend.branches import Gate, both, detach_unless, run_if_likely, select
from nfopt.backend.norms import is_finite
from nfopt.engine import layout_checks, packing, stack
from nfopt.engine.compiled import Inputs
from nfopt.engine.packing import States
from nfopt.engine.placement import Placement
from nfopt.engine.state_spec import StateSpec
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.plan.group import WrapperSpec
from nfopt.plan.plan import Plan
from nfopt.train import batches, meshes, scaling
from nfopt.train.gradients import Arrays, Averager, Objective, Outcome
from nfopt.train.loss import Loss
from nfopt.train.shared import Shared
from nfopt.train.state import TrainState
from nfopt.wrappers.norms import all_finite, second_gradients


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
    grad_specs: Mapping[str, PartitionSpec] = field(default_factory=dict)  # for FSDP, by path

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        engine = engine_of(self.opt)
        outcome, weight = self._find_gradients(state, batch, overrides, offload.fetch(shared))

        fits = None if state.loss_scale is None else all_finite(outcome.grads)
        params, opt_states = self._update(state, outcome.grads, weight, overrides, fits)

        before, after = state.opt_states[RESERVED], opt_states[RESERVED]
        counts = both(fits, weight != 0)
        for name in filter(None, (wrapper.cls.skip_count for wrapper in engine.plan.wrappers)):
            counts &= after[name] == before[name]
        model_state = map_floats(cast_like, outcome.model_state, state.model_state)
        model_state = _choose(counts, model_state, state.model_state)
        averaged = state.ema_model_state
        if averaged is not None and (wrapper := model_state_averager(engine.plan)):
            arguments = engine.arguments(before["count"], overrides)
            ema = stack.make_wrapper(wrapper, arguments, None, None)
            count = _most_updates(engine.spec, state.opt_states) if ema.warmup else None
            moved = map_floats(lambda x, e: ema.average(e, x, count), model_state, averaged)
            updated = (after["count"] > before["count"]) | (counts & (before["count"] == LAST))
            averaged = _choose(updated, moved, averaged)

        scale, own = state.loss_scale, {}
        if scale is not None and fits is not None:
            scale = scaling.adjusted(scale, fits, weight != 0)
            # An overflow is routine, so the wrappers hear only of a loss that is not finite.
            is_bad = ~fits & ~is_finite(outcome.metrics["loss"])
            for wrapper in engine.plan.wrappers:
                after = after | wrapper.as_given().on_loss_scale_skip(after, is_bad)
            opt_states = packing.with_shared(opt_states, after)
            own["loss_scale"] = scale["scale"]

        if engine.plan.observer:
            own["batch_weight"] = weight

        # The rates that this step used, and the counters as it leaves them.
        own |= self.opt.metrics(opt_states, before["count"], overrides=overrides)
        state = TrainState(
            params, model_state, opt_states, state.rng, increment(state.step), averaged, scale
        )
        return state, own | outcome.metrics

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
    ) -> tuple[Outcome, jax.Array]:
        """The mean outcome over the whole batch, and the batch's weight."""
        placement, count = self.placement, {"count": state.opt_states[RESERVED]["count"]}
        common = (state._replace(opt_states={RESERVED: count}), overrides, shared)
        if not placement.is_on_mesh:
            return self._average(common, batch)
        if placement.fsdp:
            params, whole = Flat.of(state.params).leaves, PartitionSpec()
            specs = {
                p: jax.typeof(params[p]).sharding.spec for p in engine_of(self.opt).plan.trained
            }
            types = Outcome._make((specs | dict.fromkeys(self.tables, whole), whole, whole)), whole
            outcome, weight = meshes.over_whole_batch(
                placement, self._average, common, batch, types
            )
        else:
            outcome, weight = meshes.over_slices(placement, self._average, common, batch)
        # Statistics of sharded activations come out sharded, however the old ones were.
        model_state = jax.tree.map(shardings.typed_like, outcome.model_state, state.model_state)
        return outcome._replace(model_state=model_state), weight

    def _average(self, common: PyTree, batch: PyTree) -> tuple[Outcome, jax.Array]:
        (state, overrides, shared), placement = common, self.placement
        key = jax.random.fold_in(state.rng, state.step)
        parts = batches.split(batch, self.micro_batches, placement.axes if placement.fsdp else None)
        average = Averager(parts, key, self.weight, placement.slice_axis)
        return self._outcome(state, average, overrides, shared), average.weight

    def _outcome(
        self, state: TrainState, average: Averager, overrides: Any, shared: Shared
    ) -> Outcome:
        """The gradients to step with, and the metrics and model state at the params themselves."""
        engine, tree = engine_of(self.opt), Flat.of(state.params)
        trained = engine.plan.select("parameter", tree)
        settings = (self.compute_dtype, self.tables, self.on_dense, self.grad_specs)
        keywords = {**shared, "step": state.step} if self.loss.with_step else shared
        scale = None if state.loss_scale is None else state.loss_scale["scale"]
        objective = Objective(self.loss, tree, state.model_state, keywords, scale, *settings)
        if layout_checks.inferred_paths(engine.plan):
            layout_checks.check_against(engine.plan, objective.read(*average.first_part()))
        perturbs = engine.plan.wrapper_with(lambda cls: cls.perturbs)
        if perturbs is None:
            return average(lambda key, batch: objective(trained, key, batch))

        def perturbed(evaluate: Callable[[Arrays], Outcome]) -> Outcome:
            first, arguments = evaluate(trained), engine.arguments(None, overrides)
            inputs = Inputs(trained, state.opt_states, first.grads)
            second = evaluate(engine.find_params(stack.find_nearby, [perturbs], inputs, arguments))
            return first._replace(grads=second_gradients(first.grads, second.grads))

        if self.share_perturbation:
            return perturbed(lambda at: average(lambda key, batch: objective(at, key, batch)))
        return average(lambda key, batch: perturbed(lambda at: objective(at, key, batch)))


def model_state_averager(plan: Plan) -> WrapperSpec | None:
    return plan.wrapper_with(lambda cls: cls.averages_model_state)


def _most_updates(spec: StateSpec, states: States) -> jax.Array:
    """Of any parameter. Their averages warm up by these counts, which `adopt`'s `count` leaves."""
    counts = [state["step"] for state in spec.split(packing.unpack(states))[0].values()]
    return jnp.max(jnp.stack(counts)) if counts else states[RESERVED]["count"]


def _choose(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
