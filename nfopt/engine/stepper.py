"""The compiled step of an optimizer, and the plan that it follows."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from nfopt import hypers
from nfopt.arrays import devices, shardings
from nfopt.arrays.counts import would_wrap
from nfopt.arrays.trees import RESERVED
from nfopt.engine import lifting, packing, single, wrapping
from nfopt.engine.layout import Layout
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers, declared
from nfopt.plan.build import with_top
from nfopt.plan.overrides import Changes
from nfopt.plan.parts import Layer, Plan
from nfopt.schedules import as_float
from nfopt.wrappers.run import Run


class Stepper:
    """Holds the current plan. The one part of an optimizer that `opt.lr = x` changes."""

    def __init__(self, plan: Plan) -> None:
        self.layout = Layout(plan)
        self.traced = False  # whether the caller's compiled code holds the plan
        self.wrapped = False  # whether another optimizer has been built on the plan
        self._compiled: Any = None
        # Top-level numbers that were set later. They are arguments of the compiled step, so that
        # setting one at every step of an eager loop does not compile every step.
        self._live: dict[str, Any] = {}

    @property
    def plan(self) -> Plan:
        return self.layout.plan

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None, "traced": False}

    def __call__(
        self,
        layers: Sequence[Layer],
        run: Run,
        itr: Any,
        changes: Changes,
        keywords: Mapping[str, Any],
        params_only: bool = False,
    ) -> Run:
        """Runs `layers` and the engine."""
        numbers = (changes, dict(keywords), self._live)
        args = (single.checked_itr(itr), *jax.tree.map(_float_if_large, numbers))
        return self.apply(_step, tuple(layers), run, *args, params_only=params_only)

    def apply(
        self, function: Any, static: Any, run: Run, *args: Any, params_only: bool = False
    ) -> Run:
        """`function(plan, static, run, *args)`, compiled. Results stay where their inputs were."""
        with jax.transfer_guard_host_to_device("allow"):
            self.traced = self.traced or isinstance(jax.lax.full((), 0), jax.core.Tracer)
        if self._compiled is None:
            self._compiled = jax.jit(
                functools.partial(_apply, self.plan), static_argnums=(0, 1, 2, 3)
            )
        lift = not params_only and any(map(lifting.is_from_pmap, run.params.values()))
        with _numbers_may_move(run, args):
            new = self._compiled(function, static, params_only, lift, run, args)
        placed = devices.placement(next(iter(jax.tree.leaves(new)), None))
        if placed is not None and placed.num_devices > 1:
            return shardings.placed_like(new, _results(run, params_only))
        return new

    def set(self, name: str, value: Any) -> None:
        """Swaps in a plan with another value for a top-level hyperparameter."""
        old, plan = self.plan, with_top(self.plan, name, value)
        heirs = [group for group in old.active if group.takes_from_top(name)]
        hyper = declared(old.rule).get(name) if heirs else None
        was_number = hyper and all(hyper.varies(group.hypers[name]) for group in heirs)
        if hyper and hyper.kind == "number" and was_number and hypers.is_number(value):
            # Such a number can be traced, so no buffer's shape depends on it.
            self.layout = self.layout.for_same_buffers(plan)
            self._live[name] = value
        else:
            self.layout = self._checked(Layout(plan))
            self._live, self._compiled = {}, None

        if not heirs and name != "betas" and plan.layers == old.layers:
            _warn(f"No group inherits {name} from the top level, so setting it does nothing.")
        elif self.wrapped:
            _warn(f"A wrapper of this optimizer keeps the old {name}. Set it on the wrapper.")
        elif self.traced:
            _warn(
                f"step has been traced, and compiled code keeps the old {name}. To change it "
                f"without recompiling, pass overrides={{{name!r}: value}} to step."
            )

    def _checked(self, layout: Layout) -> Layout:
        for path, entry in {**layout.entries, RESERVED: layout.shared}.items():
            before = self.layout.entries.get(path, self.layout.shared)
            if entry != before:
                raise NfoptError(
                    f"That would change the buffers of {path!r} from {sorted(before)} to "
                    f"{sorted(entry)}. Build a new optimizer, and carry the states over with adopt."
                )
        return layout


def _float_if_large(number: Any) -> Any:
    return as_float(number) if would_wrap(number) else number


def _numbers_may_move(run: Run, args: Any) -> contextlib.AbstractContextManager[Any]:
    """Under a transfer guard, lets `itr` and overrides go to the device, but no array of a run."""
    if jax.tree.leaves(args) and all(isinstance(x, jax.Array) for x in jax.tree.leaves(run)):
        return jax.transfer_guard("allow")
    return contextlib.nullcontext()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _results(run: Run, params_only: bool) -> Run:
    return (
        Run(run.params, {}, {}, {}) if params_only else Run(run.params, {}, run.entries, run.shared)
    )


def _apply(
    plan: Plan, function: Any, static: Any, params_only: bool, lift: bool, run: Run, args: Any
) -> Run:
    def on_one_device(run: Run, *args: Any) -> Run:
        def call(run: Run) -> Run:
            return function(plan, static, run, *args)

        lifted = functools.partial(lifting.on_lifted, plan, call) if lift else call
        is_packed = packing.is_packed(plan, run.entries, run.shared)
        new = packing.on_stacks(plan, lifted, run) if is_packed else lifted(run)
        return _results(new, params_only)

    def compute(run: Run, args: Any) -> Run:
        has_device_axis = run.shared["count"].ndim > 0
        return (jax.vmap(on_one_device) if has_device_axis else on_one_device)(run, *args)

    return shardings.like_input(compute, _results(run, params_only), run, args)


def _step(
    plan: Plan,
    layers: Sequence[Layer],
    run: Run,
    itr: Any,
    changes: Changes,
    keywords: Mapping[str, Any],
    live: Hypers,
) -> Run:
    changes = dict(changes)
    for group in plan.active:
        inherited = {name: value for name, value in live.items() if group.takes_from_top(name)}
        changes[group.name] = {**inherited, **changes.get(group.name, {})}
    itr = run.shared["count"] if itr is None else itr
    run = wrapping.run_layers(plan, layers, run, itr, changes, keywords)
    entries = {p: shardings.keep_replicated(x, run.params[p]) for p, x in run.entries.items()}
    return run.replace(entries=entries)
