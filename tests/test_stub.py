"""Editors cannot see signatures that are made at import, so a stub spells them out.

After adding or changing a rule, write it again with `uv run tests/test_stub.py`.
"""

from dataclasses import MISSING
from pathlib import Path

from nfopt.hypers import declared
from nfopt.optimizers import classes
from nfopt.optimizers.shells import SHELLS, WRAPPER_SHELLS

STUB = Path(classes.__file__).with_suffix(".pyi")
HEADER = """\
# Generated from the rules by `uv run tests/test_stub.py`. Do not edit.
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from jax.typing import ArrayLike

from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.wrapped import Wrapped

_Number: TypeAlias = ArrayLike | Callable[[Any], ArrayLike]

class _Builtin(Optimizer):
    defaults: ClassVar[dict[str, Any]]
    def create_buffers(self: Any, name: str, param: Any) -> dict[str, Any]: ...
    def update_param(
        self: Any, param: Any, grad: Any, state: dict[str, Any], opt_params: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]: ...
"""
TYPES = {"number": "_Number", "flag": "bool", "whole": "int", "static": "Any"}


def hyperparameters(cls):
    for name, hyper in declared(cls).items():
        default = "" if hyper.default is MISSING else f" = {hyper.default!r}".replace("'", '"')
        yield f"{name}: {TYPES[hyper.kind]}{' | None' * hyper.optional}{default}"


def wrapper_arguments(wrapper):
    yield from ("self", "opt: Optimizer", *hyperparameters(wrapper))
    if wrapper.per_group:
        yield from ("*", "groups: Mapping[str, Mapping[str, Any]] | None = None")


def rule_arguments(rule):
    yield from ("self", "params: Any", *hyperparameters(rule), "*")
    if "beta1" in declared(rule):
        yield "betas: tuple[_Number | None, _Number | None] | None = None"
    if rule.rowwise:
        yield "sketch: float | Mapping[str, Any] | None = None"
    yield from ("state_dtype: Any = None", "rounding: str | None = None")
    yield "groups: Sequence[Mapping[str, Any]] | None = None"
    yield "lr_scales: Mapping[str, float] | None = None"
    yield "replicated: bool | None = None"


def render():
    lines = [HEADER]
    classes = [(cls, "_Builtin", rule_arguments(rule)) for rule, cls in SHELLS.items()]
    classes += [(cls, "Wrapped", wrapper_arguments(w)) for w, cls in WRAPPER_SHELLS.items()]
    for cls, base, arguments in classes:
        summary = cls.__doc__.splitlines()[0]
        lines += [f"class {cls.__name__}({base}):", f'    """{summary}"""', "    def __init__("]
        lines += [f"        {argument}," for argument in arguments]
        lines += ["    ) -> None: ...", ""]
    return "\n".join(lines)


def test_the_stub_is_current():
    assert STUB.read_text() == render(), "Run `uv run tests/test_stub.py`."


if __name__ == "__main__":
    STUB.write_text(render())
