"""Turning a rule or wrapper into an optimizer class, so that its fields are declared once."""

import inspect
from dataclasses import MISSING
from inspect import Parameter
from typing import Any

from nfopt.compat import nfnets_classes
from nfopt.errors import NfoptError
from nfopt.hypers import declared
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.wrapped import Wrapped
from nfopt.plan.containers import plain_argument, plain_settings
from nfopt.plan.group import ENGINE_KEYS, OPTIONS
from nfopt.rules.base import Rule
from nfopt.wrappers.base import Wrapper

RULE_CLASSES: dict[type[Rule], type[Optimizer]] = {}
WRAPPER_CLASSES: dict[type[Wrapper], type[Wrapped]] = {}
_MODULE = "nfopt.optimizers.classes"


def rule_class(rule: type[Rule]) -> type[Optimizer]:
    """The subclass of `Optimizer` with the rule's name, signature and docstring."""

    def __init__(self: Optimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("betas", ()) is None:
            del kwargs["betas"]
        ours = [name for name in OPTIONS if name not in getattr(type(self), "defaults", ())]
        options = {name: kwargs.pop(name) for name in ours if name in kwargs}
        top = nfnets_classes.top_level(type(self), rule, _by_keyword(rule, args, kwargs))
        Optimizer.__init__(self, params, top, **options)

    betas = ("betas",) if {"beta1", "beta2"} <= declared(rule).keys() else ()
    left_out = (*declared(rule), *["sketch"] * (not rule.rowwise))
    storage = tuple(key for key in ENGINE_KEYS if key not in left_out)
    doc = f"{inspect.getdoc(rule)}\n\nSee `Optimizer` for `params`, `{'`, `'.join(OPTIONS)}`."
    signature = _signature(rule, "params", (*betas, *storage, *OPTIONS))
    RULE_CLASSES[rule] = _class(rule, Optimizer, __init__, signature, __doc__=doc, _rule=rule)
    nfnets_classes.add_members(RULE_CLASSES[rule], rule)
    return RULE_CLASSES[rule]


def wrapper_class(wrapper: type[Wrapper]) -> type[Wrapped]:
    """The subclass of `Wrapped` with the wrapper's name, signature and docstring."""

    def __init__(self: Wrapped, opt: Optimizer, *args: Any, **kwargs: Any) -> None:
        groups = plain_argument(kwargs.pop("groups", None))
        Wrapped.__init__(self, opt, _by_keyword(wrapper, args, kwargs), groups)

    groups = "\n    groups: Other values for some groups, by group name." * wrapper.per_group
    members = {"__doc__": f"{inspect.getdoc(wrapper)}{groups}", "_wrapper": wrapper}
    signature = _signature(wrapper, "opt", ("groups",) * wrapper.per_group)
    WRAPPER_CLASSES[wrapper] = _class(wrapper, Wrapped, __init__, signature, **members)
    return WRAPPER_CLASSES[wrapper]


def _class(source: type, base: type, init: Any, signature: Any, **members: Any) -> Any:
    init.__module__, init.__qualname__ = _MODULE, f"{source.__name__}.__init__"
    init.__signature__ = signature
    return type(source.__name__, (base,), {"__init__": init, "__module__": _MODULE, **members})


def _by_keyword(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The positional and keyword arguments of a call, all by name."""
    owner, fields = cls.__name__, list(declared(cls))
    if len(args) > len(fields):
        raise NfoptError(f"{owner} takes at most {len(fields)} hyperparameters: {fields}.")
    positional = dict(zip(fields, args, strict=False))
    if twice := positional.keys() & kwargs.keys():
        raise NfoptError(f"{owner} got {twice.pop()} twice: by position and by name.")
    return plain_settings({**positional, **kwargs})


def _signature(cls: type, first: str, keywords: tuple[str, ...]) -> inspect.Signature:
    defaults = {"self": MISSING, first: MISSING}
    defaults.update({name: hyper.default for name, hyper in declared(cls).items()})
    kind, empty = Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty
    named = [Parameter(k, kind, default=empty if x is MISSING else x) for k, x in defaults.items()]
    options = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in keywords]
    return inspect.Signature(named + options)
