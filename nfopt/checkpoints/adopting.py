"""Adopting a checkpoint's states, with what its record tells of the optimizer that made them."""

import jax

from nfopt.arrays.trees import PyTree
from nfopt.checkpoints import record, samples
from nfopt.checkpoints.record import Json
from nfopt.engine.adoption import Options
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.optimizers import adopting
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.rules.base import Rule
from nfopt.rules.registry import RULES
from nfopt.storage.precision import COMPENSATION, SCALE

# Every rule means the same by these. Other names, such as `momentum`, are each rule's own.
_COMMON = {"exp_avg", "exp_avg_sq"}


def adopted(opt: Optimizer, params: PyTree, states: States, saved: Json) -> States:
    """`opt.adopt`, where buffers that have changed their meaning start afresh."""
    spec = engine_of(opt).spec
    saved, now = record.as_read_by(spec.plan, saved), record.record(spec.plan)
    rules = {path: x["settings"]["opt"] for x in saved["groups"] for path in x["paths"]}
    reset = {
        path
        for path in spec.param_states.keys() & rules.keys()
        if _means_otherwise(spec, path, RULES.get(rules[path]))
        or (saved["layouts"].get(path) != now["layouts"].get(path) and _has_factors(spec, path))
    }
    # A run that has passed the end of its own schedule goes on as it was.
    goes_on = all(any(_is_same_rate(x, y) for y in saved["groups"]) for x in now["groups"])
    options = Options(reset, None, checks_schedules=not goes_on)
    return adopting.adopted(spec, params, states, options)


def _means_otherwise(spec: StateSpec, path: str, old: type[Rule] | None) -> bool:
    leaf = spec.plan.leaves[path]
    if old is None or issubclass(old, leaf.group.cls) or issubclass(leaf.group.cls, old):
        return False
    return not leaf.store.formats.keys() <= {*_COMMON, COMPENSATION}


def _has_factors(spec: StateSpec, path: str) -> bool:
    """Whether its rule keeps numbers along some of its axes."""
    state, shape = spec.param_states[path], spec.plan.trained[path].shape
    arrays = jax.tree.leaves({name: x for name, x in state.items() if not name.endswith(SCALE)})
    has_bases = bool(spec.plan.leaves[path].declared_axes)
    return has_bases or any(x.shape not in ((), shape) for x in arrays)


def _is_same_rate(new: Json, old: Json) -> bool:
    """Of two groups. A frozen one has none to differ in."""
    if "lr" not in new["settings"]:
        return True
    both = [x["samples"]["lr"] for x in (old, new) if "lr" in x["samples"]]
    has_moved = len(both) == 2 and samples.first_change(*both)
    return new["settings"]["lr"] == old["settings"].get("lr") and not has_moved
