"""One writer at a time in a run's folder.

The lock is a file that its holder keeps rewriting. So a holder that was killed is told from a slow
one by watching that file, without comparing the clocks of two machines.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import PurePath

from nfopt.checkpoints import files

LOCK = "nfopt_lock.txt"
BEAT = 1.0  # seconds. Google Cloud Storage takes one write a second for an object.
PATIENCE = 5.0  # seconds without a change, after which the holder counts as dead


@contextlib.contextmanager
def held(folder: PurePath) -> Iterator[bool]:
    """Waits for the folder's lock. Gives whether it was taken from a dead holder."""
    file, was_taken = folder / LOCK, False
    files.make_folder(folder)
    while True:
        with contextlib.suppress(FileExistsError):
            files.write(file, mode="xb")  # It is empty, so that a full disk takes it.
            break
        if not _changes(file):
            files.remove(file)
            was_taken = True

    released = threading.Event()

    def beat() -> None:
        while not released.wait(BEAT):
            with contextlib.suppress(Exception):  # The save reports what is wrong with the disk.
                files.write(file, secrets.token_hex(8))

    heart = threading.Thread(target=beat, name="nfopt-lock", daemon=True)
    heart.start()
    try:
        yield was_taken
    finally:
        released.set()
        heart.join()
        with contextlib.suppress(Exception):  # If it stays, the next writer takes it.
            files.remove(file)


def _changes(file: PurePath) -> bool:
    """Whether the file is rewritten or removed within `PATIENCE`."""
    before, end = files.read(file), time.monotonic() + PATIENCE
    while time.monotonic() < end:
        time.sleep(BEAT / 10)
        if before is None or files.read(file) != before:
            return True
    return False
