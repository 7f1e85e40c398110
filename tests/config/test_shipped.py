"""The shipped configs on real models. Those that name no path run as they are."""

import fnmatch

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ruamel.yaml import YAML

import nfopt
from tests.support import library_models
from tests.support.library_models import KEY
from tests.support.paths import ROOT

ROLES = ("vector", "embedding", "input", "hidden", "head")
# By config: the group of each role.
GROUPS = {
    "adamw": "gains default default default default",
    "fast": "vectors ends ends hidden ends",
    "finetune_lm": "default default default default default",
    "hybrid": "head_and_gains head_and_gains kernels kernels head_and_gains",
    "language_model": "default table default default default",
    "lookahead": "gains default default default default",
    "muon": "vectors ends ends hidden ends",
    "sam": "gains default default default default",
    "small": "vectors ends ends default ends",
}
ABOUT_PATHS = ("finetune", "nfnet", "resnet")
TRANSFORMERS = [f"{x}_transformer{y}" for x in ("haiku", "linen", "nnx") for y in ("", "_tied")]
FOR_ANY_MODEL = ("adamw", "fast", "muon", "small")


def file(name):
    return ROOT / "configs" / f"{name}.yaml"


def test_every_config_is_listed():
    assert {path.stem for path in (ROOT / "configs").iterdir()} == {*GROUPS, *ABOUT_PATHS}


@pytest.mark.parametrize("model", [*TRANSFORMERS, "nfnet", "equinox_conv_net"])
def test_each_parameter_is_in_the_group_of_its_role(model):
    for name in GROUPS if model in ("haiku_transformer", "nfnet") else FOR_ANY_MODEL:
        groups = GROUPS[name]
        by_role = dict(zip(ROLES, groups.split(), strict=True))
        opt = nfopt.from_config(library_models.model(model), file(name))
        found = {path: group.name for path, group in opt._plan.group_of.items()}
        assert found == {path: by_role[library_models.case(model).of(path)[0]] for path in found}


@pytest.mark.parametrize("name", ABOUT_PATHS)
def test_those_about_paths_fit_a_resnet_once_their_globs_are_its(name):
    stem, body, head = "net/~/initial_conv/*", "net/~/*_[0-3b]*", "net/~/logits/*"
    globs = {"stem/*": stem, "head/w": head[:-1] + "w", "head/b": head[:-1] + "b"}
    config = YAML(typ="safe").load(file(name)) | {"lr_scales": {body: 0.5}}
    for group in config["groups"] if isinstance(config["groups"], list) else ():
        group |= {"match": globs[group["match"]]} if "match" in group else {}
    special = {"finetune": {stem: "stem"}, "nfnet": {"*ts/w": "head_weights", "*ts/b": "head_bias"}}
    for path, group in nfopt.from_config(
        library_models.case("resnet").shapes, config
    )._plan.group_of.items():
        named = [x for glob, x in special.get(name, {}).items() if fnmatch.fnmatch(path, glob)]
        assert group.name == (*named, "default" if path.endswith("/w") else "gains")[0], path


@pytest.mark.parametrize("name", FOR_ANY_MODEL)
@pytest.mark.parametrize("model", [*TRANSFORMERS, "nfnet"])
@pytest.mark.sampled(9)
def test_they_train_it_unedited(model, name):
    case = library_models.case(model)

    def loss(params, key, x):
        logits = case.forward(params, x)
        labels = jnp.arange(logits[..., 0].size).reshape(logits.shape[:-1]) % 3
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    step = nfopt.make_train_step(loss, nfopt.from_config(library_models.model(model), file(name)))
    state, losses = step.init(KEY, jax.jit(case.init)()), []
    for _ in range(80):
        state, metrics = step(state, case.x)
        losses.append(float(metrics["loss"]))
    assert losses[-1] < losses[0] / 2


def test_muons_gives_flaxs_attention_the_step_of_each_layers_matrix():
    rng, case = np.random.default_rng(0), library_models.case("linen_transformer")
    params = jax.tree.map(lambda x: np.zeros(x.shape, "f"), case.shapes)
    grads = jax.tree.map(lambda x: 1e-3 * rng.normal(size=x.shape).astype("f"), params)
    opt = nfopt.from_config(library_models.model("linen_transformer"), file("muon"))
    new, _ = opt.step(params, grads, opt.states(), 100)
    for name in ("query", "out"):
        got, grad = (x["body"]["attention"][name]["kernel"].reshape(3, 8, 8) for x in (new, grads))
        for layer in range(3):  # The NumPy form of Muon's first step.
            x = grad[layer].astype(float) / np.linalg.norm(grad[layer])
            for _ in range(5):
                x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            np.testing.assert_allclose(got[layer], -0.01 * 0.2 * 8**0.5 * x, atol=1e-6)
