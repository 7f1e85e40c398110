"""Large decoders, and their loss."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common import networks
from common.models import Params

HEAD_SIZE = 128
LAYOUTS = {"layers/*": "si*o"}


class Model(NamedTuple):
    """A decoder with the shapes of Llama 2: gated MLPs, RMS norms, and an untied output."""

    width: int = 4096
    layers: int = 32
    hidden: int = 11008
    key_width: int = 4096
    words: int = 32000
    length: int = 2048
    is_stacked: bool = True  # or else each layer has arrays of its own, and there is no scan

    @property
    def size(self) -> int:
        return sum(x.size for x in self.shapes().values())

    def shapes(self) -> Params:
        width, keys = self.width, self.key_width
        layer = {"query": (width, width), "key": (width, keys), "value": (width, keys)}
        layer |= {"out": (width, width), "gate": (width, self.hidden), "up": (width, self.hidden)}
        layer |= {"down": (self.hidden, width), "norm_1": (width,), "norm_2": (width,)}
        shapes = {"tokens": (self.words, width), "norm": (width,), "head": (width, self.words)}
        for name, shape in layer.items():
            apart = {f"layers_{i}/{name}": shape for i in range(self.layers)}
            shapes |= {f"layers/{name}": (self.layers, *shape)} if self.is_stacked else apart
        return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


MODEL_7B, MODEL_70B = Model(), Model(8192, 80, 28672, 1024)
WIDE_MLP, MODEL_1B = Model(3584, 28, 18944, 512), Model(2048, 22, 5632, 256)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal, for a few queries at a time: like a fused kernel, it never holds all the scores."""

    @jax.checkpoint
    def of_block(start: jax.Array) -> jax.Array:
        mask = start + jnp.arange(size)[:, None] >= jnp.arange(length)
        queries = jax.lax.dynamic_slice_in_dim(q, start, size, axis=1)
        return jax.nn.dot_product_attention(queries, k, v, mask=mask[None, None])

    length, size = q.shape[1], min(q.shape[1], 256)
    return jnp.moveaxis(jax.lax.map(of_block, jnp.arange(0, length, size)), 0, 1).reshape(q.shape)


def loss(params: Params, key: Any, tokens: jax.Array) -> jax.Array:
    """In bfloat16, with remat. Activations are split by example, and the wide ones over `model`."""
    axes = jax.sharding.get_abstract_mesh().auto_axes  # Without FSDP, the loss sees one slice.
    wide = "model" if "model" in axes else None

    def placed(x: jax.Array, outputs: Any = None) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, jax.P("data", None, outputs)) if axes else x

    def times(x: jax.Array, w: jax.Array, outputs: Any = None) -> jax.Array:
        return placed(x @ w.astype(x.dtype), outputs)

    def normed(x: jax.Array, gain: jax.Array) -> jax.Array:
        mean = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
        return (x * jax.lax.rsqrt(mean + 1e-6) * gain).astype(x.dtype)

    def block(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
        h = normed(x, p["norm_1"])
        q, k, v = (
            times(h, p[name], wide).reshape(*x.shape[:2], -1, HEAD_SIZE)
            for name in ("query", "key", "value")
        )
        x += times(attention(q, k, v).reshape(x.shape), p["out"])
        h = normed(x, p["norm_2"])
        gated = jax.nn.silu(times(h, p["gate"], wide)) * times(h, p["up"], wide)
        return x + times(gated, p["down"]), None

    x = params["tokens"].astype(jnp.bfloat16)[tokens[:, :-1]]
    x, modules = placed(x), collections.defaultdict(dict)
    for module, _, name in (path.partition("/") for path in params if "/" in path):
        modules[module][name] = params[f"{module}/{name}"]
    if "layers" in modules:
        x, _ = jax.lax.scan(jax.checkpoint(block), x, modules.pop("layers"))
    for i in range(len(modules)):
        x, _ = jax.checkpoint(block)(x, modules[f"layers_{i}"])
    return networks.cross_entropy(times(normed(x, params["norm"]), params["head"]), tokens[:, 1:])
