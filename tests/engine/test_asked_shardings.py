"""States lie where Flax's metadata asks, and Muon leaves split stacks where they are."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import nfopt
from nfopt import NfoptError


def make_mesh(shape, names):
    return jax.make_mesh(shape, names, axis_types=(AxisType.Auto,) * len(shape))


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((4,), jax.P(None, "x")), ((2, 2), jax.P("x", "y")), ((2, 2), jax.P(None, "x", "y"))],
)
def test_muon_gathers_nothing_of_a_stack_of_experts(shape, spec):
    place = NamedSharding(make_mesh(shape, ("x", "y")[: len(shape)]), spec)
    whole = np.random.default_rng(0).normal(size=(6, 8, 4, 6)).astype(np.float32)
    params, build = jax.device_put(whole, place), {"lr": 0.1, "layouts": {"*": "ssio"}}
    opt, alone = nfopt.Muon(params, **build), nfopt.Muon(whole, **build)
    step = jax.jit(opt.step).lower(params, params, opt.states()).compile()
    assert "all-gather" not in step.as_text()
    expected = alone.step(whole, whole, alone.states())[0]
    np.testing.assert_allclose(step(params, params, opt.states())[0], expected, atol=1e-5)


def test_logical_names_need_their_rules():
    mesh = make_mesh((2,), ("data",))
    params = {"w": nn.LogicallyPartitioned(jax.ShapeDtypeStruct((4, 4), float), ("embed",) * 2)}
    opt = nfopt.Adam(params, 0.1)
    with pytest.raises(NfoptError, match="logical_axis_rules"):
        opt.state_shardings(mesh=mesh)
    with nn.logical_axis_rules([("embed", "data")]):
        places = opt.state_shardings(params, mesh=mesh)
    assert places["w"]["value"]["exp_avg"].spec == jax.P("data", None)
    with pytest.raises(NfoptError, match="boxed=True"):
        nfopt.to_optax(opt).init(params)


def test_nnxs_optimizer_sharding_is_followed():
    mesh = make_mesh((2,), ("data",))

    class Model(nnx.Module):
        def __init__(self):
            asked = {"out_sharding": NamedSharding(mesh, jax.P()), "optimizer_sharding": ("data",)}
            self.w = nnx.Param(jnp.ones((4, 4)), **asked)

    params = nnx.state(model := Model(), nnx.Param)
    opt = nfopt.Adam(params, 0.1)
    assert opt.init(params)["w"]["exp_avg"].sharding.spec[0] == "data"
    with jax.set_mesh(mesh):
        theirs = nnx.Optimizer(model, nfopt.to_optax(opt), wrt=nnx.Param)
        nnx.jit(lambda theirs, model: theirs.update(model, nnx.state(model)))(theirs, model)
    assert theirs.opt_state["w"]["exp_avg"][...].sharding.spec[0] == "data"
    np.testing.assert_allclose(model.w[...], 0.9, rtol=1e-6)
