"""NFNets makes bfloat16 params, and its optimizers' first step turns them into float32 ones."""

import pickle
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt import nfnets as optim
from tests.support.train_models import assert_same

WIDE = {"conv": {"w": np.full((2, 3), 1, np.float32)}, "fc": {"w": np.full(3, 2, np.float32)}}
NARROW = jax.tree.map(lambda x: x.astype(jnp.bfloat16), WIDE)


def groups(params, **settings):
    return [{"params": {name: params[name]}, **settings} for name in params]


def dtypes(tree):
    return {str(x.dtype) for x in jax.tree.leaves(tree)}


class Signum(optim.Optimizer):
    defaults: ClassVar = {}

    def __init__(self, params, lr):
        super().__init__(params, defaults={"lr": lr})

    def update_param(self, param, grad, state, opt_params):
        return param - opt_params["lr"] * jnp.sign(grad), state


BUILDERS = {
    "SGD": lambda o, p: o.SGD(groups(p), 1e-4, momentum=0.9),
    "SGD_AGC": lambda o, p: o.SGD_AGC(p, 1e-4),
    "Adam": lambda o, p: o.Adam(groups(p), 1e-4),
    "RMSProp": lambda o, p: o.RMSProp(groups(p), 1e-4, 0.9, 0.9),
    "Fromage": lambda o, p: o.Fromage(groups(p), 1e-4),
    "Hybrid": lambda o, p: o.Hybrid(groups(p, opt=o.SGD, lr=1e-4)),
    "wrapped": lambda o, p: nfopt.EMA(o.SGD(groups(p), 1e-4), 0.5),
    "subclass": lambda o, p: Signum(groups(p), 1e-4),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_step_is_that_of_float32_params_and_so_are_the_states(name):
    opt, plain = BUILDERS[name](optim, NARROW), BUILDERS[name](nfopt, WIDE)
    assert_same(opt.step(NARROW, WIDE, opt.init(NARROW)), plain.step(WIDE, WIDE, plain.states()))


def test_their_moving_average_does_not_stall_under_pmap():
    params = nfopt.broadcast({"m": {"w": jnp.ones(1, jnp.bfloat16)}})
    opt = optim.SGD([{"params": params}], lr=1e-4)

    def update(carry, _=None):
        params, states, ema = carry
        params, states = opt.step(params, {"m": {"w": jnp.ones(1)}}, states)
        return (params, states, jax.tree.map(lambda e, p: e - 0.001 * (e - p), ema, params)), None

    run = jax.pmap(lambda carry: jax.lax.scan(update, update(carry)[0], length=7999)[0])
    params, states, ema = run((params, opt.states(), params))
    expected = 1.0
    for t in range(1, 8001):
        expected -= 0.001 * (expected - (1 - 1e-4 * t))
    np.testing.assert_allclose(ema["m"]["w"], expected, atol=1e-3)
    optim.SGD([{"params": params}], lr=1e-4).plugin(states)  # as after a restart


@pytest.mark.parametrize(
    ("cls", "lr", "expected"),
    [
        (optim.SGD, 0.1, "bfloat16"),
        (optim.SGD, optim.CosineDecay(0, 0.1, 10), "float32"),
        (optim.Adam, 0.1, "float32"),
    ],
)
def test_with_16_bit_gradients_only_a_float32_number_promotes(cls, lr, expected):
    opt = pickle.loads(pickle.dumps(cls(NARROW, lr)))
    assert dtypes(jax.eval_shape(opt.step, NARROW, NARROW, opt.states())[0]) == {expected}


def test_the_module_has_their_names_and_classes_of_nfopt():
    for name in optim.__all__:
        theirs, ours = getattr(optim, name), getattr(nfopt, name)
        assert theirs is ours or (issubclass(theirs, ours) and issubclass(theirs, optim.Optimizer))


def test_what_keeps_the_dtype_is_refused():
    with pytest.raises(nfopt.NfoptError, match="rounding is for params that stay in 16 bits"):
        optim.SGD(NARROW, 0.1, rounding="stochastic")
    step = nfopt.make_train_step(lambda params, rng, batch: 0.0, optim.SGD(NARROW, 0.1))
    with pytest.raises(nfopt.NfoptError, match="Cast them to float32"):
        step.init(jax.random.key(0), NARROW)


def test_plain_nfopt_warns_once_where_promotion_seems_to_be_expected():
    def stepped(opt, grads=WIDE):
        return dtypes(jax.eval_shape(lambda s: opt.step(NARROW, grads, s), opt.states())[0])

    opt = nfopt.SGD(groups(NARROW), 0.1)
    assert stepped(opt, NARROW) == {"bfloat16"}
    with pytest.warns(UserWarning, match="'conv/w', 'fc/w'.*from nfopt import nfnets as optim"):
        stepped(opt)
    quiet = (
        opt,
        nfopt.SGD(NARROW, 0.1),
        nfopt.SGD(groups(NARROW), 0.1, rounding="compensated"),
        nfopt.SGD(groups(NARROW, rounding="nearest"), 0.1),
    )
    assert list(map(stepped, quiet)) == [{"bfloat16"}] * 4
