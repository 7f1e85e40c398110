"""Compiled for an H100, every update is at its floor. No GPU is needed, and nothing is run."""

import functools

import jax
import jax.numpy as jnp
import pytest

import nfopt
from tests.support.paths import import_from

compiled = import_from("benchmarks", "compiled")
models = import_from("benchmarks", "common.models")
large, offline, peaks = compiled.large, compiled.offline, compiled.peaks

pytestmark = pytest.mark.skipif(not offline.is_installed(), reason=offline.MISSING)

SHAPES = {"head": models.linear(512, 1000), "tokens": {"embeddings": (1001, 512)}}
for i in range(3):
    SHAPES |= {f"layer_{i}": models.linear(512, 1024)} | models.conv_and_norm(f"{i}", 1, 1024, 256)
PARAMS = models.abstract(SHAPES | models.conv_and_norm("spatial", 3, 128, 128))
ADAMW = {"opt": "AdamW", "lr": 0.1}
BUFFERS = {"ema": 1, "lookahead": 1, "accumulate": 1}
EVERY = {"skip_nonfinite": True, "accumulate": 2, "clip_norm": 1, "ema": 0.9, "lookahead": True}
UNBRANCHED = {key: x for key, x in EVERY.items() if key != "accumulate"}


def figures(config, params=PARAMS):
    opt = nfopt.from_config(params, config)
    return compiled.update_figures(opt.init, opt.step, params)


def test_the_instrument_counts_a_program_that_is_known():
    def update(params, grads, flag):
        add = functools.partial(jnp.add, grads)
        return jax.lax.while_loop(lambda x: x[1], lambda x: (add(x[0]), False), (params, flag))

    params = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    plain = compiled.update_figures(lambda p: (), lambda p, g, s: (p - g, s), params)
    assert (*plain[:3], *plain.cost[2:]) == (3, 3, pytest.approx(2, abs=1e-3), 1, 0, 0)
    looped = compiled.update_figures(lambda p: True, update, params)
    assert (*looped[:3], looped.cost.branches) == pytest.approx((3, 0, 2, 1), abs=1e-3)


@pytest.mark.parametrize("name", [n for n in compiled.ROWS if n not in ("flatten", "soap")])
@pytest.mark.sampled(2)
def test_a_row_of_the_benchmark_meets_its_targets(name):
    row = compiled.ROWS[name]
    found = compiled.row_figures(row, PARAMS)
    assert compiled.misses(row, found["nfopt"], found.get("optax")) == set(), found
    if "optax" in found and name not in ("accumulate", "muon"):
        assert found["nfopt"].passes <= found["optax"].passes + 0.1
        assert found["nfopt"].peak <= found["optax"].peak + 0.1


@pytest.mark.parametrize(
    ("name", "floor"), [("lamb", (10, 4)), ("adafactor", (7, 2)), ("hyperball", (10, 4))]
)
def test_a_rule_that_sums_its_direction_is_at_its_floor_on_large_arrays(name, floor):
    """Of a small array, XLA may rather store the direction than work it out twice."""
    params = models.abstract({"a": {"w": (2048, 4096)}, "b": {"w": (2048, 4096)}})
    found = figures(compiled.ROWS[name].config, params)
    assert (found.passes, found.peak) == pytest.approx(floor, abs=0.05)


class Signum(nfopt.Rule):
    lr: float

    def init(self, param):
        return {"m": jnp.zeros_like(param)}

    def direction(self, param, grad, buffers, t):
        return jnp.sign(m := 0.9 * buffers["m"] + grad), {"m": m}


@pytest.mark.parametrize("rule", ["AdamW", Signum])
def test_a_layout_costs_an_element_wise_rule_no_copy(rule):
    params = jax.ShapeDtypeStruct((256, 4, 16, 64), jnp.float32)
    plain = figures({"opt": rule, "lr": 0.1}, params)
    settings = {"layouts": {"*": "osii"}, "lr_scales": {"*": [0, 0.5, 1, 1]}}
    found = figures({"opt": rule, "lr": 0.1, **settings}, params)
    assert (found.passes, found.peak) == pytest.approx((plain.passes, plain.peak), abs=0.01)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("config", [{"opt": "SGD"}, ADAMW | {"state_dtype": "bfloat16"}], ids=str)
@pytest.mark.sampled(2)
def test_small_arrays_of_one_shape_share_a_few_kernels(config, packed):
    params = models.abstract({f"norm_{i}": models.norm(512) for i in range(20)})
    opt = nfopt.from_config(params, {"lr": 0.1, **config})
    init = (lambda params: opt.pack(opt.init(params))) if packed else opt.init
    assert compiled.update_figures(init, opt.step, params).cost.kernels <= 16


@pytest.mark.parametrize(
    ("rule", "wrappers"),
    [
        ({"opt": "SGD_AGC", "lr": 0.1, "momentum": 0.9}, {"skip_nonfinite": True, "ema": 0.9}),
        ({"opt": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}, UNBRANCHED),
        ({"opt": "RMSProp", "lr": 0.1, "decay": 0.9, "momentum": 0.9}, EVERY),
        ({"opt": "optax.lion", "lr": 0.1}, UNBRANCHED),
        (ADAMW | {"state_dtype": "int8"}, UNBRANCHED),
    ],
    ids=["SGD_AGC", "SGD", "RMSProp", "optax", "int8"],
)
@pytest.mark.sampled(2)
def test_a_stack_of_wrappers_adds_only_its_buffers(rule, wrappers):
    params = {name: PARAMS[name] for name in ("layer_0", "layer_1", "spatial/conv")}
    alone, wrapped = figures(rule, params), figures(rule | wrappers, params)
    assert wrapped.peak <= alone.peak + sum(BUFFERS.get(key, 0) for key in wrappers) + 0.1
    assert wrapped.cost.branches == ("accumulate" in wrappers)


@pytest.mark.parametrize(
    ("settings", "held", "branches"),
    [
        ({"skip_nonfinite": True}, 3, 0),
        (UNBRANCHED, 5, 0),
        ({"skip_nonfinite": True, "sketch": {"size": 0.5, "clean_every": 10}}, 2, 1),
    ],
    ids=["skip", "trailing", "sketch"],
)
def test_a_table_with_sparse_gradients_is_never_copied(settings, held, branches):
    table = jax.ShapeDtypeStruct((2**16, 64), jnp.float32)
    grad = nfopt.SparseGrad(jnp.arange(64), jnp.ones((64, 64)))
    opt = nfopt.from_config(table, ADAMW | settings)
    where = jax.sharding.make_single_device_sharding(offline.h100s()[0])
    args = offline.shapes_on(where, (table, grad, jax.eval_shape(opt.init, table)))
    found = compiled.Figures.of(compiled.lower(opt.step, *args), table)
    assert (found.peak, found.cost.branches) == (pytest.approx(held, abs=0.1), branches)


@pytest.mark.parametrize("mode", ["jit", "pmap", "mesh"])
@pytest.mark.sampled(3)
def test_wrappers_and_weights_add_only_their_buffers_to_a_train_step(mode):
    params = models.abstract({f"layer_{i}": models.linear(1024, 1024) for i in range(4)})
    on = {"jit": {}, "pmap": {"devices": offline.h100s(8)}, "mesh": {"mesh": offline.h100_mesh(8)}}
    if mode == "jit":
        where = jax.sharding.make_single_device_sharding(offline.h100s()[0])
        params = offline.shapes_on(where, params)

    def loss(params, rng, x):
        for layer in params.values():
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return x.mean()

    def whole(wrappers, **options):
        opt = nfopt.from_config(params, ADAMW | wrappers)
        step = nfopt.make_train_step(loss, opt, **on[mode], **options)
        return compiled.step_figures(step, params, jax.ShapeDtypeStruct((8, 1024), jnp.float32))

    alone = whole({})
    for wrappers in ({}, UNBRANCHED, EVERY):
        found = whole(wrappers, weight=lambda x: jnp.sum(x[:, 0] > 0))
        assert found.peak <= alone.peak + sum(BUFFERS.get(key, 0) for key in wrappers) + 0.1
        assert found.cost.branches == ("accumulate" in wrappers)
    if mode == "pmap":
        checked = whole({"skip_nonfinite": True}, compute_dtype=jnp.bfloat16)
        scaled = whole({"skip_nonfinite": True}, compute_dtype=jnp.float16, loss_scale=True)
        assert (scaled.passes, scaled.peak, scaled.cost.branches) == pytest.approx(
            (checked.passes, checked.peak, 0), abs=0.02
        )


def test_the_nfnet_config_on_eight_devices():
    ours, theirs = compiled.nfnet_step()
    assert compiled.step_misses(ours, theirs) == set(), (ours, theirs)
    assert 1 <= ours.cost.collectives <= theirs.cost.collectives


@pytest.mark.parametrize("name", ["fsdp", "offload", "muon", "8x8"])
@pytest.mark.sampled(2)
def test_a_transformer_of_7b_with_fsdp(name):
    case = large.CASES[name]
    ours, theirs = large.costs(case)
    assert large.misses(case, ours, theirs) == set(), (ours, theirs)
    assert ours.peak < 4 * 6.7e9  # No device holds as much as the params.


@pytest.mark.parametrize("name", ["wide", "wide-muon", "1B", "1B-muon", "one", "one-muon"])
def test_other_scanned_shapes_hold_no_more_than_with_optaxs_adamw(name):
    ours, theirs = large.costs(large.CASES[name])
    assert ours.peak <= 1.03 * theirs.peak


def test_each_device_does_its_share_of_muons_iteration_alone():
    assert large.muon_iteration(large.CASES["muon"]) == (pytest.approx(1 / 8), 0)


def test_int8_blocks_that_two_devices_share_need_no_copy():
    mesh = jax.sharding.Mesh(offline.h100_mesh(8).devices.reshape(4, 2), ("fsdp", "tp"))
    where = jax.NamedSharding(mesh, jax.P("fsdp", "tp"))
    param = jax.ShapeDtypeStruct((4096, 11008), jnp.float32, sharding=where)
    opt = nfopt.AdamW(param, 0.1, state_dtype="int8")
    states = jax.tree.map(offline.shapes_on, opt.state_shardings(), jax.eval_shape(opt.init, param))
    found = compiled.Figures.of(compiled.lower(opt.step, param, param, states), param)
    assert found.peak * 8 < 2.6


@pytest.mark.parametrize("name", ["float32", "micro", "muon", "adafactor", "int8", "clip"])
@pytest.mark.sampled(3)
def test_the_peak_of_a_whole_step_of_7b_on_one_device(name):
    row, model = peaks.ROWS[name], large.MODEL_7B
    assert peaks.cost(name, model, 1, row.micro_batches == 1).peak <= row.most * model.size


def test_updating_in_the_backward_pass_adds_no_collective_to_adamw():
    usual, ours = (peaks.cost("float32", large.MODEL_7B, 8, x) for x in (False, True))
    assert ours.collectives <= usual.collectives
    assert ours.peak < 0.8 * usual.peak
