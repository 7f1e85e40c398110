"""A folder of checkpoints. All that touches Orbax or the disk is here."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils

from nfopt.arrays.trees import is_array
from nfopt.checkpoints import manifest as manifests
from nfopt.checkpoints.manifest import DamageError, Json
from nfopt.errors import NfoptError, some

SET_ASIDE = "damaged"


class Folder:
    """One subfolder for each step, with the items `manifest` and `arrays`."""

    def __init__(self, directory: str | os.PathLike[str], keep: int | None) -> None:
        name = os.fspath(directory)
        self.path = epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))
        self._keep = keep
        self._writer: Any = None

    def steps(self) -> list[int]:
        """The finished checkpoints. Orbax gives a folder its name only when it is complete."""
        try:
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        except OSError as error:
            raise NfoptError(f"The checkpoints in {self.path} cannot be listed: {error}") from error
        steps = sorted(int(name) for name in names if name.isascii() and name.isdigit())
        return [step for step in steps if ocp.utils.is_checkpoint_finalized(self.path / str(step))]

    def write(self, step: int, manifest: Json, arrays: Mapping[str, Any]) -> None:
        """Returns once the arrays have left the devices. `wait` sees the rest through."""
        with self._saving():
            if self._writer is None:
                # Made only now, as it clears away unfinished saves: a reader must not do that.
                options = ocp.CheckpointManagerOptions(
                    max_to_keep=self._keep,
                    cleanup_tmp_directories=True,
                    lightweight_initialize=True,  # or a damaged old step could stop every save
                )
                self._writer = ocp.CheckpointManager(self.path, options=options)
            items = {"manifest": ocp.args.JsonSave(manifest), "arrays": ocp.args.PyTreeSave(arrays)}
            self._writer.save(step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        if self._writer is not None:
            with self._saving():
                self._writer.wait_until_finished()

    def close(self) -> None:
        self.wait()
        if self._writer is not None:
            self._writer, writer = None, self._writer
            writer.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds for a bad disk.
            self._writer, writer = None, self._writer
            with contextlib.suppress(Exception):
                writer.close()
            raise NfoptError(
                f"Saving a checkpoint in {self.path} failed: {_brief(error)}. Earlier checkpoints "
                "are whole. Check that the disk is writable and has room, and save again."
            ) from error

    def set_aside(self, step: int) -> None:
        """Moves a damaged checkpoint to where it neither blocks its step nor counts as kept."""
        self.close()
        with self._saving():
            if jax.process_index() == 0:
                aside = self.path / SET_ASIDE
                aside.mkdir(exist_ok=True)
                taken = sum(entry.name.startswith(f"{step}-") for entry in aside.iterdir())
                (self.path / str(step)).rename(aside / f"{step}-{taken}")
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("nfopt: set aside")

    def read_manifest(self, step: int) -> Json:
        try:
            content = ocp.JsonCheckpointHandler().restore(self.path / str(step) / "manifest")
        except (OSError, ValueError) as error:
            raise DamageError(f"its manifest cannot be read ({_brief(error)})") from error
        return manifests.verified(content, step)

    def read_arrays(self, step: int, entries: list[Json], shardings: Mapping[str, Any]) -> Json:
        """The arrays by name, checked.

        `shardings` has those that go to devices, where `None` is the default device. The rest
        are NumPy arrays.
        """
        stored = [entry for entry in entries if 0 not in entry["shape"]]
        arrays, error = self._try_reading(step, stored, shardings)
        if error:  # One by one, to learn which.
            for entry in stored:
                arrays |= self._try_reading(step, [entry], shardings)[0]
        if bad := _failing(stored, [entry["name"] in arrays for entry in stored]):
            raise DamageError(f"{bad} cannot be read ({error or 'on another host'})")
        for name in arrays.keys() & shardings.keys():
            if shardings[name] is None:  # Now, so that the checksum needs no copy of its own.
                arrays[name] = jax.device_put(arrays[name])
        sums = manifests.checksums(arrays)
        if bad := _failing(stored, [_matches(e, arrays[e["name"]], sums) for e in stored]):
            raise DamageError(f"the checksum of {bad} is wrong")
        empty = (entry for entry in entries if 0 in entry["shape"])
        return {**arrays, **{e["name"]: np.zeros(e["shape"], jnp.dtype(e["dtype"])) for e in empty}}

    def _try_reading(
        self, step: int, entries: list[Json], shardings: Mapping[str, Any]
    ) -> tuple[Json, str | None]:
        """The arrays; or none, and why."""
        names, path = [entry["name"] for entry in entries], self.path / str(step) / "arrays"
        placed = {n: ocp.ArrayRestoreArgs(sharding=shardings[n]) for n in names if shardings.get(n)}
        on_host = {n: ocp.RestoreArgs(restore_type=np.ndarray) for n in names if n not in placed}
        try:
            return _read(path, placed) | _read(path, on_host), None
        except Exception as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise
            return {}, _brief(error)


class _FinishesReads:
    """When one read fails, Orbax abandons the others, and each then prints a traceback."""

    async def deserialize(self, *args: Any, **kwargs: Any) -> Any:
        before = asyncio.all_tasks()
        try:
            return await super().deserialize(*args, **kwargs)  # type: ignore[misc]
        finally:
            while running := asyncio.all_tasks() - before:
                await asyncio.gather(*running, return_exceptions=True)


class _HostReader(_FinishesReads, ocp.type_handlers.NumpyHandler):
    pass


class _DeviceReader(_FinishesReads, ocp.type_handlers.ArrayHandler):
    pass


def _read(path: epath.Path, how: Json) -> Json:
    """Arrays of one kind, so that a single reader is at work."""
    if not how:
        return {}
    readers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _HostReader()), (jax.Array, _DeviceReader())
    )
    request = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
    with contextlib.closing(ocp.PyTreeCheckpointHandler(type_handler_registry=readers)) as handler:
        arrays = handler.restore(path, args=request)
    # For a name that its index lacks, Orbax hands back what the request held.
    if not all(map(is_array, arrays.values())):
        raise DamageError("missing from Orbax's index")
    return arrays


def _failing(entries: list[Json], passed: list[bool]) -> str:
    """The paths that failed on any host, so that all hosts go on alike."""
    if passed and jax.process_count() > 1:
        passed = multihost_utils.process_allgather(np.array(passed)).all(axis=0).tolist()
    bad = [manifests.path_of(entry) for entry, ok in zip(entries, passed, strict=True) if not ok]
    return some(bad) if bad else ""


def _matches(entry: Json, array: Any, checksums: Mapping[str, int]) -> bool:
    found = (list(array.shape), array.dtype.name, checksums[entry["name"]])
    return found == (entry["shape"], entry["dtype"], entry["checksum"])


def _brief(error: BaseException) -> str:
    """The innermost cause, without TensorStore's pages of context."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).split(" [")[0].strip().rstrip(".")[:400] or type(error).__name__
