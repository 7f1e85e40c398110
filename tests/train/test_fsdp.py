"""With `fsdp`, everything is split over the mesh, and a run equals that of one device."""

import functools
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.cases import OPTAX
from tests.support.train_models import (
    RNG,
    assert_close,
    host,
    make_batch,
    mesh_of,
    noisy,
    variables,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
P, SHAPE = jax.P, jax.ShapeDtypeStruct
AXIS_TYPES = ["Auto", "Explicit"]
WRAPPERS = {"sam": True, "skip_nonfinite": True, "accumulate": 2, "clip_norm": 1, "ema": 0.5}
SGD = {"opt": "SGD", "lr": 0.1, "momentum": 0.9}


def make_params(rng):
    shapes = {"table": (96, 48), "layers": (2, 48, 96), "head": (48,)}
    keys = dict(zip(shapes, jax.random.split(rng, 3), strict=True))
    return {name: 0.1 * jax.random.normal(keys[name], shape) for name, shape in shapes.items()}


def loss(params, rng, batch):
    """A plain model with scanned layers, which says nothing of shardings."""
    x = params["table"][batch["ids"]]
    x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), x, params["layers"])
    error = (x @ params["head"] - 1) ** 2
    return jnp.sum(error * batch["mask"]) / batch["mask"].sum(), {"first": error.mean()}


PARAMS = host(make_params(RNG))
BATCHES = [
    {"ids": ids, "mask": ids % 3 > 0} for ids in np.random.default_rng(0).integers(96, size=(4, 32))
]


def run(config, loss=loss, params=PARAMS, **options):
    opt = nfopt.from_config(PARAMS, config, layouts={"layers": "sio"})
    step = nfopt.make_train_step(loss, opt, **options)
    state, losses = step.init(RNG, params), []
    for batch in BATCHES:
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    return step, state, (losses, host(step.eval_variables(state)[0]))


@functools.cache
def on_one_device():
    return run(SGD)[2]


def specs(tree):
    """As tuples, without any `None` at the end."""

    def spec(x):
        return tuple(itertools.dropwhile(lambda axes: axes is None, x.sharding.spec[::-1]))[::-1]

    return jax.tree.map(spec, tree)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_with_every_wrapper_it_equals_one_device(axis_type):
    options = {"micro_batches": 2, "weight": lambda batch: batch["mask"].sum()}
    config, mesh = SGD | WRAPPERS | {"lookahead": {"k": 2}}, mesh_of(axis_type, data=2, fsdp=4)
    axes = ("data", "fsdp")
    _, state, got = run(config, mesh=mesh, fsdp=True, axis_name=axes, offload=True, **options)
    assert_close(got, run(config, **options)[2])
    assert specs(state.params) == {"table": (axes,), "layers": (None, None, axes), "head": ()}
    for name in ("momentum", "ema", "slow", "mean_grad"):
        buffer = state.opt_states["layers"][name].sharding
        assert buffer == state.params["layers"].sharding.with_memory_kind("pinned_host")


def with_constraint(params, rng, batch):
    return loss(params, rng, jax.lax.with_sharding_constraint(batch, P("data")))


def with_types(params, rng, batch):
    """As a model for Explicit axes has it."""
    x = params["table"].at[batch["ids"]].get(out_sharding=P("data"))
    for w in params["layers"]:
        hidden = jnp.tanh(jnp.dot(x, w, out_sharding=P("data")))
        x += jnp.dot(hidden, w.T, out_sharding=P("data"))
    return jnp.sum((x @ params["head"] - 1) ** 2 * batch["mask"]) / batch["mask"].sum()


def with_some_types(params, rng, batch):
    """It needs Explicit axes, and expects whole weights."""
    rows = params["table"].at[batch["ids"]].get(out_sharding=P("data"))
    for w in params["layers"]:
        rows += jnp.tanh(rows @ w) @ w.T
    return jnp.sum((rows @ params["head"] - 1) ** 2 * batch["mask"]) / batch["mask"].sum()


@pytest.mark.parametrize(
    ("axis_type", "function"),
    [("Auto", with_constraint), ("Explicit", with_types), ("Explicit", with_some_types)],
)
@pytest.mark.sampled(2)
def test_a_loss_may_shard_its_own_arrays_and_needs_fsdp_for_that(axis_type, function):
    assert_close(run(SGD, function, mesh=mesh_of(axis_type), fsdp=True)[2], on_one_device())
    with pytest.raises(nfopt.NfoptError, match="Pass fsdp=True"):
        run(SGD, function, mesh=mesh_of(axis_type))


@pytest.mark.parametrize(
    ("axis_type", "spec", "is_named", "fsdp", "message"),
    [
        ("Auto", P("data"), True, False, "Pass fsdp=True"),
        ("Explicit", P("model"), False, False, "AxisType.Auto"),
        ("Explicit", P("model"), True, True, "AxisType.Auto"),
    ],
)
def test_a_refused_constraint_gets_the_advice_that_fits(axis_type, spec, is_named, fsdp, message):
    mesh = mesh_of(axis_type, data=4, model=2)
    where = jax.NamedSharding(mesh, spec) if is_named else spec

    def constrained(params, rng, batch):
        return loss(params, rng, jax.lax.with_sharding_constraint(batch, where))

    with pytest.raises(nfopt.NfoptError, match=message):
        run(SGD, constrained, mesh=mesh, fsdp=fsdp, axis_name="data")


def test_an_error_of_the_loss_itself_stays_as_it_is():
    def failing(params, rng, batch):
        raise ValueError("see the manual")

    with pytest.raises(ValueError, match=r"^see the manual"):
        run(SGD, failing, mesh=mesh_of())


def test_on_one_device_offloaded_states_stay_on_the_host_whatever_makes_them():
    opt = nfopt.from_config(PARAMS, SGD | {"groups": [{"match": "head", **OPTAX}]})
    step = nfopt.make_train_step(loss, opt, offload=True)
    fresh = step.init(RNG, PARAMS)
    given = step.init(RNG, PARAMS, opt_states=opt.init(PARAMS))
    made = [fresh, step.place(fresh), step(given, BATCHES[0])[0]]
    stepped = [f(PARAMS, PARAMS, fresh.opt_states)[1] for f in (opt.step, jax.jit(opt.step))]
    for states in [x.opt_states for x in made] + stepped:
        buffers = [x for x in jax.tree.leaves(opt.unpack(states)) if x.ndim]
        assert {x.sharding.memory_kind for x in buffers} == {"pinned_host"}


def test_sparse_tables_and_bfloat16():
    options = {"sparse": "table", "compute_dtype": jnp.bfloat16}
    got = run(SGD, mesh=mesh_of("Explicit"), fsdp=True, **options)[2]
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=0.03), got, run(SGD, **options)[2]
    )


def test_without_fsdp_the_data_axis_may_be_a_tuple_too():
    options = {"mesh": mesh_of(a=2, b=2, c=2), "axis_name": ("c", "a"), "shard_states": True}
    _, state, got = run(SGD, weight=lambda batch: batch["mask"].sum(), **options)
    assert_close(got[0], on_one_device()[0])
    assert specs(state.opt_states["table"]["momentum"]) == (("c", "a"),)


def test_batch_norm_sees_the_whole_batch_and_a_collective_is_refused():
    def final(model, **options):
        step = nfopt.make_train_step(model, nfopt.from_config(variables(noisy)[0], SGD), **options)
        return host(step(step.init(RNG, lambda rng: model.init(rng, batch)), batch)[0][:2])

    batch = make_batch(0)
    assert_close(final(noisy, mesh=mesh_of("Explicit"), fsdp=True), final(noisy))

    params = jnp.ones(2)
    step = nfopt.make_train_step(
        lambda p, rng, x: jax.lax.pmean(x["y"].mean(), "data"),
        nfopt.SGD(params, 0.1),
        mesh=mesh_of(),
        fsdp=True,
    )
    with pytest.raises(nfopt.NfoptError, match="cross_replica_axis"):
        step(step.init(RNG, params), batch)


def abstract(params, mesh, layouts=None):
    opt = nfopt.Adam(params, 0.1, layouts=layouts)
    return nfopt.make_train_step(loss, opt, mesh=mesh, fsdp=True).abstract(params)


def test_which_axis_is_split():
    mesh = mesh_of(data=4, model=2)
    cases = {
        "wide": ((64, 128), (None, "data")),
        "odd": ((1001, 64), (None, "data")),
        "none_divides": ((1001, 33), ()),
        "small": ((64, 64), ()),
        "stack": ((512, 128, 64), (None, "data")),
        "stack_of_small": ((512, 64), ()),
        "maybe_a_stack": ((8, 1001, 33), ()),
        "__layer_stack_no_per_layer/b": ((128, 65), ()),
        "own": ((64, 128), ("model",)),
        "replicated": ((64, 128), (None, "data")),
        "boxed": ((64, 128), ("data", "model")),
    }
    params = {name: SHAPE(shape, np.float32) for name, (shape, _) in cases.items()}
    for name, spec in {"own": P("model"), "replicated": P()}.items():
        params[name] = params[name].update(sharding=jax.NamedSharding(mesh, spec))
    rules = (("embed", "data"), ("mlp", "model"))
    params["boxed"] = nn.LogicallyPartitioned(params["boxed"], ("embed", "mlp"), rules=rules)
    state = abstract(params, mesh, {"stack*": "si*o"})
    assert nn.meta.unbox(specs(state.params)) == {name: x for name, (_, x) in cases.items()}
    assert specs(state.opt_states["boxed"]["value"]["exp_avg"]) == ("data", "model")


def test_what_does_not_divide_or_fit_is_named():
    w = SHAPE((1001, 33), np.float32)
    for params, message in [
        ({"w": w}, r"can split no parameter over 8 devices.*w \(1001, 33\)"),
        ({"w": nn.Partitioned(w, ("data", None))}, "'w/value'.*1001 does not divide over the 8"),
        ({"w": nn.Partitioned(w, ("model", None))}, "'w/value'.*no axis 'model'"),
    ]:
        with pytest.raises(nfopt.NfoptError, match=message):
            abstract(params, mesh_of())
    for options, message in [
        ({"fsdp": True}, "fsdp needs a mesh"),
        ({"offload": True, "devices": 2}, "does not work under pmap"),
        ({"mesh": mesh_of(), "axis_name": ("data", "data")}, "each once"),
        ({"mesh": mesh_of(), "fsdp": True, "micro_batches": 3}, "batch of 32 examples does not"),
    ]:
        with pytest.raises(nfopt.NfoptError, match=message):
            run(SGD, **options)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_flax_model_with_metadata_is_made_in_place_and_trains(axis_type):
    model = nn.Dense(
        16, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("data", "model"))
    )
    x = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)

    def final(**options):
        opt = nfopt.from_config(jax.eval_shape(model.init, RNG, x), SGD)
        step = nfopt.make_train_step(lambda p, _, x: (model.apply(p, x) ** 2).sum(), opt, **options)
        return step(step.init(RNG, lambda rng: model.init(rng, x)), x)[0].params

    got = final(mesh=mesh_of(axis_type, data=4, model=2), fsdp=True)
    assert specs(got["params"]["kernel"].value) == ("data", "model")
    assert_close(host(got), host(final()))


def test_an_equinox_module_is_params_though_it_is_callable():
    model = eqx.nn.Linear(2, 2, key=RNG)
    step = nfopt.make_train_step(lambda m, _, x: jax.vmap(m)(x).sum(), nfopt.SGD(model, 0.1))
    np.testing.assert_array_equal(step.init(RNG, model).params.weight, model.weight)
    assert step.abstract(jax.eval_shape(lambda: model)).params.weight.shape == (2, 2)


def test_an_abstract_state_restores_a_run_on_another_mesh(tmp_path):
    config = {"opt": "Adam", "lr": 0.01, "state_dtype": {"exp_avg": "int8"}, "ema": 0.5}
    step, state, _ = run(config, params=make_params, mesh=mesh_of(), fsdp=True, offload=True)
    opt = nfopt.from_config(PARAMS, config)
    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        checkpoints.save(state)
    for options in ({"mesh": mesh_of("Explicit", data=4, model=2), "fsdp": True}, {}):
        other = nfopt.make_train_step(loss, opt, offload=True, **options)
        template = other.abstract(make_params)
        restored = nfopt.Checkpoints(tmp_path, opt).restore(template)
        assert restored.opt_states["table"]["exp_avg"].sharding.memory_kind == "pinned_host"
        assert jax.tree.map(lambda x: x.sharding, restored) == jax.tree.map(
            lambda x: x.sharding, template
        )
        assert "pinned_host" in other.lower(template, BATCHES[0]).as_text()
        expected = step(step.gather(state), BATCHES[0])[1]["loss"]
        assert_close(host(other(restored, BATCHES[0])[1]["loss"]), host(expected))
