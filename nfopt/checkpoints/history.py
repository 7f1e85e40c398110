"""Adding a step to a run, and going back to an earlier one. The first host keeps the folder."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from nfopt.checkpoints import hosts, manifest as manifests, reader
from nfopt.checkpoints.background import Task
from nfopt.checkpoints.faults import DamageError, brief
from nfopt.checkpoints.folder import Folder
from nfopt.checkpoints.manifest import Json
from nfopt.checkpoints.pruning import Pruner
from nfopt.checkpoints.writer import Write
from nfopt.errors import NfoptError, shortened

_CHECK_DISK = "Check that the disk is writable and has room"


class History:
    """The changes to one run's folder.

    Attributes:
        suspects: The steps in which `restore` has found damage, for the next save to set aside.
    """

    def __init__(self, folder: Folder, pruner: Pruner | None) -> None:
        self._folder, self._pruner = folder, pruner
        self.suspects: set[int] = set()

    def add(self, manifest: Json, arrays: Mapping[str, Any]) -> Task | None:
        """Returns once the arrays have left the devices. `None` if the state is saved already."""
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise NfoptError("To save from several hosts, call jax.distributed.initialize() first.")
        step, folder = manifest["step"], self._folder
        with contextlib.ExitStack() as lock:
            token, was_begun, reports = hosts.first(self._begin, lock, manifest)
            self.suspects.clear()
            for report in reports:
                warnings.warn(shortened(f"{report} Setting it aside."), stacklevel=4)
            if token is None:
                return None

            def check_content() -> None:
                if was_begun:  # by a writer that may only seem dead, and still be writing there
                    reader.verify(folder.arrays_of(step), manifest)

            path = folder.path / str(step)
            write = Write(path, manifest, arrays, lambda: self._check(step, token), check_content)
            held = lock.pop_all()
        return Task(lambda: self._finish(held, write, manifest, token))

    def roll_back(self, step: int) -> None:
        """Sets the later steps aside, once this one is known to be sound."""
        fix = f"No checkpoint is lost. {_CHECK_DISK}, and call rollback({step}) again."
        with _explained(f"Rolling back {self._folder.path}", fix), self._folder.locked(step):
            try:
                self._verified(step)
            except DamageError as error:
                raise NfoptError(
                    f"{self._folder.place(step)} is damaged: {error}. Nothing was moved. Roll back "
                    "to another step."
                ) from error
            self._folder.roll_back(step)

    def _begin(self, lock: contextlib.ExitStack, manifest: Json) -> tuple[Any, bool, list[str]]:
        """Takes the lock, sets damaged steps aside, and raises if a sound one is in the way.

        Returns the claim's token unless the state is saved already, whether another writer had
        begun the step, and a report on each newly found damage.
        """
        step, folder = manifest["step"], self._folder
        with self._saving(step):
            was_begun, damaged, is_saved = lock.enter_context(folder.locked(step)), {}, False
            suspects = {other for other in self.suspects if folder.step_in(other) == other}
            for other in sorted(suspects.union(folder.steps(step)), reverse=True):
                try:
                    found = self._verified(other)
                except DamageError as error:
                    damaged[other] = f"{folder.place(other)} is damaged: {error}."
                    continue
                if other >= step and not (is_saved := manifests.is_same_state(found, manifest)):
                    raise NfoptError(
                        f"Cannot save step {step}: {folder.path} already has another state of "
                        f"step {other}. Resume from it with restore, call rollback with the step "
                        "that this run went on from, or save to a new folder."
                    )
            for other in damaged:
                folder.set_aside(other)
            reports = [report for other, report in damaged.items() if other not in suspects]
            return None if is_saved else folder.claim(manifest), was_begun, reports

    def _finish(self, lock: contextlib.ExitStack, write: Write, manifest: Json, token: str) -> None:
        step, folder = manifest["step"], self._folder
        if jax.process_index() != 0:
            with self._saving(step):
                return write.wait()
        with lock, self._saving(step):
            try:
                write.wait()
            except Exception:
                with contextlib.suppress(Exception):
                    folder.disown(step)
                self._check(step, token)
                with contextlib.suppress(Exception):  # The first failure says more.
                    folder.abandon(step)
                raise
            self._check(step, token)
            folder.publish(step)
            task = f"Step {step} is saved in {folder.path}, but removing older ones"
            with _explained(task, "The next save tries again."):
                if self._pruner:
                    self._pruner.prune(manifest)

    def _check(self, step: int, token: str) -> None:
        if not self._folder.is_claimed(step, token):
            raise NfoptError(
                f"Cannot save step {step}: this save stalled, and another writer has taken "
                f"{self._folder.path} over. Give each run a folder of its own."
            )

    def _verified(self, step: int) -> Json:
        """The manifest of a checkpoint whose arrays are sound."""
        content = self._folder.read_manifest(step)
        reader.verify(self._folder.arrays_of(step), content)
        return content

    def _saving(self, step: int) -> contextlib.AbstractContextManager[None]:
        fix = f"Earlier checkpoints are whole. {_CHECK_DISK}, and save again."
        return _explained(f"Saving step {step} in {self._folder.path}", fix)


@contextlib.contextmanager
def _explained(task: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds for a bad disk.
        if isinstance(error, NfoptError) and not isinstance(error, DamageError):
            raise
        raise NfoptError(f"{task} failed: {brief(error)}. {fix}") from error
