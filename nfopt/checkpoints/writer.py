"""Handing one step to Orbax, which writes it, synchronises the hosts and commits it."""

import collections
import fnmatch
import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from nfopt.checkpoints import files, manifest as manifests
from nfopt.checkpoints.manifest import ARRAYS, COMMIT, MANIFEST, Json
from nfopt.errors import some

TIMEOUT = 24 * 3600  # seconds, for a slow disk or host. JAX itself notices a host that has died.
_BARRIERS = 2  # that Orbax passes in the background: before it commits, and after

_saves = itertools.count()


class Write:
    """One step on its way into a folder that is ready for it. Every host makes one.

    It is made once the arrays have left the devices, and `wait` sees the rest through.

    Args:
        may_commit: Called on the first host before the hosts' parts are merged, and `is_sound`
            after that. Either stops the commit by raising.
    """

    def __init__(
        self,
        folder: epath.Path,
        manifest: Json,
        arrays: Mapping[str, Any],
        may_commit: Callable[[], None],
        is_sound: Callable[[], None],
    ) -> None:
        self._name, self._passed = f"nfopt_save_{next(_saves)}", 0
        self._barrier = ocp.multihost.get_barrier_sync_fn()
        self._failure: Exception | None = None

        items = ocp.handlers.DefaultCheckpointHandlerRegistry()
        items.add(ARRAYS, ocp.args.PyTreeSave, _Arrays(manifest["arrays"], may_commit))
        items.add(MANIFEST, ocp.args.JsonSave, _Manifest())
        options = ocp.AsyncOptions(
            TIMEOUT, self._meet, is_sound, create_directories_asynchronously=False
        )
        shared = ocp.CompositeOptions(temporary_path_class=_InPlace, async_options=options)
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(composite_options=shared, handler_registry=items),
            async_options=options,
            temporary_path_class=_InPlace,
            checkpoint_metadata_store=ocp.metadata.metadata_store(
                enable_write=True, blocking_write=True
            ),
        )
        both = {ARRAYS: ocp.args.PyTreeSave(arrays), MANIFEST: ocp.args.JsonSave(manifest)}
        try:
            self._orbax.save(folder, args=ocp.args.Composite(**both))
        except Exception as error:
            self._failure = error

    def wait(self) -> None:
        """Returns once the step is committed, or raises what this host has met."""
        try:
            self._orbax.close()
            if self._failure:
                raise self._failure
        except Exception:
            # Orbax would leave the others waiting. The first then finds what this host has missed.
            while self._passed < _BARRIERS:
                self._meet(key="", timeout_ms=TIMEOUT * 1000)
            raise

    def _meet(self, *, key: str, timeout_ms: int) -> None:
        self._passed += 1
        self._barrier(key=f"{self._name}_{self._passed}", timeout_ms=timeout_ms)


class _InPlace(ocp.path.atomicity.CommitFileTemporaryPath):
    """Orbax's way on a bucket, for a folder that is there already and may hold a user's files."""

    def get_final(self) -> epath.Path:
        """What Orbax must not find before it starts."""
        return self.get() / COMMIT

    async def create(self) -> epath.Path:
        return self.get()


class _Manifest(ocp.JsonCheckpointHandler):
    """Has Orbax list the manifest among a step's items. `Folder.claim` has written it."""

    @classmethod
    def typestr(cls) -> str:
        return ocp.JsonCheckpointHandler.typestr()

    async def async_save(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []


class _Arrays(ocp.PyTreeCheckpointHandler):
    """Orbax's handler, which also checks that the arrays of every host have arrived."""

    def __init__(self, entries: list[Json], may_commit: Callable[[], None]) -> None:
        # Without Orbax's store of array metadata, in which a host's failure makes the first wait.
        writers = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)),
        )
        super().__init__(type_handler_registry=writers)
        self._entries, self._may_commit = entries, may_commit

    @classmethod
    def typestr(cls) -> str:
        return ocp.PyTreeCheckpointHandler.typestr()

    def finalize(self, directory: epath.Path) -> None:
        self._may_commit()
        super().finalize(_literal(directory))
        if lacking := _lacking(directory, self._entries):
            raise OSError(
                f"parts of {some(lacking)} did not arrive. All hosts must share the folder"
            )


def _literal(path: epath.Path) -> epath.Path:
    """Orbax finds the hosts' parts by a glob, which would read a `[` in the path as a pattern."""

    def glob(self: epath.Path, pattern: str) -> list[epath.Path]:
        return [self / name for name in fnmatch.filter(files.names_in(self), pattern)]

    return type("LiteralPath", (type(path),), {"glob": glob})(path)


def _lacking(path: epath.Path, entries: list[Json]) -> list[str]:
    """The arrays of which the merged index does not list every chunk."""
    info = ocp.type_handlers.ParamInfo(name="", parent_dir=path, ts_context=ts.Context())
    base = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)["kvstore"]["base"]
    store: Any = ts.KvStore.open({"driver": "ocdbt", "base": base}).result()
    listed = collections.Counter(key.decode().partition("/")[0] for key in store.list().result())
    stored = [entry for entry in entries if 0 not in entry["shape"]]
    reads = [store.read(f"{entry['name']}/.zarray") for entry in stored]
    lacking = []
    for entry, read in zip(stored, reads, strict=True):
        chunk = json.loads(read.result().value or "{}").get("chunks", entry["shape"])
        chunks = math.prod(-(-a // b) for a, b in zip(entry["shape"], chunk, strict=True))
        if listed[entry["name"]] != 1 + chunks:
            lacking.append(manifests.path_of(entry))
    return lacking
