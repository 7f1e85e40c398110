"""`compute_dtype` rounds the weights and what the model feeds to its products, and nothing else."""

import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.train_models import RNG

W = np.float32(np.random.default_rng(0).normal(size=(4, 4)))
X = np.float32(np.random.default_rng(1).normal(size=(8, 4)))


def start(loss, params, groups=None, lr=0.1, **options):
    opt = nfopt.SGD(params, lr, groups=groups)
    step = nfopt.make_train_step(loss, opt, compute_dtype=jnp.bfloat16, **options)
    return step, step.init(RNG, params)


def product_types(step, state, batch, **keywords):
    text = step.lower(state, batch, **keywords).as_text()
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", text)
    return {dtype for line in lines for dtype in re.findall(r"x(b?f\d+)>", line)}


def test_a_regression_fits_its_target():
    def loss(params, key, batch):
        return jnp.mean((batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2)

    batch = {"x": 0 * X, "y": np.full((8, 1), 1001.9, "f")}
    step, state = start(loss, {"w": W[:, :1], "b": np.float32([1000])}, lr=0.25)
    assert product_types(step, state, batch) == {"bf16"}
    state, metrics = step(state, batch)
    assert metrics["loss"] == pytest.approx(1.9**2, 1e-3)
    for _ in range(20):
        state, _ = step(state, batch)
    assert state.params["b"][0] == pytest.approx(1001.9, abs=1e-3)


def test_an_array_that_is_both_an_input_and_a_target_is_rounded_only_as_the_input():
    step, state = start(lambda w, key, x: jnp.mean((x @ w - x) ** 2), 0 * W)
    assert product_types(step, state, X) == {"bf16"}
    assert step(state, 0 * X + 1001.9)[1]["loss"] == pytest.approx(1001.9**2, 1e-6)


def test_ids_as_floats_and_shared_numbers_are_exact():
    def loss(params, key, ids, decay, scale):
        x = params["table"][ids.astype(int)] * scale
        return jnp.mean(x @ params["w"]), {
            "ids": ids.astype(int),
            "rest": 1 - decay,
            "scale": scale,
        }

    step, state = start(loss, {"table": np.ones((1000, 4), "f"), "w": W}, micro_batches=2)
    shared, ids = {"decay": 0.999, "scale": np.float32(0.999)}, np.arange(1000, dtype="f")
    assert product_types(step, state, ids, shared=shared) == {"bf16"}
    metrics = step(state, ids, shared=shared)[1]
    assert metrics["ids"].tolist() == ids.tolist()
    assert [metrics["rest"], metrics["scale"]] == pytest.approx([1e-3, 0.999], 1e-4)


@pytest.mark.parametrize(
    "outer",
    [jnp.outer, lambda a, b: jnp.einsum("i,j->ij", a, b), lambda a, b: a[:, None] @ b[None]],
)
def test_frozen_rotary_rates_give_float32s_cosines_also_in_a_scan_with_remat(outer):
    def loss(params, key, x):
        def layer(x, w):
            cosines = jnp.cos(outer(4000 + jnp.arange(8), params["rates"]))
            return ((x @ w) * cosines) @ w, cosines.astype(jnp.float32)

        x, cosines = jax.lax.scan(jax.checkpoint(layer), x, params["w"])
        return jnp.mean(x), {"cosines": cosines[0]}

    params = {"rates": np.float32([0.9, 0.31, 0.07, 0.011]), "w": np.stack([W, W])}
    step, state = start(loss, params, groups=[{"match": "rates", "frozen": True}])
    assert product_types(step, state, X) <= {"bf16", "f32"}
    text = step.lower(state, X).as_text()
    assert not re.search(r"dot_general.*\(tensor<8x4xf32>", text)
    expected = np.cos(np.outer(4000 + np.arange(8), params["rates"]))
    np.testing.assert_allclose(step(state, X)[1]["cosines"], expected, atol=5e-3)


def test_float32_images_go_through_convolutions_and_the_step_is_that_of_casts_by_hand():
    @hk.transform
    def loss(batch):
        x = jax.nn.relu(hk.Conv2D(4, 3)(batch["x"] * batch["mask"]))
        return jnp.mean(
            (hk.Linear(1, with_bias=False)(hk.Conv2D(4, 3)(x).mean((1, 2))) - batch["y"]) ** 2
        )

    batch = {"x": np.resize(X, (2, 4, 4, 3)), "mask": np.ones((2, 1, 1, 1), "f"), "y": X[:2, :1]}
    params = jax.jit(loss.init)(RNG, batch)
    step, state = start(loss, params, lr=1.0)
    assert product_types(step, state, batch) == {"bf16"}

    def by_hand(params):
        params, narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, batch))
        return loss.apply(params, None, narrow | {"y": batch["y"]})

    expected = jax.tree.map(jnp.subtract, params, jax.jit(jax.grad(by_hand))(params))
    jax.tree.map(np.testing.assert_allclose, step(state, batch)[0].params, expected)


def test_a_frozen_base_multiplies_in_16_bits_and_lax_may_ask_for_equal_dtypes():
    def loss(w, key, batch, base):
        return jnp.mean(jax.lax.sub(batch["x"] @ base @ w, batch["y"]).astype(jnp.float32) ** 2)

    step, state = start(loss, 0 * W)
    batch, shared = {"x": X, "y": 0 * X + 1001.9}, {"base": W}
    assert product_types(step, state, batch, shared=shared) == {"bf16"}
    assert step(state, batch, shared=shared)[1]["loss"] == pytest.approx(1001.9**2, 1e-6)


def test_numbers_in_the_code_are_exact_beside_data_that_is():
    def loss(w, key, rows):
        phases, kept = jnp.sin(rows[:, :4] * 999), rows[:, 4] != 999
        return jnp.mean(phases @ w), {"phases": phases.astype(jnp.float32), "kept": kept.sum()}

    rows = np.float32(np.c_[X, [999, 1000] * 4])
    step, state = start(loss, W)
    metrics = step(state, rows)[1]
    assert (metrics["kept"], product_types(step, step.init(RNG, W), rows)) == (4, {"bf16"})
    np.testing.assert_allclose(metrics["phases"], np.sin(999 * X), atol=5e-3)


def test_an_inner_product_in_the_loss_rounds_no_target():
    def loss(params, key, batch):
        errors = (batch["x"] @ params["w"])[:, 0] + params["b"] - batch["y"]
        return errors @ errors / len(errors)

    step, state = start(loss, {"w": 0 * W, "b": np.float32(1001)})
    assert step(state, {"x": X, "y": np.full(8, 1001.9, "f")})[1]["loss"] == pytest.approx(
        0.81, 1e-3
    )


def test_a_backward_rule_of_the_users_gets_the_dtypes_that_it_got_without_the_step():
    squares = jax.custom_vjp(lambda x, y: jnp.sum((x - y) ** 2))
    squares.defvjp(lambda x, y: (squares(x, y), x - y), lambda d, g: (2 * g * d, -2 * g * d))
    step, state = start(lambda w, key, batch: squares(batch["x"] @ w * 0.5, batch["y"]), 0 * W)
    np.testing.assert_allclose(step(state, {"x": X, "y": X})[0].params, 0.1 * X.T @ X, atol=0.02)
