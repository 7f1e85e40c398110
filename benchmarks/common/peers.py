"""One update in nfopt and in optax, and the check that both do the same work."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import nfopt
from common.models import Params
from common.timing import Init, Peer, Update

optax = importlib.import_module("optax") if importlib.util.find_spec("optax") else None

CHECKED_STEPS = 3
TOLERANCE = 1e-3  # of the distance that an array moves in those steps


@dataclass(frozen=True)
class Pair:
    """One update, spelled for both libraries."""

    title: str
    config: dict[str, Any]
    in_optax: Callable[[], Any] | None

    @functools.cached_property
    def equivalent(self) -> Any:
        """optax's transformation; `None` if it has none, or is not installed."""
        return self.in_optax() if optax and self.in_optax else None

    def updates(self, params: Params, packed: bool = False) -> dict[str, tuple[Init, Update]]:
        """By peer: nfopt, with packed states too if asked, and optax if it can."""
        opt = nfopt.from_config(params, self.config)
        updates = {"nfopt": (opt.init, opt.step)}
        if packed:
            updates["packed"] = (lambda params: opt.pack(opt.init(params)), opt.step)
        if self.equivalent:
            updates["optax"] = (self.equivalent.init, self.optax_step)
        return updates

    def ours(self, params: Params, grads: Params, packed: bool = False) -> Peer:
        return Peer(*self.updates(params, packed)["packed" if packed else "nfopt"], params, grads)

    def theirs(self, params: Params, grads: Params) -> Peer:
        return Peer(self.equivalent.init, self.optax_step, params, grads)

    def optax_step(self, params: Params, grads: Params, states: Any) -> tuple[Any, Any]:
        updates, states = self.equivalent.update(grads, states, params)
        return optax.apply_updates(params, updates), states

    def peers(self, params: Params, grads: Params) -> tuple[Peer, Peer]:
        """nfopt's and optax's, compiled."""
        return self.ours(params, grads), self.theirs(params, grads)

    def checked_peers(self, params: Params, grads: Params) -> tuple[Peer, Peer]:
        """The peers, after a few steps in which they agreed."""
        ours, theirs = self.peers(params, grads)
        check_agreement(self.title, params, ours, {"optax": theirs})
        return ours, theirs


ADAMW = Pair(
    "AdamW",
    {"opt": "AdamW", "lr": 0.01, "weight_decay": 0.1},
    lambda: optax.adamw(0.01, weight_decay=0.1),
)


def check_agreement(
    title: str,
    start: Params,
    ours: Peer,
    others: Mapping[str, Any],
    steps: int = CHECKED_STEPS,
    tolerance: float = TOLERANCE,
) -> None:
    """Stops the run unless all peers move every array alike."""
    ours.run(steps)
    for other_name, other in others.items():
        other.run(steps)
        theirs = other.params
        for module, arrays in start.items():
            for name, before in arrays.items():
                got, expected = ours.params[module][name], theirs[module][name]
                error, moved = map(float, _distances(got, expected, before))
                if not error <= tolerance * moved:
                    raise SystemExit(
                        f"{title}: nfopt and {other_name} differ by {error:.1e} in "
                        f"{module}/{name}, which moved by {moved:.1e}"
                    )


@jax.jit
def _distances(got: jax.Array, expected: jax.Array, before: jax.Array) -> tuple[Any, Any]:
    return jnp.abs(got - expected).max(), jnp.abs(expected - before).max()


def with_lookahead(k: int) -> Pair:
    """optax keeps the slow weights among the params. Here they ride in its state instead."""

    def wrapper() -> Any:
        return optax.lookahead(ADAMW.equivalent, sync_period=k, slow_step_size=0.5)

    def init(params: Any) -> Any:
        slow = jax.tree.map(jnp.copy, params)
        return slow, wrapper().init(optax.LookaheadParams(params, slow))

    def update(grads: Any, states: Any, params: Any) -> tuple[Any, Any]:
        slow, state = states
        updates, state = wrapper().update(grads, state, optax.LookaheadParams(params, slow))
        return updates.fast, (optax.apply_updates(slow, updates.slow), state)

    config = ADAMW.config | {"lookahead": {"alpha": 0.5, "k": k}}
    return Pair("Lookahead", config, lambda: optax.GradientTransformation(init, update))
