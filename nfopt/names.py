"""Looking names up. A user's rule, schedule, field or metric shadows a built-in one of its name."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from nfopt.errors import NfoptError


def is_built_in(cls: type) -> bool:
    """Whether it is one of nfopt's own classes, and no adapter for somebody else's."""
    return cls.__module__.startswith("nfopt.") and dataclasses.is_dataclass(cls)


def find(name: object, known: Iterable[Any]) -> Any:
    """The one of `known` that is `name`, or else is `name` in another letter case; or `None`."""
    alike = [own for own in known if isinstance(own, str) and own.lower() == str(name).lower()]
    return str(name) if str(name) in alike else next(iter(alike), None)


def enter(cls: type, registry: dict[str, Any], reserved: Iterable[str] = ()) -> None:
    """Puts a rule or schedule into its registry, unless another of the user's has its name."""
    taken = registry.get(find(cls.__name__, registry))
    # The same definition may run again, as in a notebook.
    redefined = taken and (taken.__module__, taken.__name__) == (cls.__module__, cls.__name__)
    if taken and is_built_in(taken):
        del registry[taken.__name__]
    elif (taken and not redefined) or find(cls.__name__, reserved):
        raise NfoptError(f"The name {cls.__name__!r} is taken. Rename the class.")
    registry[cls.__name__] = cls
