"""Models as Haiku, Flax and Equinox ship them, with layouts and roles written by hand.

Each function returns a `Case`. In its `expected`, the first glob that fits a path wins.
"""

import fnmatch
import functools
import json
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

import nfopt

KEY = jax.random.key(0)
VOCABULARY, WIDTH, LAYERS, LENGTH = 20, 8, 3, 5
IDS = (jnp.arange(2 * LENGTH).reshape(2, LENGTH) * 7) % VOCABULARY


class Case(NamedTuple):
    """`forward(init(), x)` gives logits."""

    init: Any
    forward: Any
    x: Any
    expected: dict[str, str]

    @property
    def shapes(self):
        return eqx.filter_eval_shape(self.init)

    def read(self):
        return nfopt.read_model(self.forward, self.shapes, self.x)

    def of(self, path):
        """Its role and layout."""
        short = path.removesuffix("/value")
        found = next(x for glob, x in self.expected.items() if fnmatch.fnmatch(short, glob))
        return tuple(found.split())


def ones(*shape):
    return jnp.ones(shape)


def haiku(forward, x, expected):
    model = hk.transform_with_state(forward)
    state = jax.eval_shape(model.init, KEY, x)[1]

    def apply(params, x):
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state)
        return model.apply(params, zeros, KEY, x)[0]

    return Case(lambda: model.init(KEY, x)[0], apply, x, expected)


NORMS = {"*/scale": "vector oooo", "*/offset": "vector oooo", "*/b": "vector o"}


def resnet():
    expected = NORMS | {"*/initial_conv/w": "input iiio", "*/logits/w": "head io"}
    net = lambda x: hk.nets.ResNet18(10, name="net")(x, is_training=True)  # noqa: E731
    return haiku(net, ones(2, 32, 32, 3), expected | {"*": "hidden iiio"})


def mobilenet():
    expected = NORMS | {"net/conv2_d/w": "input iiio", "net/logits/w": "head io"}
    net = lambda x: hk.nets.MobileNetV1(num_classes=10, name="net")(x, True)  # noqa: E731
    return haiku(net, ones(2, 32, 32, 3), expected | {"*": "hidden iiio"})


def lstm():
    def forward(ids):
        core, x = hk.LSTM(6), hk.Embed(VOCABULARY, WIDTH, lookup_style="ONE_HOT")(ids)
        x, _ = hk.dynamic_unroll(core, x, core.initial_state(len(ids)), time_major=False)
        return hk.Linear(VOCABULARY, name="last")(x)

    expected = {"embed/*": "embedding io", "lstm/*/w": "hidden io", "last/w": "head io"}
    return haiku(forward, IDS, expected | {"*/b": "vector o"})


def convolutions():
    def forward(x):
        x = hk.Conv1D(6, 3, name="line")(x).reshape(2, 2, 4, 6)
        x = hk.Conv2DTranspose(6, 3, stride=2)(hk.Conv2DTranspose(5, 3, name="up")(x))
        x = hk.Conv2D(4, (3, 5), data_format="NCHW", name="wide")(x.transpose(0, 3, 1, 2))
        return hk.Linear(1, name="last")(x.mean((2, 3)))

    expected = {"line/w": "input iio", "wide/w": "hidden iiio", "wide/b": "vector ooo"}
    expected |= {"last/w": "head io", "*/w": "hidden iioi", "*/b": "vector o"}
    return haiku(forward, ones(2, 8, 3), expected)


def nfnet():
    def conv(x, width, name):
        """Standardized as in NFNets, with a gain that is folded into the kernel."""
        with hk.name_scope(name):
            shape, init = (3, 3, x.shape[-1], width), hk.initializers.VarianceScaling()
            w = hk.get_parameter("w", shape, init=init)
            gain = hk.get_parameter("gain", (width,), init=jnp.ones)
            bias = hk.get_parameter("bias", (width,), init=jnp.zeros)
        mean, variance = w.mean((0, 1, 2), keepdims=True), w.var((0, 1, 2), keepdims=True)
        scale = gain * jax.lax.rsqrt(jnp.maximum(variance * 9 * x.shape[-1], 1e-4))
        order = ("NHWC", "HWIO", "NHWC")
        kernel = w * scale - mean * scale
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, order) + bias

    def forward(x):
        x = jax.nn.gelu(conv(x, 6, "first"))
        x = x + hk.get_parameter("skip", (), init=jnp.ones) * conv(x, 6, "second")
        return hk.Linear(VOCABULARY, name="last")(x.mean((1, 2)))

    expected = {"first/w": "input iiio", "second/w": "hidden iiio", "last/w": "head io"}
    x = jax.random.normal(KEY, (2, 4, 4, 3))
    return haiku(forward, x, expected | {"*skip": "vector", "*": "vector o"})


def ensemble():
    def member(x):
        x = jax.nn.relu(hk.Conv2D(4, 3, name="first")(x))
        x = hk.Conv2D(5, 3, name="second")(x).mean((1, 2))
        return hk.Linear(2, name="last")(hk.LayerNorm(-1, True, True)(x))

    def forward(x):
        one = hk.transform(member)
        keys = hk.next_rng_keys(3)
        params = hk.lift(jax.vmap(one.init, (0, None)), name="members")(keys, x)
        return jax.vmap(one.apply, (0, None, None))(params, None, x).mean(0)

    expected = {"*/first/w": "input siiio", "*/second/w": "hidden siiio", "*/last/w": "head sio"}
    return haiku(forward, ones(2, 6, 6, 3), expected | {"*": "vector so"})


def haiku_transformer(stacked=True, tied=False):
    def block(x):
        h = hk.LayerNorm(-1, True, True)(x)
        x = x + hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())(h, h, h)
        return x + hk.get_parameter("gate", (), init=jnp.ones) * hk.nets.MLP([16, WIDTH])(x)

    class Block(hk.Module):
        def __call__(self, x):
            return block(x)

    def forward(ids):
        words, init = hk.Embed(VOCABULARY, WIDTH, name="words"), hk.initializers.RandomNormal(0.1)
        x = words(ids) + hk.get_parameter("places", (LENGTH + 2, WIDTH), init=init)[:LENGTH]
        if stacked:
            x = hk.layer_stack(LAYERS, name="body")(lambda x: hk.remat(Block())(x))(x)
        for layer in range(0 if stacked else LAYERS):
            x = Block(name=f"body_{layer}")(x)
        x = hk.LayerNorm(-1, True, True, name="norm")(x)
        return x @ words.embeddings.T if tied else hk.Linear(VOCABULARY, name="last")(x)

    s = "s" * stacked
    expected = {"body*/w": f"hidden {s}io", "body*gate": f"vector {s}", "body*": f"vector {s}o"}
    expected |= {"words/*": "embedding io", "*places": "embedding io", "last/w": "head io"}
    return haiku(forward, IDS, expected | {"*": "vector o"})


def _flax_expected(axis):
    def stacked(role, letters):
        return f"{role} {letters[:axis]}s{letters[axis:]}"

    return {
        "body/*/out/kernel": stacked("hidden", "iio"),
        "body/*/out/bias": stacked("vector", "o"),
        "body/attention/*/kernel": stacked("hidden", "ioo"),
        "body/attention/*/bias": stacked("vector", "oo"),
        "body/*/kernel": stacked("hidden", "io"),
        "body/*": stacked("vector", "o"),
        "words/*": "embedding io",
        "places": "embedding oio",
        "last/kernel": "head io",
        "*": "vector o",
    }


def linen_transformer(axis=0, tied=False):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            boxed = nn.with_partitioning(nn.initializers.ones, (None,))
            h = nn.LayerNorm(scale_init=boxed)(x)
            x = x + nn.MultiHeadDotProductAttention(2, name="attention")(h)
            return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(16)(x))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            options = {"length": LAYERS, "metadata_params": {nn.PARTITION_NAME: None}}
            axes, keys = {"params": axis}, {"params": True}
            body = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=keys, **options)
            words = nn.Embed(VOCABULARY, WIDTH, name="words")
            places = self.param("places", nn.initializers.normal(), (1, LENGTH, WIDTH))
            x = nn.LayerNorm()(body(name="body")(words(ids) + places, None)[0])
            return words.attend(x) if tied else nn.Dense(VOCABULARY, name="last")(x)

    def forward(params, ids):
        return Model().apply({"params": params}, ids)

    return Case(lambda: Model().init(KEY, IDS)["params"], forward, IDS, _flax_expected(axis))


def nnx_transformer(axis=0, tied=False):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
            self.up, self.down = nnx.Linear(WIDTH, 16, rngs=rngs), nnx.Linear(16, WIDTH, rngs=rngs)

        def __call__(self, x):
            x = x + self.attention(self.norm(x))
            return x + self.down(nnx.gelu(self.up(x)))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.words = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
            self.places = nnx.Param(0.01 * jax.random.normal(KEY, (1, LENGTH, WIDTH)))
            make = nnx.vmap(lambda key: Block(nnx.Rngs(key)), out_axes=axis)
            self.body = make(jax.random.split(KEY, LAYERS))
            if not tied:
                self.last = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

        def __call__(self, ids):
            run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)
            x = run(self.words(ids) + self.places[...], self.body)
            return self.words.attend(x) if tied else self.last(x)

    graph = nnx.graphdef(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))

    def forward(params, ids):
        return nnx.merge(graph, params)(ids)

    return Case(lambda: nnx.state(Model(nnx.Rngs(0))), forward, IDS, _flax_expected(axis))


def equinox_mlp():
    expected = {"*/0/weight": "input oi", "*/1/weight": "hidden oi", "*/2/weight": "head oi"}
    init = functools.partial(eqx.nn.MLP, 3, 1, 6, 2, key=KEY)
    return Case(init, lambda mlp, x: mlp(x), ones(3), expected | {"*": "vector o"})


def equinox_conv_net():
    def init():
        convolutions = eqx.nn.Conv2d(3, 4, 3, key=KEY), eqx.nn.ConvTranspose2d(4, 8, 3, key=KEY)
        return [*convolutions, eqx.nn.GroupNorm(2, 8), eqx.nn.Linear(8, 10, key=KEY)]

    def forward(layers, images):
        return jax.vmap(lambda x: layers[3](layers[2](layers[1](layers[0](x))).mean((1, 2))))(
            images
        )

    expected = {"0/weight": "input oiii", "1/weight": "hidden oiii", "3/weight": "head oi"}
    return Case(
        init, forward, ones(2, 3, 6, 6), expected | {"[01]/*": "vector ooo", "*": "vector o"}
    )


def equinox_stack():
    def init():
        keys = jax.random.split(KEY, LAYERS)
        body = eqx.filter_vmap(lambda k: [eqx.nn.LayerNorm(4), eqx.nn.Linear(4, 4, key=k)])(keys)
        ends = eqx.nn.Embedding(VOCABULARY, 4, key=KEY), eqx.nn.Linear(4, 2, key=KEY)
        return {"words": ends[0], "body": body, "last": ends[1]}

    def forward(model, token):
        def layer(x, own):
            return x + own[1](own[0](x)), None

        return model["last"](jax.lax.scan(layer, model["words"](token), model["body"])[0])

    expected = {"words/*": "embedding io", "body/1/weight": "hidden soi", "body/*": "vector so"}
    return Case(init, forward, jnp.array(3), expected | {"*/weight": "head oi", "*": "vector o"})


CASES = {
    **{f.__name__: f for f in (resnet, mobilenet, lstm, convolutions, nfnet, ensemble)},
    **{f.__name__: f for f in (equinox_mlp, equinox_conv_net, equinox_stack)},
    "haiku_unrolled": functools.partial(haiku_transformer, stacked=False),
    "linen_along_1": functools.partial(linen_transformer, axis=1),
    "nnx_along_1": functools.partial(nnx_transformer, axis=1),
    **{
        f"{f.__name__}{'_tied' * tied}": functools.partial(f, tied=tied)
        for f in (haiku_transformer, linen_transformer, nnx_transformer)
        for tied in (False, True)
    },
}


@functools.cache
def case(name):
    return CASES[name]()


@functools.cache
def model(name):
    return case(name).read()


def line_in(error):
    """The `layouts` line that an error offers, as a config."""
    return {"layouts": json.JSONDecoder().raw_decode(str(error).split("layouts: ")[-1])[0]}
