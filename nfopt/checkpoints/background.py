"""Work in the background, which the interpreter finishes before it exits."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours.
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

_unreported: set["Task"] = set()


class Task:
    """Starts a function in a thread of its own."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.failure: Exception | None = None

        def run() -> None:
            try:
                function()
                _unreported.discard(self)
            except Exception as error:
                self.failure = error

        _unreported.add(self)
        self.thread = threading.Thread(target=run, name="nfopt-save")
        self.thread.start()

    def result(self) -> None:
        """Waits, and raises what the function raised."""
        self.thread.join()
        _unreported.discard(self)
        if self.failure:
            raise self.failure


def _finish_all() -> None:
    for task in list(_unreported):
        task.thread.join()


class _FailsAtTheEnd:
    """A stream. If its last flush fails, Python exits with the status 120."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A checkpoint was not saved.")


def _fail_if_any_did() -> None:
    """What is raised this late is ignored, and `os._exit` would lose what other files buffer."""
    if failures := [f"error: {task.failure}" for task in _unreported if task.failure]:
        print(*failures, sep="\n", file=sys.stderr, flush=True)
        sys.stderr = _FailsAtTheEnd(sys.stderr)


# By the time of `atexit`, Python refuses work for thread pools, which Orbax needs. This hook, which
# `concurrent.futures` uses to begin that refusal, is the only one that runs earlier.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
atexit.register(_fail_if_any_did)
