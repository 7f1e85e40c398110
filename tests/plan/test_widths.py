"""`tuned_on`: each law against a coordinate check, and the factors beside the other features."""

import dataclasses
import json

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.rules.base import Rule
from nfopt.rules.registry import RULES
from tests.support import stacked_models as stacked
from tests.support.train_models import assert_close, mesh_of

KEY, NARROW, WIDE = jax.random.key(0), 24, 384
RNG = np.random.default_rng(0)
IDS, X = RNG.integers(4, size=512), RNG.normal(size=(512, 4)).astype(np.float32)
Y = np.tanh(X @ RNG.normal(size=(4, 2)) + RNG.normal(size=(4, 2))[IDS]).astype(np.float32)


def network(width):
    """Its matrices start at 1 / sqrt(inputs), and its head at 1 / inputs."""
    shapes = {"table": (4, width), "input": (4, width), "bias": (width,), "head": (width, 2)}
    shapes |= {"up": (width, 2 * width), "down": (2 * width, width)}
    sizes = {"table": 1, "bias": 0.1, "head": 1 / width}
    rng = np.random.default_rng(1)
    return {
        name: np.float32(rng.normal(size=x) * sizes.get(name, x[0] ** -0.5))
        for name, x in shapes.items()
    }


def dropped(x):
    """Without dropout, the gradients of so simple a task would have a rank of about 4."""
    return x * (np.random.default_rng(2).random(x.shape) < 0.8)


def activations(p):
    first = p["table"][IDS] + X @ p["input"] + p["bias"]
    second = dropped(jnp.tanh(first)) @ p["up"]
    third = dropped(jnp.tanh(second)) @ p["down"]
    return first, second, third, jnp.tanh(third) @ p["head"]


def loss(p):
    return jnp.mean((activations(p)[-1] - Y) ** 2)


MODELS = {width: nfopt.read_model(loss, network(width)) for width in (NARROW, WIDE)}


def moves(config, width, tuned_on):
    """How far three steps move each layer's activations, as a root mean square."""
    opt, params = nfopt.from_config(MODELS[width], config, tuned_on=tuned_on), network(width)

    def step(_, carry):
        return opt.step(carry[0], jax.grad(loss)(carry[0]), carry[1])

    @jax.jit
    def run(params):
        after = jax.lax.fori_loop(0, 3, step, (params, opt.init(params)))[0]
        pairs = zip(activations(after), activations(params), strict=True)
        return jnp.stack([jnp.sqrt(jnp.mean((a - b) ** 2)) for a, b in pairs])

    return np.asarray(run(params))


def on_hidden(**group):
    return {"opt": "Adam", "lr": 1e-4, "groups": [{"role": "hidden", "lr": 2e-3, **group}]}


LAWS = {
    **{name: {"opt": name, "lr": 1e-3} for name in ("Adam", "AdamW", "Adamax", "Adagrad", "Lion")},
    "Adam with a large eps": {"opt": "Adam", "lr": 1e-2, "eps": 0.1},
    "RMSProp": {"opt": "RMSProp", "lr": 1e-3, "decay": 0, "eps": 1e-4},
    "ScheduleFreeAdamW": {"opt": "ScheduleFreeAdamW", "lr": 1e-3},
    "SGD": {"opt": "SGD", "lr": 0.02, "momentum": 0.9},
    "SGD_AGC": {"opt": "SGD_AGC", "lr": 0.02, "clipping": None},
    "Adafactor": {"opt": "Adafactor", "lr": 3e-3, "min_dim_size_to_factor": 4},
    "Adafactor, absolute": {"opt": "Adafactor", "lr": 1e-3, "multiply_by_parameter_scale": False},
    **{
        name + f", {scale}" * (scale != "original"): on_hidden(opt=name, scale=scale)
        for name in ("Muon", "NorMuon")
        for scale in ("original", "match_adamw")
    },
}


@pytest.mark.parametrize("config", LAWS.values(), ids=LAWS)
def test_at_16_times_the_width_each_layer_moves_as_far(config):
    ratios = moves(config, WIDE, MODELS[NARROW]) / moves(config, NARROW, None)
    assert np.all((ratios > 0.5) & (ratios < 2)), ratios


def test_without_the_factors_it_does_not():
    assert np.max(moves(LAWS["Adam"], WIDE, None) / moves(LAWS["Adam"], NARROW, None)) > 5


def test_every_law_is_checked():
    assert {name for name, x in RULES.items() if x.width_law is not Rule.width_law} <= LAWS.keys()


def wide(config, **options):
    return nfopt.from_config(MODELS[WIDE], config, tuned_on=MODELS[NARROW], **options)


def test_the_factors_compose_and_the_decay_of_a_step_stays():
    config = {"opt": "AdamW", "lr": nfopt.Piecewise([0, 2], [0.2, 0]), "weight_decay": 0.5}
    opt, params = wide(config | {"lr_scales": {"down": 2}}), network(WIDE)
    found = {path: opt.get_opt_params(path, 1) for path in params}
    rates = {path: float(x["lr"]) * 10 for path, x in found.items()}
    expected = dict.fromkeys(params, 1) | {"up": 1 / 16, "down": 1 / 8, "head": 1 / 16}
    assert rates == pytest.approx(expected)
    assert (found["up"]["eps"], found["head"]["eps"]) == (1e-8 / 16, 1e-8)
    zeros = jax.tree.map(np.zeros_like, params)
    after = opt.step(params, zeros, opt.states(), overrides={"lr": 0.4})[0]
    assert_close(after, {path: x * (0.6 if path == "down" else 0.8) for path, x in params.items()})
    assert "up 0.0625 0.0625 16" in " ".join(opt.describe().split())


def test_equal_sizes_change_nothing_even_without_a_law():
    config = {"opt": "LAMB", "lr": 0.1}
    opt = nfopt.from_config(MODELS[WIDE], config, tuned_on=MODELS[WIDE])
    assert opt.to_config() == nfopt.from_config(MODELS[WIDE], config).to_config()


def test_a_config_and_a_checkpoint_record_the_factors(tmp_path):
    opt, params = wide(LAWS["Muon, match_adamw"]), network(WIDE)
    (file := tmp_path / "optimizer.json").write_text(json.dumps(opt.to_config()))
    again = nfopt.from_config(params, file)
    assert_close(*(x.step(params, params, x.states()) for x in (again, opt)))
    state = nfopt.TrainState(params, None, opt.states(), KEY, 0)
    nfopt.Checkpoints(tmp_path / "run", opt).save(state)
    assert nfopt.Checkpoints(tmp_path / "run", again).restore(state).step == 0
    plain = nfopt.from_config(MODELS[WIDE], LAWS["Muon, match_adamw"])
    with pytest.raises(NfoptError, match=r"tuned_on was .*lr x 0.0625.* and is now absent"):
        nfopt.Checkpoints(tmp_path / "run", plain).restore(state)
    with pytest.raises(NfoptError, match="has its own factors"):
        wide(file)


def test_a_deeper_stack_with_fsdp_and_the_update_in_the_backward_pass():
    function, batch = stacked.with_layers(stacked.scanned), stacked.tokens(0)
    small, params = stacked.plain_params(2, 16), stacked.plain_params(4, 256)
    small, large = (nfopt.read_model(function, x, KEY, batch) for x in (small, params))
    muon = {"role": "hidden", "opt": "Muon", "lr": 0.02, "scale": "match_adamw"}
    config = {"opt": "Adam", "lr": 0.01, "eps": 0.1, "groups": [muon]}
    options = {"mesh": mesh_of(data=2), "fsdp": True, "update_in_backward": True}
    step = nfopt.make_train_step(
        function, nfopt.from_config(large, config, tuned_on=small), **options
    )
    found = step(step.init(KEY, params), batch)[0].params

    groups = [muon | {"lr": 0.02 / 4}, {"match": "head", "lr": 0.01 / 16}]
    groups += [{"match": ["table", "bias"], "eps": 0.1 / 16}]
    by_hand = nfopt.from_config(large, config | {"groups": groups})
    expected = by_hand.step(params, jax.grad(function)(params, KEY, batch), by_hand.states())[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-4), found, expected)


def mlp(*sizes, name=None):
    net = hk.transform(lambda x: hk.nets.MLP(sizes, name=name)(x))
    return nfopt.read_model(net.apply, jax.eval_shape(net.init, KEY, X), KEY, X)


def test_unrolled_layers_find_their_like_by_role_and_not_by_number():
    opt = nfopt.SGD(mlp(32, 32, 32, 32, 3), 1.0, tuned_on=mlp(8, 8, 3))
    rates = [
        [float(opt.get_opt_params(f"mlp/~/linear_{i}/{name}", 0)["lr"]) for name in "wb"]
        for i in range(5)
    ]
    assert rates == [[4, 4], [1, 4], [1, 4], [1, 4], [0.25, 1]]


def test_a_users_rule_declares_its_law():
    @dataclasses.dataclass(frozen=True)
    class Sign(nfopt.Rule):
        lr: float

        def direction(self, param, grad, buffers, t):
            return jnp.sign(grad), {}

        def width_law(self, growth):
            return {"lr": 1 / growth.inputs}

    config = {"opt": Sign, "lr": 1e-3}
    assert wide(config).get_opt_params("up", 0) == {"lr": 1e-3 / 16}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wide({"opt": "LAMB", "lr": 0.1}), "parameter 'bias': LAMB has no law"),
        (lambda: wide({"opt": "optax.adam", "lr": 0.1}), "optax.adam has no law"),
        (lambda: wide({"opt": "SGD_AGC", "lr": 0.1}), "SGD_AGC has no law"),
        (lambda: wide(on_hidden(hyperball=True)), "hyperball has no law"),
        (lambda: nfopt.SGD(network(WIDE), 1, tuned_on=MODELS[NARROW]), "for this model too"),
        (lambda: nfopt.SGD(MODELS[WIDE], 1, tuned_on=network(NARROW)), "for the small model"),
        (
            lambda: nfopt.SGD(mlp(9, 3), 1, tuned_on=mlp(8, 3, name="net")),
            "'mlp/~/linear_0/b'.* in this model; 'net/~/linear_0/b'.* in the small one",
        ),
        (
            lambda: nfopt.SGD(mlp(8, 8, 8, 8, 8, 3), 1, tuned_on=mlp(2, 4, 2, 3)),
            "'mlp/~/linear_3/b', of shape .* has no one counterpart",
        ),
        (lambda: nfopt.SGD(network(8), 1, tuned_on={"up": {"eps": 2}}), "no number 'eps'"),
        (lambda: nfopt.SGD(network(8), 1, tuned_on={"up": {"lr": 0}}), "the factor on lr"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(NfoptError, match=f"tuned_on.*{message}"):
        build()
