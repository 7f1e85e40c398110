"""Saving a run, and resuming it."""

import os
import threading
import warnings
from collections.abc import Mapping
from typing import Any, Self, overload

import jax

from nfopt.checkpoints import hosts, manifest, members, saving
from nfopt.checkpoints.folder import Folder
from nfopt.checkpoints.manifest import Json
from nfopt.checkpoints.pruning import Pruner
from nfopt.checkpoints.restoring import Request, newest_sound
from nfopt.errors import NfoptError, shortened
from nfopt.hypers import Hyper
from nfopt.optimizers.base import Optimizer
from nfopt.train.state import TrainState


class Checkpoints:
    """The checkpoints of one run. Needs the extra `nfopt[checkpoint]`, which brings Orbax.

        with nfopt.Checkpoints("runs/a", opt) as checkpoints:
            state = checkpoints.restore(state) or state
            ...
            checkpoints.save(state, background=True)

    A checkpoint holds one copy of pmap's replicas, no pickle, and a checksum for every array. With
    several hosts, every process makes the same calls, on a folder that all of them can reach.

    Args:
        directory: A local path, or one on Google Cloud Storage, such as `gs://bucket/run`.
        opt: The run's optimizer, or for a dict of several states, a dict with the same keys.
            Without one, checkpoints can be read but not written.
        keep: Removes all but this many of the newest. By default, all are kept. The last one before
            a NaN always stays, and so do the checkpoints of another model.
        keep_every: With `keep`, the steps that this divides stay too.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        opt: Optimizer | Mapping[str, Optimizer] | None = None,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
    ) -> None:
        for name, value in {"keep": keep, "keep_every": keep_every}.items():
            Hyper(within="[1, inf)", kind="whole", optional=True).check(name, value)
        if keep_every and not keep:
            warnings.warn("keep_every does nothing without keep: all are kept.", stacklevel=2)
        self._opts = members.checked_optimizers(opt)
        self._folder = Folder(directory)
        from nfopt.checkpoints.history import History  # needs Orbax, which is now known to be there

        pruner = Pruner(self._folder, keep, keep_every) if keep else None
        self._history = History(self._folder, pruner)
        self._saver: int | None = None  # the thread that is in `save`
        self._pending: Any = None  # the task of a background save

    def steps(self) -> list[int]:
        """The steps that have a finished checkpoint, oldest first."""
        return self._folder.steps()

    def save(self, state: TrainState | Mapping[str, Any], *, background: bool = False) -> None:
        """Saves the state under its `step`, atomically. It may carry pmap's or vmap's axis.

        Args:
            state: From a train step; or, for a hand-written loop,
                `TrainState(params, model_state, opt_states, rng, step)`. Or a dict of such states
                and plain data, which is saved under the sum of their steps.
            background: Returns once the arrays have left the devices, so that the state can be
                donated. It is finished before the program exits. A failure is raised by the next
                `wait` or `close`, or by the next `save` once that has saved its own state.
        """
        if self._saver == threading.get_ident():
            raise NfoptError(
                "save was called inside a save, by a signal handler perhaps. Have the handler set "
                "a flag, and save in the training loop."
            )
        self._saver = threading.get_ident()
        try:
            self._save(*saving.prepare(state, self._opts), background)
        finally:
            self._saver = None

    def _save(self, content: Json, stored: Json, background: bool) -> None:
        try:
            self.wait()
        except NfoptError as earlier:
            self._pending = self._history.add(content, stored)
            self.wait()
            raise NfoptError(
                f"Step {content['step']} is saved, but the save before it had an error. {earlier}"
            ) from earlier
        self._pending = self._history.add(content, stored)
        if not background:
            self.wait()

    @overload
    def restore(
        self, like: TrainState, *, step: int | None = None, adopt: bool = False
    ) -> TrainState | None: ...

    @overload
    def restore(
        self, like: Mapping[str, Any], *, step: int | None = None, adopt: bool = False
    ) -> dict[str, Any] | None: ...

    @overload
    def restore(
        self, like: None = None, *, step: int | None = None, adopt: bool = False
    ) -> Any: ...

    def restore(
        self,
        like: TrainState | Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        adopt: bool = False,
    ) -> TrainState | dict[str, Any] | None:
        """The newest sound checkpoint, or `None` if the folder has none at all.

        A damaged checkpoint is passed over with a warning. The next `save` moves it into the
        subfolder `damaged`. If all are damaged, that is an error. So is a read that keeps failing
        for another reason, such as a timeout.

        Args:
            like: A state of arrays or shapes, such as a train step's first. The result has its
                containers, device axis and shardings. Paths, shapes and dtypes must match exactly,
                but `step` may be any integer. Without it, the result holds nested dicts, and the
                optimizer is not compared. If its `opt_states` are `None`, no field that is `None`
                is read, and no optimizer is needed. For a dict, a dict with the keys to read.
            step: This step and no other.
            adopt: Takes the saved optimizer states through `opt.adopt`, where they would be
                refused because the optimizer has changed.
        """
        if adopt and like is None:
            raise NfoptError("adopt=True needs a template: restore(state, adopt=True).")
        self.wait()
        found, reports = newest_sound(
            self._folder,
            lambda number: self._read(number, like, adopt),
            None if step is None else manifest.step_number(step),
        )
        if found is None:
            return None
        state, number, request = found
        if reports:
            self._history.suspects.update(reports)
            report = f"{' '.join(reports.values())} Restoring step {number} instead."
            warnings.warn(shortened(report), stacklevel=2)
        request.warn(self._folder.place(number))
        return state

    def rollback(self, step: int) -> None:
        """Makes `step` the newest checkpoint, so that the run can go on from there.

        The later ones move to `rolled_back/<newest of them>-<n>`, which `Checkpoints` opens like a
        run's folder. Nothing is deleted, and nothing moves unless all of `step` is sound. It first
        waits for a background save. If it is cut short, call it again.

        Args:
            step: One of `steps()`.
        """
        self.wait()
        number = hosts.each(manifest.step_number, step)
        hosts.agree({"step": number}, "Roll back to the same one on all.")
        hosts.first(self._folder.require, number)
        hosts.first(self._history.roll_back, number)

    def wait(self) -> None:
        """Waits for a background save, and raises if it failed."""
        if self._pending is not None:
            hosts.each(self._end_save)

    def close(self) -> None:
        """Waits, as leaving a `with` block does."""
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        elif self._pending is not None:  # The other hosts may not have stopped, so none is asked.
            self._end_save()

    def _end_save(self) -> None:
        self._pending.thread.join()  # After a Ctrl-C here, it is still pending.
        done, self._pending = self._pending, None
        done.result()

    def _read(self, step: int, like: Any, adopt: bool) -> tuple[Any, int, Request]:
        from nfopt.checkpoints import reader

        content = hosts.each(self._folder.read_manifest, step)
        request = hosts.each(Request, like, content, self._opts, adopt)
        entries, shardings = request.entries, request.shardings
        stored = hosts.each(lambda: reader.read(self._folder.arrays_of(step), entries, shardings))
        for name in (name for name, sharding in shardings.items() if sharding is None):
            stored[name] = jax.device_put(stored[name])  # where a large one is checked sooner
        hosts.each(reader.check_sums, entries, stored)
        return hosts.each(request.fill, stored), step, request
