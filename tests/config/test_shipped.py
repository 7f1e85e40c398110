"""The shipped configs on real models, with only their globs and layouts adapted."""

import fnmatch
import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ruamel.yaml import YAML

import nfopt
from tests.support.paths import ROOT

KEY = jax.random.key(0)


def resnet():
    model = hk.transform_with_state(lambda x: hk.nets.ResNet18(10, name="net")(x, is_training=True))
    return jax.eval_shape(model.init, KEY, jnp.ones((1, 32, 32, 3)))[0]


def haiku_transformer():
    def block(x):
        h = hk.LayerNorm(-1, True, True)(x)
        x = x + hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())(h, h, h)
        return x + hk.get_parameter("gate", (), init=jnp.zeros) * hk.nets.MLP([16, 8])(x)

    class Block(hk.Module):
        def __call__(self, x):
            return block(x)

    def forward(ids):
        x = hk.layer_stack(3)(lambda x: Block()(x))(hk.Embed(20, 8, name="stem")(ids))
        return hk.Linear(20, name="head")(x)

    return jax.eval_shape(hk.transform(forward).init, KEY, jnp.zeros((1, 5), int))


def flax_transformer():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            boxed = nn.with_partitioning(nn.initializers.ones, ("model",))
            x = x + nn.MultiHeadDotProductAttention(2, name="attn")(
                nn.LayerNorm(scale_init=boxed)(x)
            )
            return x + nn.Dense(8)(x), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            options = {"length": 3, "metadata_params": {nn.PARTITION_NAME: None}}
            stack = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, **options
            )
            x, _ = stack(name="layers")(nn.Embed(20, 8, name="stem")(ids), None)
            return nn.Dense(20, name="head")(x)

    return jax.eval_shape(Model().init, KEY, jnp.zeros((1, 5), int))["params"]


def equinox_conv_net():
    class Net(eqx.Module):
        stem: eqx.nn.Conv2d
        blocks: list
        head: eqx.nn.Linear

    def make():
        blocks = [
            eqx.nn.Conv2d(4, 8, 3, key=KEY),
            eqx.nn.GroupNorm(2, 8),
            eqx.nn.Conv1d(8, 8, 1, key=KEY),
        ]
        return Net(eqx.nn.Conv2d(3, 4, 3, key=KEY), blocks, eqx.nn.Linear(8, 10, key=KEY))

    return eqx.filter_eval_shape(make)


STACK = "__layer_stack_no_per_layer/*"
FLAX_LAYOUTS = {
    "layers/*/out/kernel": "siio",
    "layers/attn/*/kernel": "sioo",
    "layers/*/bias": "so*",
    "layers/*": "si*o",
}
# By model: its layouts, the globs of its stem, body and head, and how its gains and biases end.
MODELS = {
    resnet: (None, "net/~/initial_conv/*", "net/~/*_[0-3b]*", "net/~/logits/*", "b scale offset"),
    haiku_transformer: ({STACK: "si*o"}, "stem/*", STACK, "head/*", "b scale offset gate"),
    flax_transformer: (FLAX_LAYOUTS, "stem/*", "layers/*", "head/*", "bias scale/value"),
    equinox_conv_net: (
        {"*/bias": "o*", "*": "oi*"},
        "stem/*",
        "blocks/*",
        "head/*",
        "bias 1/weight",
    ),
}
# By config: the group of a weight and of a vector in the stem, the body and the head.
GROUPS = {
    "adamw": "default gains default gains default gains",
    "fast": "ends vectors hidden vectors ends vectors",
    "finetune": "stem stem default gains default gains",
    "hybrid": "kernels head_and_gains kernels head_and_gains head_and_gains head_and_gains",
    "language_model": "table table default default default default",
    "lookahead": "default gains default gains default gains",
    "muon": "ends vectors hidden vectors ends vectors",
    "nfnet": "default gains default gains head_weights head_bias",
    "resnet": "default gains default gains default gains",
    "sam": "default gains default gains default gains",
    "small": "default default default default default default",
}


@functools.cache
def shapes(model):
    return model()


def adapted(name, model):
    layouts, stem, body, head, _ = MODELS[model]
    globs = {"stem/*": stem, "*/embeddings": stem, "block_*": body, "block_0/*": body}
    globs |= {"head/*": head, "head/w": head[:-1] + "[wk]*", "head/b": head[:-1] + "b*"}
    config = YAML(typ="safe").load(ROOT / "configs" / f"{name}.yaml")
    groups = config.get("groups", [])
    for group in groups.values() if isinstance(groups, dict) else groups:
        if "match" in group:
            group["match"] = [globs[glob] for glob in np.atleast_1d(group["match"]).tolist()]
    return config | {
        "layouts": layouts,
        "lr_scales": {body: 0.5} if "lr_scales" in config else None,
    }


def test_every_config_is_listed():
    assert {path.stem for path in (ROOT / "configs").iterdir()} == GROUPS.keys()


@pytest.mark.parametrize(
    ("name", "model"),
    [
        pytest.param(name, model, id=f"{name}-{model.__name__}")
        for name in GROUPS
        for model in MODELS
        if name != "language_model" or "transformer" in model.__name__  # which has a table
    ],
)
@pytest.mark.sampled(3)
def test_each_parameter_is_in_the_right_group(name, model):
    _, stem, _, head, endings = MODELS[model]
    for path, group in nfopt.from_config(
        shapes(model), adapted(name, model)
    )._plan.group_of.items():
        part = 0 if fnmatch.fnmatch(path, stem) else 2 if fnmatch.fnmatch(path, head) else 1
        is_vector = path.endswith(tuple(f"/{ending}" for ending in endings.split()))
        assert (path, group.name) == (path, GROUPS[name].split()[2 * part + is_vector])


@pytest.mark.parametrize("model", [haiku_transformer, flax_transformer])
def test_muons_config_warns_of_a_stack_that_has_no_layout(model):
    with pytest.warns(UserWarning, match="layouts: ") as caught:
        nfopt.from_config(shapes(model), adapted("muon", model) | {"layouts": None})
    assert len(caught) == 1


def test_it_gives_flaxs_attention_the_step_of_each_layers_matrix():
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.zeros(x.shape, "f"), shapes(flax_transformer))
    grads = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), params)
    opt = nfopt.from_config(params, adapted("muon", flax_transformer) | {"clip_norm": None})
    new, _ = opt.step(params, grads, opt.states(), 100)
    for name in ("query", "out"):
        got, grad = (x["layers"]["attn"][name]["kernel"].reshape(3, 8, 8) for x in (new, grads))
        for layer in range(3):  # The NumPy form of Muon's first step.
            x = grad[layer].astype(float) / np.linalg.norm(grad[layer])
            for _ in range(5):
                x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            np.testing.assert_allclose(got[layer], -0.01 * 0.2 * 8**0.5 * x, atol=1e-6)
