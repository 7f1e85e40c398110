"""Declaring, checking and evaluating hyperparameters."""

import dataclasses
import functools
import inspect
import math
import re
import typing
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.errors import NfoptError, brief, located, suggest, suggest_key
from nfopt.jaxprs.trace import Trace
from nfopt.schedules import as_float, levels
from nfopt.schedules.samples import is_always_zero

# A hyperparameter as a rule sees it: a Python number, or a scalar in the dtype of the maths.
Scalar = Any
Hypers = Mapping[str, Any]

# number: may be scheduled, traced and overridden.   flag: on or off, by truth.
# whole: a fixed integer.   static: any fixed value.   free: a number or static, by its value.
Kind = Literal["number", "flag", "whole", "static", "free"]


@dataclass(frozen=True)
class Hyper:
    """The declaration of one hyperparameter."""

    default: Any = dataclasses.field(default_factory=lambda: MISSING)
    within: str = "(-inf, inf)"
    optional: bool = False
    kind: Kind = "number"
    choices: tuple[Any, ...] = ()
    is_text: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\[(] *(-inf|[-+.\de]+) *, *(inf|[-+.\de]+) *[\])]", self.within):
            raise NfoptError(f"within={self.within!r} is not an interval. Write it like '[0, 1)'.")

    @property
    def low(self) -> float:
        return float(self.within[1:-1].split(",")[0])

    @property
    def high(self) -> float:
        return float(self.within[1:-1].split(",")[1])

    def varies(self, value: Any) -> bool:
        """Whether `value` is a number or schedule, which a traced number can replace."""
        if self.kind == "free":
            return is_number(value) or is_schedule(value)
        return self.kind == "number" and value is not None

    def check(self, name: str, value: Any) -> None:
        """Raises unless `value` fits the declaration."""
        if value is None and (self.optional or self.kind == "flag"):
            return
        if self.kind == "flag":
            if not isinstance(value, bool | int | np.bool_ | np.integer):
                raise NfoptError(f"{name} is a flag: give true or false, not {brief(value)}.")
        elif self.kind == "static":
            if self.choices and value not in self.choices:
                raise NfoptError(
                    f"{name} cannot be {brief(value)}. {suggest(value, map(str, self.choices))}"
                )
        elif self.kind == "whole":
            if not (is_number(value) and isinstance(value, Real) and value % 1 == 0):
                raise NfoptError(
                    f"{name} must be a whole number in {self.within}, got {brief(value)}."
                )
            self.check_number(name, value)
        elif is_schedule(value):
            self._check_schedule(name, value)
            if name == "lr" and is_always_zero(value):
                raise NfoptError(
                    f"lr is {brief(value)}, which is 0 at every step. Check its arguments: optax's "
                    "stay at init_value if their steps are 0. To train nothing, use frozen: true."
                )
        elif self.kind == "number" or is_number(value):
            self.check_number(name, value)

    def check_argument(self, name: str, value: Any) -> None:
        """Checks a number given to `step`. Reading a device array would wait for the device."""
        self.check_number(name, value, read=not isinstance(value, jax.Array))

    def check_number(self, name: str, value: Any, read: bool = True) -> None:
        """Raises unless `value` is one number, and in range if it can and may be `read`."""
        if not is_number(value):
            fix = ""
            if isinstance(value, Mapping) and "schedule" in value:
                fix = " Only from_config reads that. Pass the schedule, such as nfopt.CosineDecay."
            elif isinstance(value, Mapping):
                fix = " In a config, a schedule names its kind: {schedule: CosineDecay, ...}."
            elif value is False and self.optional:
                fix = " To switch it off, give None, or null in a config."
            raise NfoptError(
                f"{name} must be one number in {self.within}, got {brief(value)}.{fix}"
            )
        if not read or isinstance(value, jax.core.Tracer):
            return
        x = as_float(value)
        above = x >= self.low if self.within[0] == "[" else x > self.low
        below = x <= self.high if self.within[-1] == "]" else x < self.high
        if not (math.isfinite(x) and above and below):
            raise NfoptError(f"{name} must be a finite number in {self.within}, got {value}.")

    def _check_schedule(self, name: str, schedule: Any) -> None:
        if (known := levels(schedule)) is not None:
            for level, value in known.items():
                self.check_number(f"the {level} of {name}", value)
            return
        try:
            result = jax.eval_shape(lambda itr: schedule(itr), jax.ShapeDtypeStruct((), jnp.int32))
        except TypeError as error:
            raise NfoptError(
                f"{name} is {brief(schedule)}, which JAX cannot trace as a function of itr. Use "
                f"jax.numpy, and jnp.where in place of `if`. ({str(error).splitlines()[0]})"
            ) from error
        if self.kind == "number" and getattr(result, "shape", None) != ():
            raise NfoptError(f"The schedule for {name} must return one number, got {result}.")


NON_NEGATIVE = Hyper(within="[0, inf)")


def hyper(default: Any = MISSING, within: str = "(-inf, inf)", *, static: bool = False) -> Any:
    """Declares a field of a `Rule`, with its range.

    A field needs this only for a range. Its type says the rest: `bool` is a flag, `int` a fixed
    whole number, `str` or `Literal` a fixed choice, and anything else a number, which users may
    schedule, trace and override. A type that includes `None` lets users switch it off.

    Args:
        default: Left out, the hyperparameter is required.
        within: An interval, such as `"[0, 1)"` or `"(0, inf)"`.
        static: The rule needs the Python value, so it cannot be scheduled or overridden.
    """
    Hyper(within=within)
    options = {"within": within, "static": static}
    return dataclasses.field(default=default, metadata={"nfopt": options})


class Adapter:
    """A rule that stands for somebody else's optimizer, and so has a table in place of fields."""

    hyperparameters: ClassVar[dict[str, Hyper]]
    config_name: ClassVar[str | None] = None  # by which a config can name it

    def __init__(self, **values: Any) -> None:
        self.values = values


@functools.cache
def declared(cls: Any) -> dict[str, Hyper]:
    """The hyperparameters of a rule, wrapper or schedule class, in positional order."""
    if issubclass(cls, Adapter):
        return cls.hyperparameters
    if "__dataclass_fields__" not in vars(cls):  # a schedule with an `__init__` of its own
        return {name: Hyper(x, optional=True, kind="free") for name, x in arguments_of(cls).items()}
    return {field.name: _declaration(cls, field) for field in dataclasses.fields(cls) if field.init}


def arguments_of(function: Any) -> dict[str, Any]:
    """The names that a function takes, with their defaults, or `MISSING`."""
    return {
        name: MISSING if argument.default is argument.empty else argument.default
        for name, argument in inspect.signature(function).parameters.items()
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }


def _declaration(cls: type, field: dataclasses.Field) -> Hyper:
    # A subclass that only changes a default keeps its parent's range.
    versions = (vars(base).get("__dataclass_fields__", {}).get(field.name) for base in cls.__mro__)
    options: Mapping[str, Any] = next(
        (f.metadata["nfopt"] for f in versions if f and "nfopt" in f.metadata), {}
    )
    try:
        choices = _choices(typing.get_type_hints(cls)[field.name])
    except (NameError, TypeError):  # The text of some annotation names a local variable.
        choices = _choices(field.type)
    # Annotations may be text, so they are read as text: "int | None" and Optional[int] alike.
    text = field.type.__name__ if isinstance(field.type, type) else str(field.type)
    words = set(re.findall(r"\w+", text.replace("Optional", "None"))) - {"typing"}
    kind: Kind = "number"
    if words - {"None"} == {"bool"} or isinstance(field.default, bool):
        kind = "flag"
    elif words - {"None"} == {"int"}:
        kind = "whole"
    elif options.get("static") or words & {"str", "Literal", "tuple", "list", "Sequence"}:
        kind = "static"
    optional = field.default is None or "None" in words
    within = options.get("within", Hyper.within)
    return Hyper(field.default, within, optional, kind, choices, words - {"None"} == {"str"})


def _choices(annotation: Any) -> tuple[Any, ...]:
    """Those of a `Literal`, alone or beside `None`."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return arguments
    others = [argument for argument in arguments if argument is not type(None)]
    return _choices(others[0]) if len(others) == 1 < len(arguments) else ()


def is_number(value: Any) -> bool:
    """Whether `value` is one real number, plain or traced. Booleans are not."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.shape == () and any(
            jnp.issubdtype(value.dtype, kind) for kind in (jnp.integer, jnp.floating)
        )
    return isinstance(value, Real) and not isinstance(value, bool)


def is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def is_same(one: Any, other: Any) -> bool:
    """Whether two numbers or schedules are known to be equal."""
    try:
        return one is other or bool(one == other)
    except (jax.errors.ConcretizationTypeError, ValueError):  # They are, or hold, traced numbers.
        return False


def split_betas(given: Hypers, known: Collection[str]) -> dict[str, Any]:
    """Rewrites `betas=(b1, b2)` as `beta1` and `beta2`, where those are the known names."""
    given = dict(given)
    if "betas" in given and "betas" not in known and "beta1" in known and "beta2" in known:
        betas = given.pop("betas")
        if "beta1" in given or "beta2" in given:
            raise NfoptError("Give either betas, or beta1 and beta2; not both.")
        if isinstance(betas, str | Mapping) or not hasattr(betas, "__len__") or len(betas) != 2:
            raise NfoptError(
                f"betas must be a pair such as [0.9, 0.999], got {brief(betas)}.", keys=("betas",)
            )
        given["beta1"], given["beta2"] = betas
    return given


def check_all(cls: type, given: Hypers, other_keys: Collection[str] = ()) -> dict[str, Any]:
    """`given`, checked against the declarations of `cls`, with `betas` split."""
    known = declared(cls)
    given = split_betas(given, known)
    for name, value in given.items():
        with located("", name):
            if name not in known:
                hint = (
                    suggest_key(name, [*known, *other_keys]) if other_keys else suggest(name, known)
                )
                raise NfoptError(
                    f"Unknown key {brief(name)} (set to {brief(value)}) for {cls.__name__}. {hint}"
                )
            known[name].check(name, value)
            if known[name].kind == "whole" and abs(value or 0) >= 2**31:  # Counts are int32.
                raise NfoptError(f"{name} must be below 2^31, got {value}.")
    return given


def required(cls: Any) -> list[str]:
    return [name for name, hyper in declared(cls).items() if hyper.default is MISSING]


def with_defaults(cls: type, given: Hypers) -> dict[str, Any]:
    """Every hyperparameter of `cls`: as given, or else its default."""
    values = {name: given.get(name, hyper.default) for name, hyper in declared(cls).items()}
    for name, value in values.items():
        if value is MISSING:
            raise NfoptError(f"{cls.__name__} needs a value for {name}, which has no default.")
    return values


def evaluate(cls: Any, given: Hypers, itr: Any) -> dict[str, Any]:
    """The hyperparameters at step `itr`."""
    values = dict(given)
    for name, hyper in declared(cls).items():
        value = values[name]
        if hyper.kind == "whole" and value is not None:
            values[name] = int(value)
        elif hyper.varies(value) and is_schedule(value):
            values[name] = value(itr)
        elif hyper.varies(value) and isinstance(value, int) and abs(value) >= 2**31:
            values[name] = float(value)  # JAX would try to make it an int32.
    return values


def scale_rate(values: Hypers, factor: Any) -> dict[str, Any]:
    if factor is None:
        return dict(values)
    return {**values, "lr": cast(values["lr"], float) * cast(factor, float)}


def scale_each(values: Hypers, factors: Mapping[str, float]) -> dict[str, Any]:
    """The values times their factors, but for those that are off."""
    scaled = {name: values[name] * x for name, x in factors.items() if values[name] is not None}
    return {**values, **scaled}


def changing(cls: Any, given: Hypers) -> list[str]:
    """The names of the hyperparameters that follow a schedule, other than a constant one."""
    numbers = {name: x for name, x in given.items() if declared(cls)[name].varies(x)}
    return [
        name for name, x in numbers.items() if is_schedule(x) and Trace(x, 0).used_arguments()[0]
    ]


def cast(value: Any, dtype: Any) -> Any:
    """An array-valued number in the dtype of the maths. Python values stay exact."""
    is_array_number = is_number(value) and hasattr(value, "dtype")
    return jnp.asarray(value, dtype) if is_array_number else value
