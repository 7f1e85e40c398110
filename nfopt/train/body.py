"""One train step as a pure function, as one device sees it."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nfopt import names
from nfopt.arrays import offload
from nfopt.arrays.counts import LAST, incremented
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.trees import RESERVED, Flat, PyTree, map_floats
from nfopt.backend.branches import Gate, both, select, shielded, usually
from nfopt.backend.norms import is_finite
from nfopt.engine import stack
from nfopt.engine.state_spec import States, StateSpec
from nfopt.errors import NfoptError, some
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.train import batches, scaling
from nfopt.train.gradients import Arrays, Averager, Objective, Outcome
from nfopt.train.loss import Loss
from nfopt.train.shared import Shared
from nfopt.wrappers.data import StepData
from nfopt.wrappers.norms import all_finite
from nfopt.wrappers.sam import second_gradients


class TrainState(NamedTuple):
    """All that changes in a run. Under pmap, every array has a leading device axis.

    Read its fields by name, as a later release may append some.

    Attributes:
        params, opt_states: As `opt.step` takes them.
        model_state: `None` for a model without state.
        rng: Never changes: each step's keys come from it and `step`.
        step: The number of calls, whether or not they made an update.
        ema_model_state: With EMA, the moving average of `model_state`.
        loss_scale: With loss scaling, a dict: the next step's `scale`, and the count of
            `good_steps` towards its growth.
    """

    params: PyTree
    model_state: PyTree
    opt_states: States
    rng: jax.Array
    step: jax.Array
    ema_model_state: PyTree = None
    loss_scale: dict[str, jax.Array] | None = None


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
    axis_name: Any  # of the devices that each see a slice of the batch
    sharing: Mapping[str, Any] = field(default_factory=dict)  # `Mode`'s `replicas` or `specs`
    spread_over: Any = None  # for FSDP, the mesh axes over which the loss's one batch is spread
    specs: Mapping[str, Any] = field(default_factory=dict)  # for FSDP, the params' by path

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Shared, by_slice: Any = None
    ) -> tuple[TrainState, Any]:
        """On a mesh, `by_slice(function, common, batch)` maps over the slices of the batch."""
        engine = engine_of(self.opt)
        without_buffers = state._replace(opt_states={RESERVED: state.opt_states[RESERVED]})
        common = (without_buffers, overrides, offload.fetched(shared))
        outcome, weight = (by_slice or operator.call)(self._average, common, batch)

        fits = None if state.loss_scale is None else all_finite(outcome.grads)
        params, opt_states = self._update(state, outcome.grads, weight, overrides, fits)

        before, after = state.opt_states[RESERVED], opt_states[RESERVED]
        counts = both(fits, weight != 0)
        for name in ("skipped_steps", "skipped_spikes"):
            counts &= after.get(name) == before.get(name)
        model_state = map_floats(cast_like, outcome.model_state, state.model_state)
        model_state = _choose(counts, model_state, state.model_state)
        averaged = state.ema_model_state
        if averaged is not None and (wrapper := engine.plan.wrapper("ema")):
            ema = stack.bind(wrapper, engine.arguments(before["count"], overrides), None, None)
            count = _most_updates(engine.spec, state.opt_states) if ema.warmup else None
            moved = map_floats(lambda x, e: ema.average(e, x, count), model_state, averaged)
            updated = (after["count"] > before["count"]) | (counts & (before["count"] == LAST))
            averaged = _choose(updated, moved, averaged)

        scale, own = state.loss_scale, {}
        if scale is not None and fits is not None:
            scale = scaling.adjusted(scale, fits, weight != 0)
            opt_states = _with_skip(opt_states, ~fits & ~is_finite(outcome.metrics["loss"]))
            own["loss_scale"] = scale["scale"]

        if engine.plan.stats_table:
            own["batch_weight"] = weight

        # The rates that this step used, and the counters as it leaves them.
        own |= self.opt.metrics(opt_states, before["count"], overrides=overrides)
        own = {name: own[name] for name in names.ours("metrics", own, outcome.metrics)}
        if twice := own.keys() & outcome.metrics.keys():
            raise NfoptError(f"The optimizer reports {some(twice)} itself. Rename that metric.")
        state = TrainState(
            params, model_state, opt_states, state.rng, incremented(state.step), averaged, scale
        )
        return state, {**outcome.metrics, **own}

    def _update(
        self, state: TrainState, grads: Arrays, weight: jax.Array, overrides: Any, gate: Gate
    ) -> Any:
        """The new params and optimizer states. `grads` is a flat dict from path to gradient."""
        opt, engine, old = self.opt, engine_of(self.opt), (state.params, state.opt_states)
        keywords = {"weight": weight} if engine.plan.wrapper("accumulate") else {}
        gate = gate if keywords or self.weight is None else both(gate, weight != 0)
        if type(opt).step is Optimizer.step or engine.plan.wrappers:
            # SAM has done its part, so the other wrappers see its gradient, however they nest.
            wrappers = [wrapper for wrapper in engine.plan.wrappers if wrapper.cls.key != "sam"]
            tree, arguments = Flat.of(state.params), engine.arguments(None, overrides, **keywords)
            data = engine.read(tree, state.opt_states, Flat.of(grads))
            data = data.replace(gate=gate, mode=replace(data.mode, **self.sharing))
            return engine.write(engine.run(stack.update, wrappers, data, arguments), tree, old[1])

        def own_step(old: Any, gate: Gate) -> Any:
            """Calls the `step` of a subclass, which knows nothing of gates."""
            params, gradients, states = shielded(gate, (old[0], grads, old[1]))
            return select(gate, opt.step(params, gradients, states, overrides=overrides), old)

        return own_step(old, None) if gate is None else usually(gate, own_step, old)

    def _average(self, common: Any, batch: PyTree) -> tuple[Outcome, jax.Array]:
        state, overrides, shared = common
        key = jax.random.fold_in(state.rng, state.step)
        parts = batches.split(batch, self.micro_batches, self.spread_over)
        average = Averager(parts, key, self.weight, self.axis_name)
        return self._outcome(state, average, overrides, shared), average.weight

    def _outcome(
        self, state: TrainState, average: Averager, overrides: Any, shared: Shared
    ) -> Outcome:
        """The gradients to step with, and the metrics and model state at the params themselves."""
        engine, tree = engine_of(self.opt), Flat.of(state.params)
        trained = engine.plan.select("parameter", tree)
        settings = (self.compute_dtype, self.tables, self.on_dense, self.specs)
        keywords = {**shared, "step": state.step} if self.loss.with_step else shared
        scale = None if state.loss_scale is None else state.loss_scale["scale"]
        objective = Objective(self.loss, tree, state.model_state, keywords, scale, *settings)
        sam = engine.plan.wrapper("sam")
        if sam is None:
            return average(lambda key, batch: objective(trained, key, batch))

        def with_sam(evaluate: Callable[[Arrays], Outcome]) -> Outcome:
            first, arguments = evaluate(trained), engine.arguments(None, overrides)
            data = StepData(trained, first.grads, shared=state.opt_states[RESERVED])
            second = engine.nearby_gradients([sam], data, arguments, lambda x: evaluate(x).grads)
            return first._replace(grads=second_gradients(first.grads, second))

        if self.share_perturbation:
            return with_sam(lambda at: average(lambda key, batch: objective(at, key, batch)))
        return average(lambda key, batch: with_sam(lambda at: objective(at, key, batch)))


def _most_updates(spec: StateSpec, states: States) -> jax.Array:
    """Of any parameter. Their averages warm up by these counts, which `adopt`'s `count` leaves."""
    counts = [jnp.ravel(state["step"]) for state in spec.split(states)[0].values()]
    return jnp.max(jnp.concatenate(counts)) if counts else states[RESERVED]["count"]


def _with_skip(states: States, is_bad: jax.Array) -> States:
    """Counts a step for SkipNonFinite, if there is one, which the loss scaling has kept from it.

    An overflow is routine, so only a step whose loss is not finite either `is_bad`.
    """
    if (skipped := states[RESERVED].get("skipped_steps")) is None:
        return states
    counted = {"skipped_steps": incremented(skipped, is_bad.astype(skipped.dtype))}
    return {**states, RESERVED: states[RESERVED] | counted}


def _choose(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
