"""Lion, LAMB, LARS, Adafactor, NAdamW and ScheduleFreeAdamW, against other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from tests.support import recordings
from tests.support.reference import assert_close

pytestmark = pytest.mark.usefixtures("x64")

SHAPES = {"wide": (4, 6), "conv": (5, 2, 4), "thin": (2, 7), "b": (3,)}
RATE = optax.linear_schedule(0.2, 0.05, 5)
FACTORED = {"min_dim_size_to_factor": 4}
RENAMED = {"beta1": "b1", "beta2": "b2"}
# Ours, optax's, and the settings that both get. What is left out tests the defaults.
CASES = [
    ({"opt": "Lion"}, optax.lion, {}),
    ({"opt": "Lion"}, optax.lion, {"beta1": 0.5, "beta2": 0.7, "weight_decay": 0.3}),
    ({"opt": "LAMB"}, optax.lamb, {}),
    ({"opt": "LAMB"}, optax.lamb, {"beta1": 0.5, "eps_root": 0.1, "weight_decay": 0.3}),
    ({"opt": "LARS"}, optax.lars, {}),
    ({"opt": "LARS"}, optax.lars, {"nesterov": True, "eps": 0.1, "weight_decay": 0.3}),
    ({"opt": "LARS", "momentum": None}, lambda lr: optax.lars(lr, momentum=0), {}),
    ({"opt": "AdamW", "nesterov": True}, optax.nadamw, {"beta1": 0.7, "weight_decay": 0.3}),
    ({"opt": "Adafactor"}, optax.adafactor, {}),
    ({"opt": "Adafactor"}, optax.adafactor, FACTORED | {"weight_decay_rate": 0.1, "eps": 0.01}),
    (
        {"opt": "Adafactor"},
        optax.adafactor,
        FACTORED | {"momentum": 0.5, "weight_decay_rate": 0.1, "clipping_threshold": None},
    ),
    (
        {"opt": "Adafactor"},
        optax.adafactor,
        FACTORED | {"factored": False, "multiply_by_parameter_scale": False, "decay_rate": 0.5},
    ),
]


def draw(shapes):
    """The params, of which one is 0, and the gradients of six steps, stacked."""
    rng = np.random.default_rng(0)
    params = {path: rng.normal(size=shape) * (path != "b") for path, shape in shapes.items()}
    sizes = np.array([1, 3, 0, 0.1, 10, 1])
    return params, {p: (rng.normal(size=(*x[::-1], 6)) * sizes).T for p, x in shapes.items()}


def ours(config, params, grads):
    opt = nfopt.from_config(params, {"lr": RATE, **config})
    return jax.lax.scan(
        lambda x, g: (opt.step(x[0], g, x[1]), None), (params, opt.states()), grads
    )[0]


def theirs(tx, params, grads):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), grads)[0][0]


@pytest.mark.parametrize(
    ("config", "peer", "both"), CASES, ids=lambda x: getattr(x, "__name__", "")
)
def test_against_optax(config, peer, both):
    tx = peer(RATE, **{RENAMED.get(name, name): x for name, x in both.items()})
    problem = draw(SHAPES)
    # optax works out Adafactor's decay and momentum in float32.
    assert_close(ours(config | both, *problem)[0], theirs(tx, *problem), atol=1e-6)


def test_adafactor_with_a_layout_is_optax_on_each_layers_matrix():
    def matrices(x):
        return list(jnp.moveaxis(x, -3, 0).reshape(3, *x.shape[:-4], 5, 4))

    params, grads = draw({"w": (5, 3, 2, 2)})
    got, states = ours({"opt": "Adafactor", "layouts": {"w": "isoo"}, **FACTORED}, params, grads)
    expected = theirs(
        optax.adafactor(RATE, **FACTORED), matrices(params["w"]), matrices(grads["w"])
    )
    assert_close(matrices(got["w"]), expected, atol=1e-6)
    shapes = {"step": (), "exp_avg_sq_row": (3, 5), "exp_avg_sq_col": (3, 4)}
    assert jax.tree.map(jnp.shape, states["w"]) == shapes


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_adafactors_factors_are_sharded_as_their_axes_are():
    where = jax.NamedSharding(jax.make_mesh((2, 2), ("x", "y")), jax.P("x", "y"))
    states = nfopt.Adafactor(jax.device_put(np.ones((4, 4)), where), **FACTORED).states()
    specs = [states[f"exp_avg_sq_{name}"].sharding.spec for name in ("row", "col")]
    assert specs == [jax.P("x"), jax.P("y")]


def test_a_group_cannot_seem_to_switch_adafactors_decay_off():
    with pytest.raises(nfopt.NfoptError, match="weight_decay_rate"):
        nfopt.Adafactor(np.ones(2), weight_decay_rate=0.1, groups=[{"weight_decay": None}])


RECORDING = recordings.load("schedule_free.json")


@pytest.mark.parametrize("case", RECORDING["cases"], ids=["defaults", "others"])
def test_schedule_free_against_its_authors_package(case):
    params = recordings.arrays(RECORDING["params"], float)
    opt = nfopt.from_config(params, case["config"])
    states = opt.states()
    for grads in RECORDING["grads"]:
        params, states = opt.step(params, recordings.arrays(grads, float), states)
    expected = recordings.arrays((case["final"], case["averaged"]), float)
    assert_close((params, opt.eval_params(params, states)), expected, atol=1e-10)


def test_schedule_free_averages_are_read_from_packed_narrow_and_stacked_states():
    def averaged(prepare=lambda opt, states: states, **settings):
        groups = [{"match": "c", "opt": "SGD", "lr": 0.1}]
        opt = nfopt.ScheduleFreeAdamW(params, 0.1, groups=groups, **settings)
        carry = params, prepare(opt, opt.states())
        carry = jax.lax.scan(lambda x, g: (opt.step(x[0], g, x[1]), None), carry, grads)[0]
        return jax.tree.map(jnp.subtract, opt.eval_params(*carry), carry[0])

    params, grads = jax.tree.map(np.float32, draw(dict.fromkeys("abc", (2, 3, 4))))
    expected = averaged()
    assert not expected["c"].any()
    narrow = averaged(nfopt.Optimizer.pack, state_dtype="bfloat16", layouts={"*": "iso"})
    assert_close(narrow, expected, atol=0.02 * np.abs(expected["a"]).max())


def test_schedule_frees_average_stays_float32_unless_it_is_named():
    params = np.ones((2, 64), np.float32)
    for given, expected in (("int8", "float32"), ({"average_offset": "bfloat16"}, "bfloat16")):
        opt = nfopt.ScheduleFreeAdamW(params, state_dtype=given)
        assert jax.eval_shape(opt.init, params)["average_offset"].dtype == expected


def test_lars_does_not_take_sgds_momentum_which_has_no_rate_in_it():
    params, opt = np.ones(2), nfopt.LARS(np.ones(2), 1.0)
    old = {"step": np.int32(9), "momentum": np.ones(2), "_nfopt": {"count": np.int32(9)}}
    assert not opt.adopt(params, old)["velocity"].any()


@pytest.mark.parametrize("factored", [True, False])
def test_adafactors_derivative_is_finite_at_a_row_of_zeros_in_float32(factored):
    params = np.ones((4, 4), np.float32)
    opt = nfopt.Adafactor(params, 0.1, factored=factored, **FACTORED)
    by_grads = jax.jit(jax.grad(lambda g: jnp.sin(opt.step(params, g, opt.init(params))[0]).sum()))
    assert np.isfinite(by_grads(np.arange(4, dtype=np.float32)[:, None] * params)).all()
