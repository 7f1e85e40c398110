"""Reading a checkpoint's arrays with Orbax."""

import asyncio
import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from nfopt.arrays.checksums import checksums
from nfopt.arrays.trees import is_array
from nfopt.checkpoints import faults, files
from nfopt.checkpoints.faults import DamageError
from nfopt.checkpoints.manifest import Json, path_of
from nfopt.errors import some

BATCH_BYTES = 2**30  # read at once to verify a step, as all of it may not fit in a host


def read(path: epath.Path, entries: list[Json], shardings: Mapping[str, Any]) -> Json:
    """The arrays by name, with the right shapes and dtypes. Their checksums are not checked.

    Those with a sharding go straight to their devices, and the rest are NumPy arrays.
    """
    empty = (entry for entry in entries if 0 in entry["shape"])
    arrays = {entry["name"]: np.zeros(entry["shape"], jnp.dtype(entry["dtype"])) for entry in empty}

    def read_the_rest() -> None:
        names = [entry["name"] for entry in entries if entry["name"] not in arrays]
        placed = {n: ocp.ArrayRestoreArgs(sharding=shardings[n]) for n in names if shardings.get(n)}
        on_host = {n: ocp.RestoreArgs(restore_type=np.ndarray) for n in names if n not in placed}
        if errors := [*_read(path, placed, arrays), *_read(path, on_host, arrays)]:
            raise min(errors, key=faults.is_damage)

    # Orbax would report an index that it may not read as one that is missing.
    files.read(path / "_METADATA", 1)
    try:
        faults.retried(read_the_rest, path)
    except Exception as error:
        if not faults.is_damage(error):
            raise
        bad = some(path_of(entry) for entry in entries if entry["name"] not in arrays)
        raise DamageError(f"{bad} cannot be read ({faults.brief(error)})") from error
    if changed := [path_of(entry) for entry in entries if not _fits(entry, arrays[entry["name"]])]:
        raise DamageError(f"the checksum of {some(changed)} is wrong")
    return arrays


def check_sums(entries: list[Json], arrays: Json) -> None:
    sums = checksums(arrays)
    if bad := [path_of(entry) for entry in entries if entry["checksum"] != sums[entry["name"]]]:
        raise DamageError(f"the checksum of {some(bad)} is wrong")


def verify(path: epath.Path, manifest: Json) -> None:
    """Raises `DamageError` unless all the arrays are sound. It reads them on this host alone."""
    batches: dict[int, list[Json]] = {}
    total = 0
    for entry in manifest["arrays"]:
        batches.setdefault(total // BATCH_BYTES, []).append(entry)
        total += math.prod(entry["shape"]) * jnp.dtype(entry["dtype"]).itemsize
    for entries in batches.values():
        check_sums(entries, read(path, entries, {}))


class _ReadsWhatItCan:
    """When one read fails, Orbax abandons the others, and each then prints a traceback."""

    errors: dict[str, Exception]

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        read, before = super().deserialize, asyncio.all_tasks()  # type: ignore[misc]
        try:
            return await read(infos, args)
        except Exception as error:
            while running := asyncio.all_tasks() - before:
                await asyncio.gather(*running, return_exceptions=True)
            if faults.is_out_of_memory(error) or not faults.is_damage(error):
                raise
        arrays = []
        for info, arg in zip(infos, args, strict=True):  # One by one, to learn which.
            try:
                arrays += await read([info], [arg])
            except Exception as error:
                self.errors[info.name] = error
                arrays.append(np.zeros(0))
        while running := asyncio.all_tasks() - before:
            await asyncio.gather(*running, return_exceptions=True)
        return arrays


class _HostReader(_ReadsWhatItCan, ocp.type_handlers.NumpyHandler):
    pass


class _DeviceReader(_ReadsWhatItCan, ocp.type_handlers.ArrayHandler):
    pass


def _read(path: epath.Path, how: Json, into: Json) -> list[Exception]:
    """Reads arrays of one kind, so that a single reader is at work. Returns what went wrong."""
    if not how:
        return []
    on_host, on_device = _HostReader(), _DeviceReader()
    errors: dict[str, Exception] = {}
    on_host.errors = on_device.errors = errors
    readers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, on_host), (jax.Array, on_device)
    )
    request = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
    with contextlib.closing(ocp.PyTreeCheckpointHandler(type_handler_registry=readers)) as handler:
        arrays = handler.restore(path, args=request)
    for name, array in arrays.items():
        if not is_array(array):  # For a name that its index lacks, Orbax hands back the request's.
            errors[name] = DamageError("missing from Orbax's index")
        elif name not in errors:
            into[name] = array
    return list(errors.values())


def _fits(entry: Json, array: Any) -> bool:
    return (list(array.shape), array.dtype.name) == (entry["shape"], entry["dtype"])
