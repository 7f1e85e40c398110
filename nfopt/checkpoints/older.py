"""All that reads what only nfopt 0.1 and 0.2 wrote: their folders, manifests and records.

0.1 wrote through Orbax's manager, with no claim: on a disk into `<step>.orbax-checkpoint-tmp`, and
in a bucket in place. 0.2 wrote into a draft, `<step>.nfopt-tmp-<token>`. Where it could not rename
that, it named the draft in the step's claim and copied it, with the commit file last.
"""

import json
import re
from pathlib import PurePath
from typing import Any

from nfopt.checkpoints import changes, files, manifest as manifests
from nfopt.checkpoints.manifest import ARRAYS, CLAIM, COMMIT, ITEMS, MANIFEST, NOTES, Json
from nfopt.plan.group import DEFAULT
from nfopt.plan.params import group_name
from nfopt.storage.precision import COMPENSATION

_REMOVED = "nfopt_removed.txt"  # in a step that 0.2 had begun to remove
_DRAFT = re.compile(r"([0-9]+)\.nfopt-tmp-[0-9a-f]{16}")
_ORBAX_TMP = ".orbax-checkpoint-tmp"


def is_step(folder: PurePath, names: set[str]) -> bool:
    """Whether a folder with these entries is a checkpoint of any release, sound or damaged."""
    if _REMOVED in names:
        return False
    is_whole = COMMIT in names or not files.is_bucket(folder)
    return CLAIM in names or (is_whole and _is_of_0_1(folder, names))


def source(folder: PurePath) -> PurePath:
    """Where a step's files are: in its draft, if 0.2 did not finish copying that."""
    name = (files.read(folder / CLAIM) or b"").decode(errors="replace")
    is_in_draft = _DRAFT.fullmatch(name) and not files.names_in(folder) & {COMMIT, _REMOVED}
    return folder.parent / name if is_in_draft and files.names_in(folder.parent / name) else folder


def is_dead(folder: PurePath, names: set[str]) -> bool:
    """Whether a subfolder of a run is one that was half written or half removed."""
    if draft := _DRAFT.fullmatch(folder.name):
        return source(folder.parent / draft[1]) != folder
    if not manifests.STEP.fullmatch(folder.name.removesuffix(_ORBAX_TMP)):
        return False
    is_in_place = files.is_bucket(folder) and not names & {COMMIT, CLAIM}
    is_unfinished = is_in_place or folder.name.endswith(_ORBAX_TMP)
    items = {name.removesuffix(_ORBAX_TMP) for name in names}
    return _REMOVED in names or (is_unfinished and _is_of_0_1(folder, items))


def tidy_up(folder: PurePath) -> None:
    """Gives a folder that is about to be moved or removed today's form."""
    if (draft := source(folder)) != folder:
        names = files.names_in(draft) - {CLAIM}
        for item in (item for item in ITEMS if item in names):
            files.move(draft / item, folder / item)
        files.remove(draft)
    if _REMOVED in files.names_in(folder):
        files.remove(folder / COMMIT)
    for name in files.names_in(folder) & {_REMOVED, ARRAYS + _ORBAX_TMP, MANIFEST + _ORBAX_TMP}:
        files.remove(folder / name)


def _is_of_0_1(folder: PurePath, names: set[str]) -> bool:
    """Whether a folder with no claim is ours: by its manifest or, if that is lost, by its items."""
    file = folder / MANIFEST / "metadata"
    if MANIFEST in names and manifests.step_at_start(files.read(file, 80)) is not None:
        return True
    if not names & {NOTES, COMMIT}:
        return False
    try:
        content = json.loads(files.read(file) or b"")
    except ValueError:
        notes = files.read(folder / NOTES) or b""
        return all(item in names or f'"{item}":'.encode() in notes for item in (ARRAYS, MANIFEST))
    return isinstance(content, dict) and "crc32" in content


def upgraded(content: Json) -> Json:
    """A manifest with today's keys. A value of `None` says that its release did not record that.

    Each state also gets `omits`: "objects" if its release left out, and did not refuse, the leaves
    that it could not hold; "data" if that went for all but arrays; or `None`.
    """

    def state(notes: Json) -> Json:
        omits = None if "non_finite" in content else "objects" if "plain" in notes else "data"
        return {"plain": [], **notes, "omits": omits, "optimizer": _record(notes["optimizer"])}

    if content["format"] == manifests.SINGLE:
        return {"non_finite": None, **state(content)}
    states = {name: state(notes) for name, notes in content["states"].items()}
    return {"non_finite": None, **content, "states": states}


def _record(saved: Json) -> Json:
    """0.1 has its groups' names only in its config, and no defaults to judge a setting by."""

    def part(given: Json) -> Json:
        return {"defaults": given["settings"], "samples": {}, **given}

    def name_of(index: int) -> str | None:
        if saved["config"] is None:
            return None
        listed = saved["config"].get("groups", [])
        return group_name(listed[index], index) if index < len(listed) else DEFAULT

    used = (group for group in saved["groups"] if group["paths"])
    groups = [{"name": name_of(index), **part(group)} for index, group in enumerate(used)]
    wrappers = list(map(part, saved["wrappers"]))
    newer: Json = {"layouts": {}, "boxed": None, "tuned_on": {}}
    return {**newer, **saved, "groups": groups, "wrappers": wrappers}


def narrowed(entry: Json, like: Any) -> Json:
    """An array's entry, as it is read into that leaf. `compensation` was float32 by default."""
    keys, dtypes = entry["keys"], (entry["dtype"], str(getattr(like, "dtype", None)))
    is_due = (keys[0], keys[-1], *dtypes) == ("opt_states", COMPENSATION, "float32", "bfloat16")
    return entry | {"dtype": "bfloat16"} if is_due else entry


def moved_by_boxes(saved: Json, now: Json) -> list[str]:
    """The differences from a record of 0.1, if they only regroup arrays in Flax's boxes.

    Its globs did not skip a box's suffix, so they missed such arrays.
    """
    if saved["boxed"] is not None:
        return []
    boxed = set(now["boxed"])
    rest = [x | {"paths": [p for p in x["paths"] if p not in boxed]} for x in now["groups"]]
    takers = (group for group in now["groups"] if boxed.intersection(group["paths"]))
    were_there = all(any(changes.is_alike(old, new) for old in saved["groups"]) for new in takers)
    is_same = were_there and not changes.differences(saved, now | {"groups": rest})
    return changes.differences(saved, now) if is_same else []
