"""A local disk that behaves like a bucket of Google Cloud Storage, as gcsfs shows it.

It neither renames a folder nor copies a file, and Orbax's own client caches its listings.
"""

import os

from etils.epath import backend, gpath
from fsspec.implementations.local import LocalFileSystem

from nfopt.checkpoints import files


class Hierarchical(LocalFileSystem):
    """A folder is a thing of its own, and stays when it is empty."""

    cachable = False

    def mv(self, source, target):
        assert not os.path.isdir(source), "A bucket cannot rename a folder."
        os.replace(source, target)

    def cp_file(self, *paths):
        raise NotImplementedError("A zonal bucket cannot copy.")


class Marked(Hierarchical):
    """Each folder has an object that marks it, as gcsfuse writes, and that is listed in it."""

    def ls(self, path, detail=False, **options):
        entries = super().ls(path, detail, **options)
        return entries if detail or not os.path.isdir(path) else [path, *entries]

    def rmdir(self, path):
        """Does nothing, as on any flat bucket."""

    def rm_file(self, path):
        (os.rmdir if path.endswith("/") else os.remove)(path)


class Cached(Hierarchical):
    def __init__(self):
        super().__init__()
        self.listings = {}

    def ls(self, path, detail=False, **options):
        key = (os.fspath(path), detail)
        if key not in self.listings:
            self.listings[key] = super().ls(path, detail, **options)
        return self.listings[key]


def use(monkeypatch, kind=Hierarchical):
    """Makes every local path a bucket's, and returns nfopt's client."""
    client, orbaxs, cached = kind(), backend._FileSystemSpecBackend(), Cached()
    orbaxs.fs = lambda path: cached
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, None, orbaxs)
    monkeypatch.setattr(files, "client_of", lambda path: client)
    monkeypatch.setattr(files, "is_bucket", lambda path: True)
    return client
