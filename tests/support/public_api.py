"""The public API, as the lines of `data/api.txt`."""

import inspect
from dataclasses import MISSING

import jax

import nfopt
from nfopt.cli.main import _parser
from nfopt.hypers import declared
from nfopt.plan.build import GROUP_KEYS, TOP_KEYS
from nfopt.plan.group import ENGINE_KEYS
from nfopt.rules.registry import RULES
from nfopt.storage.precision import DTYPES, ROUNDINGS
from nfopt.storage.sketch import Sketch
from nfopt.wrappers.base import WRAPPERS
from tests.data import record_release as recorded


def call(name, function):
    def plain(argument):
        default = argument.empty if argument.default is MISSING else argument.default
        return argument.replace(annotation=argument.empty, default=default)

    arguments = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([plain(argument) for argument in arguments])}"


def members(name, cls):
    """Those that it does not have from `Optimizer`, which lists them itself."""
    inherited = dir(nfopt.Optimizer) if nfopt.Optimizer in cls.__mro__[1:] else ()
    own = {key for base in cls.__mro__ if base.__module__.startswith("nfopt") for key in vars(base)}
    for key in sorted(own - set(inherited)):
        if not key.startswith("_") or key in ("__call__", "__enter__"):
            member = getattr(cls, key)
            yield call(f"{name}.{key}", member) if callable(member) else f"{name}.{key}"


def values():
    for cls in (*(RULES[name] for name in sorted(RULES)), *WRAPPERS.values(), Sketch):
        for name, hyper in declared(cls).items():
            allowed = hyper.choices or (hyper.within if hyper.kind in ("number", "whole") else "")
            yield (
                f"values of {cls.__name__}.{name}: {hyper.kind} {allowed}".strip()
                + ", None" * hyper.optional
            )
    yield from (
        f"values of state_dtype: {DTYPES.choices}",
        f"values of rounding: {ROUNDINGS.choices}",
    )


def state_names():
    opt = nfopt.from_config(recorded.PARAMS, recorded.CONFIG)
    states = jax.eval_shape(opt.init, recorded.PARAMS)
    yield from (f"state of {path}: {', '.join(entry)}" for path, entry in states.items())
    yield from (f"metric: {name}" for name in jax.eval_shape(opt.metrics, states))


def render():
    lines = []
    for name in sorted(nfopt.__all__):
        value = getattr(nfopt, name)
        # Users get these two, and do not make them.
        lines.append(name if name in ("NfoptError", "TrainStep") else call(name, value))
        lines += members(name, value) if inspect.isclass(value) else []
    lines += [f"nfnets.{name}" for name in sorted(nfopt.nfnets.__all__)]
    keys = {"top": (*TOP_KEYS, *WRAPPERS), "group": GROUP_KEYS, "both": ENGINE_KEYS}
    for level, names in {**keys, "sketch": declared(Sketch)}.items():
        lines += [f"config, {level}: {name}" for name in names]
    for name, parser in _parser()._subparsers._group_actions[0].choices.items():
        lines += [f"nfopt {name} {flag}" for flag in sorted(parser._option_string_actions)]
    lines += ["nfopt --version"] * ("--version" in _parser()._option_string_actions)
    return "\n".join([*lines, *values(), *state_names()]) + "\n"
