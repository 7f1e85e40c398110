"""One update in nfopt and in optax, and the check that both do the same work."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from models import Params
from timing import Peer

import nfopt

CHECKED_STEPS = 3
TOLERANCE = 1e-3  # of the distance that an array moves in those steps


@dataclass(frozen=True)
class Pair:
    """One update, spelled for both libraries."""

    title: str
    config: dict[str, Any]
    equivalent: optax.GradientTransformation | optax.MultiSteps | None

    def ours(self, params: Params, grads: Params, packed: bool = False) -> Peer:
        opt = nfopt.from_config(params, self.config)
        init = (lambda params: opt.pack(opt.init(params))) if packed else opt.init
        return Peer(init, opt.step, params, grads)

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
    "AdamW", {"opt": "AdamW", "lr": 0.01, "weight_decay": 0.1}, optax.adamw(0.01, weight_decay=0.1)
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
                got, expected = np.array(ours.params[module][name]), np.array(theirs[module][name])
                error, moved = np.abs(got - expected).max(), np.abs(expected - before).max()
                if not error <= tolerance * moved:
                    raise SystemExit(
                        f"{title}: nfopt and {other_name} differ by {error:.1e} in "
                        f"{module}/{name}, which moved by {moved:.1e}"
                    )


def with_lookahead(k: int) -> Pair:
    """optax keeps the slow weights among the params. Here they ride in its state instead."""
    wrapper = optax.lookahead(ADAMW.equivalent, sync_period=k, slow_step_size=0.5)

    def init(params: Any) -> Any:
        slow = jax.tree.map(jnp.copy, params)
        return slow, wrapper.init(optax.LookaheadParams(params, slow))

    def update(grads: Any, states: Any, params: Any) -> tuple[Any, Any]:
        slow, state = states
        updates, state = wrapper.update(grads, state, optax.LookaheadParams(params, slow))
        return updates.fast, (optax.apply_updates(slow, updates.slow), state)

    config = ADAMW.config | {"lookahead": {"alpha": 0.5, "k": k}}
    return Pair("Lookahead", config, optax.GradientTransformation(init, update))
