"""Small models with stacks of layers, as users write them. Each gives a loss and its variables."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

LAYERS, WIDTH, WORDS = 4, 8, 12
KEY = jax.random.key(0)


def tokens(seed):
    return np.random.default_rng(seed).integers(WORDS, size=(8, 5))


def _cross_entropy(logits, ids):
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), ids[..., None], -1))


def plain_params(layers=LAYERS, width=WIDTH, dtype=np.float32):
    shapes = {"table": (WORDS, width), "head": (width, WORDS)}
    shapes |= {"up": (layers, width, 2 * width), "down": (layers, 2 * width, width)}
    shapes |= {"bias": (layers, 2 * width), "gain": (layers,)}
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(rng.normal(size=x) / 3, dtype) for name, x in shapes.items()}


def block(x, p):
    return x + p["gain"] * (jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]), None


def scanned(x, stack):
    return jax.lax.scan(block, x, stack)[0]


def with_layers(layers):
    """A loss for `plain_params`, in which `layers(x, stack)` applies the stack."""

    def loss(params, key, ids):
        stack = {name: params[name] for name in ("up", "down", "bias", "gain")}
        x = layers(params["table"][ids], stack)
        return _cross_entropy(x @ params["head"], jnp.roll(ids, 1, 1))

    return loss


def haiku_stacks():
    """Two stacks, with dropout, remat, a running mean and a tied table."""

    def layer(x):
        h = hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
        return x + hk.dropout(hk.next_rng_key(), 0.2, jax.nn.gelu(hk.Linear(WIDTH)(h)))

    @hk.transform_with_state
    def loss(ids):
        embed = hk.Embed(WORDS, WIDTH)
        x = hk.layer_stack(3, name="first")(layer)(embed(ids))
        x = hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.9)(x, is_training=True)
        x = hk.layer_stack(2, name="second")(hk.remat(layer))(x)
        return _cross_entropy(x @ embed.embeddings.T, ids), {"size": jnp.mean(x * x)}

    return loss, *jax.jit(loss.init)(KEY, tokens(0))


def linen_scan():
    """Its layers lie along axis 1, under jit and remat."""

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dropout(0.2, deterministic=False)(nn.tanh(nn.Dense(WIDTH)(x))), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            rngs = {"params": True, "dropout": True}
            stack = nn.scan(nn.remat(Block), {"params": 1}, split_rngs=rngs, length=LAYERS)
            return nn.Dense(WORDS)(stack()(nn.Embed(WORDS, WIDTH)(ids), None)[0])

    @jax.jit
    def loss(params, key, ids):
        return _cross_entropy(Net().apply(params, ids, rngs=key), ids)

    return loss, jax.jit(Net().init)(KEY, tokens(0)), None


def nnx_scan():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
            make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
            self.layers = make(jax.random.split(rngs(), LAYERS))

        def __call__(self, ids):
            run = nnx.scan(
                lambda x, layer: x + jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
            )
            return self.embed.attend(run(self.embed(ids), self.layers))

    graph, params = nnx.split(Net(nnx.Rngs(0)))
    return lambda p, key, ids: _cross_entropy(nnx.merge(graph, p)(ids), ids), params, None
