"""From what `save` is given to a manifest and the arrays to store."""

from typing import Any

import jax

from nfopt.arrays import checksums
from nfopt.arrays.trees import Flat, Keys
from nfopt.checkpoints import arrays, axis, data, hosts, manifest, members, plain, record
from nfopt.checkpoints.manifest import Json
from nfopt.checkpoints.members import Member, Optimizers
from nfopt.engine import forms
from nfopt.optimizers.holder import engine_of

_SAVE_THE_SAME = (
    "A checkpoint holds one copy, so save the same on all. Gather what each host has of its own "
    "first, as multihost_utils.process_allgather does."
)


def prepare(given: Any, opts: Optimizers) -> tuple[Json, Json]:
    """The manifest, and the arrays by name."""
    states, rest = hosts.each(members.split_whole, given, opts)
    hosts.agree(dict.fromkeys([*(x.name or "" for x in states), *rest], 0), _SAVE_THE_SAME)
    leaves: list[tuple[Keys, Any]] = []

    def store(keys: Keys, leaf: Any) -> str:
        leaves.append((keys, leaf))
        return f"a{len(leaves) - 1}"

    notes, params = {}, set()
    shared: Json = {}  # by path, what all hosts must have alike
    for member in states:
        outer = () if member.name is None else (member.name,)
        with member.located():
            optimizer = hosts.each(_checked_record, member)
            state = member.state._replace(opt_states=forms.as_stored(member.state.opt_states))
            state, kept = axis.to_save(state)
            note = notes[member.name] = hosts.each(manifest.notes_on, state, optimizer, kept)
        for keys, leaf in manifest.leaves_of(state).items():
            if plain.is_numeric(leaf):
                name = store((*outer, *keys), leaf)
                params |= {name} if keys[0] == "params" else set()
        shared |= {"/".join((*outer, *entry["keys"])): entry for entry in note["plain"]}
    encoded = hosts.each(lambda: {k: data.encode(x, (k,), store) for k, x in rest.items()})

    entries = [
        {"name": f"a{index}", "keys": list(keys), **manifest.type_of(leaf)}
        for index, (keys, leaf) in enumerate(leaves)
    ]
    stored = hosts.each(lambda: {f"a{i}": arrays.storable(x) for i, (_, x) in enumerate(leaves)})
    shared |= encoded | {manifest.path_of(entry): entry for entry in entries}
    hosts.agree(shared, _SAVE_THE_SAME)  # first, as the sums of sharded arrays are collectives
    sums = hosts.each(checksums.checksums, stored)
    entries = [entry | {"checksum": sums[entry["name"]]} for entry in entries]
    hosts.agree({manifest.path_of(entry): entry for entry in entries}, _SAVE_THE_SAME)

    bad = {name for name, ok in hosts.each(checksums.are_finite, stored).items() if not ok}
    content = {
        "format": manifest.SINGLE if None in notes else manifest.DICT,
        "step": sum(note["step"] for note in notes.values()),
        "arrays": entries,
        "non_finite": [len(bad & params), len(bad - params)],
        **notes.get(None, {"states": notes, "data": encoded}),
    }
    # Orbax refuses arrays of size zero, which the manifest describes in full.
    return manifest.sealed(content), {name: x for name, x in stored.items() if x.size}


def _checked_record(member: Member) -> Json:
    """The record of a state's optimizer. Raises unless the state fits that, and can be stored."""
    engine, state = engine_of(member.optimizer("save")), member.state
    for keys, leaf in manifest.leaves_of(state).items():
        is_held = plain.is_numeric(leaf) or plain.is_plain(leaf) or plain.is_code(leaf)
        if not is_held or isinstance(leaf, jax.ShapeDtypeStruct):
            raise plain.refusal(keys, leaf)
    engine.read(Flat.of(state.params), state.opt_states)
    return record.record(engine.plan)
