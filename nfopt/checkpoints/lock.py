"""One writer at a time in a run's folder.

The lock is a file that its holder keeps rewriting. So a holder that was killed is told from a slow
one by watching that file, without comparing the clocks of two machines. A dead holder's lock is
taken over by making the file with the next number, which only one of those who wait can do.
"""

import contextlib
import re
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import PurePath

from nfopt.checkpoints import files

LOCK = "nfopt_lock_{}.txt"
BEAT = 1.0  # seconds. Google Cloud Storage takes one write a second for an object.
PATIENCE = 5.0  # seconds without a change, after which the holder counts as dead


@contextlib.contextmanager
def held(folder: PurePath) -> Iterator[bool]:
    """Waits for the folder's lock. Gives whether it was taken from a dead holder."""
    files.make_folder(folder)
    file, dead = _take(folder)
    released = threading.Event()

    def beat() -> None:
        while True:
            with contextlib.suppress(Exception):  # The save reports what is wrong with the disk.
                files.write(file, secrets.token_hex(8))
            if released.wait(BEAT):
                return

    heart = threading.Thread(target=beat, name="nfopt-lock", daemon=True)
    heart.start()
    try:
        yield bool(dead)
    finally:
        released.set()
        heart.join()
        with contextlib.suppress(Exception):  # If they stay, the next writer takes over.
            for own in (*dead, file):
                files.remove(own)


def _take(folder: PurePath) -> tuple[PurePath, list[PurePath]]:
    """The file that this writer has made, and those of dead holders."""
    while True:
        found = (re.fullmatch(LOCK.format("([0-9]+)"), name) for name in files.names_in(folder))
        numbers = sorted(int(match[1]) for match in found if match)
        others = [folder / LOCK.format(number) for number in numbers]
        if others and _changes(others[-1]):
            continue
        file = folder / LOCK.format(max(numbers, default=-1) + 1)
        with contextlib.suppress(FileExistsError):
            files.write(file, mode="xb")  # It is empty, so that a full disk takes it.
            return file, others


def _changes(file: PurePath) -> bool:
    """Whether the file is rewritten or removed within `PATIENCE`."""
    before, end = files.read(file), time.monotonic() + PATIENCE
    while time.monotonic() < end:
        time.sleep(BEAT / 10)
        if before is None or files.read(file) != before:
            return True
    return False
