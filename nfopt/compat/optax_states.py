"""An optax optimizer's state, read as states that `adopt` takes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import boxes, devices
from nfopt.arrays.trees import RESERVED, Flat, PyTree, is_array, key_name
from nfopt.compat.torch_states import NO_COUNT
from nfopt.engine import adoption
from nfopt.engine.packing import States
from nfopt.engine.state_spec import StateSpec
from nfopt.errors import NfoptError, our_names, some
from nfopt.plan.plan import Plan
from nfopt.rules.adam import Adam
from nfopt.rules.adamax import Adamax
from nfopt.rules.lamb import LAMB
from nfopt.rules.lion import Lion
from nfopt.rules.sgd import SGD

_SLACK = 1.15  # Adamax's |m| can pass its nu by (1 - b1) / (1 - b1 / b2), while gradients fall.
_ADAMS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
# By optax's class: the rules that can go on from it, with their buffer for each of its fields.
_BUFFERS: dict[str, dict[type, dict[str, str]]] = {
    "TraceState": {SGD: {"trace": "momentum"}},
    "ScaleByAdamState": {Adam: _ADAMS, LAMB: _ADAMS, Adamax: {"mu": "exp_avg", "nu": "exp_inf"}},
    "ScaleByLionState": {Lion: {"mu": "exp_avg"}},
}
# A checkpoint that is read without a template has dicts in place of those classes.
_BY_FIELDS = {
    frozenset({"count"}): "ScaleByScheduleState",
    frozenset({"trace"}): "TraceState",
    frozenset({"count", "mu", "nu"}): "ScaleByAdamState",
    frozenset({"count", "mu"}): "ScaleByLionState",
}


def is_optax_state(state: PyTree) -> bool:
    def is_theirs(node: Any) -> bool:
        return type(node).__module__.startswith("optax.") or _kind(node) in _BY_FIELDS.values()

    return any(map(is_theirs, jax.tree.leaves(state, is_theirs)))


def _unboxed(state: PyTree) -> PyTree:
    """Without Flax's boxes, which a checkpoint has as dicts."""

    def is_box(node: Any) -> bool:
        return isinstance(node, Mapping) and set(node) == {"value"} and is_array(node["value"])

    return jax.tree.map(
        lambda x: x["value"] if is_box(x) else x, boxes.unboxed(state), is_leaf=is_box
    )


def _kind(node: Any) -> str | None:
    if isinstance(node, Mapping):
        return _BY_FIELDS.get(frozenset(node))
    return type(node).__name__ if hasattr(node, "_fields") else None


def _parts(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The fields of each class in `_BUFFERS`, and the other arrays, as in `EmaState.ema`."""
    if (kind := _kind(node)) in _BUFFERS:
        yield kind, node if isinstance(node, Mapping) else node._asdict()
        return
    children = jax.tree.leaves_with_path(node, lambda x: x is not node)
    last_in_chain = str(len(children) - 1) if len(children) > 1 else None
    for keys, child in children:
        if not keys:
            yield name, child
        elif _kind(child) == "TraceState" and key_name(keys[0]) == last_in_chain:
            yield "a TraceState after the rate", child  # as in optax.lars
        elif not kind and "." in name:  # a field's own tree, whose keys may be a parameter's
            yield from _parts(child, name)
        elif (key := key_name(keys[0])) in ("count", "hyperparams"):
            yield key, child
        else:
            yield from _parts(child, f"{kind}.{key}" if kind else f"{name}/{key}".lstrip("/"))


class OptaxState:
    """What one optimizer can make of the state.

    Attributes:
        states: In nfopt's form, with any device axis that the state has.
        remarks: A sentence for each thing that does not carry over.
    """

    def __init__(self, spec: StateSpec, state: PyTree, options: adoption.Options) -> None:
        reset, count, self._is_trusted = options.reset, options.count, not options.checks_origin
        parts, self._spec = list(_parts(_unboxed(state))), spec
        moments = [(kind, fields) for kind, fields in parts if kind in _BUFFERS]
        counts = [x for name, x in parts if name == "count"]
        counts += [fields["count"] for _, fields in moments if "count" in fields]
        self._lead = jnp.shape(counts[0]) if counts else None
        self._entries: dict[str, dict[str, Any]] = {}
        self.remarks: list[str] = []
        for kind, fields in moments:
            if lost := self._take(kind, fields, reset):
                self.remarks.append(
                    f"No parameter here has buffers that fit {kind} at {some(lost)}: another path, "
                    "shape or rule, or a sketch, starts afresh."
                )
        if others := {name for name, _ in parts} - {*_BUFFERS, "count", "hyperparams"}:
            self.remarks.append(f"Nothing here takes {some(sorted(others), most=8)}.")

        if counts:
            total = jnp.max(jnp.stack(counts), axis=0)
        else:
            total = jnp.full(self._lead or (), 0 if count is None else count, jnp.int32)
            if count is None and spec.plan.schedules:
                raise NfoptError(NO_COUNT)
        for name, injected in parts if count is None else ():
            if name == "hyperparams":
                _check_injected(spec.plan, injected, total)
        entries = {
            path: {"step": total} | self._entries.get(path, {}) for path in spec.param_states
        }
        self.states: States = spec.join(entries, {}) | {RESERVED: {"count": total}}

    def _take(self, kind: str, fields: Mapping[str, Any], reset: Collection[str]) -> list[str]:
        """Gives each parameter its moments, and returns the paths of those that fit nowhere."""
        plan, whole, lost = self._spec.plan, self._spec.plan.tree.whole_paths, []
        pairs: dict[bool, list[tuple[Any, Any]]] = {True: [], False: []}  # by whether for Adamax
        arrays = {name: Flat.of(fields[name]).leaves for name in sorted(fields) if name != "count"}
        for theirs, first in next(iter(arrays.values())).items():
            path = whole.get(theirs, whole.get(f"{theirs}/value"))
            if first is None or path in reset:
                continue
            if path is None or path in self._entries:
                lost.append(theirs)
            elif rule := plan.group_of[path].rule:  # A frozen parameter needs none.
                names = next((x for own, x in _BUFFERS[kind].items() if issubclass(rule, own)), {})
                entry = {ours: arrays[name][theirs] for name, ours in names.items()}
                if entry and self._fits(path, entry):
                    step = {"step": fields["count"]} if "count" in fields else {}
                    self._entries[path] = entry | step
                    if "nu" in arrays:
                        pairs["exp_inf" in entry].append((first, arrays["nu"][theirs]))
                else:
                    lost.append(theirs)
        if not self._is_trusted:
            _check_second_moments(for_adam=pairs[False], for_adamax=pairs[True])
        return lost

    def _fits(self, path: str, entry: dict[str, Any]) -> bool:
        """Whether the parameter would keep those buffers. Without a count, they show the axis."""
        shape = jnp.shape(next(iter(entry.values())))
        seen = shape[: len(shape) > self._spec.plan.trained[path].ndim]
        lead = seen if self._lead is None else self._lead
        if fits := adoption.fits(self._spec, path, entry, lead):
            self._lead = lead
        return fits


def _check_second_moments(for_adam: list[Any], for_adamax: list[Any]) -> None:
    """optax keeps both in one class. Only Adamax's is at least |m| in every element."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((for_adam, for_adamax))):
        return
    is_bound = for_adam and all(_is_bound(*pair, _SLACK) for pair in for_adam)
    if is_bound and any(jnp.any(m != 0) for m, _ in for_adam):
        raise NfoptError(
            "This looks like the state of optax's adamax, whose nu is at least |mu| everywhere. "
            "Adam's steps would then be far too short: go on with Adamax, or start afresh. If it "
            "is Adam's, from a run that has converged, pass reset=[]."
        )
    if not all(_is_bound(*pair, 4) for pair in for_adamax):
        raise NfoptError(
            "This is not the state of optax's adamax, whose nu is never far below |mu|, and "
            "Adamax's steps would be far too long. Go on with Adam, or start afresh."
        )


@jax.jit
def _is_bound(m: jax.Array, v: jax.Array, factor: float) -> jax.Array:
    return ~jnp.any(jnp.abs(m) > factor * v)


def _check_injected(plan: Plan, injected: Mapping[str, Any], count: jax.Array) -> None:
    """`inject_hyperparams` may hold a value that was set during the run, as on a plateau."""
    if (now := devices.first_number(count)) is None:
        return
    # optax keeps a schedule's value of the last update.
    levels = [group.values(x, {}) for group in plan.active for x in (max(now - 1, 0), now)]
    for name, value in zip(injected, map(devices.first_number, injected.values()), strict=True):
        key = next(iter(our_names(name)), name)
        ours = [level[key] or 0 for level in levels if key in level]
        if (
            ours
            and value is not None
            and not np.isclose(value, np.array(ours, float), 1e-4, 0).any()
        ):
            raise NfoptError(
                f"The old state's {name} is {value:g}, which no group has. Set {key} to that; or, "
                f"to go on with another, pass count={now}."
            )
