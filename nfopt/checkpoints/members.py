"""What a caller passes as a checkpoint: one state, or a dict of states and plain data."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from nfopt.arrays import devices
from nfopt.arrays.trees import Keys
from nfopt.checkpoints.data import children
from nfopt.errors import NfoptError, brief, located, some
from nfopt.optimizers.base import Optimizer
from nfopt.train.state import TrainState

Optimizers = Optimizer | Mapping[str, Optimizer] | None


class Member(NamedTuple):
    """A state, with its key in the dict and its optimizer. A state on its own has no key."""

    name: str | None
    state: TrainState
    opt: Optimizer | None

    def located(self) -> contextlib.AbstractContextManager[None]:
        return located("" if self.name is None else f"State {brief(self.name)}")

    def place_in(self, checkpoint: str) -> str:
        return checkpoint if self.name is None else f"{checkpoint}, state {brief(self.name)},"

    def optimizer(self, task: str) -> Optimizer:
        if self.opt is None:
            raise NfoptError(f"To {task}, pass the optimizer: Checkpoints(directory, opt).")
        return self.opt


def checked_optimizers(opts: Any) -> Optimizers:
    if opts is None or isinstance(opts, Optimizer):
        return opts
    if not (isinstance(opts, Mapping) and opts):
        raise NfoptError(
            f"opt must be an nfopt optimizer, or a dict of them; got {_kind_of(opts)}."
        )
    for name, opt in _with_names(opts).items():
        if not isinstance(opt, Optimizer):
            got = type(opt).__name__
            raise NfoptError(f"opt[{brief(name)}] must be an nfopt optimizer, got a {got}.")
    return dict(opts)


def split(given: Any, opts: Optimizers) -> tuple[list[Member], dict[str, Any]]:
    """The states and the plain data, in an order that all hosts share."""
    states: dict[Any, TrainState]
    _refuse_cycles(given, (), ())
    if isinstance(given, TrainState):
        states, data = {None: given}, {}
    elif isinstance(given, Mapping) and given:
        items = sorted(_with_names(given).items())
        states = {name: x for name, x in items if isinstance(x, TrainState)}
        data = {name: x for name, x in items if name not in states}
    else:
        raise _no_state(_kind_of(given))
    paired = _paired([name for name, x in states.items() if x.opt_states is not None], opts)
    members = [Member(name, state, paired.get(name)) for name, state in states.items()]
    for member in members:
        with member.located():
            if any(map(devices.is_deleted, jax.tree.leaves(member.state))):
                raise NfoptError(
                    "This state was donated to a step. Use the one that the step returned."
                )
    return members, data


def split_whole(given: Any, opts: Optimizers) -> tuple[list[Member], dict[str, Any]]:
    """`split`, for a checkpoint that is to be saved, from which nothing may be missing."""
    members, data = split(given, opts)
    if not members:
        raise _no_state(f"a dict that has none under {some(data)}")
    for member in members:
        if member.state.opt_states is None:
            with member.located():
                raise NfoptError("Its opt_states are None. Save the state that the run trains.")
    names = [member.name for member in members]
    if isinstance(opts, Mapping) and (lacking := [name for name in opts if name not in names]):
        raise NfoptError(
            f"There is an optimizer for {some(lacking)}, but no TrainState under that key. Save "
            "all the states together."
        )
    return members, data


def _refuse_cycles(node: Any, keys: Keys, outer: tuple[int, ...]) -> None:
    if id(node) in outer:
        raise NfoptError(
            f"The {type(node).__name__} at {brief('/'.join(keys))} holds itself, and a checkpoint "
            "is a tree. Remove that reference."
        )
    for name, child in (children(node) or ({}, None))[0].items():
        _refuse_cycles(child, (*keys, name), (*outer, id(node)))


def _paired(names: list[Any], opts: Optimizers) -> Mapping[Any, Optimizer | None]:
    """The optimizers of these states. One that has no name serves a dict's only state."""
    if not isinstance(opts, Mapping):
        if opts is not None and len(names) > 1:
            raise NfoptError(
                f"The states {some(names)} need an optimizer each. Give Checkpoints a dict of "
                "them, with the same keys."
            )
        return dict.fromkeys(names, opts)
    if names == [None]:
        raise NfoptError(
            f"The optimizers are a dict of {some(opts)}, so pass a dict of states with those keys."
        )
    if lacking := [name for name in names if name not in opts]:
        raise NfoptError(
            f"There is no optimizer for {some(lacking)}: Checkpoints got {some(opts)}. Give it one "
            "under each state's key."
        )
    return opts


def _with_names(given: Mapping[Any, Any]) -> Mapping[str, Any]:
    if others := [name for name in given if not isinstance(name, str)]:
        raise NfoptError(f"The keys of a checkpoint's dict must be strings, got {some(others)}.")
    return given


def _no_state(got: str) -> NfoptError:
    return NfoptError(
        "A checkpoint holds an nfopt.TrainState(params, model_state, opt_states, rng, step), or a "
        f"dict with at least one; got {got}."
    )


def _kind_of(refused: Any) -> str:
    return "an empty dict" if isinstance(refused, Mapping) else f"a {type(refused).__name__}"
