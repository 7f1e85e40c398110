"""A folder of checkpoints. All that touches Orbax or the disk is here."""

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
                    max_to_keep=self._keep, cleanup_tmp_directories=True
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
        """The arrays by name, checked. Those without a sharding are NumPy arrays."""
        stored = [entry for entry in entries if 0 not in entry["shape"]]
        try:
            arrays = self._read(step, stored, shardings)
        except MemoryError:
            raise
        except Exception as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            bad = [manifests.path_of(e) for e in stored if not self._can_read(step, e, shardings)]
            raise DamageError(f"{some(bad)} cannot be read ({_brief(error)})") from error
        sums = manifests.checksums(arrays)
        sound = np.array([_matches(e, arrays[e["name"]], sums[e["name"]]) for e in stored], bool)
        if jax.process_count() > 1:
            sound = multihost_utils.process_allgather(sound).all(axis=0)
        if bad := [manifests.path_of(e) for e, ok in zip(stored, sound, strict=True) if not ok]:
            raise DamageError(f"the checksum of {some(bad)} is wrong")
        empty = (entry for entry in entries if 0 in entry["shape"])
        return {**arrays, **{e["name"]: np.zeros(e["shape"], jnp.dtype(e["dtype"])) for e in empty}}

    def _read(self, step: int, entries: list[Json], shardings: Mapping[str, Any]) -> Json:
        how = {
            name: ocp.ArrayRestoreArgs(sharding=shardings[name])
            if shardings.get(name)
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for name in (entry["name"] for entry in entries)
        }
        request = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            return handler.restore(self.path / str(step) / "arrays", args=request)

    def _can_read(self, step: int, entry: Json, shardings: Mapping[str, Any]) -> bool:
        try:
            self._read(step, [entry], shardings)
        except Exception:
            return False
        return True


def _matches(entry: Json, array: Any, checksum: int) -> bool:
    found = (list(array.shape), array.dtype.name, checksum)
    return found == (entry["shape"], entry["dtype"], entry["checksum"])


def _brief(error: BaseException) -> str:
    """The innermost cause, without TensorStore's pages of context."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).split(" [")[0].strip().rstrip(".")[:400] or type(error).__name__
