"""The shardings that Flax's metadata asks for reach the states."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import nfopt

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
SPEC = jax.P("data", "model")
MODEL = nn.Dense(512, kernel_init=nn.with_partitioning(nn.initializers.normal(), tuple(SPEC)))
ARGUMENTS = (jax.random.key(0), jnp.ones((1, 4)))


def mesh_of(axis_type="Auto"):
    return jax.make_mesh((2, 2), tuple(SPEC), (jax.sharding.AxisType[axis_type],) * 2)


def test_state_shardings_takes_boxed_shapes_and_what_get_sharding_returns():
    shapes, mesh = jax.eval_shape(MODEL.init, *ARGUMENTS), mesh_of()
    opt = nfopt.Adam(shapes, 0.1)
    places = opt.state_shardings(shapes, mesh=mesh)
    assert places["params"]["kernel"]["value"]["exp_avg"] == jax.NamedSharding(mesh, SPEC)
    assert (
        places
        == opt.state_shardings(mesh=mesh)
        == opt.state_shardings(nn.get_sharding(shapes, mesh))
    )
    split = opt.state_shardings(mesh=mesh, shard_over=("model", "data"))
    assert split["params"]["bias"]["exp_avg"].spec == jax.P(("model", "data"))


def test_a_boxed_state_has_the_params_specs_and_steps_as_a_bare_one():
    params = MODEL.init(*ARGUMENTS)
    opt = nfopt.EMA(nfopt.Adam(params, 0.1, state_dtype={"exp_avg": "int8"}), 0.9)
    bare, boxed = (
        TrainState.create(apply_fn=None, params=params, tx=nfopt.to_optax(opt, boxed=x))
        for x in (False, True)
    )
    bare, boxed = (x.apply_gradients(grads=params) for x in (bare, boxed))
    jax.tree.map(np.testing.assert_array_equal, nn.meta.unbox(boxed.opt_state), bare.opt_state)
    averages = (opt.eval_params(x.params, x.opt_state) for x in (boxed, bare))
    jax.tree.map(np.testing.assert_array_equal, *averages)
    specs = nn.get_partition_spec(boxed).opt_state["params"]["kernel"]["value"]
    assert specs == dict.fromkeys(["exp_avg", "exp_avg_sq", "ema"], SPEC) | {
        "exp_avg_scale": jax.P("data", None),
        "step": jax.P(),
    }
    with pytest.raises(nfopt.NfoptError, match="Pass boxed=True"):
        nfopt.to_optax(opt).init(params)


@pytest.mark.parametrize(
    ("axis_type", "boxed"), [("Auto", None), ("Explicit", None), ("Auto", True)]
)
def test_an_nnx_optimizer_made_under_jit_has_sharded_moments(axis_type, boxed):
    @nnx.jit
    def make():
        init = nnx.with_partitioning(nnx.initializers.normal(), tuple(SPEC))
        model = nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0))
        tx = nfopt.to_optax(nfopt.Adam(nnx.state(model, nnx.Param), 0.1), boxed=boxed)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    with jax.set_mesh(mesh_of(axis_type)):
        model, optimizer = make()
        assert optimizer.opt_state["kernel"]["exp_avg"][...].sharding.spec == SPEC
        before = np.array(model.kernel[...])
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    np.testing.assert_allclose(model.kernel[...], before - 0.1, atol=1e-6)
    if boxed:
        specs = nnx.get_partition_spec(nnx.state(optimizer))["opt_state"]["kernel"]
        assert jax.tree.leaves(specs["exp_avg_sq"]) == [SPEC]
