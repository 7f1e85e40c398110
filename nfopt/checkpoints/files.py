"""Files and folders, on a disk or on Google Cloud Storage, through the fsspec that Orbax brings."""

import contextlib
import importlib
import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from nfopt.checkpoints.faults import retried
from nfopt.errors import NfoptError

_ABSENT = (FileNotFoundError, NotADirectoryError)


def path_of(directory: str | os.PathLike[str]) -> PurePath:
    """A run's folder as Orbax takes it. This is where its absence is reported."""
    try:
        importlib.import_module("orbax.checkpoint")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Checkpoints need Orbax. Install orbax-checkpoint, or nfopt's `checkpoint` extra."
        ) from error
    from etils import epath

    name = os.fspath(directory)
    if "://" not in name:
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if found := re.search(r"[*?[]", name):
        raise NfoptError(
            f"The folder {name!r} has a {found[0]!r}, which a bucket's client reads as a pattern "
            "for other folders. Choose a name without *, ? and [."
        )
    if not name.startswith("gs://"):
        raise NfoptError(f"Orbax cannot write to {name!r}. Give a local path, or a gs:// URL.")
    return epath.Path(name)


def is_bucket(path: PurePath) -> bool:
    return "://" in os.fspath(path)


def client_of(path: PurePath) -> Any:
    """One without a cache, since other processes change the folder too."""
    import fsspec

    protocol = "gs" if is_bucket(path) else "file"
    return fsspec.filesystem(protocol, use_listings_cache=False, finalize_on_close=True)


def names_in(folder: PurePath) -> set[str]:
    """What a folder holds. Nothing, if it is not there or is a file."""

    def entries() -> list[str]:
        with contextlib.suppress(*_ABSENT):
            return client_of(folder).ls(os.fspath(folder), detail=False)
        return []

    # A file lists itself, and so does a folder that gcsfuse has marked with an object.
    itself = PurePath(os.fspath(folder).removeprefix("gs://"))
    return {path.name for path in map(PurePath, retried(entries, folder)) if path != itself}


def read(file: PurePath, size: int = -1) -> bytes | None:
    """The start of a file, or all of it. `None` if it is not there."""

    def content() -> bytes | None:
        with (
            contextlib.suppress(*_ABSENT, IsADirectoryError),
            client_of(file).open(os.fspath(file), "rb", cache_type="none") as stream,
        ):
            return stream.read(size)
        return None

    return retried(content, file)


def write(file: PurePath, text: str = "", mode: str = "wb") -> None:
    """With the mode `xb`, raises `FileExistsError` for all but one of those who try at once."""
    with client_of(file).open(os.fspath(file), mode) as stream:
        stream.write(text.encode())


def make_folder(folder: PurePath) -> None:
    client_of(folder).makedirs(os.fspath(folder), exist_ok=True)


def move(source: PurePath, target: PurePath) -> None:
    """Moves a file, or a folder's files one by one. If that is cut short, it can be repeated."""
    client = client_of(source)
    if not client.isdir(os.fspath(source)):
        make_folder(target.parent)
        client.mv(os.fspath(source), os.fspath(target))
        return
    for name in sorted(names_in(source)):
        move(source / name, target / name)
    remove(source)


def remove(path: PurePath) -> None:
    """Removes a file or a folder, if it is there."""
    with contextlib.suppress(*_ABSENT):
        client_of(path).rm(os.fspath(path), recursive=True)


def remove_if_empty(folder: PurePath) -> None:
    """A bucket may keep a folder as a thing of its own, or as an object that marks it."""
    if names_in(folder):
        return
    with contextlib.suppress(OSError):
        client_of(folder).rmdir(os.fspath(folder))
    if is_bucket(folder):
        with contextlib.suppress(OSError):
            client_of(folder).rm_file(f"{os.fspath(folder)}/")


def sync(folder: PurePath, items: Iterable[str] = ()) -> None:
    """Makes a folder and those of its items outlast a loss of power, as a bucket does by itself."""
    if is_bucket(folder) or os.name != "posix":
        return
    paths = [os.path.join(folder, item) for item in names_in(folder).intersection(items)]
    for item in list(paths):
        paths += [os.path.join(at, x) for at, inner, files in os.walk(item) for x in inner + files]
    for path in (*paths, os.fspath(folder), os.fspath(folder.parent)):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
