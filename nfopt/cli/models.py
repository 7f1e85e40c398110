"""Where `nfopt check` gets the params' shapes: the user's function, or a checkpoint."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.trees import Flat, PyTree, is_trainable, nest
from nfopt.checkpoints.manager import open_folder
from nfopt.checkpoints.manifest import Json
from nfopt.errors import NfoptError, located, suggest


@contextmanager
def _users_code(task: str) -> Iterator[None]:
    """Reports a failure by its last line in the user's own files."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not any(part in frame.filename for part in ("-packages", "importlib", __file__))
        ]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        reason = "\n".join(str(error).splitlines()[:3])
        raise NfoptError(f"{task} failed{place}: {type(error).__name__}: {reason}") from error


def import_module(name: str) -> ModuleType:
    """By its dotted name, as from the current folder, or by the path of its file."""
    folder = os.getcwd()
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise NfoptError(f"There is no file {name}.")
        folder, name = str(Path(name).resolve().parent), Path(name).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    with _users_code(f"Importing {name}"):
        return importlib.import_module(name)


def from_function(spec: str) -> PyTree:
    module_name, _, name = spec.rpartition(":")
    if not (module_name and name):
        raise NfoptError(f"--model takes MODULE:FUNCTION, such as model:init_params; got {spec!r}.")
    module = import_module(module_name)
    functions = {key: x for key, x in vars(module).items() if callable(x)}
    if name not in functions:
        own = [
            key for key, x in functions.items() if getattr(x, "__module__", "") == module.__name__
        ]
        raise NfoptError(f"{module_name} has no function {name!r}. {suggest(name, own)}")
    with _users_code(f"{spec}()"):
        params = functions[name]()
    if not any(map(is_trainable, Flat.of(params).leaves.values())):
        raise NfoptError(
            f"{spec}() must return the params, or their shapes as jax.eval_shape gives them; got "
            f"{params!r:.80}."
        )
    return params


def from_checkpoint(directory: str) -> tuple[PyTree, Json]:
    """The shapes in the newest checkpoint, and its record of the optimizer. It reads no array."""
    try:
        folder = open_folder(directory, keep=None)
    except ModuleNotFoundError as error:
        raise NfoptError(str(error)) from error
    if not (steps := folder.steps()):
        raise NfoptError(
            f"{directory} has no checkpoint. Give the run's folder, which has one for each step."
        )
    with located(f"Checkpoint {folder.path / str(steps[-1])}"):
        manifest = folder.read_manifest(steps[-1])
    entries: list[tuple[Any, Any]] = []
    for entry in manifest["arrays"]:
        *outer, name = entry["keys"]
        shape = jax.ShapeDtypeStruct(entry["shape"], jnp.dtype(entry["dtype"]))
        entries.append((outer, {name: shape}))
    return nest(entries).get("params"), manifest["optimizer"]
