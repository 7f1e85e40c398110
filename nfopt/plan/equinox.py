"""What the types of Equinox's layers say of their arrays. It is only there if the user has it."""

import sys
from typing import Any

import jax

from nfopt.arrays.trees import PyTree, key_name

_LAYERS = ("Linear", "Conv", "ConvTranspose", "GRUCell", "LSTMCell", "Embedding")
_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm")


def layer_layouts(params: PyTree) -> dict[str, str]:
    """By path, the layout of one layer. Any more axes come first, and are a stack's."""
    if (nn := sys.modules.get("equinox.nn")) is None:
        return {}
    types = tuple(getattr(nn, name) for name in (*_LAYERS, *_NORMS))
    return {
        "/".join(map(key_name, outer + inner)): _layout(nn, layer, key_name(inner[-1]))
        for outer, layer in jax.tree.leaves_with_path(params, lambda x: isinstance(x, types))
        if isinstance(layer, types)
        for inner, _ in jax.tree.leaves_with_path(layer)
        if len(inner) == 1 and key_name(inner[0]).startswith(("weight", "bias"))
    }


def _layout(nn: Any, layer: Any, name: str) -> str:
    if isinstance(layer, tuple(getattr(nn, x) for x in _NORMS)):
        return "o" * len(getattr(layer, "shape", (1,)))
    if isinstance(layer, nn.Embedding):
        return "io"
    window = getattr(layer, "num_spatial_dims", 0)
    return "oi" + "i" * window if name.startswith("weight") else "o" + "o" * window
