"""Telling damage, which lasts, from a read that may work the next time."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from nfopt.errors import NfoptError

T = TypeVar("T")

PAUSES = (0.5, 2.0, 8.0)  # seconds before each further try

_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_UNPARSED = (ValueError, LookupError, TypeError, AttributeError, AssertionError)
# TensorStore raises ValueError for everything, and starts the message with a status.
_STATUS = re.compile(r"[A-Z_]{7,}(?=:)")
_BAD_CONTENT = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
_BAD_ACCESS = re.compile(r"os_error_code='(?!(2|20|21)')|http_response_code='(?!404|416)")


class DamageError(NfoptError):
    """A checkpoint is not as it was written."""


class NewerFormatError(NfoptError):
    """A checkpoint is from a later release."""


def is_damage(error: BaseException) -> bool:
    """Whether a read failed for wrong or missing content."""
    if isinstance(error, OSError):
        return isinstance(error, _MISSING)
    if error.__cause__ is not None:
        return is_damage(error.__cause__)
    if not isinstance(error, _UNPARSED) or _BAD_ACCESS.search(str(error)):
        return False
    status = _STATUS.match(str(error))
    return not status or status[0] in _BAD_CONTENT


def is_out_of_memory(error: BaseException) -> bool:
    error = _innermost(error)
    on_device = isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
    return on_device or isinstance(error, MemoryError)


def retried(read: Callable[[], T], place: object) -> T:
    """What `read` returns. Damage is raised as it is, once a second look has confirmed it."""
    pauses, seen_damage = list(PAUSES), False
    while True:
        try:
            return read()
        except Exception as error:  # Orbax, TensorStore and gcsfs raise many kinds.
            if is_out_of_memory(error) or (seen_damage and is_damage(error)):
                raise
            if is_damage(error):
                seen_damage = True  # Orbax's `exists` says no to any failure, so it may be none.
            elif pauses:
                time.sleep(pauses.pop(0))
            else:
                raise NfoptError(
                    f"Reading {place} failed {len(PAUSES) + 1} times: {brief(error)}. That is no "
                    "sign of damage. Check that it can be reached and read, and try again."
                ) from error


def brief(error: BaseException) -> str:
    """The innermost cause, without TensorStore's pages of context."""
    error = _innermost(error)
    return re.split(r" \[(?!OS error)", str(error))[0].strip().rstrip(".")[:400] or repr(error)


def _innermost(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
