"""The compiled step of an optimizer, and the plan that it follows."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from nfopt import hypers
from nfopt.arrays import devices, offload, shardings
from nfopt.arrays.counts import would_wrap
from nfopt.arrays.shardings import Axes
from nfopt.arrays.sparse import Grad
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.backend.branches import Gate
from nfopt.backend.placement import constrain, fetch_after
from nfopt.engine import forms, layout_checks, packing
from nfopt.engine.packing import States
from nfopt.engine.placement import Placement, find_specs
from nfopt.engine.stack import Job, StepArguments, Wrappers
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError
from nfopt.hypers import declared
from nfopt.plan import overrides as overriding
from nfopt.plan.build import with_top
from nfopt.plan.plan import Plan
from nfopt.schedules import as_float
from nfopt.storage.precision import COMPENSATION, SCALE
from nfopt.wrappers.data import ParamState, StepData

Task = Callable[[Job, StepData], StepData]  # one of `stack`'s functions
Params = dict[str, jax.Array]  # the trained ones, by path


class Inputs(NamedTuple):
    """The checked arrays of a call. The states are in any of their outer forms."""

    params: Params
    states: States
    grads: Mapping[str, Grad] = {}
    gate: Gate = None


class _Program(NamedTuple):
    """What is static in a call."""

    task: Task
    wrappers: Wrappers
    placement: Placement
    returns_states: bool


class CompiledStep:
    """The engine's entrance. A caller has it `read` its trees, and then `run` a task on them.

    It holds the current plan, so it is the one part of an optimizer that `opt.lr = x` changes.
    """

    def __init__(self, plan: Plan) -> None:
        self.spec = StateSpec(plan)
        self.traced = False  # whether the caller's compiled code holds the plan
        self.wrapped = False  # whether another optimizer has been built on the plan
        self.version = 0  # It rises with each change that `live` does not hold.
        self._compiled: Callable[..., tuple[Params, States]] | None = None
        # Top-level numbers that were set later. They are arguments of the compiled step, so that
        # setting one at every step of an eager loop does not compile every step.
        self.live: dict[str, Any] = {}

    @property
    def plan(self) -> Plan:
        return self.spec.plan

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None, "traced": False}

    def note_trace(self) -> None:
        """Remembers if the caller is compiling, and so will keep today's values."""
        self.traced = self.traced or _is_under_jit()

    @contextlib.contextmanager
    def following(self, live: dict[str, Any]) -> Iterator[None]:
        """For tracing code that takes `live` as an argument, and is remade for each `version`."""
        before, self.live = (self.live, self.traced), live
        try:
            yield
        finally:
            self.live, self.traced = before

    def read(self, params: Flat, states: States, grads: Flat | None = None) -> Inputs:
        """The checked arrays. Without gradients, they may have a device axis."""
        lead = forms.device_axis(states) if grads is None else ()
        trained = self.plan.select("parameter", params, lead)
        gradients = {} if grads is None else self.plan.select("gradient", grads)
        return Inputs(trained, self.spec.accept(states, lead), gradients)

    def arguments(self, itr: Any, overrides: Any, **keywords: Any) -> StepArguments:
        if itr is not None and not hypers.is_number(itr):
            axis = " It seems to carry a device axis." if jnp.ndim(itr) == 1 else ""
            raise NfoptError(f"itr must be one number, the step count from 0, got {itr!r}.{axis}")
        if would_wrap(itr):
            raise NfoptError(f"itr is {itr}, which JAX's integers cannot hold. Pass float(itr).")
        changes = overriding.resolve(self.plan, overrides)
        for group in self.plan.active if self.live else ():
            inherited = {name: x for name, x in self.live.items() if group.takes_from_top(name)}
            changes[group.name] = inherited | changes.get(group.name, {})
        return StepArguments(itr, *jax.tree.map(_float_if_large, (changes, keywords)))

    def run(
        self,
        task: Task,
        wrappers: Wrappers,
        inputs: Inputs,
        arguments: StepArguments,
        placement: Placement | None = None,
    ) -> tuple[Params, States]:
        """Runs the task, compiled. The results have the form and the place of the inputs."""
        self.note_trace()
        program = _Program(task, tuple(wrappers), placement or Placement(), returns_states=True)
        if any(group.has_matrix_rule for group in self.plan.active):
            program, inputs = self._with_shardings(program, inputs)
        return self._call(program, inputs, arguments)

    def find_params(
        self, task: Task, wrappers: Wrappers, inputs: Inputs, arguments: StepArguments
    ) -> Params:
        """`run`, for a task that changes only the params."""
        program = _Program(task, tuple(wrappers), Placement(), returns_states=False)
        return self._call(program, inputs, arguments)[0]

    def _call(self, program: _Program, inputs: Inputs, arguments: StepArguments) -> PyTree:
        if self._compiled is None:
            self._compiled = jax.jit(functools.partial(_enter, self.spec), static_argnums=0)
        with _allow_scalar_transfers(inputs, arguments):
            results = self._compiled(program, inputs, arguments)
        sharding = devices.sharding_of(next(iter(results[0].values()), None))
        if sharding is not None and sharding.num_devices > 1:
            return shardings.move_like(results, _results(program, inputs))
        return results

    def _with_shardings(self, program: _Program, inputs: Inputs) -> tuple[_Program, Inputs]:
        """A rule for matrices shares them out over the mesh, so it must know how they lie."""
        plan, (params, states, _, _) = self.plan, inputs
        built, first = plan.tree.shardings, next(iter(params.values()))
        meshes = {getattr(x, "mesh", None) for x in built.values()}
        mesh: Any = meshes.pop() if len(meshes) == 1 else None
        is_as_built = mesh is not None and mesh.abstract_mesh == jax.typeof(first).sharding.mesh
        specs = program.placement.specs or find_specs(
            plan, params, self.spec.split(packing.without_scalars(states))[0]
        )
        if not specs and is_as_built:  # Under jit, arrays on Auto axes do not tell their shardings.
            specs = find_specs(plan, built, self.spec.split(self.spec.shardings(built))[0])
        program = program._replace(placement=dataclasses.replace(program.placement, specs=specs))

        # A jit that only closes over arrays on a mesh would be compiled for one device. Where the
        # params were when the plan was built says little if there are other devices to be on.
        mesh = mesh if mesh is not None and mesh.size == jax.device_count() else None
        mesh = getattr(devices.sharding_of(first), "mesh", mesh)
        has_no_mesh = _is_under_jit() and jax.sharding.get_abstract_mesh().empty
        if has_no_mesh and mesh is not None and mesh.abstract_mesh == shardings.spread_over(first):
            whole = NamedSharding(mesh, jax.P())
            states = jax.tree.map(lambda x: _pin_counts(whole, x), states)
        return program, inputs._replace(states=states)

    def set(self, name: str, value: Any) -> None:
        """Swaps in a plan with another value for a top-level hyperparameter."""
        old, plan = self.plan, with_top(self.plan, name, value)
        heirs = [group for group in old.active if group.takes_from_top(name)]
        if not hypers.is_same(old.top_values().get(name), value):
            self._require_unheld(name)
        hyper = declared(old.rule).get(name) if heirs else None
        was_number = hyper and all(hyper.varies(group.hypers[name]) for group in heirs)
        if hyper and hyper.kind == "number" and was_number and hypers.is_number(value):
            # Such a number can be traced, so no buffer's shape depends on it.
            self.spec = self.spec.for_same_buffers(plan)
            self.live = self.live | {name: value}
        else:
            layout_checks.check(plan)
            self.spec = self._checked(StateSpec(plan))
            self.live, self._compiled, self.version = {}, None, self.version + 1

        if not heirs and name != "betas" and plan.wrappers == old.wrappers:
            message = f"No group inherits {name} from the top level, so setting it does nothing."
            warnings.warn(message, stacklevel=3)

    def _require_unheld(self, name: str) -> None:
        if self.wrapped:
            raise NfoptError(
                f"A wrapper of this optimizer would keep the old {name}. Set it on the wrapper, or "
                "on a copy.copy of this one."
            )
        if self.traced and not _is_under_jit():
            raise NfoptError(
                f"step has been traced, and your compiled code would keep the old {name}. Pass "
                f"overrides={{{name!r}: value}} to step, or build a new optimizer."
            )

    def _checked(self, spec: StateSpec) -> StateSpec:
        for path, state in {**spec.param_states, RESERVED: spec.shared}.items():
            before = self.spec.param_states.get(path, self.spec.shared)
            if state != before:
                raise NfoptError(
                    f"That would change the buffers of {path!r} from {sorted(before)} to "
                    f"{sorted(state)}. Build a new optimizer, and carry the states over with adopt."
                )
        return spec


def _float_if_large(number: Any) -> Any:
    return as_float(number) if would_wrap(number) else number


def _allow_scalar_transfers(
    inputs: Inputs, arguments: StepArguments
) -> contextlib.AbstractContextManager[None]:
    """Under a transfer guard, lets `itr` and overrides go to the device, but none of the inputs."""
    arrays = jax.tree.leaves(inputs) if jax.tree.leaves(arguments) else [None]
    if all(isinstance(x, jax.Array) for x in arrays):
        return jax.transfer_guard("allow")
    return contextlib.nullcontext()


def _pin_counts(whole: NamedSharding, x: jax.Array) -> jax.Array:
    is_count = x.dtype == jnp.int32 and x.ndim <= 1
    return jax.lax.with_sharding_constraint(x, whole) if is_count else x


def _is_under_jit() -> bool:
    with jax.transfer_guard_host_to_device("allow"):
        return isinstance(jax.lax.full((), 0), jax.core.Tracer)


def _results(program: _Program, inputs: Inputs) -> tuple[Params, States]:
    """The part of the inputs that comes back."""
    return inputs.params, inputs.states if program.returns_states else {}


def _enter(spec: StateSpec, program: _Program, inputs: Inputs, arguments: StepArguments) -> PyTree:
    """What is compiled. It hides the states' outer form, Explicit axes and host memory."""
    how = packing.packing_of(inputs.states) if program.returns_states else None
    given = inputs._replace(states=packing.unpack(inputs.states))

    def on_one_device(inputs: Inputs, arguments: StepArguments) -> tuple[Params, States]:
        param_states, shared = spec.split(inputs.states)
        data = StepData(inputs.params, param_states, shared, dict(inputs.grads), inputs.gate)
        arguments = arguments._replace(itr=shared["count"]) if arguments.itr is None else arguments
        data = program.task(Job(spec.plan, program.placement, program.wrappers, arguments), data)
        if not program.returns_states:
            return data.params, {}
        states = {p: _keep_whole(spec, p, x, param_states[p]) for p, x in data.param_states.items()}
        return data.params, spec.join(states, data.shared)

    function = jax.vmap(on_one_device) if forms.device_axis(inputs.states) else on_one_device
    inputs = _fetch(spec, given)
    with shardings.on_auto_axes(function, _results(program, inputs), (inputs, arguments)) as call:
        params, states = offload.send_back(call(inputs, arguments), _results(program, given))
    return params, packing.pack(states, how)


def _fetch(spec: StateSpec, inputs: Inputs) -> Inputs:
    """The inputs on the device. `group` fetches the buffers that only a rule reads."""
    if not any(map(offload.is_on_host, jax.tree.leaves(inputs))):
        return inputs
    early = {"step", COMPENSATION, COMPENSATION + SCALE}
    early.update(name for wrapper in spec.plan.wrappers for name in wrapper.cls.buffers)
    param_states, shared = spec.split(inputs.states)
    for path, state in param_states.items():
        waits = not spec.plan.group_of[path].has_group_rule
        now = {name: x for name, x in state.items() if name in early or not waits}
        state.update(fetch_after(now, inputs.grads.get(path)))
    states = spec.join(param_states, offload.fetch(shared))
    return offload.fetch(inputs._replace(states={}))._replace(states=states)


def _keep_whole(spec: StateSpec, path: str, new: ParamState, old: ParamState) -> ParamState:
    """Left alone, XLA might split a buffer that has none of its parameter's axes."""

    def keep(x: jax.Array, before: jax.Array, axes: Axes) -> jax.Array:
        return constrain(x, jax.P(), before) if set(axes) == {None} else x

    is_shared_out = spec.plan.group_of[path].has_matrix_rule
    return new if is_shared_out else jax.tree.map(keep, new, old, spec.axes[path])
