"""State in bfloat16 and int8, and small updates to 16-bit parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import nfopt
from nfopt.storage.precision import Int8, round_stochastically, round_to_nearest
from tests.support.lazy_rules import normal, run, sparse_grads

NARROW = ["bfloat16", "int8"]


def after(opt, params, grads, steps):
    def step(carry, _):
        return opt.step(carry[0], grads, carry[1]), None

    return jax.lax.scan(step, (params, opt.states()), length=steps)[0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("rounding", "expected", "within"),
    [(None, 0.7, 0.002), ("stochastic", 0.7, 0.005), ("nearest", 1.0, 0)],
)
def test_updates_too_small_to_represent_add_up(dtype, rounding, expected, within):
    params = jnp.ones(1024, dtype)
    got, states = after(nfopt.Adam(params, 1e-4, rounding=rounding), params, params, 3000)
    assert got.dtype == dtype
    assert abs(np.float64(got).mean() - expected) <= within
    assert ("compensation" in states) == (rounding is None)


@pytest.mark.parametrize(("dtype", "within"), [(None, 2e-4), ({"compensation": "float32"}, 1e-6)])
def test_compensated_params_follow_float32_ones(dtype, within):
    start, *grads = normal((20, 5, 3)).astype(jnp.bfloat16)
    got, states = run(nfopt.AdamW({"t": start}, 1e-3, state_dtype=dtype), start, grads)
    wide, rest = np.float32(start), states["t"]["compensation"]
    expected, _ = run(nfopt.AdamW({"t": wide}, 1e-3), wide, grads)
    assert rest.dtype == (np.float32 if dtype else jnp.bfloat16)
    np.testing.assert_allclose(np.float32(got) + np.float32(rest), expected, atol=within)


def test_training_in_bfloat16_follows_float32_where_rounding_to_nearest_stalls():
    x, start = normal((64, 16)), jnp.ones((16, 16))
    target = x @ (start + 0.2 * normal((16, 16)))

    def last_loss(dtype, **settings):
        loss = lambda w, key, batch: jnp.mean((x @ w - target) ** 2)  # noqa: E731
        step = nfopt.make_train_step(loss, nfopt.AdamW(start.astype(dtype), 5e-4, **settings))
        state = step.init(jax.random.key(0), start.astype(dtype))
        for _ in range(300):
            state, metrics = step(state, np.zeros(1))
        return float(metrics["loss"])

    expected = last_loss(jnp.float32)
    assert last_loss(jnp.bfloat16) == pytest.approx(expected, rel=0.01)
    assert last_loss(jnp.bfloat16, rounding="nearest") > 2 * expected


def test_a_stored_float32_compensation_goes_on_and_adopt_narrows_it():
    params = jnp.ones(4, jnp.bfloat16)
    opt = nfopt.SkipNonFinite(nfopt.SGD(params, 1e-4))
    old = opt.states() | {"compensation": jnp.full(4, -1e-3)}
    step = lambda carry, _: (opt.step(carry[0], params, carry[1]), None)  # noqa: E731
    _, states = jax.lax.scan(step, (params, old), length=5)[0]
    np.testing.assert_allclose(states["compensation"], -1.5e-3, rtol=0.02)
    assert opt.adopt(params, old)["compensation"].dtype == jnp.bfloat16


@pytest.mark.parametrize("state_dtype", NARROW)
def test_v_does_not_stall(state_dtype):
    params, grads = jnp.zeros(2048), jnp.tile(jnp.array([1.0, 1e-3]), 1024)
    _, states = after(nfopt.Adam(params, 1e-3, state_dtype=state_dtype), params, grads, 5000)
    v = Int8("exp_avg_sq", False).decode(states) if state_dtype == "int8" else states["exp_avg_sq"]
    means = np.float64(v).reshape(-1, 2).mean(axis=0)
    np.testing.assert_allclose(means, np.array([1, 1e-6]) * (1 - 0.999**5000), rtol=0.03)


@pytest.mark.parametrize(("state_dtype", "most"), [("bfloat16", 0.51), ("int8", 0.28)])
def test_state_size(state_dtype, most):
    shapes = [(3, 3, 64, 64), (7, 7, 3, 32), (768, 1000), (1000,), (5000, 64), (64, 10)]
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def size(**settings):
        states = jax.eval_shape(nfopt.Adam(params, 0.1, **settings).init, params)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(states))

    assert size(state_dtype=state_dtype) <= most * size()


def random_bits(name, shape):
    return jnp.asarray(np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32))


@given(st.floats(-6e4, 6e4, width=32), st.sampled_from([jnp.bfloat16, jnp.float16]))
def test_rounding_picks_a_neighbour_and_is_right_on_average(x, dtype):
    x = np.float32(x if abs(x) > 1e-30 else 0)
    nearest, rest = round_to_nearest(jnp.asarray(x), dtype)
    assert (nearest, np.float32(nearest) + rest) == (x.astype(dtype), x)
    got = np.float64(round_stochastically(jnp.full(4096, x), dtype, random_bits("", 4096)))
    info = jnp.finfo(dtype)
    gap = max(abs(x) * float(info.eps), float(info.smallest_subnormal))
    assert len(set(got)) <= 2
    assert np.abs(got - x).max() <= gap
    assert abs(got.mean() - x) <= 0.04 * gap


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 700), (2, 3, 5), (2, 2, 300)], ids=str)
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.sampled(3)
def test_int8_keeps_three_mantissa_bits_and_its_own_values_exactly(shape, signed):
    form = Int8("x", signed)
    x = jnp.asarray(np.sign(normal(shape)) * 10 ** normal(shape, 1).clip(-2, 2) * 1e-9)
    x = x if signed else x * x
    once = form.decode(form.encode(x, random_bits))
    np.testing.assert_allclose(once, x, rtol=1 / 8)
    np.testing.assert_array_equal(form.decode(form.encode(once, random_bits)), once)


def test_int8_at_the_ends_of_its_range():
    def through(signed, *values):
        form = Int8("x", signed)
        return form.decode(form.encode(jnp.array(values), random_bits)).tolist()

    assert through(True, -1.0, 1e-20, 1.0, 0.0) == [-1, 0, 1, 0]
    assert through(True, -1.0, 0.0, 1e-20) == [-1, 0, pytest.approx(1e-20, rel=0.5)]  # an outlier
    one, zero, tiny = through(False, 1.0, 0.0, 1e-20)
    assert (one, zero, tiny > 0) == (1, 0, True)
    assert np.isnan(through(True, np.nan)[0])


def test_random_bits_go_by_path_and_count_alone():
    params = {"a": np.ones(256, np.float32), "b": np.ones(256, np.float32)}
    grads = dict.fromkeys(params, normal(256))

    def momenta(params):
        opt = nfopt.SGD(params, 0.1, momentum=0.9, state_dtype="bfloat16")
        _, states = opt.step(params, {name: grads[name] for name in params}, opt.states())
        return {name: np.float32(states[name]["momentum"]) for name in params}

    both = momenta(params)
    np.testing.assert_array_equal(momenta({"b": params["b"]})["b"], both["b"])
    assert (both["a"] != both["b"]).any()


@pytest.mark.parametrize(
    "settings", [{"state_dtype": "int8"}, {"state_dtype": "bfloat16", "rounding": "stochastic"}]
)
def test_touched_rows_round_as_in_a_dense_update_and_the_rest_stay(settings):
    table = normal((6, 5)).astype(jnp.bfloat16)
    grads = sparse_grads([[4, 1, -1]] * 3, table.shape)
    opt = nfopt.Adam({"t": table}, 0.01, **settings)
    dense = run(opt, table, [grad.to_dense(6) for grad in grads])
    jax.tree.map(np.testing.assert_array_equal, run(opt, table, grads), dense)


def test_a_sketch_beside_a_narrow_buffer():
    table, sketch = normal((30, 4)), {"size": 0.5, "buffers": ["exp_avg_sq"]}
    opt = nfopt.Adam({"t": table}, 0.1, sketch=sketch, state_dtype="bfloat16")
    entry = run(opt, table, normal((2, 30, 4)))[1]["t"]
    assert (entry["exp_avg"].dtype, entry["exp_avg_sq"].shape) == (jnp.bfloat16, (3, 5, 4))


def test_a_named_buffer_need_only_exist_somewhere_in_the_group():
    opt = nfopt.SOAP({"w": normal((3, 3)), "b": normal(3)}, 0.1, state_dtype={"left": "bfloat16"})
    assert opt.states()["w"]["left"].dtype == jnp.bfloat16


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
def test_int8_blocks_that_do_not_divide_over_an_explicit_axis():
    table, mesh = normal((4, 600)), jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    split = jax.device_put(table, jax.NamedSharding(mesh, jax.P(None, "model")))
    got, expected = (
        run(nfopt.Adam({"t": x}, 0.1, state_dtype="int8"), x, [x, x])[0] for x in (split, table)
    )
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_adopt_between_precisions():
    table = normal((4, 3))
    _, states = run(nfopt.Adam({"t": table}, 0.1), table, [table])
    half = {"t": table.astype(jnp.bfloat16)}
    kept = nfopt.Adam(half, 0.1, state_dtype="bfloat16").adopt(half, states)["t"]
    np.testing.assert_allclose(np.float32(kept["exp_avg"]), states["t"]["exp_avg"], rtol=2**-8)
    assert (kept["step"], kept["compensation"].any()) == (1, False)
    assert nfopt.Adam(half, 0.1, state_dtype="int8").adopt(half, states)["t"]["step"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state_dtype": "bf16"}, "cannot be 'bf16'.*bfloat16"),
        ({"state_dtype": jnp.float16}, "cannot be 'float16'"),
        ({"state_dtype": {"exp_avg_sqr": "int8"}}, "Did you mean 'exp_avg_sq'"),
        ({"rounding": "stochastc"}, "Did you mean 'stochastic'"),
        ({"state_dtype": "int8", "sketch": 0.5}, "A sketch is float32"),
        ({"state_dtype": "int8", "opt": "optax.lion"}, "optax.lion keeps its own state"),
    ],
)
def test_errors(settings, message):
    with pytest.raises(ValueError, match=message):
        nfopt.from_config(normal((4, 3)), {"opt": "Adam", "lr": 0.1, **settings})


@pytest.mark.parametrize("platform", ["cuda", "default"])
@pytest.mark.parametrize("state_dtype", NARROW)
@pytest.mark.parametrize("rule", ["Adam", "Muon"])
def test_the_first_step_is_float32s_on_every_platform(rule, state_dtype, platform, forms):
    start, grad = normal((2, 4, 300))
    config = {"opt": rule, "lr": 1}
    expected, _ = run(nfopt.from_config({"t": start}, config), start, [grad])
    with forms(platform):
        opt = nfopt.from_config({"t": start}, config | {"state_dtype": state_dtype})
        got, _ = run(opt, start, [grad])
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_a_weight_that_is_its_own_running_buffer_is_not_rounded():
    class Remembers(nfopt.Rule):
        lr: float

        def init(self, param):
            return {"copy": jnp.zeros_like(param)}

        def update(self, param, grad, buffers, t):
            moved = param - self.lr * grad + 0 * buffers["copy"]
            return moved, {"copy": moved}

    start, grad = normal((2, 4, 3))
    opt = nfopt.from_config({"t": start}, {"opt": Remembers, "lr": 1, "state_dtype": "int8"})
    np.testing.assert_array_equal(run(opt, start, [grad])[0], start - grad)


def test_int8_momentum_far_below_its_blocks_largest_is_right_on_average():
    params, grads = jnp.zeros((4096, 4)), jnp.tile(jnp.array([1, 1e-4, -1e-5, 3e-6]), (4096, 1))
    got, expected = (
        after(nfopt.SGD(params, 0.1, momentum=0.9, state_dtype=dtype), params, grads, 500)[0]
        for dtype in ("int8", "float32")
    )
    np.testing.assert_allclose(got.mean(axis=0), expected[0], rtol=0.05)


@pytest.mark.parametrize("state_dtype", NARROW)
def test_a_gradient_passes_through_the_step(state_dtype):
    params = jnp.ones(4)
    opt = nfopt.SGD(params, 0.1, momentum=0.9, state_dtype=state_dtype)
    slope = jax.grad(lambda x: opt.step(params, x * params, opt.init(params))[0].sum())(1.0)
    assert slope == pytest.approx(-0.4)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
@pytest.mark.parametrize("state_dtype", NARROW)
def test_under_shard_map_with_a_copy_of_the_states_on_each_device(state_dtype):
    params = jnp.ones(4)
    opt = nfopt.Adam(params, 0.1, state_dtype=state_dtype)

    def step(*args):
        params, grads, states = jax.tree.map(lambda x: x[0], args)
        return opt.step(params, jax.lax.pmean(grads, "devices"), states)[0]

    mesh, each = jax.sharding.Mesh(jax.devices()[:2], ("devices",)), jax.P("devices")
    args = nfopt.broadcast((params, params, opt.states()), jax.devices()[:2])
    got = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=each, out_specs=each))(*args)
    np.testing.assert_allclose(got, 0.9, atol=0.02)
