"""Restoring into a template: what must fit, and where each array goes."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices
from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import RESERVED, Flat, Keys, is_array, map_floats, nest
from nfopt.checkpoints import adopting, arrays, axis, manifest, older, plain
from nfopt.checkpoints.manifest import Json
from nfopt.engine import forms
from nfopt.errors import NfoptError, some
from nfopt.optimizers.base import Optimizer
from nfopt.train import scaling
from nfopt.train.state import TrainState

_WINDOW = "window_model_state"


class Template:
    """A template that is known to fit a manifest.

    One without optimizer states asks for a part: its fields that are `None` are not read.

    Attributes:
        entries: Those of the manifest's arrays that are to be read.
        shardings: By name, those of the arrays that go to devices; `None` for the default one.

    Args:
        adopter: The optimizer that is to adopt the saved states, if one is.
        moved: From `older.moved_by_boxes`, for a warning.
    """

    def __init__(
        self, like: TrainState, content: Json, adopter: Optimizer | None, moved: Sequence[str] = ()
    ) -> None:
        if adopter or not any(entry["keys"][0] == _WINDOW for entry in content["arrays"]):
            like = like._replace(window_model_state=None)  # A train step makes it anew.
        self._marked = axis.marker(like, content)
        content, self._form = _asked_for(like, content), forms.Form.of(like.opt_states)
        like = self._whole = like._replace(opt_states=forms.as_stored(like.opt_states))
        self._unsaved = _unsaved(like, content)
        if self._unsaved:
            like = like._replace(loss_scale=None)
        self._moved, self.entries = moved, content["arrays"]
        self._like, self._content, self._adopter = like, content, adopter
        lead = () if self._marked is None else self._marked.shape[:1]
        kept, carriers = content.get("axis"), axis.carriers(like, lead)
        fits_axis = kept is not None and lead == (kept["length"],)
        self._cut = set() if kept is None or fits_axis else _to_cut(kept, lead)
        self._rows: int | slice = 0  # that the template gets of those
        if own_rows := axis.rows_of_this_host(kept, self._marked):
            self._rows, fits_axis = own_rows, True
        left = list(lead) if own_rows else []
        entries = [
            entry | {"shape": left + entry["shape"][1:]}
            if tuple(entry["keys"]) in self._cut
            else entry
            for entry in content["arrays"]
        ]
        shapes = {tuple(entry["keys"]): entry["shape"] for entry in entries}
        as_stored = set(map(tuple, kept["arrays"])) if kept and fits_axis else set()
        if ("opt_states", RESERVED, "count") in as_stored:  # then all are
            as_stored = set(carriers)
        self._spread = {
            keys: leaf
            for keys, leaf in carriers.items()
            if keys == ("step",) or not (keys in as_stored or _is_whole(keys, leaf, shapes))
        }
        one = manifest.with_leaves(like, {k: axis.one_entry(x) for k, x in self._spread.items()})
        self._one = one
        has_step = like.step is not None or like.opt_states is not None
        self._step: Any = _step_like(content["step"], one.step) if has_step else None

        loose = ("step", "opt_states", "ema_model_state") if adopter else ("step",)
        self._wanted = {k: x for k, x in manifest.leaves_of(self._one).items() if k[0] not in loose}
        self._plain = plain.values(content["plain"])
        manifest.check_fit(
            [self._as_read(entry) for entry in entries if entry["keys"][0] not in loose],
            {k: x for k, x in self._plain.items() if k[0] not in loose},
            self._wanted,
            content["omits"],
        )
        self.shardings = {
            entry["name"]: arrays.read_sharding(leaf)
            for entry in entries
            if not (self._spread.keys() - {("step",)} or tuple(entry["keys"]) in self._cut)
            and arrays.is_for_devices(leaf := self._wanted.get(tuple(entry["keys"])))
        }

    def fill(self, stored: Json) -> TrainState:
        """The state from its arrays by name, which it takes out of `stored`."""
        leaves = {k: plain.typed_like(x, self._wanted.get(k)) for k, x in self._plain.items()}
        for entry in self.entries:
            keys, array = tuple(entry["keys"]), stored.pop(entry["name"])
            array = array[self._rows, ...] if keys in self._cut else array
            like = self._wanted.get(keys)
            array = array if self._as_read(entry) is entry else array.astype(jnp.bfloat16)
            # What is to be spread waits on the host, where it takes no room from a device.
            waits = keys in self._spread or (keys[0] == "opt_states" and self._spreads_states)
            is_ready = waits and not entry["key_impl"]
            leaves[keys] = array if is_ready else arrays.shaped_like(array, like, entry["key_impl"])
        found = {keys: leaves[keys] for keys in self._wanted if keys in leaves}
        state = manifest.with_leaves(self._one, found)._replace(step=self._step)
        if self._adopter:
            state = self._adopted(self._adopter, state, leaves)
        if self._spread or self._unsaved:
            state = self._complete(state)
        return state._replace(opt_states=self._form.put_on(state.opt_states))

    def _as_read(self, entry: Json) -> Json:
        return older.narrowed(entry, self._wanted.get(tuple(entry["keys"])))

    def _complete(self, state: TrainState) -> TrainState:
        """The state with the template's device axis, and with what was not saved."""
        values, likes = manifest.leaves_of(state), manifest.leaves_of(self._whole)
        values |= {k: axis.spread(values[k], x, self._marked) for k, x in self._spread.items()}
        for keys, value in self._unsaved.items():
            if self._marked is not None and likes[keys].ndim > value.ndim:
                values[keys] = axis.spread(value, likes[keys], self._marked)
            else:
                values[keys] = arrays.shaped_like(value, likes[keys], None)
        return manifest.with_leaves(self._whole, values)

    def warn(self, place: str) -> None:
        """Says what the result has not got from the checkpoint."""
        omitted = (
            k for k, x in self._wanted.items() if plain.was_omitted(x, self._content["omits"])
        )
        stored = {tuple(entry["keys"]) for entry in self.entries}
        omitted = (k for k in omitted if k not in stored and not plain.is_plain(self._wanted[k]))
        if paths := ["/".join(keys) for keys in omitted]:
            warnings.warn(
                f"{place} is from a release that did not save the object at {some(paths)}, so that "
                "comes from the template.",
                stacklevel=4,
            )
        if self._moved:
            warnings.warn(
                f"{place} is from nfopt 0.1, whose globs missed the arrays in Flax's metadata "
                f"boxes. They now fit, so {'; '.join(self._moved[:6])}. A parameter whose buffers "
                "no longer fit starts afresh.",
                stacklevel=4,
            )
        if self._cut and not axis.only_model_states(self._content["axis"]):
            warnings.warn(
                f"{place} holds {self._content['axis']['length']} replicas that differ, and the "
                "template has another number. Taking the first.",
                stacklevel=4,
            )

    @property
    def _spreads_states(self) -> bool:
        return ("opt_states", RESERVED, "count") in self._spread

    def _adopted(self, opt: Optimizer, state: TrainState, leaves: dict[Keys, Any]) -> TrainState:
        old, like = nested(leaves, []).opt_states, self._one
        states = adopting.adopted(opt, state.params, old, self._content["optimizer"])
        averaged = None
        if like.ema_model_state is not None:
            start = Flat.of(map_floats(widen, state.model_state))
            saved = {"/".join(k[1:]): x for k, x in leaves.items() if k[0] == "ema_model_state"}
            averaged = jax.tree.map(
                lambda x: jnp.array(x) if plain.is_numeric(x) else x, start.rebuild(saved)
            )
        moved = jax.tree.map(
            lambda x, like: arrays.shaped_like(x, like, None) if devices.sharding_of(like) else x,
            (forms.as_stored(states), averaged),
            (like.opt_states, like.ema_model_state),
        )
        states = jax.device_get(moved[0]) if self._spreads_states else moved[0]
        return state._replace(opt_states=states, ema_model_state=moved[1])


def without_template(content: Json, stored: Json) -> TrainState:
    cut = axis.only_model_states(content.get("axis"))
    stored |= {
        x["name"]: stored[x["name"]][0, ...] for x in content["arrays"] if tuple(x["keys"]) in cut
    }
    leaves = {
        tuple(entry["keys"]): arrays.shaped_like(stored.pop(entry["name"]), None, entry["key_impl"])
        for entry in content["arrays"]
    }
    return nested(leaves | plain.values(content["plain"]), content["empty"])


def nested(leaves: dict[Keys, Any], empty: list[str]) -> TrainState:
    fields = nest((keys[:-1], {keys[-1]: leaf}) for keys, leaf in leaves.items())
    absent: dict[str, Any] = {name: {} if name in empty else None for name in TrainState._fields}
    return TrainState(**{**absent, **fields})


def _asked_for(like: TrainState, content: Json) -> Json:
    """The manifest, without the fields that a template leaves out."""
    optional = TrainState._fields if like.opt_states is None else ("loss_scale", _WINDOW)
    fields = {n for n, tree in like._asdict().items() if tree is not None or n not in optional}
    lists = ("arrays", "plain")
    return content | {name: [x for x in content[name] if x["keys"][0] in fields] for name in lists}


def _unsaved(like: TrainState, content: Json) -> dict[Keys, np.ndarray]:
    """What a template may have and a checkpoint lack, each as it starts, without a device axis."""
    if not like.loss_scale or any(entry["keys"][0] == "loss_scale" for entry in content["arrays"]):
        return {}
    return {("loss_scale", name): x for name, x in scaling.like(like.loss_scale).items()}


def _is_whole(keys: Keys, leaf: Any, shapes: dict[Keys, list[int]]) -> bool:
    """Whether an array of the model state only happens to be as long as the axis."""
    return keys[0] in axis.MODEL_STATES and shapes.get(keys) == manifest.type_of(leaf)["shape"]


def _to_cut(kept: Json, lead: tuple[int, ...]) -> Collection[Keys]:
    """The arrays of which a template with another axis gets the first entry."""
    if not kept["replicas"]:
        paths = some(("/".join(keys) for keys in kept["arrays"]), 2)
        raise NfoptError(
            f"It holds {kept['length']} runs along a leading axis, at {paths}, and the template "
            f"holds {lead[0] if lead else 1}. Pass a template with the same axis, or call "
            "restore() without one and pick from the result."
        )
    return set(map(tuple, kept["arrays"]))


def _step_like(step: int, like: Any) -> Any:
    """The step in the template's type: a loop's first is often an `int`, and its later ones not."""
    if plain.is_numeric(like) and (is_array(like) or isinstance(like, int)):
        wanted = manifest.type_of(like)
        number = np.asarray(step).astype(wanted["dtype"])
        if not wanted["shape"] and number.item() == step:
            return arrays.shaped_like(number, like, None)
    got = repr(like)[:80]
    raise NfoptError(f"The template's step must be a number that can hold {step}, got {got}.")
