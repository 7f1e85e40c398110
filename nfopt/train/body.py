"""One train step as a pure function, as one device sees it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nfopt import names
from nfopt.arrays.counts import LAST, incremented
from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.trees import RESERVED, Flat, PyTree, map_floats
from nfopt.backend.branches import Gate, select, shielded, usually
from nfopt.engine import wrapping
from nfopt.engine.layout import States
from nfopt.errors import NfoptError, some
from nfopt.optimizers.base import Optimizer
from nfopt.plan import overrides as overriding
from nfopt.train.gradients import Arrays, Averager, Objective, Outcome
from nfopt.wrappers.run import Run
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
    """

    params: PyTree
    model_state: PyTree
    opt_states: States
    rng: jax.Array
    step: jax.Array
    ema_model_state: PyTree = None


@dataclass(frozen=True, eq=False)
class Body:
    """The arguments of `make_train_step`, checked."""

    loss_fn: Callable[..., Any]
    opt: Optimizer
    micro_batches: int
    weight: Callable[[PyTree], Any] | None
    compute_dtype: Any
    share_perturbation: bool
    tables: frozenset[str]
    on_dense: str
    axis_name: Any

    def run(
        self, state: TrainState, batch: PyTree, overrides: Any, by_slice: Any = None
    ) -> tuple[TrainState, Any]:
        """On a mesh, `by_slice(function, shared, batch)` maps over the slices of the batch."""
        opt, plan = self.opt, self.opt._plan
        shared = (state._replace(opt_states={RESERVED: state.opt_states[RESERVED]}), overrides)
        outcome, weight = (by_slice or operator.call)(self._average, shared, batch)

        params, opt_states = self._update(state, outcome.grads, weight, overrides)

        before, after = state.opt_states[RESERVED], opt_states[RESERVED]
        counts = (weight != 0) & (after.get("skipped_steps") == before.get("skipped_steps"))
        model_state = map_floats(cast_like, outcome.model_state, state.model_state)
        model_state = _choose(counts, model_state, state.model_state)
        averaged = state.ema_model_state
        if averaged is not None and (layer := plan.layer("ema")):
            ema, _ = wrapping.bind(
                plan, layer, before["count"], overriding.resolve(plan, overrides)
            )
            moved = map_floats(
                lambda x, e: ema.average(e, x, before["count"]), model_state, averaged
            )
            updated = (after["count"] > before["count"]) | (counts & (before["count"] == LAST))
            averaged = _choose(updated, moved, averaged)

        # The rates that this step used, and the counters as it leaves them.
        own = opt.metrics(opt_states, before["count"], overrides=overrides)
        own = {name: own[name] for name in names.ours("metrics", own, outcome.metrics)}
        if twice := own.keys() & outcome.metrics.keys():
            raise NfoptError(f"The optimizer reports {some(twice)} itself. Rename that metric.")
        state = TrainState(
            params, model_state, opt_states, state.rng, incremented(state.step), averaged
        )
        return state, {**outcome.metrics, **own}

    def _update(self, state: TrainState, grads: Arrays, weight: jax.Array, overrides: Any) -> Any:
        """The new params and optimizer states. Keyed by whole paths, `grads` stand for the tree."""
        opt, old = self.opt, (state.params, state.opt_states)
        accumulates = opt._plan.layer("accumulate") is not None
        gate = None if accumulates or self.weight is None else weight != 0
        if type(opt).step is Optimizer.step or opt._plan.layers:
            # SAM has done its part, so the other wrappers see its gradient, however they nest.
            layers = [layer for layer in opt._plan.layers if layer.wrapper.key != "sam"]
            keywords = {"weight": weight} if accumulates else {}
            return opt._step(layers, old[0], grads, old[1], None, overrides, gate, **keywords)

        def own_step(old: Any, gate: Gate) -> Any:
            """A subclass's, which knows nothing of gates."""
            params, gradients, states = shielded(gate, (old[0], grads, old[1]))
            return select(gate, opt.step(params, gradients, states, overrides=overrides), old)

        return own_step(old, None) if gate is None else usually(gate, own_step, old)

    def _average(self, shared: Any, batch: PyTree) -> tuple[Outcome, jax.Array]:
        state, overrides = shared
        key = jax.random.fold_in(state.rng, state.step)
        average = Averager(batch, key, self.micro_batches, self.weight, self.axis_name)
        return self._outcome(state, average, overrides), average.weight

    def _outcome(self, state: TrainState, average: Averager, overrides: Any) -> Outcome:
        """The gradients to step with, and the metrics and model state at the params themselves."""
        tree = Flat.of(state.params)
        trained = self.opt._select("parameter", tree)
        objective = Objective(
            self.loss_fn, tree, state.model_state, self.compute_dtype, self.tables, self.on_dense
        )
        sam = self.opt._plan.layer("sam")
        if sam is None:
            return average(lambda key, batch: objective(trained, key, batch))

        def both_passes(evaluate: Callable[[Arrays], Outcome]) -> Outcome:
            first = evaluate(trained)
            run = Run(trained, first.grads, {}, state.opt_states[RESERVED])
            changes = overriding.resolve(self.opt._plan, overrides)
            nearby = self.opt._stepper([sam], run, None, changes, {}, params_only=True).params
            return first._replace(grads=second_gradients(first.grads, evaluate(nearby).grads))

        if self.share_perturbation:
            return both_passes(lambda at: average(lambda key, batch: objective(at, key, batch)))
        return average(lambda key, batch: both_passes(lambda at: objective(at, key, batch)))


def _choose(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
