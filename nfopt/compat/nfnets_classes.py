"""Subclasses in the style of NFNets, which define `create_buffers` and `update_param`."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import MISSING, replace
from typing import Any

import jax
import jax.numpy as jnp

from nfopt import hypers
from nfopt.arrays.dtypes import maths_dtype
from nfopt.compat.nfnets_readings import check_flags
from nfopt.errors import NfoptError, located
from nfopt.hypers import Adapter, Hyper, declared
from nfopt.plan.group import STORAGE_KEYS
from nfopt.plan.layers import Layers, view_layers
from nfopt.rules.adam import Adam
from nfopt.rules.base import Buffers, Result, Rule

_NON_NEGATIVE = ("lr", "weight_decay", "momentum", "eps")
_NOT_HYPERS = ("params", "defaults", "groups", "lr_scales", "replicated")
_NOT_IN_NFNETS_ADAM = ("eps_root", "nesterov")


def _inherited_fields(rule: type[Rule] | None) -> dict[str, Hyper]:
    """A subclass may have its own use for a name that NFNets' class lacks."""
    lacking = _NOT_IN_NFNETS_ADAM if rule and issubclass(rule, Adam) else ()
    return {name: x for name, x in (declared(rule) if rule else {}).items() if name not in lacking}


def add_members(cls: Any, rule: type[Rule]) -> None:
    """Gives a built-in class the three members that subclasses call, with any `self`."""
    known = _inherited_fields(rule)

    def make_rule(values: Mapping[str, Any]) -> Rule:
        given = {k: x for k, x in hypers.split_betas(values, known).items() if k in known}
        return rule(**hypers.evaluate(rule, hypers.with_defaults(rule, given), 0))

    def create_buffers(self: Any, name: str, param: jax.Array) -> dict[str, Any]:
        """The state of one parameter, for subclasses in the style of NFNets."""
        own = make_rule(self.get_opt_params(name, 0))
        return {"step": jnp.zeros((), jnp.int32), **_layers(own, param).init(own.init, param)}

    def update_param(
        self: Any, param: Any, grad: Any, state: dict[str, Any], opt_params: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The update of one parameter, for subclasses in the style of NFNets."""
        if param is None:
            return param, state
        step = state["step"] + 1
        t = jnp.asarray(step, maths_dtype(param))
        if self._nfopt_promotes:
            check_flags({name: opt_params.get(name) for name in known})
        own = make_rule(opt_params)
        layers = _layers(own, param)
        buffers = {n: x for n, x in state.items() if not layers.layout or n in layers.like_param}
        param, buffers = layers.map(
            lambda x, b: own.update(x[0], x[1], b, t), (param, grad), buffers
        )
        return param, {**state, **buffers, "step": step}

    cls.defaults = {name: h.default for name, h in known.items() if h.default is not MISSING}
    cls.create_buffers, cls.update_param = create_buffers, update_param


def _layers(rule: Rule, param: jax.Array) -> Layers:
    weights = jax.ShapeDtypeStruct(param.shape, param.dtype)
    return view_layers(rule, rule.default_layout(param.shape), weights, rule.init)[0]


def has_own_maths(cls: type) -> bool:
    """Whether the class is a subclass in the style of NFNets."""
    members = (getattr(cls, name, None) for name in ("create_buffers", "update_param"))
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("nfopt."))
    has_defaults = any("defaults" in vars(base) for base in bases) and hasattr(cls, "update_param")
    return has_defaults or any(member and member.__module__ != __name__ for member in members)


def top_level(cls: Any, rule: type[Rule], given: dict[str, Any]) -> dict[str, Any]:
    """The values that a built-in `__init__` hands on, which a subclass may have called."""
    if not has_own_maths(cls):
        return given
    # The base class trusts a subclass's keys, so those that came from its user are checked here.
    extra = {
        name: given.pop(name)
        for name in cls.defaults.keys() - _inherited_fields(rule)
        if name in given
    }
    extra.update({name: given.pop(name) for name in STORAGE_KEYS if name in given})
    extra.update(given.pop("defaults", {}))
    with located(cls.__name__):
        for name in given.keys() & declared(rule).keys() - _inherited_fields(rule).keys():
            raise NfoptError(
                f"{name} does not reach a subclass that has maths of its own. Put it in the "
                "subclass's defaults, and use it in update_param."
            )
        return {**hypers.check_all(rule, given), **extra}


def as_rule(cls: Any, base: type[Rule] | None, instance: Any, given: Collection[str]) -> type[Rule]:
    """A rule that calls the methods of a subclass: on `instance`, or else on a blank one.

    `base` is the rule of the built-in class that it derives from.
    """

    def stand_in(values: Mapping[str, Any]) -> Any:
        blank = object.__new__(cls)
        vars(blank).update(
            {**values, **(vars(instance) if instance else {})},
            get_hyper=lambda path, name: values[name],
            get_opt_params=lambda path, itr: hypers.evaluate(Subclass, values, itr),
        )
        return blank

    class Subclass(Adapter, Rule):
        hyperparameters = _declarations(cls, _inherited_fields(base), given, blank=instance is None)
        reads_path = True

        def init_at(self, path: str, param: jax.Array, given: Mapping[str, Any]) -> Buffers:
            create = getattr(stand_in(given), "create_buffers", lambda name, param: None)
            return _without_step(create(path, param) or {})

        def update(self, param: Any, grad: Any, buffers: Buffers, t: jax.Array) -> Result:
            owner = instance or stand_in(self.values)
            state = {**buffers, "step": t - 1}
            param, state = owner.update_param(param, grad, state, dict(self.values))
            return param, _without_step(state or {})

    Subclass.__name__ = Subclass.__qualname__ = cls.__name__
    return Subclass


def _without_step(state: Mapping[str, Any]) -> Buffers:
    return {name: value for name, value in state.items() if name != "step"}


def _declarations(
    cls: Any, inherited: Any, given: Collection[str], blank: bool
) -> dict[str, Hyper]:
    """Its hyperparameters: `defaults`, and those given to it or, if blank, that it would take."""
    defaults = {name: MISSING for name in given if name not in STORAGE_KEYS}
    if blank:
        arguments = list(inspect.signature(cls.__init__).parameters.values())[2:]
        is_own = not hasattr(cls.__init__, "__signature__")  # as a built-in one has
        for argument in arguments:
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                defaults.setdefault("lr", MISSING)
            elif argument.name not in _NOT_HYPERS and (is_own or argument.name in inherited):
                required = argument.default is argument.empty
                defaults[argument.name] = MISSING if required else argument.default
        if "defaults" in (argument.name for argument in arguments):
            defaults.setdefault("lr", MISSING)
    defaults.update(getattr(cls, "defaults", {}))
    declarations = {}
    for name, default in defaults.items():
        within = "[0, inf)" if name in _NON_NEGATIVE else Hyper.within
        free = Hyper(within=within, optional=True, kind="free")
        declarations[name] = replace(inherited.get(name, free), default=default)
    return declarations
