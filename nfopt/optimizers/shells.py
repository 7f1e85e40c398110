"""Turning a rule or wrapper into an optimizer class, so that its fields are declared once."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from inspect import Parameter
from typing import Any, TypeVar

from nfopt.errors import NfoptError
from nfopt.hypers import declared
from nfopt.optimizers import nfnets
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.wrapped import Wrapped
from nfopt.plan.parts import OPTIONS, STORAGE_KEYS
from nfopt.rules.base import Rule
from nfopt.wrappers.base import Wrapper

SHELLS: dict[type[Rule], type[Optimizer]] = {}
WRAPPER_SHELLS: dict[type[Wrapper], type[Wrapped]] = {}

C = TypeVar("C", bound=type[Optimizer])
W = TypeVar("W", bound=type[Wrapped])


def shell(rule: type[Rule]) -> Callable[[C], C]:
    """Gives an empty subclass of `Optimizer` the rule, with its signature and docstring."""
    names = list(declared(rule))

    def __init__(self: Optimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("betas", ()) is None:
            del kwargs["betas"]
        options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        given = _by_keyword(rule.__name__, names, args, kwargs)
        Optimizer.__init__(self, params, nfnets.top_level(type(self), rule, given), **options)

    betas = ("betas",) if {"beta1", "beta2"} <= set(names) else ()
    storage = tuple(key for key in STORAGE_KEYS if key != "sketch" or rule.rowwise)
    keywords = (*betas, *storage, *OPTIONS)
    __init__.__signature__ = _signature(rule, "params", keywords)  # type: ignore[attr-defined]

    def decorate(cls: C) -> C:
        _install(cls, __init__)
        cls.__doc__ = (
            f"{inspect.getdoc(rule)}\n\nSee `Optimizer` for `params`, `{'`, `'.join(OPTIONS)}`."
        )
        cls._rule = rule
        nfnets.add_members(cls, rule)
        SHELLS[rule] = cls
        return cls

    return decorate


def wrapper_shell(wrapper: type[Wrapper]) -> Callable[[W], W]:
    """Gives an empty subclass of `Wrapped` the wrapper, with its signature and docstring."""
    names = list(declared(wrapper))

    def __init__(self: Wrapped, opt: Optimizer, *args: Any, **kwargs: Any) -> None:
        groups = kwargs.pop("groups", None)
        Wrapped.__init__(self, opt, _by_keyword(wrapper.__name__, names, args, kwargs), groups)

    options = ("groups",) if wrapper.per_group else ()
    __init__.__signature__ = _signature(wrapper, "opt", options)  # type: ignore[attr-defined]

    def decorate(cls: W) -> W:
        _install(cls, __init__)
        cls.__doc__ = inspect.getdoc(wrapper)
        if wrapper.per_group:
            cls.__doc__ = f"{cls.__doc__}\n    groups: Other values for some groups, by group name."
        cls._wrapper = wrapper
        WRAPPER_SHELLS[wrapper] = cls
        return cls

    return decorate


def _install(cls: Any, init: Callable[..., None]) -> None:
    init.__module__, init.__qualname__ = cls.__module__, f"{cls.__name__}.__init__"
    cls.__init__ = init


def _by_keyword(
    owner: str, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The positional and keyword arguments of a call, all by name."""
    if len(args) > len(names):
        raise NfoptError(f"{owner} takes at most {len(names)} hyperparameters: {names}.")
    positional = dict(zip(names, args, strict=False))
    if twice := positional.keys() & kwargs.keys():
        raise NfoptError(f"{owner} got {twice.pop()} twice: by position and by name.")
    return {**positional, **kwargs}


def _signature(cls: type, first: str, keywords: tuple[str, ...]) -> inspect.Signature:
    defaults = {"self": MISSING, first: MISSING}
    defaults.update({name: hyper.default for name, hyper in declared(cls).items()})
    positional = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty)
        if default is MISSING
        else Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for name, default in defaults.items()
    ]
    options = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in keywords]
    return inspect.Signature(positional + options)
