"""One update in nfopt and in optax, and the check that both do the same work."""

from dataclasses import dataclass
from typing import Any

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
    equivalent: optax.GradientTransformation | optax.MultiSteps

    def peers(self, params: Params, grads: Params) -> tuple[Peer, Peer]:
        """nfopt's and optax's, compiled."""

        def optax_update(params: Params, grads: Params, states: Any) -> tuple[Any, Any]:
            updates, states = self.equivalent.update(grads, states, params)
            return optax.apply_updates(params, updates), states

        opt = nfopt.from_config(params, self.config)
        return (
            Peer(opt.init, opt.step, params, grads),
            Peer(self.equivalent.init, optax_update, params, grads),
        )

    def checked_peers(self, params: Params, grads: Params) -> tuple[Peer, Peer]:
        """The peers, after a few steps in which they agreed."""
        peers = self.peers(params, grads)
        check_agreement(self.title, params, *peers)
        return peers


ADAMW = Pair(
    "AdamW", {"opt": "AdamW", "lr": 0.01, "weight_decay": 0.1}, optax.adamw(0.01, weight_decay=0.1)
)


def check_agreement(title: str, start: Params, ours: Peer, theirs: Peer) -> None:
    """Stops the run unless both peers move every array alike."""
    ours.run(CHECKED_STEPS)
    theirs.run(CHECKED_STEPS)
    for module, arrays in start.items():
        for name, before in arrays.items():
            got, expected = (np.array(peer.params[module][name]) for peer in (ours, theirs))
            error = np.abs(got - expected).max() / np.abs(expected - np.asarray(before)).max()
            if not error <= TOLERANCE:
                raise SystemExit(
                    f"{title}: nfopt and optax differ by {error:.1e} in {module}/{name}"
                )
