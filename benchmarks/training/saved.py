"""Long benchmarks keep each finished run in a file, and go on from there when started again."""

import argparse
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="keep finished runs here, and reuse them"
    )


def fingerprint(*arrays: np.ndarray) -> int:
    return zlib.crc32(b"".join(x.tobytes() for x in arrays))


class Saved:
    """A JSON Lines file: each line has a `run`, with all its settings, and its `result`.

    `common` is part of every run's settings, so that those on other data are not taken for these.
    """

    def __init__(self, path: Path | None, **common: Any) -> None:
        self.path, self.common, self.known = path, common, {}
        for line in path.read_text("utf-8").splitlines() if path and path.exists() else ():
            entry = json.loads(line)
            self.known[_text(entry["run"])] = entry["result"]

    def result(self, run: dict[str, Any], compute: Callable[[], Any]) -> Any:
        run = self.common | run
        if _text(run) not in self.known:
            self.known[_text(run)] = result = compute()
            if self.path:
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(_text({"run": run, "result": result}) + "\n")
        return self.known[_text(run)]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
