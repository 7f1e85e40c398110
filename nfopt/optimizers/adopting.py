"""What `opt.adopt` and `step.adopt` share: their options, and reading any library's states."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices
from nfopt.arrays.counts import LAST
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.compat import optax_states, torch_states
from nfopt.engine import adoption, forms
from nfopt.engine.adoption import Options, adopt_along
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, brief, some
from nfopt.hypers import Hyper
from nfopt.plan import selectors
from nfopt.plan.containers import plain_argument
from nfopt.plan.plan import Plan
from nfopt.schedules.samples import has_ended


def options(plan: Plan, reset: Any, count: Any, other_paths: Collection[str] = ()) -> Options:
    """The arguments, checked. `reset` may pick `other_paths` as well as parameters."""
    reset, count = plain_argument((reset, count))
    if count is not None:
        Hyper(within=f"[0, {LAST}]").check_number("count", count)
        if not jnp.issubdtype(jnp.result_type(count), jnp.integer):
            raise NfoptError(f"count is a number of updates: give an integer, not {brief(count)}.")
    paths, globs = [*plan.tree.shapes, *other_paths], [] if reset is None else reset
    picked = selectors.matching(globs, paths, plan.tree.unboxed, "reset")
    return Options(picked, count, checks_origin=reset is None or bool(picked))


def adopted(spec: StateSpec, params: PyTree, old: Any, options: Options) -> States:
    """States that fit `spec`, from nfopt's, NFNets', PyTorch's or optax's."""
    tree, plan = Flat.of(params), spec.plan
    trained = plan.select("parameter", tree, _axis_of(plan, tree))
    old, remarks = _in_our_form(spec, old, options)
    old = forms.as_stored(old)
    if remarks:
        _report_losses(spec, old, options, " ".join(dict.fromkeys(remarks)))
    if options.count is None and options.checks_schedules:
        _refuse_ended_schedules(
            plan, devices.first_number(old[RESERVED].get("count", np.zeros(())))
        )
    if options.checks_origin:
        _refuse_others_averages(spec, trained, old, options)
    return adopt_along(spec, trained, old, options)


def _in_our_form(spec: StateSpec, old: Any, options: Options) -> tuple[Any, list[str]]:
    if isinstance(old, Mapping) and RESERVED in old:
        return old, []
    if isinstance(old, Mapping) and set(old) == {"opt_state", "step"}:  # as in `nnx.Optimizer`
        old = old["opt_state"]
    if any(torch_states.entries_of(old)):
        return torch_states.read(spec, old, options)
    if optax_states.is_optax_state(old):
        found = optax_states.OptaxState(spec, old, options)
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


def _report_losses(spec: StateSpec, old: States, options: Options, losses: str) -> None:
    """What is left over does no harm, unless a parameter lacks it."""
    lead = forms.device_axis(old)
    afresh = [
        path
        for path in spec.param_states
        if path not in options.reset
        and not adoption.fits(spec, path, spec.state_in(old, path), lead)
    ]
    if afresh:
        raise NfoptError(
            f"adopt cannot carry that state over. {losses} If {some(afresh)} should start afresh, "
            "say so with reset."
        )
    warnings.warn(f"adopt has no use for a part of that state. {losses}", stacklevel=4)


def _refuse_ended_schedules(plan: Plan, count: Any) -> None:
    distinct = {id(schedule): schedule for schedule in plan.schedules.values() if count}
    over = {key for key, schedule in distinct.items() if has_ended(schedule, count)}
    if ended := [name for name, schedule in plan.schedules.items() if id(schedule) in over]:
        raise NfoptError(
            f"The old states have made {count:,} updates, by which the schedule of {some(ended)} "
            f"has ended. Pass count=0 to start it again, or count={count} to go on: to opt.adopt, "
            "or as in step.adopt(checkpoints.restore(), count=0)."
        )


def _refuse_others_averages(
    spec: StateSpec, params: Mapping[str, Any], old: States, options: Options
) -> None:
    """A new head of the old shape would be evaluated as the old one."""
    names = [x.cls.buffers[0] for x in spec.plan.wrappers if x.cls.has_eval_weights]
    strangers = [
        path
        for path, param in params.items()
        if path not in options.reset and (state := spec.state_in(old, path))
        if any(_is_unrelated(param, state[name], state["step"]) for name in names if name in state)
    ]
    if strangers:
        raise NfoptError(
            f"The old moving average at {some(strangers)} is plainly another array's, and "
            "eval_params would return it. For new arrays, pass their paths as reset. To keep the "
            "averages, pass reset=[]."
        )


def _is_unrelated(param: Any, average: Any, step: Any) -> bool:
    """Whether an average of a run is no more like the parameter than chance would have it."""
    if not all(map(_is_readable, (param, average, step))) or not np.any(np.asarray(step)):
        return False
    rank = min(param.ndim, average.ndim)  # Either may have a device axis.
    new, old = (np.asarray(x)[(0,) * (x.ndim - rank)] for x in (param, average))
    if new.shape != old.shape or new.size < 2:
        return False
    picks = np.linspace(0, new.size - 1, min(new.size, 2**16)).astype(int)
    new, old = (x.flat[picks].astype(float) for x in (new, old))
    if not (np.isfinite([new, old]).all() and np.ptp(old)):
        return False
    if not np.ptp(new):  # as a new bias or gain is
        return True
    return new.size >= 16 and abs(np.corrcoef(new, old)[0, 1]) < min(0.5, 4 / np.sqrt(new.size))


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return getattr(x, "is_fully_addressable", True) or x.is_fully_replicated
