"""A run's folder: which of its subfolders are steps, and how one comes and goes.

A step is written, removed and moved in place. Meanwhile its folder holds `UNFINISHED`, which is the
first file to come and the last to go, and lacks Orbax's commit file. Together they say that this is
no step, and that the files are ours. So whoever next holds the lock can clear up after a writer
that was killed. Either alone says nothing: a backup may have kept the one, or lost the other.
"""

import contextlib
import itertools
import json
import os
import secrets
from collections.abc import Collection, Iterator
from pathlib import PurePath

from nfopt.checkpoints import files, lock, manifest as manifests, older
from nfopt.checkpoints.faults import DamageError, brief
from nfopt.checkpoints.manifest import ARRAYS, CLAIM, COMMIT, ITEMS, MANIFEST, NOTES, STEP, Json
from nfopt.errors import NfoptError

DAMAGED, ROLLED_BACK = "damaged", "rolled_back"
UNFINISHED = "nfopt_unfinished.txt"
# An empty file, so that a full disk takes it. The rest of its name is where the step goes.
_MOVES_TO = "nfopt_moves_to+"
_HELD_COMMIT = "nfopt_commit.txt"  # the commit file, while its step is on the way


class Folder:
    """One subfolder for each step. All else in it, or in a step's, is left alone."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = files.path_of(directory)
        self._tidy: set[str] = set()  # the subfolders that are known to need no clearing

    def place(self, step: int) -> str:
        return f"Checkpoint {self.path / str(step)}"

    def numbers(self) -> list[int]:
        """Those of the subfolders that may be steps."""
        return sorted(int(name) for name in files.names_in(self.path) if STEP.fullmatch(name))

    def step_in(self, number: int) -> int | None:
        """The step that a subfolder holds. It is another only in a copy, which is the user's."""
        folder = self.path / str(number)
        names = files.names_in(folder)
        if _is_unfinished(names) or not older.is_step(folder, names):
            return None
        file = folder / MANIFEST / "metadata"
        if (step := manifests.step_at_start(files.read(file, 80))) not in (None, number):
            with contextlib.suppress(ValueError):
                return manifests.verified(json.loads(files.read(file) or b""), step)["step"]
        return number

    def steps(self, start: int = 0) -> list[int]:
        """The finished checkpoints, from `start` on."""
        return [number for number, step in self._contents(start).items() if step == number]

    def require(self, step: int) -> int:
        if self.step_in(step) != step:
            raise NfoptError(f"{self.path} has no step {step}. Its steps are {self.steps()}.")
        return step

    def newest(self, but: Collection[int]) -> int | None:
        """The next folder to restore: a step, or a renamed one that has no folder of its own."""
        numbers = self.numbers()
        known = next((x for x in reversed(numbers) if x not in but and self.step_in(x) == x), 0)
        for start in (known, 0):
            found = self._contents(start).items()
            if left := [
                x for x, step in found if x not in but and (step == x or step not in numbers)
            ]:
                return max(left)
        return None

    def _contents(self, start: int) -> dict[int, int]:
        """`step_in`, by number.

        A step is pruned only after a later one is whole. So by looking from the oldest on, and
        until no new folder appears, a reader that runs beside a writer cannot miss both.
        """
        found: dict[int, int | None] = {}
        while new := [x for x in self.numbers() if x >= start and x not in found]:
            found |= {number: self.step_in(number) for number in new}
        return {number: step for number, step in sorted(found.items()) if step is not None}

    def read_manifest(self, step: int) -> Json:
        text = files.read(older.source(self.path / str(step)) / MANIFEST / "metadata")
        if text is None:
            raise DamageError("its manifest is missing")
        try:
            content = json.loads(text)
        except ValueError as error:
            raise DamageError(f"its manifest cannot be read ({brief(error)})") from error
        return older.upgraded(manifests.verified(content, step))

    def arrays_of(self, step: int) -> PurePath:
        return older.source(self.path / str(step)) / ARRAYS

    @contextlib.contextmanager
    def locked(self, step: int) -> Iterator[bool]:
        """Takes the lock, which all that follows needs, and clears what dead writers have left.

        Gives whether one of them had begun `step`.
        """
        with lock.held(self.path) as was_taken:
            self._tidy = set() if was_taken else self._tidy - {str(step)}
            was_begun = _is_unfinished(files.names_in(self.path / str(step)))
            for name in sorted(files.names_in(self.path) - self._tidy):
                folder = self.path / name
                if name[0].isdigit() and not os.path.islink(folder):
                    names = files.names_in(folder)
                    is_ours = _is_unfinished(names) and STEP.fullmatch(name)
                    if is_ours or older.is_dead(folder, names):
                        self._clear(folder)
                        continue
                self._tidy.add(name)
            yield was_begun

    def claim(self, manifest: Json) -> str:
        """Makes a step's folder ready for Orbax. Returns the token by which the writer knows it.

        No file is overwritten, so a writer that has stalled cannot spoil its successor's step.
        """
        step = manifest["step"]
        folder, token = self.path / str(step), secrets.token_hex(8)
        taken = sorted(files.names_in(folder).intersection(ITEMS))
        if taken or os.path.isfile(folder) or os.path.islink(folder):
            raise NfoptError(
                f"Cannot save step {step}: {folder.joinpath(*taken[:1])} is in the way, and nfopt "
                "did not write it. Move it, or save to another folder."
            )
        self._mark(folder)
        files.write(folder / CLAIM, token, "xb")
        files.write(folder / NOTES, "{}", "xb")  # Orbax adds to these.
        for item in (ARRAYS, MANIFEST):
            files.make_folder(folder / item)
        files.write(folder / MANIFEST / "metadata", json.dumps(manifest), "xb")
        return token

    def is_claimed(self, step: int, token: str) -> bool:
        """False for a writer that stalled for so long that another took it for dead."""
        return files.read(self.path / str(step) / CLAIM) == token.encode()

    def publish(self, step: int) -> None:
        """Makes what Orbax has committed a step, which then outlasts a loss of power."""
        self._unmark(self.path / str(step))

    def abandon(self, step: int) -> None:
        """Frees the room of a save that failed. Its mark stays, as Orbax may still be writing."""
        self._mark(self.path / str(step))
        for item in (COMMIT, *ITEMS):
            files.remove(self.path / str(step) / item)

    def disown(self, step: int) -> None:
        """Leaves what a writer wrote after it had lost its claim for the next one to clear."""
        names = files.names_in(self.path / str(step))
        if names and CLAIM not in names:
            self._mark(self.path / str(step))

    def remove(self, step: int) -> None:
        _forget_destination(self.path / str(step))
        self._clear(self.path / str(step))

    def set_aside(self, step: int) -> None:
        """Moves a damaged checkpoint to where it neither blocks its step nor counts as kept."""
        taken = files.names_in(self.path / DAMAGED)
        name = next(x for n in itertools.count() if (x := f"{step}-{n}") not in taken)
        self._move({step: f"{DAMAGED}/{name}"})

    def roll_back(self, step: int) -> None:
        """Moves the later steps into a new subfolder, which can be opened as a run's folder.

        The newest goes last. So until then a restore gives what it gave before, and a second call
        finds the subfolder of the first, which is named after that step.
        """
        later = self.steps(step + 1)

        def has_room(branch: PurePath) -> bool:
            is_free = (STEP.fullmatch(x) and int(x) not in later for x in files.names_in(branch))
            return all(is_free) and not os.path.isfile(branch)

        if later:
            names = (f"{ROLLED_BACK}/{later[-1]}-{n}" for n in itertools.count())
            branch = next(name for name in names if has_room(self.path / name))
            self._move({other: f"{branch}/{other}" for other in later})

    def _move(self, targets: dict[int, str]) -> None:
        for link in filter(os.path.islink, (self.path / str(step) for step in targets)):
            raise NfoptError(f"{link} is a link, which nfopt did not make. Move it, and try again.")
        for step, target in targets.items():
            folder = self.path / str(step)
            _forget_destination(folder)
            files.write(folder / (_MOVES_TO + target.replace("/", "+")))
            files.sync(folder)
            self._clear(folder)

    def _clear(self, folder: PurePath) -> None:
        """Moves our files to their destination, or removes them. It may be repeated."""
        self._mark(folder)
        older.tidy_up(folder)
        if COMMIT in files.names_in(folder):
            files.move(folder / COMMIT, folder / _HELD_COMMIT)
        names = files.names_in(folder)
        for name in (name for name in names if name.startswith(_MOVES_TO)):
            self._mark(target := self.path.joinpath(*name.split("+")[1:]))
            for item in (item for item in ITEMS if item in names):
                files.move(folder / item, target / item)
            if _HELD_COMMIT in names:
                files.move(folder / _HELD_COMMIT, target / COMMIT)
            self._unmark(target)
        for item in (*ITEMS, _HELD_COMMIT):
            files.remove(folder / item)
        _forget_destination(folder)
        files.remove(folder / UNFINISHED)
        files.remove_if_empty(folder)

    def _mark(self, folder: PurePath) -> None:
        self._tidy.discard(folder.name)
        files.make_folder(folder)
        files.write(folder / UNFINISHED)  # It is empty, so that a full disk takes it.
        files.sync(folder)

    def _unmark(self, folder: PurePath) -> None:
        files.sync(folder, ITEMS)
        files.remove(folder / UNFINISHED)
        files.sync(folder)


def _is_unfinished(names: set[str]) -> bool:
    return UNFINISHED in names and COMMIT not in names


def _forget_destination(folder: PurePath) -> None:
    for name in (name for name in files.names_in(folder) if name.startswith(_MOVES_TO)):
        files.remove(folder / name)
