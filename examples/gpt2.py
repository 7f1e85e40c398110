"""GPT-2 in Haiku, with scanned layers, and its weights as `transformers` stores them.

Radford et al., "Language Models are Unsupervised Multitask Learners", 2019. It has no dropout.
Whatever the params' dtype, it computes in float32: GPT-2's logits lie near -60, where bfloat16
moves in steps of 0.25.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_THEIR_MODULES = {
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_MASKS = (".attn.bias", ".attn.masked_bias")  # Older files hold the causal mask among the weights.


@dataclasses.dataclass(frozen=True)
class Config:
    """The keys of a `config.json` that decide the logits, with the defaults of `transformers`."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> "Config":
        if keys.get("model_type", "gpt2") != "gpt2":
            raise ValueError(f"not a GPT-2: its model_type is {keys['model_type']!r}")
        config = cls(**{x.name: keys[x.name] for x in dataclasses.fields(cls) if x.name in keys})
        if config.activation_function not in ACTIVATIONS:
            raise ValueError(f"add {config.activation_function!r} to ACTIVATIONS in {__file__}")
        return config


def norm(config: Config, name: str) -> hk.LayerNorm:
    return hk.LayerNorm(-1, True, True, eps=config.layer_norm_epsilon, name=name)


def block(config: Config, x: jax.Array, layer: jax.Array) -> tuple[jax.Array, None]:
    width = config.n_embd
    qkv = hk.Linear(3 * width, name="qkv")(norm(config, "ln_1")(x))
    q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * config.n_head, -1), 3, axis=2)
    if config.scale_attn_by_inverse_layer_idx:
        q /= layer + 1
    scale = None if config.scale_attn_weights else 1.0
    attended = jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True)
    x += hk.Linear(width, name="out")(attended.reshape(x.shape))
    hidden = hk.Linear(config.n_inner or 4 * width, name="up")(norm(config, "ln_2")(x))
    return x + hk.Linear(width, name="down")(ACTIVATIONS[config.activation_function](hidden)), None


def gpt2(config: Config) -> hk.Transformed:
    """Its `apply(params, ids)` gives the logits of the token after each of `ids`."""

    def forward(ids: jax.Array) -> jax.Array:
        words = hk.Embed(config.vocab_size, config.n_embd, name="wte")
        places = hk.Embed(config.n_positions, config.n_embd, name="wpe")
        x = words(ids).astype(jnp.float32) + places.embeddings[: ids.shape[1]].astype(jnp.float32)
        stack = hk.layer_stack(config.n_layer, with_per_layer_inputs=True, name="h")
        x, _ = stack(hk.remat(functools.partial(block, config)))(x, jnp.arange(config.n_layer))
        if not config.tie_word_embeddings:
            words = hk.Embed(config.vocab_size, config.n_embd, name="lm_head")
        return jnp.einsum("btd,vd->btv", norm(config, "ln_f")(x), words.embeddings)

    return hk.without_apply_rng(hk.transform(forward))


def probe(config: Config) -> np.ndarray:
    """Ids on which to compare with PyTorch. No library's generator decides them."""
    return (np.arange(min(16, config.n_positions))[None] ** 3 + 1) % config.vocab_size


def from_torch(config: Config, weights: Mapping[str, np.ndarray]) -> hk.Params:
    """The params in float32, from a state dict as NumPy arrays."""
    weights = {key.removeprefix("transformer."): x for key, x in weights.items()}
    if config.tie_word_embeddings:
        weights.pop("lm_head.weight", None)

    def take(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in weights or weights[key].shape != shape:
            raise ValueError(f"not the GPT-2 of its config.json: {key} is missing or differs")
        return weights.pop(key).astype(np.float32)

    def read(module: str, name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        keys = list(_their_keys(module, name, like))
        shape = like.shape[1:] if module.startswith("h/") else like.shape
        return np.stack([take(key, shape) for key in keys]).reshape(like.shape)

    shapes = jax.eval_shape(gpt2(config).init, jax.random.key(0), probe(config))
    params = hk.data_structures.map(read, shapes)
    if unread := [key for key in weights if not key.endswith(_MASKS)]:
        raise ValueError(f"not the GPT-2 of its config.json: it has no place for {min(unread)}")
    return params


def to_torch(params: hk.Params) -> dict[str, np.ndarray]:
    """The state dict of a `GPT2LMHeadModel`, in float32."""
    weights = {}
    for module, name, x in hk.data_structures.traverse(params):
        layers = np.asarray(x if module.startswith("h/") else x[None], np.float32)
        prefix = "" if module == "lm_head" else "transformer."
        for key, layer in zip(_their_keys(module, name, x), layers, strict=True):
            weights[prefix + key] = layer
    return weights


def _their_keys(module: str, name: str, array: Any) -> Iterator[str]:
    """One key for each layer of a stack, and else one."""
    name = "bias" if name in ("b", "offset") else "weight"
    if module.startswith("h/"):
        module = module.removeprefix("h/")
        for layer in range(len(array)):
            yield f"h.{layer}.{_THEIR_MODULES.get(module, module)}.{name}"
    else:
        yield f"{module}.{name}"
