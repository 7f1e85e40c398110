"""Files and folders, on a local disk or in a bucket."""

import contextlib
import os
import re
from typing import Any

import tensorstore as ts
from etils import epath

from nfopt.checkpoints.faults import retried
from nfopt.errors import NfoptError

_ABSENT = (FileNotFoundError, NotADirectoryError)


def path_of(directory: str | os.PathLike[str]) -> epath.Path:
    name = os.fspath(directory)
    if "://" not in name:
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if found := re.search(r"[*?[]", name):
        raise NfoptError(
            f"The folder {name!r} has a {found[0]!r}, which a bucket's client reads as a pattern "
            "for other folders. Choose a name without *, ? and [."
        )
    return epath.Path(name)


def is_bucket(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def refresh(path: epath.Path) -> None:
    """Forgets the listings that a bucket's client has cached, which Orbax reads too."""
    if client := _client(path):
        client.invalidate_cache()


def _client(path: epath.Path) -> Any:
    """The fsspec file system behind a path, if it has one."""
    backend = path._backend
    return backend.fs(path) if hasattr(backend, "fs") else None


def names_in(folder: epath.Path) -> set[str]:
    """What a folder holds now. Nothing, if it is not there."""

    def names() -> set[str]:
        refresh(folder)
        try:
            return {entry.name for entry in folder.iterdir()}
        except _ABSENT:
            return set()
        except Exception as error:
            if type(error).__name__ == "NotFoundError":  # With TensorFlow, etils goes through it.
                return set()
            raise

    return retried(names, folder)


def read(file: epath.Path, size: int = -1) -> bytes | None:
    """The start of a file, or all of it. `None` if it is not there."""

    def content() -> bytes | None:
        refresh(file)
        if is_bucket(file) and not file.exists():
            return None
        with contextlib.suppress(*_ABSENT, IsADirectoryError), file.open("rb") as stream:
            return stream.read(size)
        return None

    return retried(content, file)


def store_of(folder: epath.Path) -> Any:
    """TensorStore's name for a folder."""
    name = f"{os.fspath(folder)}/"
    return name if "://" in name else {"driver": "file", "path": name}


def write(file: epath.Path, text: str) -> None:
    """Writes a file whole or not at all, and through to the disk."""
    _open(file.parent).write(file.name, text).result()


def create(file: epath.Path, text: str) -> bool:
    """`write`, unless the file is there. Of several who try at once, one gets true."""
    store = _open(file.parent)
    before = store.read(file.name).result()
    if before.state == "missing":
        store.write(file.name, text, if_equal=before.stamp.generation).result()
    return store.read(file.name).result().value == text.encode()


def _open(folder: epath.Path) -> Any:
    return ts.KvStore.open(store_of(folder)).result()


def rename(folder: epath.Path, target: epath.Path) -> bool:
    """Renames a folder in one stroke, if that can be done and `target` holds nothing."""
    if is_bucket(folder):
        return False
    try:
        os.rename(folder, target)
    except OSError:
        return False
    return True


def copy(source: epath.Path, target: epath.Path) -> None:
    """Copies a file or a folder. A bucket does that by itself, with no download."""
    if source.is_dir():
        for name in names_in(source):
            copy(source / name, target / name)
    elif client := _client(source):
        client.cp_file(os.fspath(source), os.fspath(target))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.copy(target, overwrite=True)
        if not is_bucket(target):
            with open(target, "ab") as stream:
                os.fsync(stream.fileno())


def remove(path: epath.Path) -> None:
    """Removes a file or a folder, which another writer may be removing too."""
    refresh(path)
    with contextlib.suppress(*_ABSENT):
        if path.is_dir():
            path.rmtree()
        else:
            path.unlink(missing_ok=True)


def remove_if_empty(folder: epath.Path) -> None:
    if not is_bucket(folder):  # There, a folder goes with its last file.
        with contextlib.suppress(OSError):
            os.rmdir(folder)
