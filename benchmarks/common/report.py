"""What the benchmarks' command lines share: their options and their Markdown tables."""

import argparse
import importlib
import os
import platform
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import jax

from common.models import MODELS

MODELS_WITH_TARGETS = ("resnet50", "gpt")


def run_one_of(doc: str, package: str, names: list[str]) -> None:
    """Calls the `main` of the module that the first argument names, with the other arguments."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("name", choices=names)
    name = parser.parse_args(sys.argv[1:2]).name
    sys.argv[:2] = [f"{sys.argv[0]} {name}"]
    sys.exit(importlib.import_module(f"{package}.{name}").main())


def count(text: str) -> int:
    """An argparse type: a whole number from 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def timing_parser(doc: str, rows: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    add = parser.add_argument
    add("--rows", nargs="+", choices=rows, default=list(rows))
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--rounds", type=count, default=20, help="turns for each peer (default 20)")
    return parser


def describe_machine() -> str:
    device = jax.local_devices()[0]
    hardware = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = f"{name[1] if name else platform.machine()}, {cores} cores"
    return f"{hardware}; {platform.system()}, Python {platform.python_version()}, {versions()}."


def versions() -> str:
    loaded = filter(None, map(sys.modules.get, ("nfopt", "jax", "optax", "torch")))
    return ", ".join(f"{module.__name__} {module.__version__}" for module in loaded)


def judged(text: str, met: bool) -> str:
    return text if met else f"**{text}**"


def print_cells(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(titles: Collection[str]) -> None:
    print_cells(titles)
    print_cells("---" for _ in titles)
