"""All that exists only for scripts written for the optimizer module of DeepMind's NFNets."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import MISSING, replace
from typing import Any

import jax
import jax.numpy as jnp

from nfopt import engine, hypers
from nfopt.hypers import Hyper, declared
from nfopt.layout import Layout
from nfopt.params import RESERVED
from nfopt.rules.base import Buffers, Rule
from nfopt.trees import lookup

_NON_NEGATIVE = ("lr", "weight_decay", "momentum", "eps")
_NOT_HYPERS = ("params", "defaults", "groups", "lr_scales", "replicated")


def add_members(cls: Any, rule: type[Rule]) -> None:
    """Gives a built-in class the three members that subclasses call, with any `self`."""
    known = declared(rule)

    def bind(values: Mapping[str, Any]) -> Rule:
        given = hypers.split_betas(values, known)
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
        t = jnp.asarray(step, engine.maths_dtype(param))
        param, buffers = bind(opt_params).update(param, grad, state, t)
        return param, {**state, **buffers, "step": step}

    cls.defaults = {name: h.default for name, h in known.items() if h.default is not MISSING}
    cls.create_buffers, cls.update_param = create_buffers, update_param


def has_own_maths(cls: type) -> bool:
    """Whether the class is a subclass in the style of NFNets."""
    members = (getattr(cls, name, None) for name in ("create_buffers", "update_param"))
    return any(member and member.__module__ != __name__ for member in members)


def as_rule(cls: Any, instance: Any = None, given: Collection[str] = ()) -> type[Rule]:
    """A rule that calls the methods of a subclass: on `instance`, or else on a blank one."""

    def stand_in(values: Mapping[str, Any]) -> Any:
        blank = object.__new__(cls)
        vars(blank).update(vars(instance) if instance else {}, _hypers_at=lambda path: values)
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


def _declarations(cls: Any, given: Collection[str], blank: bool) -> dict[str, Hyper]:
    """Its hyperparameters: `defaults`, and those given to it or, if blank, that it would take."""
    defaults = dict.fromkeys(given, MISSING)
    if blank:
        arguments = list(inspect.signature(cls.__init__).parameters.values())[2:]
        for argument in arguments:
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                defaults.setdefault("lr", MISSING)
            elif argument.name not in _NOT_HYPERS:
                required = argument.default is argument.empty
                defaults[argument.name] = MISSING if required else argument.default
        if "defaults" in (argument.name for argument in arguments):
            defaults.setdefault("lr", MISSING)
    defaults.update(getattr(cls, "defaults", {}))
    inherited = declared(cls._rule) if cls._rule else {}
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
    keys = layout.plan.model.keys
    old = {path: lookup(states, keys[path]) for path in layout.entries}
    if not all(isinstance(entry, Mapping) and _has_float_step(entry) for entry in old.values()):
        return states

    # Their `step` has an axis for the devices even where the buffers have none.
    lead: tuple[int, ...] = ()
    for path, entry in old.items():
        for name, shape in _without_step(layout.entries[path]).items():
            if hasattr(shape, "shape") and jnp.shape(entry.get(name, 0))[1:] == shape.shape:
                lead = jnp.shape(entry.get(name, 0))[:1]
    upgraded, steps = jax.tree.map(lambda x: x, dict(states)), []
    for path, entry in old.items():
        steps.append(jnp.broadcast_to(jnp.max(entry["step"]).astype(jnp.int32), lead))
        target = lookup(upgraded, keys[path])
        target["step"] = steps[-1]
        for name, shape in _without_step(layout.entries[path]).items():
            if hasattr(shape, "dtype") and name in target:
                target[name] = jnp.asarray(target[name], shape.dtype)
    shared = {name: jnp.zeros(lead, shape.dtype) for name, shape in layout.shared.items()}
    return {**upgraded, RESERVED: {**shared, "count": jnp.max(jnp.stack(steps), axis=0)}}


def _has_float_step(entry: Mapping[str, Any]) -> bool:
    return jnp.issubdtype(jnp.result_type(entry.get("step", 0)), jnp.floating)
