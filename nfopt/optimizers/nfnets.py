"""Subclasses and saved states from scripts for the optimizer module of DeepMind's NFNets."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, replace
from typing import Any

import jax
import jax.numpy as jnp

from nfopt import hypers, names
from nfopt.arrays.dtypes import maths_dtype
from nfopt.arrays.trees import RESERVED, is_trainable, lookup
from nfopt.engine.layout import Layout
from nfopt.errors import NfoptError, located
from nfopt.hypers import Hyper, declared
from nfopt.plan.parts import OPTIONS, STORAGE_KEYS
from nfopt.rules.base import Buffers, Rule
from nfopt.storage.precision import COMPENSATION

_NON_NEGATIVE = ("lr", "weight_decay", "momentum", "eps")
_NOT_HYPERS = ("params", "defaults", *OPTIONS)


def _first_fields(rule: type[Rule] | None) -> dict[str, Hyper]:
    """A subclass sees only the fields of 0.1, as it may have its own use for any other name."""
    fields = declared(rule) if rule else {}
    return {name: hyper for name, hyper in fields.items() if not names.is_new(rule, name)}


def add_members(cls: Any, rule: type[Rule]) -> None:
    """Gives a built-in class the three members that subclasses call, with any `self`."""
    known = _first_fields(rule)

    def bind(values: Mapping[str, Any]) -> Rule:
        given = {k: x for k, x in hypers.split_betas(values, known).items() if k in known}
        return rule(**hypers.evaluate(rule, hypers.with_defaults(rule, given), 0))

    def create_buffers(self: Any, name: str, param: jax.Array) -> dict[str, Any]:
        """The state of one parameter, for subclasses in the style of NFNets."""
        buffers = bind(self._hypers_at(name)).init(param)
        return {"step": jnp.zeros((), jnp.int32), **buffers}

    def update_param(
        self: Any, param: Any, grad: Any, state: dict[str, Any], opt_params: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The update of one parameter, for subclasses in the style of NFNets."""
        if param is None:
            return param, state
        step = state["step"] + 1
        t = jnp.asarray(step, maths_dtype(param))
        param, buffers = bind(opt_params).update(param, grad, state, t)
        return param, {**state, **buffers, "step": step}

    cls.defaults = {name: h.default for name, h in known.items() if h.default is not MISSING}
    cls.create_buffers, cls.update_param = create_buffers, update_param


def has_own_maths(cls: type) -> bool:
    """Whether the class is a subclass in the style of NFNets."""
    members = (getattr(cls, name, None) for name in ("create_buffers", "update_param"))
    bases = (base for base in cls.__mro__ if "_rule" not in vars(base))
    has_defaults = any("defaults" in vars(base) for base in bases) and hasattr(cls, "update_param")
    return has_defaults or any(member and member.__module__ != __name__ for member in members)


def top_level(cls: Any, rule: type[Rule], given: dict[str, Any]) -> dict[str, Any]:
    """The values that a built-in `__init__` hands on, which a subclass may have called."""
    if not has_own_maths(cls):
        return given
    # The base class trusts a subclass's keys, so those that came from its user are checked here.
    extra = {
        name: given.pop(name) for name in cls.defaults.keys() - _first_fields(rule) if name in given
    }
    extra.update({name: given.pop(name) for name in STORAGE_KEYS if name in given})
    extra.update(given.pop("defaults", {}))
    with located(cls.__name__):
        for name in given.keys() & declared(rule).keys() - _first_fields(rule).keys():
            raise NfoptError(
                f"{name} does not reach a subclass that has maths of its own. Put it in the "
                "subclass's defaults, and use it in update_param."
            )
        return {**hypers.check_all(rule, given), **extra}


def as_rule(cls: Any, instance: Any = None, given: Collection[str] = ()) -> type[Rule]:
    """A rule that calls the methods of a subclass: on `instance`, or else on a blank one."""

    def stand_in(values: Mapping[str, Any]) -> Any:
        blank = object.__new__(cls)
        vars(blank).update(
            {**values, **(vars(instance) if instance else {})},
            _hypers_at=lambda path: values,
            get_opt_params=lambda path, itr: hypers.evaluate(Adapter, values, itr),
        )
        return blank

    class Adapter(Rule):
        _declared = _declarations(cls, given, blank=instance is None)
        _reads_path = True

        def __init__(self, **values: Any) -> None:
            self.values = values

        def _init_at(self, path: str, param: jax.Array, given: Mapping[str, Any]) -> Buffers:
            create = getattr(stand_in(given), "create_buffers", lambda name, param: None)
            return _without_step(create(path, param) or {})

        def update(
            self, param: jax.Array, grad: jax.Array, buffers: Buffers, t: jax.Array
        ) -> tuple[jax.Array, Buffers]:
            owner = instance or stand_in(self.values)
            state = {**buffers, "step": t - 1}
            param, state = owner.update_param(param, grad, state, dict(self.values))
            return param, _without_step(state or {})

    Adapter.__name__ = Adapter.__qualname__ = cls.__name__
    return Adapter


def _without_step(state: Mapping[str, Any]) -> Buffers:
    return {name: value for name, value in state.items() if name != "step"}


def _is_ours_alone(cls: Any, argument: inspect.Parameter) -> bool:
    """Whether it is a keyword of a built-in `__init__` that is no hyperparameter of a subclass."""
    is_built_in = hasattr(cls.__init__, "__signature__")
    return is_built_in and argument.name not in _first_fields(cls._rule)


def _declarations(cls: Any, given: Collection[str], blank: bool) -> dict[str, Hyper]:
    """Its hyperparameters: `defaults`, and those given to it or, if blank, that it would take."""
    defaults = {name: MISSING for name in given if name not in STORAGE_KEYS}
    if blank:
        arguments = list(inspect.signature(cls.__init__).parameters.values())[2:]
        for argument in arguments:
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                defaults.setdefault("lr", MISSING)
            elif argument.name not in _NOT_HYPERS and not _is_ours_alone(cls, argument):
                required = argument.default is argument.empty
                defaults[argument.name] = MISSING if required else argument.default
        if "defaults" in (argument.name for argument in arguments):
            defaults.setdefault("lr", MISSING)
    defaults.update(getattr(cls, "defaults", {}))
    inherited = _first_fields(cls._rule)
    declarations = {}
    for name, default in defaults.items():
        within = "[0, inf)" if name in _NON_NEGATIVE else Hyper.within
        free = Hyper(within=within, optional=True, kind="free")
        declarations[name] = replace(inherited.get(name, free), default=default)
    return declarations


def upgrade_states(layout: Layout, states: Any) -> Any:
    """NFNets' saved states, with a float `step` per device, in our layout. Others are unchanged."""
    if not isinstance(states, Mapping) or RESERVED in states:
        return states
    upgraded = jax.tree.map(lambda x: x, dict(states))
    entries = list(_saved_entries(upgraded))
    if not entries:
        return states

    # Their `step` has an axis for the devices even where the buffers have none.
    lead: tuple[int, ...] = ()
    missing = []
    for path, shapes in layout.entries.items():
        entry = lookup(upgraded, layout.plan.model.keys[path]) or {}
        if entry and COMPENSATION in shapes:
            missing.append((entry, shapes[COMPENSATION]))
        for name, shape in _without_step(shapes).items():
            if hasattr(shape, "shape") and name in entry:
                entry[name] = jnp.asarray(entry[name], shape.dtype)
                lead = entry[name].shape[:1] if entry[name].shape[1:] == shape.shape else lead
    for entry, shape in missing:
        entry[COMPENSATION] = jnp.zeros(lead + shape.shape, shape.dtype)
    for entry in entries:
        entry["step"] = jnp.broadcast_to(jnp.max(entry["step"]).astype(jnp.int32), lead)
    count = jnp.max(jnp.stack([entry["step"] for entry in entries]), axis=0)
    shared = jax.tree.map(lambda x: jnp.zeros(lead + x.shape, x.dtype), layout.shared)
    return {**upgraded, RESERVED: {**shared, "count": count}}


def _saved_entries(node: Any) -> Iterator[dict[str, Any]]:
    if is_trainable(node.get("step")):
        yield node
    else:
        for child in node.values():
            yield from _saved_entries(child) if isinstance(child, dict) else ()
