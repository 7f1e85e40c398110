"""`adopt` keeps what it can, and refuses the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nfopt
from nfopt import NfoptError

RNG = np.random.default_rng(3)


def draw(scale):
    return {name: jnp.asarray(RNG.normal(0, scale, (16, 16)), jnp.float32) for name in "ab"}


PARAMS, GRADS = draw(1), [draw(0.01) for _ in range(6)]


def trained(opt):
    params, states = PARAMS, opt.init(PARAMS)
    for grads in GRADS[:5]:
        params, states = opt.step(params, grads, states)
    return params, states


def move(opt, params, states, name="a"):
    return np.asarray(opt.step(params, GRADS[5], states)[0][name] - params[name])


def optax_state(tx):
    state, update = tx.init(PARAMS), jax.jit(tx.update)
    for grads in GRADS[:5]:
        state = update(grads, state, PARAMS)[1]
    return state


def restored(folder, old, new):
    params, states = trained(old)
    state = nfopt.TrainState(params, None, states, jax.random.key(0), jnp.int32(5))
    nfopt.Checkpoints(folder, old).save(state)
    like = state._replace(opt_states=new.init(PARAMS))
    return nfopt.Checkpoints(folder, new).restore(like, adopt=True).opt_states


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"state_dtype": "int8"}, {}),
        ({}, {"state_dtype": "int8", "amsgrad": True}),
        ({"amsgrad": True, "state_dtype": "int8"}, {"state_dtype": "bfloat16"}),
    ],
)
def test_adams_moments_are_converted(before, after):
    old, new = nfopt.Adam(PARAMS, 0.1, **before), nfopt.Adam(PARAMS, 0.1, **after)
    params, states = trained(old)
    expected, found = move(old, params, states), move(new, params, new.adopt(params, states))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_unfreezing_in_an_optax_group_steps_both_as_adam_does():
    moves = []
    for rule in ("Adam", "optax.adam"):
        config = {"opt": rule, "lr": 0.1}
        old = nfopt.from_config(PARAMS, config | {"groups": [{"match": "a", "frozen": True}]})
        (params, states), new = trained(old), nfopt.from_config(PARAMS, config)
        moves.append([move(new, params, new.adopt(params, states), name) for name in "ab"])
    np.testing.assert_allclose(*moves, atol=1e-5)


def test_a_newcomer_to_a_group_with_joint_state_needs_its_own():
    config, frozen = {"opt": optax.adam(0.1)}, {"groups": [{"match": "b", "frozen": True}]}
    params, states = trained(nfopt.from_config(PARAMS, config | frozen))
    with pytest.raises(NfoptError, match="a group of their own"):
        nfopt.from_config(PARAMS, config).adopt(params, states)
    new = nfopt.from_config(PARAMS, config | {"groups": [{"match": "b"}]}).adopt(params, states)
    assert (new["a"]["step"], new["b"]["step"]) == (5, 0)


def test_a_wrapper_goes_on_from_a_plugged_in_run():
    inner = nfopt.Adam(PARAMS, 0.1)
    inner.plugin(states := trained(inner)[1])
    held = nfopt.SkipNonFinite(nfopt.Accumulate(inner, 2)).states()
    np.testing.assert_array_equal(held["a"]["exp_avg"], states["a"]["exp_avg"])
    assert held["_nfopt"]["count"] == 5
    with pytest.raises(NfoptError, match=r"opt\.adopt\(params"):
        nfopt.EMA(inner, 0.9).states()


def test_adam_and_adamax_are_told_apart():
    with pytest.raises(NfoptError, match="go on with Adamax"):
        nfopt.Adam(PARAMS, 0.1).adopt(PARAMS, optax_state(optax.adamax(0.1)))
    with pytest.raises(NfoptError, match="Go on with Adam,"):
        nfopt.Adamax(PARAMS, 0.1).adopt(PARAMS, optax_state(optax.adam(0.1)))


def test_a_checkpoint_tells_which_buffers_have_changed_their_meaning(tmp_path):
    def build(b, layout, **more):
        groups = [{"match": "a", "opt": "Adafactor", "min_dim_size_to_factor": 2}]
        config = {"opt": b, "lr": 0.1, "momentum": 0.9, "layouts": {"a": layout}}
        return nfopt.from_config(PARAMS, config | {"groups": groups} | more)

    states = restored(tmp_path / "1", build("Muon", "io"), build("SGD", "oi"))
    assert (states["a"]["step"], states["b"]["step"]) == (0, 0)
    states = restored(
        tmp_path / "2", build("SGD", "io"), build("SGD_AGC", "io", state_dtype="int8")
    )
    assert (states["a"]["step"], states["b"]["step"]) == (5, 5)


def test_a_schedule_that_has_ended_needs_a_count(tmp_path):
    old = nfopt.SGD(PARAMS, nfopt.CosineDecay(0, 0.1, 3))
    new = nfopt.SGD(PARAMS, optax.cosine_decay_schedule(0.1, 4))
    params, states = trained(old)
    with pytest.raises(NfoptError, match="count=0"):
        new.adopt(params, states)
    assert new.metrics(new.adopt(params, states, count=0))["lr/default"] == pytest.approx(0.1)
    with pytest.raises(NfoptError, match=r"step\.adopt\(checkpoints\.restore\(\), count=0\)"):
        restored(tmp_path / "1", old, new)
    assert restored(tmp_path / "2", old, nfopt.EMA(old, 0.9))["_nfopt"]["count"] == 5


@pytest.mark.parametrize("scale", [0, 1])
def test_a_new_head_under_an_average_needs_reset(scale):
    opt = nfopt.EMA(nfopt.Adam(PARAMS, 0.1), 0.99)
    params, states = trained(opt)
    assert opt.adopt(params, states)["b"]["step"] == 5
    params = params | {"b": draw(scale)["b"]}
    with pytest.raises(NfoptError, match=r"at 'b' is plainly another.*reset"):
        opt.adopt(params, states)
    found = opt.eval_params(params, opt.adopt(params, states, reset="b"))
    np.testing.assert_array_equal(found["b"], params["b"])
    assert opt.adopt(params, states, reset=[])["b"]["step"] == 5


def test_nnxs_state_as_a_checkpoint_has_it():
    adam = optax_state(optax.adam(0.1))[0]
    saved = {"opt_state": {"0": adam._asdict()}, "step": np.uint32(5)}
    states = nfopt.Adam(PARAMS, 0.1).adopt(PARAMS, jax.tree.map(lambda x: {"value": x}, saved))
    np.testing.assert_array_equal(states["b"]["exp_avg_sq"], adam.nu["b"])
    assert states["b"]["step"] == 5


def test_pytorchs_state_in_bfloat16():
    class Tensor:
        """As PyTorch's, which NumPy cannot convert in this dtype."""

        dtype = "torch.bfloat16"

        def __array__(self, *args, **kwargs):
            raise TypeError("Got unsupported ScalarType BFloat16")

        def float(self):
            return np.full((16, 16), 0.5, np.float32)

    old = {name: {"step": 5, "exp_avg": Tensor(), "exp_avg_sq": Tensor()} for name in "ab"}
    np.testing.assert_array_equal(nfopt.Adam(PARAMS, 0.1).adopt(PARAMS, old)["a"]["exp_avg"], 0.5)


def test_a_short_schedule_has_ended_after_a_long_run():
    states = nfopt.Adam(PARAMS, 0.1).states() | {"_nfopt": {"count": np.int32(300_000)}}
    opt = nfopt.Adam(PARAMS, optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 1000))
    with pytest.raises(NfoptError, match="has ended"):
        opt.adopt(PARAMS, states)


def test_adamax_is_told_while_its_gradients_fall_and_a_converged_adam_can_go_on():
    state = optax.adamax(0.1).init(PARAMS)
    nu = jax.tree.map(jnp.abs, PARAMS)
    state = optax.tree.set(state, mu=jax.tree.map(lambda x: 1.008 * x, nu), nu=nu)
    opt = nfopt.Adam(PARAMS, 0.1)
    with pytest.raises(NfoptError, match=r"adamax.*pass reset=\[\]"):
        opt.adopt(PARAMS, state)
    np.testing.assert_array_equal(opt.adopt(PARAMS, state, reset=[])["a"]["exp_avg_sq"], nu["a"])


def test_the_whole_state_of_an_nnx_optimizer():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    theirs, params = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), nnx.state(model)
    theirs.update(model, jax.tree.map(jnp.ones_like, params))
    for state in (nnx.state(theirs), nnx.to_pure_dict(nnx.state(theirs))):
        states = nfopt.Adam(params, 0.1).adopt(params, state)
        np.testing.assert_allclose(jax.tree.leaves(states["kernel"])[0], 0.1)
