"""Turning a rule into an optimizer class, so that its hyperparameters are declared only once."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from inspect import Parameter
from typing import Any, TypeVar

from nfopt import nfnets
from nfopt.errors import NfoptError
from nfopt.hypers import declared
from nfopt.optimizer import Optimizer
from nfopt.rules.base import Rule

OPTIONS = ("groups", "lr_scales", "replicated")
SHELLS: dict[type[Rule], type[Optimizer]] = {}

C = TypeVar("C", bound=type[Optimizer])


def shell(rule: type[Rule]) -> Callable[[C], C]:
    """Gives an empty subclass of `Optimizer` the rule, with its signature and docstring."""
    names = list(declared(rule))

    def __init__(self: Optimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        Optimizer.__init__(self, params, by_keyword(rule.__name__, names, args, kwargs), **options)

    __init__.__signature__ = _signature(rule)  # type: ignore[attr-defined]

    def decorate(cls: C) -> C:
        cls.__init__ = __init__  # type: ignore[method-assign]
        cls.__doc__ = f"{inspect.getdoc(rule)}\n\nSee `Optimizer` for params and {OPTIONS}."
        cls._rule = rule
        nfnets.add_members(cls, rule)
        SHELLS[rule] = cls
        return cls

    return decorate


def by_keyword(
    owner: str, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The positional and keyword arguments of a call, all by name."""
    if len(args) > len(names):
        raise NfoptError(f"{owner} takes at most {len(names)} values after params: {names}.")
    positional = dict(zip(names, args, strict=False))
    if twice := positional.keys() & kwargs.keys():
        raise NfoptError(f"{owner} got {twice.pop()} twice: by position and by name.")
    return {**positional, **kwargs}


def _signature(rule: type[Rule]) -> inspect.Signature:
    defaults = {"self": MISSING, "params": MISSING}
    defaults.update({name: hyper.default for name, hyper in declared(rule).items()})
    positional = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty)
        if default is MISSING
        else Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for name, default in defaults.items()
    ]
    options = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in OPTIONS]
    return inspect.Signature(positional + options)
