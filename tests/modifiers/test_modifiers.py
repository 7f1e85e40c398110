"""The modifiers, against their definitions in NumPy, on the direction of a user's rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.lazy_rules import normal
from tests.support.reference import assert_close

LR, DECAY = 0.2, 0.5
SCALES = [1, 0.5, 2, 1]
START, *GRADS = normal((5, 3, 4, 2))  # a stack of four layers, along axis 1
START[:, 3] = 0
STACK = {"layouts": {"*": "iso"}, "lr_scales": {"*": SCALES}}
CAUTIOUS = {"cautious": True, "cautious_decay": True}


class Momentum(nfopt.Rule):
    lr: float = LR
    weight_decay: float = DECAY

    rowwise = True

    def init(self, param):
        return {"m": jnp.zeros_like(param)}

    def direction(self, param, grad, buffers, t):
        return (m := 0.9 * buffers["m"] + grad), {"m": m}


def by_definition(p, grads, lr, cautious=False, cautious_decay=False, hyperball=False):
    m, radius = 0, np.linalg.norm(p)
    for g in grads:
        u = m = 0.9 * m + g
        if cautious:
            u = u * (u * g > 0) / max(np.mean(u * g > 0), 1e-3)
        if hyperball and radius:
            p = p - lr * radius * u / np.linalg.norm(u)
            p = radius * p / np.linalg.norm(p)
        else:
            acts = 0 if hyperball else u * p >= 0 if cautious_decay else 1
            p = p - lr * (u + DECAY * acts * p)
    return p


def expected(modifiers):
    start, grads = np.float64(START), np.float64(GRADS)
    layers = [
        by_definition(start[:, i], grads[:, :, i], LR * x, **modifiers)
        for i, x in enumerate(SCALES)
    ]
    return np.stack(layers, 1)


def train(config, start=START, grads=GRADS, prepare=lambda opt, states: states):
    opt = nfopt.from_config(start, config)
    params, states = start, prepare(opt, opt.states())
    for grad in grads:
        params, states = opt.step(params, grad, states)
    return params, states, opt


@pytest.mark.parametrize(
    "keys",
    ["cautious", "cautious_decay", "hyperball", "cautious cautious_decay", "cautious hyperball"],
)
def test_each_layer_steps_by_the_definition(keys, strict):
    modifiers = dict.fromkeys(keys.split(), True)
    assert_close(train({"opt": Momentum, **STACK, **modifiers})[0], expected(modifiers), atol=1e-5)


@pytest.mark.parametrize("platform", ["default", "cuda"])
def test_packed_with_a_built_in_rule_and_a_skipped_first_step(platform, forms):
    modifiers = {"cautious": True, "hyperball": True}
    config = {"opt": "SGD", "lr": LR, "momentum": 0.9, "skip_nonfinite": True, **STACK, **modifiers}
    grads = [[x, x] for x in (START * np.nan, *GRADS)]
    with forms(platform):
        got, states, opt = train(config, [START] * 2, grads, nfopt.Optimizer.pack)
    assert_close(got, [expected(modifiers)] * 2, atol=1e-5)
    assert_close(opt.unpack(states)["0"]["radius"], np.linalg.norm(START, axis=(0, 2)), atol=1e-5)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize("modifiers", [CAUTIOUS, {"hyperball": True}], ids=str)
def test_on_matrices_that_are_dealt_out_and_a_stack_that_is_only_declared(modifiers):
    config = {"opt": "NorMuon", "lr": LR, **modifiers}
    config |= {} if "hyperball" in modifiers else {"weight_decay": DECAY}
    start, *grads = normal((4, 4, 2, 6))
    alone = train(config, list(start), list(map(list, grads)))[0]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    placed = jax.device_put((start, grads), jax.NamedSharding(mesh, jax.P("a", None, "b")))
    assert_close(list(train(config | {"stack_axes": 1}, *placed)[0]), alone, atol=1e-5)


def test_stats_measure_a_tiny_step_on_the_hyperball():
    config = {"opt": Momentum, "lr": 1e-7, "hyperball": True, "stats": True}
    _, states, opt = train(config, START[:, 0], [GRADS[0][:, 0]])
    p, g = np.float64(START[:, 0]), np.float64(GRADS[0][:, 0])
    length = np.linalg.norm(by_definition(p, [g], 1e-7, hyperball=True) - p)
    assert opt.metrics(states)["update_norm"] == pytest.approx(length, rel=1e-4, abs=0)


def test_hyperball_comes_and_goes_in_a_run_and_only_through_adopt(tmp_path):
    config = {"opt": "Adam", "lr": LR}
    params, states, plain = train(config, START[:, 0], [GRADS[0][:, 0]])
    opt = nfopt.from_config(params, config | {"hyperball": True})
    assert opt.to_config()["hyperball"] is True
    assert "hyperball=True" in opt.describe()
    state = nfopt.TrainState(params, None, states, jax.random.key(0), 1)
    nfopt.Checkpoints(tmp_path, plain).save(state)
    checkpoints, like = nfopt.Checkpoints(tmp_path, opt), state._replace(opt_states=opt.states())
    with pytest.raises(nfopt.NfoptError, match="hyperball was False and is now True"):
        checkpoints.restore(like)
    new, states = opt.step(params, params + 1, checkpoints.restore(like, adopt=True).opt_states)
    assert np.linalg.norm(new) == pytest.approx(np.linalg.norm(params))
    assert plain.adopt(new, states)["step"] == 2


def test_cautious_decay_takes_sparse_rows():
    table, rows = START[:, 0], nfopt.SparseGrad(np.int32([1]), GRADS[0][1:2, 0])
    got = train({"opt": Momentum, "cautious_decay": True}, table, [rows])[0]
    moved = by_definition(table[1], rows.values, LR, cautious_decay=True)
    assert_close(got, np.stack([table[0], moved, table[2]]), atol=1e-6)
    for key in ("cautious", "hyperball"):
        with pytest.raises(nfopt.NfoptError, match=f"{key} needs all of a layer"):
            train({"opt": Momentum, key: True}, table, [rows])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"opt": "Fromage", "cautious": True}, "Fromage has none"),
        ({"opt": "optax.adam", "hyperball": True}, "has none"),
        ({"opt": "LARS", "cautious_decay": True}, "LARS has none"),
        ({"opt": "SGD", "weight_decay": 0.1, "cautious_decay": True}, "is for decoupled decay"),
        (
            {"opt": "AdamW", "weight_decay": 0.1, "groups": [{"hyperball": True}]},
            "weight_decay: null",
        ),
        ({"opt": "Adafactor", "weight_decay_rate": 0.1, "hyperball": True}, "weight_decay_rate"),
        ({"opt": "AdamW", "hyperball": True, "layouts": {"w": "so"}}, "'w'.*kind: vector"),
        ({"opt": "AdamW", "cautious": "very"}, "cautious is a flag"),
        ({"opt": "AdamW", "cautios": True}, "cautious"),
    ],
)
def test_what_cannot_work_is_named(config, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        nfopt.from_config({"w": START[0]}, {"lr": LR, **config})


def test_a_decay_that_a_modifier_would_not_see_is_named():
    params = START[:, 0]
    opt = nfopt.from_config(params, {"opt": Momentum, "lr": LR, "hyperball": True})
    with pytest.raises(nfopt.NfoptError, match="takes no weight_decay"):
        opt.step(params, params, opt.states(), overrides={"weight_decay": 0.1})
    with pytest.raises(nfopt.NfoptError, match="takes no weight_decay"):
        jax.eval_shape(lambda x: nfopt.Lion(params, LR, weight_decay=x, hyperball=True), 0.1)
    with pytest.warns(UserWarning, match="cautious_decay does nothing without weight_decay"):
        nfopt.Muon(params, LR, cautious_decay=True)
    assert nfopt.SAMSGD(params, LR, cautious=True).to_config()["cautious"] is True


def test_a_rules_own_field_of_that_name_wins():
    class Own(Momentum):
        hyperball: float = 0.0

        def direction(self, param, grad, buffers, t):
            return jnp.full_like(grad, self.hyperball), buffers

    assert train({"opt": Own, "hyperball": 5}, jnp.zeros(()), [jnp.ones(())])[0] == -1
