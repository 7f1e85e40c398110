"""The optimizer module of DeepMind's NFNets code: `from nfopt import nfnets as optim`.

The classes are nfopt's, with one difference. NFNets makes bfloat16 params, and relies on its first
step to turn them into float32 ones. These do that too, where nfopt's own keep the dtype. They
refuse settings that NFNets reads otherwise than nfopt.

Examples:
    >>> import jax.numpy as jnp
    >>> from nfopt import nfnets as optim
    >>> opt = optim.SGD(params := {"w": jnp.ones(2, jnp.bfloat16)}, lr=0.001)
    >>> opt.step(params, {"w": jnp.ones(2)}, opt.states())[0]
    {'w': Array([0.999, 0.999], dtype=float32)}
"""

from nfopt.compat.nfnets_classes import add_members
from nfopt.optimizers import base, classes, hybrid
from nfopt.rules.agc import compute_norm, unitwise_norm
from nfopt.schedules import CosineDecay, Schedule, WarmupCosineDecay, WarmupExpDecay

__all__ = [
    "SGD",
    "SGD_AGC",
    "Adam",
    "CosineDecay",
    "Fromage",
    "Hybrid",
    "Optimizer",
    "RMSProp",
    "Schedule",
    "WarmupCosineDecay",
    "WarmupExpDecay",
    "compute_norm",
    "unitwise_norm",
]


class Optimizer(base.Optimizer):
    """`nfopt.Optimizer`, whose step promotes 16-bit params as NFNets' does."""

    _nfopt_promotes = True


class SGD(Optimizer, classes.SGD):
    """`nfopt.SGD`, with NFNets' promotion."""


class SGD_AGC(Optimizer, classes.SGD_AGC):
    """`nfopt.SGD_AGC`, with NFNets' promotion."""


class Adam(Optimizer, classes.Adam):
    """`nfopt.Adam`, with NFNets' promotion."""


class RMSProp(Optimizer, classes.RMSProp):
    """`nfopt.RMSProp`, with NFNets' promotion."""


class Fromage(Optimizer, classes.Fromage):
    """`nfopt.Fromage`, with NFNets' promotion."""


class Hybrid(Optimizer, hybrid.Hybrid):
    """`nfopt.Hybrid`, with NFNets' promotion."""


for _class in (SGD, SGD_AGC, Adam):  # so that their `update_param` refuses those settings too
    add_members(_class, _class.__nfopt_rule__())  # type: ignore[arg-type]
