"""Where `nfopt check` gets the params' shapes: the user's function, or a checkpoint."""

import importlib
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import nfopt
from nfopt.arrays.boxes import Box
from nfopt.arrays.trees import Flat, PyTree, is_trainable, nest
from nfopt.checkpoints.folder import Folder
from nfopt.checkpoints.manifest import Json, params_in, states_in
from nfopt.checkpoints.restoring import newest_sound
from nfopt.errors import NfoptError, brief, some, suggest
from nfopt.plan.roles import Verdict


@contextmanager
def users_code(task: str) -> Iterator[None]:
    """Reports a failure by its last line in the user's own files. Its prints go to stderr."""
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib")), *nfopt.__path__, "<")
    argv, sys.argv = sys.argv, sys.argv[:1]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except NfoptError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        reason = " ".join(str(error).splitlines()[:3])
        raise NfoptError(f"{task} failed{place}: {type(error).__name__}: {reason}") from error
    finally:
        sys.argv = argv


def import_module(name: str) -> ModuleType:
    """By its dotted name, as from the current folder, or by the path of its file."""
    path = Path(name).resolve() if name.endswith(".py") else None
    if path and not path.is_file():
        raise NfoptError(f"There is no file {name}.")
    sys.path[:0] = [os.getcwd(), *([str(path.parent)] if path else [])]
    with users_code(f"Importing {name}"):
        if path is None:
            return importlib.import_module(name)
        known = sys.modules.get(path.stem)
        if known and getattr(known, "__file__", None) == str(path):
            return known
        loader = SourceFileLoader(f"{path.stem}_" if known else path.stem, str(path))
        module = sys.modules[loader.name] = ModuleType(loader.name)
        module.__file__ = str(path)
        loader.exec_module(module)
        return module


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
    with users_code(f"{spec}()"):
        params = functions[name]()
    if isinstance(params, nfopt.Model):
        return params
    if not any(map(is_trainable, Flat.of(params).leaves.values())):
        raise NfoptError(
            f"{spec}() must return the params, their shapes as jax.eval_shape gives them, or the "
            f"Model from nfopt.read_model; got {brief(params)}."
        )
    if isinstance(params, tuple) and [isinstance(x, Mapping) for x in params] == [True, True]:
        warnings.warn(
            f"{spec}() returns a pair. If that is (params, state), return the params.", stacklevel=1
        )
    return params


def from_checkpoint(directory: str) -> tuple[PyTree, Json]:
    """The shapes in the newest checkpoint, and its record of the optimizer. It reads no array.

    `directory` may end in `:KEY`, to pick one of a dict's states.
    """
    key = None
    try:
        folder = Folder(directory)
        if folder.newest(but=()) is None and (
            parts := re.fullmatch(r"(.+):(?![/\\])(.+)", directory)
        ):
            directory, key = parts[1], parts[2]
            folder = Folder(directory)
    except ModuleNotFoundError as error:
        raise NfoptError(str(error)) from error
    state, reports = newest_sound(folder, lambda step: _picked(folder.read_manifest(step), key))
    if state is None:
        raise NfoptError(
            f"{directory} has no checkpoint. Give the run's folder, which has one for each step."
        )
    for report in reports.values():
        warnings.warn(report, stacklevel=1)
    entries: list[tuple[Any, Any]] = []
    for keys, shape in params_in(state).items():
        is_boxed = keys[-1] == "value" and "/".join(keys[1:]) in (state["optimizer"]["boxed"] or ())
        *outer, name = keys[:-1] if is_boxed else keys
        entries.append((outer, {name: Box(shape) if is_boxed else shape}))
    return _with_layouts(nest(entries).get("params"), state["optimizer"]), state["optimizer"]


def _with_layouts(params: PyTree, record: Json) -> PyTree:
    """A `Model`, if the run's optimizer was built from one."""
    verdicts = {path: Verdict(*fields) for path, fields in record.get("model", {}).items()}
    return nfopt.Model(params, verdicts) if verdicts else params


def _picked(manifest: Json, key: str | None) -> Json:
    """The part of a manifest for the state under that key, or for its only one."""
    states = states_in(manifest)
    if key in states:
        return states[key]
    if None in states:
        raise NfoptError(f"It holds one state, and no dict. Leave out {brief(f':{key}')}.")
    if key is None and len(states) == 1:
        return next(iter(states.values()))
    raise NfoptError(
        f"It holds the states {some(map(str, states))}. Name one, as in --checkpoint "
        f"DIR:{next(iter(states))}."
    )
