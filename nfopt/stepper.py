"""The compiled step of an optimizer, and the plan that it follows."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from nfopt import engine, hypers
from nfopt.engine import Run
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers, declared
from nfopt.layout import Layout
from nfopt.overrides import Changes
from nfopt.plan import Plan


class Stepper:
    """Holds the current plan. The one part of an optimizer that `opt.lr = x` changes."""

    def __init__(self, plan: Plan) -> None:
        self.layout = Layout(plan)
        self.traced = False  # whether the caller's compiled code holds the plan
        self._compiled: Any = None
        # Top-level numbers that were set later. They are arguments of the compiled step, so that
        # setting one at every step of an eager loop does not compile every step.
        self._live: dict[str, Any] = {}

    @property
    def plan(self) -> Plan:
        return self.layout.plan

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None, "traced": False}

    def __call__(self, run: Run, itr: Any, changes: Changes) -> Run:
        if itr is not None and not hypers.is_number(itr):
            axis = " It seems to carry a device axis." if jnp.ndim(itr) == 1 else ""
            raise NfoptError(f"itr must be one number, the step count from 0, got {itr!r}.{axis}")
        self.traced = self.traced or isinstance(jax.lax.full((), 0), jax.core.Tracer)
        if self._compiled is None:
            self._compiled = jax.jit(functools.partial(_step, self.plan))
        return self._compiled(run, itr, changes, self._live)

    def set(self, given: Hypers) -> None:
        """Swaps in a plan with other top-level hyperparameters."""
        old, layout = self.plan, Layout(self.plan.with_top(given))
        for path, entry in layout.entries.items():
            if entry != self.layout.entries[path]:
                raise NfoptError(
                    f"That would change the buffers of {path!r} from "
                    f"{sorted(self.layout.entries[path])} to {sorted(entry)}. Build a new "
                    "optimizer, and carry the states over with adopt."
                )
        self.layout = layout
        for name, value in hypers.split_betas(given, declared(old.rule)).items():
            heirs = [group for group in old.active if group.takes_from_top(name)]
            hyper = declared(old.rule)[name]
            was_number = all(hyper.varies(group.hypers[name]) for group in heirs)
            if hyper.kind == "number" and was_number and hypers.is_number(value):
                self._live[name] = value
            else:
                self._live.pop(name, None)
                self._compiled = None
            if not heirs:
                _warn(f"No group inherits {name} from the top level, so setting it does nothing.")
            elif self.traced:
                _warn(
                    f"step has been traced, and compiled code keeps the old {name}. To change it "
                    f"without recompiling, pass overrides={{{name!r}: value}} to step."
                )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _step(plan: Plan, run: Run, itr: Any, changes: Changes, live: Hypers) -> Run:
    itr = run.shared["count"] if itr is None else itr
    values = {}
    for group in plan.active:
        inherited = {name: value for name, value in live.items() if group.takes_from_top(name)}
        values[group.name] = engine.group_values(
            group, itr, {**inherited, **changes.get(group.name, {})}
        )
    return engine.update(plan, values, run).replace(grads={})
