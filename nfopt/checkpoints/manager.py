"""Saving a run, and resuming it."""

import os
import warnings
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nfopt.arrays import devices
from nfopt.arrays.dtypes import widen
from nfopt.arrays.trees import RESERVED, Flat, is_array, map_floats, nest
from nfopt.checkpoints import arrays, manifest, record
from nfopt.checkpoints.manifest import DamageError, Json
from nfopt.engine import layout, packing
from nfopt.errors import NfoptError, located
from nfopt.hypers import Hyper
from nfopt.optimizers.base import Optimizer
from nfopt.train.body import TrainState

if TYPE_CHECKING:
    from nfopt.checkpoints.folder import Folder


class Checkpoints:
    """The checkpoints of one run. Needs the extra `nfopt[checkpoint]`, which brings Orbax.

        with nfopt.Checkpoints("runs/a", opt) as checkpoints:
            state = checkpoints.restore(state) or state
            ...
            checkpoints.save(state, background=True)

    A checkpoint holds no device axis and no pickle, and a checksum for every array. With several
    hosts, every process makes the same calls, on a folder that all of them can reach.

    Args:
        directory: A local path, or a URL that Orbax supports, such as `gs://bucket/run`.
        opt: The run's optimizer. Without one, checkpoints can be read but not written.
        keep: How many of the newest to keep. `None` keeps all.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        opt: Optimizer | None = None,
        *,
        keep: int | None = 3,
    ) -> None:
        Hyper(within="[1, inf)", kind="whole", optional=True).check("keep", keep)
        if opt is not None and not isinstance(opt, Optimizer):
            raise NfoptError(f"opt must be an nfopt optimizer, got a {type(opt).__name__}.")
        self._folder, self._opt = open_folder(directory, keep and int(keep)), opt
        self._damaged: set[int] = set()
        self._sound: int | None = None  # the step last written or read

    def steps(self) -> list[int]:
        """The steps that have a finished checkpoint, oldest first."""
        return self._folder.steps()

    def save(self, state: TrainState, *, background: bool = False) -> None:
        """Saves the state under its `step`, atomically. It may carry pmap's device axis.

        Args:
            state: From a train step; or, for a hand-written loop,
                `TrainState(params, model_state, opt_states, rng, step)`.
            background: Returns once the arrays have left the devices, so that the state can be
                donated. A failure is then raised by the next `save`, `wait` or `close`.
        """
        opt = self._optimizer("save")
        state = _unpacked(_without_device_axis(state))
        opt._checked(Flat.of(state.params), state.opt_states)
        Hyper(within="[0, inf)", kind="whole").check("step", np.asarray(state.step).tolist())
        step = int(state.step)
        content, stored = manifest.build(state, step, record.record(opt._plan))
        self.wait()
        while self._damaged:
            self._folder.set_aside(self._damaged.pop())
        for other in [other for other in reversed(self.steps()) if other >= step]:
            try:
                if self._verified(other) == content:
                    return
            except DamageError as error:
                warnings.warn(f"{self._damage(other, error)} Setting it aside.", stacklevel=2)
                self._folder.set_aside(other)
                continue
            raise NfoptError(
                f"Cannot save step {step}: {self._folder.path} already has another state of step "
                f"{other}. Resume from it with restore, or save to a new folder."
            )
        self._folder.write(step, content, stored)
        self._sound = step
        if not background:
            self.wait()

    def restore(
        self, like: TrainState | None = None, *, step: int | None = None, adopt: bool = False
    ) -> TrainState | None:
        """The newest sound checkpoint, or `None` if the folder has none at all.

        A damaged checkpoint is passed over with a warning. The next `save` moves it into the
        subfolder `damaged`. If all are damaged, that is an error.

        Args:
            like: A state of arrays or shapes, such as a train step's first. The result has its
                containers, device axis and shardings. Paths, shapes and dtypes must match exactly,
                but `step` may be any integer. Without it, the result holds nested dicts, and the
                optimizer is not compared.
            step: This step and no other.
            adopt: Takes the saved optimizer states through `opt.adopt`, where they would be
                refused because the optimizer has changed.
        """
        if adopt and like is None:
            raise NfoptError("adopt=True needs a template: restore(state, adopt=True).")
        self.wait()
        steps = self.steps()
        if step is not None and step not in steps:
            raise NfoptError(f"{self._folder.path} has no step {step}. Its steps are {steps}.")
        reports: dict[int, str] = {}
        for candidate in reversed(steps) if step is None else [step]:
            with located(self._place(candidate)):
                try:
                    state = self._read(candidate, like, adopt)
                except DamageError as error:
                    reports[candidate] = self._damage(candidate, error)
                    continue
            if reports:
                self._damaged.update(reports)
                report = " ".join(reports.values())
                warnings.warn(f"{report} Restoring step {candidate} instead.", stacklevel=2)
            self._sound = candidate
            return state
        if reports:
            fix = "Restore another step." if step is not None else "No sound checkpoint is left."
            raise NfoptError(f"{' '.join(reports.values())} {fix}")
        return None

    def wait(self) -> None:
        """Waits for a background save, and raises if it failed."""
        self._folder.wait()

    def close(self) -> None:
        """Waits, and frees Orbax's threads."""
        self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _optimizer(self, task: str) -> Optimizer:
        if self._opt is None:
            raise NfoptError(f"To {task}, pass the optimizer: Checkpoints(directory, opt).")
        return self._opt

    def _place(self, step: int) -> str:
        return f"Checkpoint {self._folder.path / str(step)}"

    def _damage(self, step: int, error: DamageError) -> str:
        return f"{self._place(step)} is damaged: {error}."

    def _verified(self, step: int) -> Json:
        """The manifest of a checkpoint whose arrays are sound."""
        content = self._folder.read_manifest(step)
        if step != self._sound:
            for entry in content["arrays"]:  # One at a time, as all may not fit in a host.
                self._folder.read_arrays(step, [entry], {})
        return content

    def _read(self, step: int, like: TrainState | None, adopt: bool) -> TrainState:
        content = self._folder.read_manifest(step)
        if like is None:
            return _nested(self._leaves(step, content["arrays"], {}), content["empty"])
        template = _unpacked(_without_device_axis(like, shapes_only=True))
        entries = content["arrays"]
        loose = ("step", "opt_states", "ema_model_state") if adopt else ("step",)
        if self._opt is not None and not adopt:
            _check_optimizer(content["optimizer"], record.record(self._opt._plan))
        wanted = {k: x for k, x in manifest.leaves_of(template).items() if k[0] not in loose}
        manifest.check_fit([entry for entry in entries if entry["keys"][0] not in loose], wanted)
        leaves = self._leaves(step, entries, wanted)
        state = Flat.of(template).rebuild({"/".join(keys): leaves[keys] for keys in wanted})
        state = state._replace(step=_step_like(step, template.step))
        if adopt:
            state = self._adopted(state, leaves, template)
        state = state._replace(opt_states=packing.pack_like(state.opt_states, like.opt_states))
        return _with_device_axis(state, like)

    def _leaves(self, step: int, entries: list[Json], like: dict[Any, Any]) -> dict[Any, Any]:
        likes = {entry["name"]: like.get(tuple(entry["keys"])) for entry in entries}
        shardings = {
            name: arrays.read_sharding(leaf)
            for name, leaf in likes.items()
            if arrays.is_for_devices(leaf)
        }
        stored = self._folder.read_arrays(step, entries, shardings)
        return {
            tuple(e["keys"]): arrays.shaped_like(
                stored.pop(e["name"]), likes[e["name"]], e["key_impl"]
            )
            for e in entries
        }

    def _adopted(self, state: TrainState, leaves: dict[Any, Any], like: TrainState) -> TrainState:
        states = self._optimizer("adopt").adopt(state.params, _nested(leaves, []).opt_states)
        averaged = None
        if like.ema_model_state is not None:
            start = Flat.of(map_floats(widen, state.model_state))
            saved = {"/".join(k[1:]): x for k, x in leaves.items() if k[0] == "ema_model_state"}
            averaged = jax.tree.map(jnp.array, start.rebuild(saved))
        new = (states, averaged)
        moved = jax.tree.map(
            lambda x, like: arrays.shaped_like(x, like, None) if devices.placement(like) else x,
            new,
            (like.opt_states, like.ema_model_state),
        )
        return state._replace(opt_states=moved[0], ema_model_state=moved[1])


def open_folder(directory: str | os.PathLike[str], keep: int | None) -> "Folder":
    try:
        from nfopt.checkpoints.folder import Folder
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Checkpoints need Orbax. Install orbax-checkpoint, or nfopt's `checkpoint` extra."
        ) from error
    return Folder(directory, keep)


def _check_optimizer(saved: Json, now: Json) -> None:
    if found := record.differences(saved, now):
        more = f"; and {len(found) - 6} more" if len(found) > 6 else ""
        raise NfoptError(
            f"It was saved with another optimizer: {'; '.join(found[:6])}{more}. If that is meant, "
            "call restore(state, adopt=True), which keeps all that opt.adopt can."
        )


def _step_like(step: int, like: Any) -> Any:
    """The step in the template's type: a loop's first is often an `int`, and its later ones not."""
    if is_array(like) or isinstance(like, int):
        wanted = manifest.type_of(like)
        number = np.asarray(step).astype(wanted["dtype"])
        if not wanted["shape"] and number.item() == step:
            return arrays.shaped_like(number, like, None)
    raise NfoptError(f"The template's step must be a number that can hold {step}, got {like!r}.")


def _nested(leaves: dict[Any, Any], empty: list[str]) -> TrainState:
    fields = nest((keys[:-1], {keys[-1]: leaf}) for keys, leaf in leaves.items())
    absent: dict[str, Any] = {name: {} if name in empty else None for name in TrainState._fields}
    return TrainState(**{**absent, **fields})


def _fields_with_axis(state: Any) -> list[str]:
    """A hand-written pmap loop may keep its key and step on the host."""
    if not isinstance(state, TrainState):
        raise NfoptError(
            "A checkpoint holds an nfopt.TrainState(params, model_state, opt_states, rng, step); "
            f"got a {type(state).__name__}."
        )
    if any(map(devices.is_deleted, jax.tree.leaves(state))):
        raise NfoptError("This state was donated to a step. Use the one that the step returned.")
    if not layout.device_axis(state.opt_states):
        return []
    fields = ["params", "model_state", "opt_states", "ema_model_state"]
    if state.rng is not None and len(manifest.type_of(state.rng)["shape"]) > 1:
        fields.append("rng")
    return [*fields, "step"] if np.ndim(state.step) else fields


def _without_device_axis(state: TrainState, shapes_only: bool = False) -> TrainState:
    fields = {name: getattr(state, name) for name in _fields_with_axis(state)}
    if shapes_only:
        return state._replace(**jax.tree.map(_shape_on_one_device, fields))
    if "rng" in fields and np.ptp(np.asarray(arrays.raw(state.rng)), axis=0).any():
        raise NfoptError(
            "The devices have different keys, and a checkpoint holds one. Save the key that they "
            "come from, and derive theirs with jax.random.fold_in."
        )
    return state._replace(**devices.gather(fields))


def _unpacked(state: TrainState) -> TrainState:
    return state._replace(opt_states=packing.unpack(state.opt_states))


def _shape_on_one_device(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) if is_array(leaf) else leaf


def _with_device_axis(state: TrainState, like: TrainState) -> TrainState:
    fields = {name: getattr(state, name) for name in _fields_with_axis(like)}
    if not fields:
        return state
    mesh = devices.mesh_along(like.opt_states[RESERVED]["count"])
    spread = jax.tree.map(lambda x: devices.replicate(x, mesh) if is_array(x) else x, fields)
    return state._replace(**spread)
