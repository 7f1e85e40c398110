"""The train step that users hold: it makes a state, and checks and runs each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import devices as device_axis, shardings
from nfopt.arrays.dtypes import cast_like, maths_dtype, widen
from nfopt.arrays.trees import RESERVED, Flat, PyTree, is_array, map_floats
from nfopt.compat.nfnets_dtypes import is_narrow
from nfopt.engine.fresh import make_states
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, some
from nfopt.optimizers import adopting
from nfopt.optimizers.holder import engine_of
from nfopt.train import batches, carrying, meshes, placing, scaling
from nfopt.train.body import PureStep, inside_window, model_state_averager
from nfopt.train.launch import Launcher
from nfopt.train.shared import Mover, Shared, checked, explaining_aliases
from nfopt.train.state import TrainState

# On simulated CPU devices, many calls that queue behind a collective deadlock.
_MOST_QUEUED_ON_CPU = 8


class TrainStep:
    """What `make_train_step` returns."""

    def __init__(self, body: PureStep) -> None:
        self._body, self._placement, self._launcher = body, body.placement, Launcher(body)
        self._mover, self._calls, mesh = Mover(), 0, body.placement.mesh
        self._is_on_cpus = (
            mesh is not None and mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
        )

    @property
    def _spec(self) -> StateSpec:
        return engine_of(self._body.opt).spec

    def init(
        self,
        rng: jax.Array,
        params: PyTree,
        model_state: PyTree = None,
        opt_states: States | None = None,
    ) -> TrainState:
        """A first state, on the step's devices. It holds copies, so the arguments survive.

        Args:
            rng: A key, from which every step's keys come.
            params, model_state: As the model's `init` returns them, without a device axis. `params`
                may be a function `f(rng)` that returns them, or both as a pair: they are then made
                in place, and are never whole on one device.
            opt_states: To continue a run, from `adopt` for instance. `step` then starts at their
                count of updates, so pass a new `rng` if calls have outnumbered updates.
        """
        placement, spec = self._placement, self._spec
        try:
            jax.eval_shape(jax.random.fold_in, rng, 0)
        except (TypeError, ValueError):
            raise NfoptError(
                "init takes (rng, params), and rng must be one key, such as jax.random.key(0)."
            ) from None
        fresh = ["opt_states"] * (opt_states is None)
        if make := self._maker(params, model_state):
            params, made = placing.make_variables(placement, spec, make, rng, as_shapes=False)
            model_state = model_state if made is None else made
            fresh.append("params")
        self._check_variables(params, model_state)
        opt_states = spec.accept(self._make_states(params) if opt_states is None else opt_states)
        averaged = map_floats(widen, model_state) if model_state_averager(spec.plan) else None
        step = opt_states[RESERVED]["count"]
        state = TrainState(params, model_state, opt_states, rng, step, averaged)
        return placing.place(placement, spec, self._completed(state), fresh)

    def _make_states(self, params: PyTree) -> States:
        places = placing.state_shardings(self._placement, self._spec, params)
        if self._placement.is_on_mesh:  # The params are not on it yet.
            return make_states(self._spec, places=places)
        return self._body.opt.init(params, **{} if places is None else {"shardings": places})

    def abstract(self, params: PyTree, model_state: PyTree = None) -> TrainState:
        """What `init` would return, as shapes with their shardings. It allocates nothing.

        Args:
            params, model_state: As for `init`, or their shapes, which may have shardings.
        """
        placement, spec, rng = (
            self._placement,
            self._spec,
            jax.eval_shape(lambda: jax.random.key(0)),
        )
        if make := self._maker(params, model_state):
            params, made = placing.make_variables(placement, spec, make, rng, as_shapes=True)
            model_state = model_state if made is None else made
        self._check_variables(params, model_state)

        def widened(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                x.shape, maths_dtype(x), sharding=device_axis.sharding_of(x)
            )

        averaged = map_floats(widened, model_state) if model_state_averager(spec.plan) else None
        states = spec.tree
        state = TrainState(params, model_state, states, rng, states[RESERVED]["count"], averaged)
        return placing.abstract(placement, spec, self._completed(state))

    def adopt(
        self, state: TrainState, *, reset: str | Sequence[str] | None = None, count: Any = None
    ) -> TrainState:
        """A state for this step from that of another, which may have had any optimizer and devices.

        It holds copies. The key, the number of calls, the loss scale and the moving average of the
        model state all carry over. For a new head, first put its arrays in `state.params`.

        Args:
            reset: As for `opt.adopt`. The globs also restart the model state's moving average.
            count: As for `opt.adopt`.
        """
        if not isinstance(state, TrainState):
            raise NfoptError(
                f"step.adopt takes a TrainState, got a {type(state).__name__}. For an optimizer's "
                "states alone, call step.init(rng, params, opt_states=opt.adopt(params, states))."
            )
        _require_alive(state)
        placement, spec = self._placement, self._spec
        state = carrying.without_axis(state._replace(window_model_state=None), spec.plan.tree)
        state = placing.leave_mesh(placement, state)
        self._check_variables(state.params, state.model_state)
        has_average = model_state_averager(spec.plan) is not None
        paths = Flat.of(state.model_state).leaves if state.model_state is not None else ()
        options = adopting.options(spec.plan, reset, count, paths)
        options = options._replace(places=placing.state_shardings(placement, spec, state.params))
        averaged = carrying.averaged_model_state(state, options.reset) if has_average else None
        state = state._replace(
            opt_states=adopting.adopted(spec, state.params, state.opt_states, options),
            ema_model_state=averaged,
        )
        return placing.place(placement, spec, self._completed(state), ["opt_states"])

    def _completed(self, state: TrainState) -> TrainState:
        """With the optional fields that this step needs, and no others."""
        scale = scaling.starting_from(self._body.starting_scale, state.loss_scale)
        return self._with_window(state._replace(loss_scale=scale), lambda x: x)

    def _with_window(self, state: TrainState, copy: Callable[[Any], Any]) -> TrainState:
        """A state from a run that kept no start of its window has what it has now."""
        if not inside_window(self._spec.plan):
            return state._replace(window_model_state=None)
        if state.window_model_state is not None:
            return state
        return state._replace(window_model_state=jax.tree.map(copy, state.model_state))

    def _maker(self, params: Any, model_state: PyTree) -> Callable[[Any], Any] | None:
        """If `params` is a function of a key, one that returns `(params, model_state)`."""
        if not callable(params) or any(map(is_array, jax.tree.leaves(params))):
            return None  # An Equinox module is callable too.
        first = next(iter(self._spec.plan.tree.shapes))

        def make(rng: Any) -> tuple[PyTree, PyTree]:
            made = params(rng)
            is_pair = isinstance(made, tuple) and len(made) == 2
            if not (
                is_pair and first in Flat.of(made[0]).leaves and first not in Flat.of(made).leaves
            ):
                return made, None
            if model_state is not None:
                raise NfoptError("The function returns a model state, so pass no other to init.")
            return made

        return make

    def _check_variables(self, params: PyTree, model_state: PyTree) -> None:
        if self._body.loss.has_state and model_state is None:
            raise NfoptError(
                "The loss comes from transform_with_state, so call init(rng, params, model_state)."
            )
        if self._body.loss.has_state is False and model_state is not None:
            raise NfoptError(
                "init got a model_state, and the loss takes none. Use transform_with_state."
            )
        leaves = Flat.of({"params": params}).leaves
        if odd := [path for path, x in leaves.items() if x is not None and not is_array(x)]:
            raise NfoptError(
                f"A compiled step carries only arrays, and {some(odd)} is none. Split such leaves "
                "off, as eqx.partition(model, eqx.is_array) does, and add them back in the loss."
            )
        plan = self._spec.plan
        trained = plan.select("parameter", Flat.of(params))
        if plan.tree.promotes and any(map(is_narrow, trained.values())):
            raise NfoptError(
                "nfopt.nfnets promotes 16-bit params to float32, and a train step keeps their "
                "dtype. Cast them to float32 and pass compute_dtype, or use nfopt's own class."
            )

    def place(self, state: TrainState) -> TrainState:
        """A copy of a state that has no device axis, on the step's devices.

        It gets the starting loss scale if it needs one, and loses one that the step does not use.
        """
        state = placing.leave_mesh(self._placement, state)
        return placing.place(self._placement, self._spec, self._completed(state))

    def gather(self, state: TrainState) -> TrainState:
        """An unpacked copy of `state` without a device axis, which later steps cannot delete."""
        if self._is_on_cpus:
            jax.block_until_ready(state.step)
        return placing.gather(self._placement, state)

    def eval_variables(self, state: TrainState) -> tuple[PyTree, PyTree]:
        """The `(params, model_state)` to evaluate, without a device axis. With EMA, averages."""
        params = self._body.opt.eval_params(state.params, state.opt_states)
        model_state = state.model_state
        if state.ema_model_state is not None:
            model_state = map_floats(cast_like, state.ema_model_state, model_state)
        variables = self.gather(TrainState(params, model_state, {}, state.rng, state.step))[:2]
        if not self._placement.fsdp:
            return variables
        return meshes.for_the_loss(self._placement, self._body.forms, variables)

    def __call__(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        overrides: Mapping[str, Any] | None = None,
        shared: Mapping[str, PyTree] | None = None,
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Trains on this process's batch. `state` is donated: use only the one that comes back.

        The metrics are `loss`, those of the loss function, and those of `opt.metrics`. Loss scaling
        adds `loss_scale`, and `Stats` adds `batch_weight`, the count of examples or tokens.

        Args:
            overrides: As for `opt.step`.
            shared: Keywords for the loss: trees of arrays and numbers that every example sees, such
                as a frozen model. They keep their sharding, get no gradient, and are not
                donated. So none may be an array of `state`.
        """
        batch, shared = self._prepare(state, batch, overrides, shared, lower=False)
        state = self._with_window(state, lambda x: shardings.put(x, None))
        state = state._replace(opt_states=self._spec.with_observed(state.opt_states))
        with explaining_aliases(shared):
            state, metrics = self._launcher.run(state, batch, overrides, shared)
        self._calls += 1
        if self._is_on_cpus and self._calls % _MOST_QUEUED_ON_CPU == 0:
            jax.block_until_ready(metrics)
        return state, metrics

    def lower(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        overrides: Mapping[str, Any] | None = None,
        shared: Mapping[str, PyTree] | None = None,
    ) -> jax.stages.Lowered:
        """The program of that call, as from `jax.jit(f).lower`. Nothing runs, or is donated.

        The state, the batch and `shared` may be shapes, as from `abstract`. For the memory that a
        step needs, call `.compile().memory_analysis()` on the result.
        """
        batch, shared = self._prepare(state, batch, overrides, shared, lower=True)
        state = self._with_window(state, lambda x: x)
        return self._launcher.run(state, batch, overrides, shared, lower=True)

    def _prepare(
        self, state: TrainState, batch: PyTree, overrides: Any, shared: Any, lower: bool
    ) -> tuple[PyTree, Shared]:
        """Checks a call. Returns the examples, and all that every part sees, on the devices."""
        placement = self._placement
        if not isinstance(state, TrainState) or jnp.shape(state.step) != placement.lead:
            raise NfoptError(
                "The state must come from this step's init or place, or its last call."
            )
        _require_alive(state)
        batch, whole = self._body.batch_axes.take_apart(batch)
        batches.check_batch(batch, placement.local_slices, self._body.micro_batches)
        if overrides is not None:  # They are checked before they are traced.
            engine_of(self._body.opt).arguments(None, overrides)
        scaling.check_state(self._body.starting_scale, state.loss_scale)
        shared = checked(shared, state, self._body.loss.taken_keywords)
        shared |= {} if whole is None else {batches.WHOLE: whole}
        destination = shared and placing.destination(placement, state)
        return batch, self._mover.moved(shared, destination, lower) if destination else {}


def _require_alive(state: TrainState) -> None:
    if device_axis.is_deleted(state.step):
        raise NfoptError("This state was donated to an earlier step. Use the one it returned.")
