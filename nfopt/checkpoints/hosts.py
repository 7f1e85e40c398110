"""Tasks that all hosts run together, so that a failure on one is raised on all.

Each call is a collective, so all hosts make the same calls in the same order, on the main thread.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from nfopt.checkpoints.faults import DamageError, brief
from nfopt.errors import NfoptError, some

T = TypeVar("T")


def each(task: Callable[..., T], *args: Any) -> T:
    """Runs a task on every host, and returns this one's result.

    What may fail on one host must not come before a collective in the same task.
    """
    if jax.process_count() == 1:
        return task(*args)
    result: Any = None
    failure, report = None, None
    try:
        result = task(*args)
    except Exception as error:
        text = str(error) if isinstance(error, NfoptError) else brief(error)
        failure, report = error, (isinstance(error, DamageError), jax.process_index(), text)
    if not (reports := [x for x in _from_all(report) if x]):
        return result
    # Any other failure outranks damage, so that no host goes on to an older step alone.
    is_damage, host, text = min(reports)
    if is_damage:
        raise failure or DamageError(f"{text}, on host {host}")
    first_with = {text: host for damage, host, text in reversed(reports) if not damage}
    if failure is not None and report is not None and [*first_with] == [report[2]]:
        raise failure
    causes = (f"On host {host}: {text}" for text, host in first_with.items())
    raise NfoptError(" ".join(causes)) from failure


def first(task: Callable[..., T], *args: Any) -> T:
    """Runs a task on the first host, and gives all its result, which must be JSON."""
    return _from_all(each(lambda: task(*args) if jax.process_index() == 0 else None))[0]


def differing(parts: Mapping[str, Any]) -> list[str]:
    """The keys under which the hosts do not all have the same JSON."""
    if jax.process_count() == 1 or len(set(_from_all(crc(parts)))) == 1:
        return []
    sums = _from_all({name: crc(part) for name, part in parts.items()})
    return [x for x in sorted(set().union(*sums)) if len({own.get(x) for own in sums}) > 1]


def agree(parts: Mapping[str, Any], fix: str) -> None:
    if names := differing(parts):
        raise NfoptError(f"The hosts differ at {some(names)}. {fix}")


def crc(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def all_gather(array: Any) -> np.ndarray:
    """Every host's array, along a new first axis."""
    from jax.experimental import multihost_utils  # Here, to keep nfopt's import light.

    return multihost_utils.process_allgather(np.asarray(array))


def _from_all(value: Any) -> list[Any]:
    """Every host's JSON."""
    if jax.process_count() == 1:
        return [value]
    text = b"" if value is None else json.dumps(value).encode()
    if not (longest := int(all_gather(np.int32(len(text))).max())):
        return [None] * jax.process_count()
    padded = np.frombuffer(text.ljust(2 ** longest.bit_length()), np.uint8)  # for few compilations
    return [json.loads(row.tobytes().strip() or "null") for row in all_gather(padded)]
