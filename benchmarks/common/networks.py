"""Losses for the parameters of models.py, in plain JAX with bfloat16 maths."""

from typing import Any

import jax
import jax.numpy as jnp

from common.models import Params

Arrays = dict[str, jax.Array]
HEAD_SIZE = 64


def _narrow(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


def _normed(p: Arrays, x: jax.Array, axis: Any = -1) -> jax.Array:
    return (
        jax.nn.standardize(x.astype(jnp.float32), axis).astype(x.dtype) * p["scale"] + p["offset"]
    )


def _linear(p: Arrays, x: jax.Array) -> jax.Array:
    return x @ p["w"] + p["b"]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(logs, labels[..., None], -1).mean()


def _layer(params: Params, prefix: str) -> Params:
    return {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}


def _transformer_block(x: jax.Array, p: Params) -> jax.Array:
    qkv = _linear(p["attention/qkv"], _normed(p["attention/norm"], x))
    q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, HEAD_SIZE), 3, axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x = x + _linear(p["attention/out"], attended.reshape(x.shape))
    return x + _linear(p["mlp/down"], jax.nn.gelu(_linear(p["mlp/up"], _normed(p["mlp/norm"], x))))


def gpt_loss(params: Params, key: Any, tokens: jax.Array) -> jax.Array:
    """Of predicting each token from those before it."""
    words, places = (_narrow(params[name]["embeddings"]) for name in ("tokens", "positions"))
    x = words[tokens[:, :-1]] + places[None, : tokens.shape[1] - 1]
    for index in range(len(params)):
        if layer := _layer(params, f"layer_{index}/"):
            x = _transformer_block(x, _narrow(layer))
    return cross_entropy(_normed(_narrow(params["final_norm"]), x) @ words.T, tokens[:, 1:])


def resnet_loss(params: Params, key: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    """With the statistics of the batch, of which no averages are kept."""
    params, (images, labels) = _narrow(params), batch

    def conv(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        w, layout = params[f"{name}/conv"]["w"], ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=layout)
        return _normed(params[f"{name}/norm"], x, axis=(0, 1, 2))

    x = jax.nn.relu(conv("stem", _narrow(images), 2))
    x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max(axis=(2, 4))
    for block in sorted({name.rsplit("/", 2)[0] for name in params if name.startswith("stage")}):
        is_first = f"{block}/shortcut/conv" in params
        stride = 2 if is_first and not block.startswith("stage_0") else 1
        branch = jax.nn.relu(conv(f"{block}/reduce", x))
        branch = conv(f"{block}/expand", jax.nn.relu(conv(f"{block}/spatial", branch, stride)))
        x = jax.nn.relu(branch + (conv(f"{block}/shortcut", x, stride) if is_first else x))
    return cross_entropy(_linear(params["head"], x.mean(axis=(1, 2))), labels)
