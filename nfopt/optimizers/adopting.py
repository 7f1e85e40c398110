"""What `opt.adopt` and `step.adopt` share: their options, and reading any library's states."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import devices
from nfopt.arrays.counts import LAST
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.compat import optax_states, torch_states
from nfopt.engine import forms
from nfopt.engine.adoption import Options, adopt_along
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, brief, some
from nfopt.hypers import Hyper
from nfopt.plan import selectors
from nfopt.plan.containers import plain_argument
from nfopt.plan.plan import Plan
from nfopt.schedules import has_ended


def options(plan: Plan, reset: Any, count: Any, other_paths: Collection[str] = ()) -> Options:
    """The arguments, checked. `reset` may pick `other_paths` as well as parameters."""
    reset, count = plain_argument((reset, count))
    if count is not None:
        Hyper(within=f"[0, {LAST}]").check_number("count", count)
        if not jnp.issubdtype(jnp.result_type(count), jnp.integer):
            raise NfoptError(f"count is a number of updates: give an integer, not {brief(count)}.")
    paths, globs = [*plan.tree.shapes, *other_paths], [] if reset is None else reset
    return Options(selectors.matching(globs, paths, plan.tree.unboxed, "reset"), count)


def adopted(spec: StateSpec, params: PyTree, old: Any, options: Options) -> States:
    """States that fit `spec`, from nfopt's, NFNets', PyTorch's or optax's."""
    tree, plan = Flat.of(params), spec.plan
    trained = plan.select("parameter", tree, _axis_of(plan, tree))
    old, remarks = _in_our_form(spec, old, options)
    states = adopt_along(spec, trained, forms.as_stored(old), options)
    if remarks:
        message = " ".join(dict.fromkeys(remarks))
        warnings.warn(f"adopt could not carry all of that state over. {message}", stacklevel=3)
    if options.count is None and (count := devices.first_number(states[RESERVED]["count"])):
        _warn_of_ended_schedules(plan, count)
    return states


def _in_our_form(spec: StateSpec, old: Any, options: Options) -> tuple[Any, list[str]]:
    if isinstance(old, Mapping) and RESERVED in old:
        return old, []
    if any(torch_states.entries_of(old)):
        return torch_states.read(spec, old, options)
    if optax_states.is_optax_state(old):
        found = optax_states.OptaxState(spec, old, options.reset, options.count)
        return found.states, found.remarks
    if isinstance(old, Mapping):
        raise NfoptError(
            f"These are not an optimizer's states: they have no {RESERVED!r}. Nest PyTorch's like "
            "the params, with each parameter's state under its keys."
        )
    raise NfoptError(
        "adopt takes (params, old_states), and the states must be an optax optimizer's state, or "
        f"the dict from opt.states(); got a {type(old).__name__}."
    )


def _axis_of(plan: Plan, params: Flat) -> tuple[int, ...]:
    """The leading axis that `params` carry, as a shape: `(n,)` or `()`."""
    shapes = {path: getattr(params.leaves.get(path), "shape", ()) for path in plan.trained}
    if all(len(shapes[path]) == x.ndim + 1 for path, x in plan.trained.items()):
        return next(iter(shapes.values()), ())[:1]
    return ()


def _warn_of_ended_schedules(plan: Plan, count: int) -> None:
    distinct = {id(schedule): schedule for schedule in plan.schedules.values()}
    with jax.ensure_compile_time_eval():
        over = {key for key, schedule in distinct.items() if has_ended(schedule, count)}
    if ended := [name for name, schedule in plan.schedules.items() if id(schedule) in over]:
        warnings.warn(
            f"The old states have made {count:,} updates, by which the schedule of {some(ended)} "
            "has ended. To start it again, pass count=0 to opt.adopt or step.adopt. To go on "
            f"without this warning, pass count={count}.",
            stacklevel=4,
        )
