"""Every rule and wrapper on a mesh, against one device; and where the states are kept."""

import functools
import itertools
import math
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import nfopt
from nfopt.rules.registry import RULES
from nfopt.wrappers.base import WRAPPERS
from tests.support.cases import NARROW, OPTAX, all_on, wrapped
from tests.support.paths import ROOT
from tests.support.train_models import (
    RNG,
    assert_close,
    assert_same,
    host,
    make_batch,
    noisy,
    start,
    variables,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])

CALLS = 4  # two windows of Accumulate, and then Lookahead's sync
SHAPE = (16, 4)
SPECS = [P("model", None), P(None, "model"), P("data", "model"), P(None, None)]


@pytest.fixture(autouse=True)
def quick_compilation():
    """Spares LLVM's work. XLA's own passes, which decide the shardings, still run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), (AxisType[kind],) * 2)


def shardings_of(tree):
    return jax.tree.map(lambda x: x.sharding, tree)


def assert_placed(tree, shardings):
    for (path, x), wanted in zip(
        jax.tree.leaves_with_path(tree), jax.tree.leaves(shardings), strict=True
    ):
        assert x.sharding.is_equivalent_to(wanted, x.ndim), (path, x.sharding, wanted)


class Problem:
    """A Hybrid with one matrix in each group, inside wrappers, and the gradients for it."""

    def __init__(self, groups, wrappers, sparse=()):
        config = {"groups": [{"match": name, **group} for name, group in groups.items()]}
        self.case, self.sparse = wrapped("", config, wrappers), sparse
        self.params = {name: self.draw(seed, SHAPE) for seed, name in enumerate(groups)}

    @staticmethod
    def draw(seed, shape):
        return np.random.default_rng(seed).normal(size=shape).astype(np.float32)

    def layout(self, mesh, specs=SPECS):
        pairs = zip(self.params, itertools.cycle(specs))
        return {name: NamedSharding(mesh, spec) for name, spec in pairs}

    def grads(self, call, layout):
        """Dense ones lie like their parameters. Sparse ones have repeats and padding."""
        grads = {}
        for seed, name in enumerate(self.params):
            grad, place = self.draw((call, seed, 1), SHAPE), layout and layout[name]
            if name in self.sparse:
                ids = np.array([3, 3, -1, 15, call, 8, 16, 9], np.int32)
                grad = nfopt.SparseGrad(ids, grad[:8])
                place = place and place.update(spec=P(*place.spec[:1]))
            grads[name] = jax.device_put(grad, place)
        return grads

    def start(self, layout=None):
        params = jax.device_put(self.params, layout)
        opt = nfopt.from_config(params, self.case.config)
        return opt, functools.partial(opt.step, **self.case.keywords), params

    def run(self, step, params, states, layout=None):
        for call in range(CALLS):
            before = shardings_of((params, states))
            params, states = step(params, self.grads(call, layout), states)
            assert_placed((params, states), before)
        return params, states

    @functools.cached_property
    def on_one_device(self):
        opt, step, params = self.start()
        params, states = host(self.run(jax.jit(step), params, opt.states()))
        assert not any(np.allclose(params[name], self.params[name]) for name in params)
        return params, states


SKETCHED = {**all_on("Adam"), "sketch": {"size": 0.75, "clean_every": 2, "track_error": True}}
# A long side has a null space at first, in which rounding picks SOAP's basis.
GROUPS = {rule: all_on(rule) for rule in RULES} | {"narrow": NARROW, "optax": OPTAX}
GROUPS = {"SOAP": GROUPS["SOAP"]} | GROUPS  # The first has the first of the `SPECS`.
GROUPS["SOAP"]["max_precond_dim"] = min(SHAPE)
# A wrapper knows no rule, so each is in one of the problems.
PROBLEMS = {
    "every_rule": Problem(GROUPS, ["accumulate"]),
    "tables": Problem(
        {"by_rows": SKETCHED, "by_columns": SKETCHED, "by_both": all_on("SGD")},
        [key for key in WRAPPERS if key != "accumulate"],
        sparse=["by_columns", "by_both"],
    ),
}
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@each_kind
@each_problem
@pytest.mark.sampled(2)
def test_sharded_params_give_the_result_of_one_device(problem, kind):
    layout = problem.layout(make_mesh(kind))
    opt, step, params = problem.start(layout)
    # An eager call is compiled as well, whatever the rules, so the small problem is enough.
    for launch in [jax.jit(step), step] if problem.sparse else [jax.jit(step)]:
        assert_close(problem.run(launch, params, opt.states(), layout), problem.on_one_device)


@each_problem
@pytest.mark.sampled(2)
def test_replicated_params_under_shard_map_give_the_result_of_one_device(problem):
    mesh = make_mesh("Auto")
    layout = problem.layout(mesh, [P()])
    opt, step, params = problem.start(layout)
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P()))
    assert_close(problem.run(mapped, params, opt.states(), layout), problem.on_one_device)


@pytest.mark.parametrize(
    ("name", "kind"), [("every_rule", "Auto"), ("every_rule", "Explicit"), ("tables", "Auto")]
)
@pytest.mark.sampled(2)
def test_zero_splits_the_states_and_keeps_the_params_replicated(name, kind):
    problem = PROBLEMS[name]
    layout = problem.layout(make_mesh(kind), [P()])
    opt, step, params = problem.start(layout)
    split = opt.state_shardings(shard_over="data")
    step = jax.jit(step, out_shardings=(layout, split))
    params, states = problem.run(step, params, opt.init(params, shardings=split), layout)
    assert_close((params, states), problem.on_one_device)
    assert all(x.is_fully_replicated for x in params.values())
    buffers = [x for x in jax.tree.leaves(states) if x.shape == SHAPE]
    assert {x.addressable_shards[0].data.shape for x in buffers} == {(4, 4)}


@pytest.mark.parametrize(("name", "kind"), [("every_rule", "Auto"), ("tables", "Explicit")])
def test_buffers_follow_their_parameter(name, kind):
    problem = PROBLEMS[name]
    mesh = make_mesh(kind)
    layout = problem.layout(mesh)
    opt, _, params = problem.start(layout)

    def place(path, buffer):
        if buffer.shape == SHAPE:
            return layout[path[0].key]
        if path[0].key == "SOAP" and buffer.ndim:  # A preconditioner is split over its devices.
            return NamedSharding(mesh, P("model", None))
        rows, columns = (
            (*layout[path[0].key].spec, None, None)[:2] if path[0].key in layout else (0, 0)
        )
        if path[-1].key in ("exp_avg_sq_row", "exp_avg_sq_col"):
            axis = rows if path[-1].key.endswith("row") else columns
            return NamedSharding(mesh, P(axis) if axis else P())
        if path[0].key == "NorMuon" and buffer.ndim:  # which is split further, as SOAP's is
            return NamedSharding(mesh, P(None, columns or rows))
        if path[-1].key.endswith("_scale"):  # It has its buffer's rows, and one block in each.
            return NamedSharding(mesh, P(rows, None))
        is_split_sketch = path[0].key == "by_columns" and buffer.ndim == 3
        return NamedSharding(mesh, P(None, None, "model") if is_split_sketch else P())

    states = opt.states()
    expected = jax.tree.map_with_path(place, states)
    assert_placed(states, expected)
    assert_placed(opt.adopt(params, host(states)), expected)
    unplaced = problem.start()[0]
    assert opt.state_shardings() == expected
    assert unplaced.state_shardings(params) == unplaced.state_shardings(layout) == expected


@pytest.mark.parametrize(
    ("shape", "spec", "shard"),
    [
        ((8, 8), P(), (2, 8)),
        ((3, 8), P(), (3, 2)),
        ((3, 5), P(), (3, 5)),
        ((), P(), ()),
        ((0, 8), P(), (0, 2)),
        ((8, 8), P("model"), (1, 8)),
        ((4, 8), P("model"), (2, 2)),
        ((8, 8), P(None, "data"), (8, 2)),
    ],
)
def test_zero_takes_the_first_dimension_that_divides(shape, spec, shard):
    param = jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(make_mesh("Auto"), spec))
    split = nfopt.Adam({"w": param}, lr=0.1).state_shardings(shard_over="data")
    assert split["w"]["exp_avg"].shard_shape(shape) == shard


@each_kind
def test_large_states_are_made_in_place(kind, capfd, monkeypatch):
    """Making a buffer whole and then splitting it would be a transfer, which JAX can log."""
    monkeypatch.setattr("nfopt.engine.fresh._MOST_FROM_THE_HOST", 0)
    mesh = make_mesh(kind)
    params = {"w": jax.device_put(np.ones(SHAPE, np.float32), NamedSharding(mesh, P("model")))}
    opt = nfopt.EMA(nfopt.RMSProp(params, lr=0.1, decay=0.9), decay=0.9)
    split = opt.state_shardings(shard_over="data")
    with jax.transfer_guard("log_explicit"):
        made = [opt.states(), opt.init(params), opt.init(params, shardings=split)]
        jax.device_put(jnp.ones(7), NamedSharding(mesh, P()))  # shows that the log is read
    assert set(re.findall(r"transfer: aval=\w+\(\w+\[([\d,]+)", capfd.readouterr().err)) == {"7"}
    for states, rows in zip(made, (8, 8, 2), strict=True):
        shards = states["w"]["rms"].addressable_shards
        assert [shard.data.tolist() for shard in shards] == [[[1.0] * 4] * rows] * 8


def test_zero_leaves_an_eighth_of_resnet50s_state_on_each_device():
    models = runpy.run_path(str(ROOT / "benchmarks" / "common" / "models.py"))
    params = {
        module: {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in arrays.items()}
        for module, arrays in models["resnet50"]().items()
    }
    opt = nfopt.Adam(params, lr=1e-3)
    split = opt.state_shardings(mesh=jax.make_mesh((8,), ("data",)), shard_over="data")
    pairs = list(zip(*map(jax.tree.leaves, (jax.eval_shape(opt.init, params), split)), strict=True))
    whole = sum(x.size * x.dtype.itemsize for x, _ in pairs)
    each = sum(math.prod(place.shard_shape(x.shape)) * x.dtype.itemsize for x, place in pairs)
    print(f"{each} of {whole} bytes on each device: {8 * each / whole:.6f} / 8")
    assert whole > 2 * 4 * 25.5e6
    assert each <= 1.1 / 8 * whole


def test_mistakes_with_shardings_are_named():
    mesh, params = make_mesh("Auto"), {"w": jnp.ones(8), "b": jnp.ones(4)}
    opt, whole = nfopt.Adam(params, lr=0.1), NamedSharding(mesh, P())
    with pytest.raises(ValueError, match=r"on no mesh\. Pass mesh="):
        opt.state_shardings(shard_over="data")
    with pytest.raises(ValueError, match=r"no axis 'dta'.*'data'"):
        opt.state_shardings(mesh=mesh, shard_over="dta")
    with pytest.raises(ValueError, match="lacks 'b'"):
        opt.state_shardings({"w": whole})
    with pytest.raises(ValueError, match="not a bare spec"):
        opt.state_shardings({"w": P("data"), "b": P()}, mesh=mesh)
    with pytest.raises(ValueError, match="this optimizer's state_shardings"):
        opt.init(params, shardings=nfopt.SGD(params, lr=0.1).state_shardings(mesh=mesh))


# The train step.

TRAIN_CONFIG = {"opt": "Adam", "lr": 0.05, "sam": {}, "clip_norm": 0.5, "ema": {"decay": 0.5}}


def train(step, state):
    for seed in range(3):
        state, metrics = step(state, make_batch(seed, 64), overrides={"lr_scale": 1.0 + seed})
    return state, host((step.gather(state)._replace(rng=None), metrics, step.eval_variables(state)))


@functools.cache
def trained_under_pmap():
    opt = nfopt.from_config(variables(noisy)[0], TRAIN_CONFIG)
    return train(*start(noisy, opt, devices=4, micro_batches=2))[1]


@pytest.mark.parametrize(
    ("kind", "spec", "shard_states", "buffer_shard"),
    [
        ("Auto", P(), False, (3, 4)),
        ("Auto", P(), True, (3, 1)),
        ("Explicit", P(None, "model"), True, (3, 2)),
        ("Explicit", P(None, "data"), True, (3, 1)),
    ],
    ids=["data_parallel", "zero", "model_axis", "params_split_over_data"],
)
@pytest.mark.sampled(2)
def test_a_train_step_on_a_mesh_equals_pmap(kind, spec, shard_states, buffer_shard):
    mesh, traces = make_mesh(kind), []

    def loss_fn(*args):
        traces.append(None)
        return noisy.apply(*args)

    given = params, model_state = jax.tree.map(jnp.array, variables(noisy))
    params["body"]["w"] = jax.device_put(params["body"]["w"], NamedSharding(mesh, spec))
    opt = nfopt.from_config(params, TRAIN_CONFIG)
    step = nfopt.make_train_step(
        loss_fn, opt, mesh=mesh, shard_states=shard_states, micro_batches=2
    )
    first = step.init(RNG, params, model_state)
    layout = shardings_of(first)
    state, result = train(step, first)

    assert_close(result, trained_under_pmap())
    assert len(traces) == 2  # SAM's two passes, once
    assert_placed(state, layout)
    assert_placed(state.params["body"]["w"], NamedSharding(mesh, spec))
    assert state.opt_states["body"]["w"]["ema"].addressable_shards[0].data.shape == buffer_shard
    assert all(x.is_deleted() for x in jax.tree.leaves((first.params, first.opt_states)))
    assert_same(given, variables(noisy))


def test_a_train_step_on_a_mesh_updates_only_the_rows_of_every_slice():
    def loss_fn(params, rng, ids):
        return jnp.mean(params["table"].at[ids].get() ** 2)

    table, ids = Problem.draw(0, SHAPE), np.array([1, 1, 2, 5, 5, 1, 9, 15], np.int32)
    opt = nfopt.SGD({"table": table}, lr=0.5, momentum=0.9, weight_decay=0.1)
    step = nfopt.make_train_step(
        loss_fn, opt, mesh=make_mesh("Explicit"), shard_states=True, sparse="table"
    )
    state, _ = step(step.init(RNG, {"table": table}), ids)
    uses = np.bincount(ids, minlength=len(table))[:, None]
    grad = 2 * table * uses / table[ids].size + 0.1 * table * (uses > 0)
    assert_close(state.params["table"], table - 0.5 * grad)


def test_mistakes_with_a_train_steps_mesh_are_named():
    mesh, opt = make_mesh("Auto"), nfopt.SGD(variables(noisy)[0], lr=0.1)
    with pytest.raises(ValueError, match="either devices, for pmap, or mesh"):
        start(noisy, opt, mesh=mesh, devices=2)
    with pytest.raises(ValueError, match=r"a jax\.sharding\.Mesh"):
        start(noisy, opt, mesh=jax.devices())
    with pytest.raises(ValueError, match="shard_states needs a mesh"):
        start(noisy, opt, devices=2, shard_states=True)
    with pytest.raises(ValueError, match=r"no axis 'modle'.*'model'"):
        start(noisy, opt, mesh=mesh, axis_name="modle")
    step, state = start(noisy, opt, mesh=mesh)
    with pytest.raises(ValueError, match="6 examples does not divide over 4 device"):
        step(state, make_batch(0, size=6))
    with pytest.raises(ValueError, match="not on the mesh"):
        step(start(noisy, opt)[1], make_batch(0))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_weights_on_two_meshes_of_the_same_devices(kind):
    line = jax.make_mesh((4,), ("x",), axis_types=(kind,), devices=jax.devices()[:4])
    square = jax.sharding.Mesh(line.devices.reshape(2, 2), ("u", "v"), axis_types=(kind, kind))
    whole = dict.fromkeys("ab", np.arange(32, dtype=np.float32).reshape(8, 4))
    places = {
        "a": jax.NamedSharding(line, jax.P("x")),
        "b": jax.NamedSharding(square, jax.P("u", "v")),
    }
    params = jax.device_put(whole, places)
    config = {"opt": "Adam", "lr": 0.1, "eps": 0.1, "clip_norm": 1, "ema": 0.5}
    opt, alone = nfopt.from_config(params, config), nfopt.from_config(whole, config)
    expected = alone.step(whole, whole, alone.states())
    for step in (opt.step, jax.jit(opt.step)):
        new, states = step(params, params, opt.states())
        jax.tree.map(lambda *x: np.testing.assert_allclose(*x, rtol=1e-5), (new, states), expected)
        for path, place in places.items():
            for array in (new[path], states[path]["exp_avg"], opt.eval_params(new, states)[path]):
                assert array.sharding.is_equivalent_to(place, 2)
