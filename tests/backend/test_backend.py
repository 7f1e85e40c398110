"""A GPU's forms, run on this machine, give the results and derivatives of the plain ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt.backend.reductions import row_max
from nfopt.backend.scatters import add_rows
from tests.support import train_models
from tests.support.cases import CASES, GRADIENTS, PARAMS, Case, all_on, assert_same, stack
from tests.support.reference import assert_close

PLATFORMS = ("cuda", "default")
SPOILED = jax.tree.map(lambda g: np.where(g > 0, np.float32("nan"), g), GRADIENTS[1])
# Steps are skipped before the first update, and where a sync, refresh or cleaning is next.
CALLS = [SPOILED, GRADIENTS[0], SPOILED, *GRADIENTS[1:]]
TRAILING = {"ema": 0.5, "lookahead": {"k": 2}}
STACK = {"skip_nonfinite": True, "accumulate": 2, "clip_norm": 0.5, **TRAILING}


def scanned(step, states, params=PARAMS, calls=CALLS):
    """The params and states after each call."""

    def body(carry, grads):
        return (step(carry[0], grads, carry[1]),) * 2

    return jax.lax.scan(body, (params, states), jax.tree.map(lambda *x: jnp.stack(x), *calls))[1]


def in_both_forms(forms, function):
    for platform in PLATFORMS:
        with forms(platform):
            yield jax.device_get(function())


class StartsFromTheWeights(nfopt.Rule):
    def init(self, param):
        return {"anchor": param, "calls": jnp.zeros((), jnp.int32)}

    def update(self, param, grad, buffers, t):
        return (param + buffers["anchor"]) / 2 - grad, buffers | {"calls": buffers["calls"] + 1}


MORE = [
    Case("sparse_and_trailing", all_on("Adam") | TRAILING | {"state_dtype": "int8"}, sparse=True),
    Case("dense_and_sketched", all_on("Adagrad") | {"sketch": {"size": 1, "clean_every": 2}}),
    Case("own_rule", {"opt": StartsFromTheWeights}),
]


@pytest.mark.parametrize("case", CASES + MORE, ids=lambda case: case.name)
@pytest.mark.sampled(3)
def test_a_skipped_step_changes_no_bit_and_the_others_are_the_same(case, forms, strict):
    case = Case(case.name, case.config | {"skip_nonfinite": True}, case.keywords, case.sparse)
    on_gpu, plain = in_both_forms(forms, lambda: scanned(*case.start(PARAMS)))
    # A skipped step has statistics of its own, which test_stats.py checks in both forms.
    stats = [states["_nfopt"].pop("stats", {}) for _, states in (on_gpu, plain)]
    assert_same(*jax.tree.map(lambda x: x[3:], stats))
    assert_same(on_gpu, plain)
    assert on_gpu[1]["_nfopt"].pop("skipped_steps").tolist() == [1, 1, 2, 2, 2, 2]
    for leaf in jax.tree.leaves(on_gpu):
        assert leaf[2].tobytes() == leaf[1].tobytes()


def test_packed_states(forms):
    params, calls = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16), ([PARAMS] * 2, [[grads] * 2 for grads in CALLS])
    )

    def run():
        opt = nfopt.from_config(params, all_on("Adam") | STACK)
        new, packed = scanned(opt.step, opt.pack(opt.states()), params, calls)
        return new, opt.unpack(packed)

    assert_same(*in_both_forms(forms, run))


def final_loss(config, numbers, params, calls):
    opt = nfopt.from_config(PARAMS, config)
    states, loss = opt.states(), 0

    def step(params, grads, states):
        return opt.step(params, grads, states, overrides=numbers)

    params, states = jax.tree.map(lambda x: x[-1], scanned(step, states, params, calls))
    for leaf in jax.tree.leaves((params, opt.eval_params(params, states))):
        loss += jnp.sum(leaf**2)
    return loss


def test_derivatives_in_reverse_pass_skipped_steps_and_windows(forms):
    config = {"opt": "AdamW", "lr": 0.1} | STACK
    numbers = {"lr": 0.1, "beta2": 0.9, "max_norm": 0.5, "decay": 0.5, "alpha": 0.5}
    calls = [jax.tree.map(lambda g: g + np.float32(0.01), grads) for grads in CALLS]

    def derivatives():
        return jax.jit(jax.grad(lambda *x: final_loss(config, *x), (0, 1, 2)))(
            numbers, PARAMS, calls
        )

    on_gpu, plain = in_both_forms(forms, derivatives)
    assert_close(on_gpu, plain, atol=1e-5, rtol=1e-4)
    assert all(on_gpu[0][name] != 0 for name in numbers)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_a_derivative_by_the_rate_stays_clear_of_the_root_of_zero(differentiate):
    """With both forms traced, as for users. v is 0 where g is, but does not depend on the rate."""
    params, grads = jnp.ones(2), jnp.array([0.0, 3.0])
    opt = nfopt.Accumulate(nfopt.Adam(params, 0.1), 1)

    def total(lr):
        now, states = params, opt.states()
        for _ in range(2):
            now, states = opt.step(now, grads, states, overrides={"lr": lr})
        return now.sum()

    assert differentiate(total)(0.1) == pytest.approx(-2, rel=1e-5)


def test_vmap_over_runs_that_skip_different_steps(forms):
    runs = [CALLS, CALLS[::-1]]

    def run():
        opt = nfopt.from_config(PARAMS, all_on("SGD") | STACK)
        return jax.vmap(lambda calls: scanned(opt.step, opt.states(), calls=calls))(stack(runs))

    assert_same(*in_both_forms(forms, run))


class OwnStep(nfopt.SGD):
    def step(self, params, grads, states, itr=None, **keywords):
        return super().step(params, jax.tree.map(jnp.tanh, grads), states, itr, **keywords)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
@pytest.mark.parametrize("where", ["own step", "pmap", "mesh"])
@pytest.mark.sampled(2)
def test_a_train_step_on_batches_without_weight_or_with_nan(where, forms):
    params, _ = train_models.variables(train_models.noisy)
    batches = [train_models.make_batch(seed) for seed in range(4)]
    batches[0]["mask"][:] = batches[2]["mask"][:] = 0
    batches[1]["y"][0] = 0 if where == "own step" else np.nan
    options = {
        "own step": {},
        "pmap": {"devices": 2},
        "mesh": {"mesh": jax.make_mesh((2,), ("data",)), "shard_states": True},
    }[where]

    def run():
        opt = nfopt.from_config(params, all_on("Adam") | TRAILING | {"skip_nonfinite": True})
        opt = OwnStep(params, 0.1, momentum=0.5) if where == "own step" else opt
        step, state = train_models.start(
            train_models.noisy, opt, weight=train_models.tokens, **options
        )
        for batch in batches:
            state, _ = step(state, batch)
        return step.gather(state)._replace(rng=0)

    on_gpu, plain = in_both_forms(forms, run)
    train_models.assert_close(on_gpu, plain)
    shared = {"count": 2} if where == "own step" else {"count": 1, "skipped_steps": 1}
    assert on_gpu.opt_states["_nfopt"] == shared


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("shape", [(3, 1), (2, 3, 129), (5, 256), (0, 4)])
def test_the_maximum_of_rows(platform, shape, forms):
    x = np.random.default_rng(0).integers(2048, size=shape, dtype=np.int32)
    with forms(platform):
        got = jax.jit(lambda x: row_max(x, jnp.int16))(x)
    np.testing.assert_array_equal(got, x.max(-1).astype(np.int16), strict=True)


def test_the_form_goes_by_the_platform_of_the_lowering():
    opt = nfopt.Accumulate(nfopt.SGD(PARAMS, 0.1), 2)
    traced = jax.jit(opt.step).trace(PARAMS, PARAMS, opt.states())
    texts = {
        x: traced.lower(lowering_platforms=(x,)).as_text() for x in ("cpu", "tpu", "cuda", "rocm")
    }
    assert [x for x in texts if re.search(r"stablehlo\.while", texts[x])] == ["cuda", "rocm"]


@pytest.mark.parametrize("count", [1, 2, 37, 64])
def test_rows_are_added_in_a_fixed_order(count, forms):
    rng = np.random.default_rng(count)
    ids, rows = rng.integers(7, size=count, dtype=np.int32), np.float32(rng.normal(size=(count, 3)))
    rows[ids >= 5] = np.nan
    table = np.ones((5, 3), np.float32)
    with forms("cuda"):
        got = jax.jit(lambda *args: add_rows(*args))(table, ids, rows)
    np.add.at(table, ids[ids < 5], rows[ids < 5])
    assert_same(got, table)


def test_no_sum_of_rows_is_left_to_the_order_of_a_gpus_threads():
    table = np.ones((9, 4), np.float32)
    opt = nfopt.Adam(table, 0.1, sketch=0.5)
    grad = nfopt.SparseGrad(np.int32([1, 1, 2]), table[:3])
    traced = jax.jit(opt.step).trace(table, grad, opt.states())
    scatters = traced.lower(lowering_platforms=("cuda",)).as_text().split('"stablehlo.scatter"')[1:]
    sums = [x for x in (x.split("->")[:2] for x in scatters) if "stablehlo.add" in x[0]]
    of_rows = [
        options
        for options, result in sums
        if result.startswith(" tensor<3x") and "x4xf32" in result.split(">")[0]
    ]
    assert len(of_rows) == 2  # the gradient's, and the momentum's
    assert all("unique_indices = true" in options for options in of_rows)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
@pytest.mark.parametrize("counts", [jax.P("runs"), jax.P()], ids=["own counts", "shared counts"])
def test_both_forms_have_one_type_under_shard_map_with_a_run_on_each_device(counts):
    wrappers = STACK | {"sam": True} if counts else {"skip_nonfinite": True, "clip_norm": 1}
    opt = nfopt.from_config(PARAMS, {"opt": "SGD", "lr": 0.1} | wrappers)
    keywords = {"grad_fn": lambda params: params} if counts else {}

    def step(params, grads, states):
        return opt.step(params, grads, states, **keywords)

    runs = jax.P("runs")
    mapped = jax.vmap(step, (0, 0, 0 if counts else None))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("runs",))
    sharded = jax.shard_map(mapped, mesh=mesh, in_specs=(runs, runs, counts), out_specs=runs)
    states = stack([opt.states()] * 2) if counts else opt.states()
    args = (stack([PARAMS] * 2), stack(CALLS[:2]), states)
    assert_same(jax.jit(sharded)(*args), jax.jit(mapped)(*args))


def test_counts_may_be_python_integers(x64):
    opt = nfopt.Adam(PARAMS, 0.1)
    states = jax.tree.map(lambda x: x if x.ndim else x.item(), opt.states())
    assert_same(opt.step(PARAMS, PARAMS, states), opt.step(PARAMS, PARAMS, opt.states()))
