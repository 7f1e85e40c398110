"""What the loss is called with: `shared`, `with_step`, and no key under `without_apply_rng`."""

import weakref

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.train_models import (
    RNG,
    assert_close,
    compilations,
    gradient,
    host,
    make_batch,
    mesh_of,
    mlp,
    moved,
    variables,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
WIDTH = 512
RANDOM = np.random.default_rng(0)
BASE = RANDOM.normal(size=(WIDTH, WIDTH)).astype(np.float32) / WIDTH**0.5
BATCH = RANDOM.normal(size=(4, WIDTH)).astype(np.float32)


@hk.transform
def lora(x, base, mix, step=0):
    down, up = (hk.Linear(size, with_bias=False) for size in (16, WIDTH))
    return jnp.mean(jnp.tanh(x @ base["w"] + mix * up(down(x))) ** 2) * (1 + step)


ADAPTERS = jax.tree.map(
    lambda x: RANDOM.normal(size=x.shape).astype(np.float32) / 16,
    jax.eval_shape(lora.init, RNG, BATCH, {"w": BASE}, 1.0),
)
lora_gradient = jax.jit(jax.grad(lora.apply))


def lora_step(loss=lora, **options):
    step = nfopt.make_train_step(loss, nfopt.SGD(ADAPTERS, 1.0), **options)
    return step, step.init(RNG, ADAPTERS)


def prepared(mode):
    """The options of a step, and its base."""
    if mode in ("Auto", "Explicit"):
        mesh = mesh_of(mode, data=2)
        split = jax.NamedSharding(mesh, jax.P(None, "data"))
        return {"mesh": mesh, "fsdp": True}, jax.device_put(BASE, split)
    if mode == "broadcast":
        return {"devices": 2}, nfopt.broadcast(BASE, jax.devices()[:2])
    options = {"jit": {"micro_batches": 2}, "pmap": {"devices": 2}}
    return options.get(mode, {"mesh": mesh_of(data=2)}), jnp.asarray(BASE)


@pytest.mark.parametrize("mode", ["jit", "pmap", "broadcast", "mesh", "Auto", "Explicit"])
def test_lora_follows_a_plain_loop_and_never_copies_its_base(mode):
    options, base = prepared(mode)
    step, state = lora_step(with_step=True, **options)
    state, _ = step(state, BATCH, shared={"base": {"w": base}, "mix": 0.5})
    with compilations() as later, jax.transfer_guard_device_to_device("disallow_explicit"):
        state, _ = step(state, BATCH, shared={"base": {"w": base}, "mix": 2.0})
    assert not later

    params = ADAPTERS
    for call, mix in enumerate([0.5, 2.0]):
        params = moved(params, lora_gradient(params, RNG, BATCH, {"w": BASE}, mix, call), -1)
    assert_close(step.gather(state).params, params)
    np.testing.assert_array_equal(np.asarray(base).reshape(-1, WIDTH, WIDTH)[0], BASE)

    shape = jax.ShapeDtypeStruct(base.shape, base.dtype, sharding=base.sharding)
    lowered = step.lower(step.abstract(ADAPTERS), BATCH, shared={"base": {"w": shape}, "mix": 1.0})
    memory, held = lowered.compile().memory_analysis(), base.addressable_data(0).nbytes
    assert held < memory.argument_size_in_bytes < 1.2 * held
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 0.6 * held


def test_an_array_is_moved_once_and_its_copy_goes_with_it():
    def copies():
        return [weakref.ref(x) for x in jax.live_arrays() if x.shape == (7,) and x.committed]

    params = jax.device_put(np.float32(0), jax.devices()[1])
    step = nfopt.make_train_step(lambda p, rng, x, by: p * by.sum(), nfopt.SGD(params, 1.0))
    by = jnp.ones(7)
    state, _ = step(step.init(RNG, params), BATCH, shared={"by": by})
    (copy,) = copies()
    state, _ = step(state, BATCH, shared={"by": by})
    assert (state.params, copy().devices(), copies()) == (-14, params.devices(), [copy])
    del by
    assert copy() is None


def test_floats_that_feed_a_product_are_cast_like_the_params():
    seen = {}

    def loss(params, rng, batch, **keywords):
        seen.update(jax.tree.map(lambda x: x.dtype.name, keywords))
        return params * jnp.sum(keywords["base"][0][0].T @ keywords["base"][0][0])

    params = np.float32(1)
    opt = nfopt.SGD(params, 0.1)
    step = nfopt.make_train_step(loss, opt, compute_dtype=jnp.bfloat16, with_step=True)
    shared = {
        "base": [[np.ones((2, 2), "f")], None],
        "mix": 0.5,
        "layer": 3,
        "on": True,
        "key": RNG,
    }
    step.lower(step.abstract(params), BATCH, shared=shared)
    assert seen == {
        **{"base": [["bfloat16"], None], "mix": "float32", "layer": "int32", "on": "bool"},
        **{"key": "key<fry>", "step": "int32"},
    }


def test_bad_shared_arguments_are_refused_and_leave_the_state_usable():
    step, state = lora_step(with_step=True, mesh=mesh_of(data=2))
    gone = jnp.asarray(BASE[0])
    gone.delete()
    elsewhere = jax.device_put(BASE, jax.NamedSharding(mesh_of(other=4), jax.P("other")))
    for shared, message in [
        ([BASE], "shared must be a dict"),
        ({0: BASE}, "shared must be a dict"),
        ({"step": 1}, "'step', which with_step=True uses"),
        ({"state": 1}, "'state', which Haiku's apply uses"),
        ({"base": state.params}, "'base/linear/w' is also in the state"),
        ({"base": {"w": gone}}, "'base/w' was donated"),
        ({"base": elsewhere}, "'base' is split as .* own mesh"),
        ({"mix": "half"}, "'mix' is 'half', .* functools.partial"),
        ({"mix": np.array(["half"])}, "only arrays and numbers"),
        ({"mix": 2**40}, "cannot hold"),
        ({"mix": 1.0}, r"loss_fn\(params, rng, batch, mix=..., step=...\).* 'base'"),
        ({"base": BASE, "mix": 1.0, "extra": 1}, "unexpected keyword argument 'extra'"),
    ]:
        with pytest.raises(nfopt.NfoptError, match=message):
            step(state, BATCH, shared=shared)
    assert_close(host(state.params), ADAPTERS)


def test_an_array_with_the_memory_of_one_in_the_state_is_refused():
    step = nfopt.make_train_step(lambda p, rng, x, old: p @ old, nfopt.SGD(BASE[0], 1.0))
    state = step.init(RNG, BASE[0])
    with pytest.raises(nfopt.NfoptError, match="same memory as one in the state"):
        step(state, BATCH, shared={"old": jax.device_put(state.params, jax.devices()[0])})
    np.testing.assert_array_equal(state.params, BASE[0])


def test_a_type_error_of_the_loss_itself_stays_as_it_is():
    step, state = lora_step(lambda params, rng, batch: len(3))
    with pytest.raises(TypeError, match="has no len"):
        step(state, BATCH)


@hk.transform_with_state
def counting(batch, rng=None):
    """Its own second argument must not be taken for Haiku's key."""
    hk.set_state("calls", hk.get_state("calls", (), init=jnp.zeros) + 1)
    return hk.get_parameter("w", (), init=jnp.zeros) * batch["y"].mean()


@pytest.mark.parametrize("model", [mlp, counting], ids=["transform", "transform_with_state"])
def test_without_apply_rng(model):
    params, model_state = variables(model)
    step = nfopt.make_train_step(hk.without_apply_rng(model), nfopt.SGD(params, 0.1))
    state, _ = step(step.init(RNG, params, model_state), batch := make_batch(0))
    if model is mlp:
        assert_close(state.params, moved(params, gradient(mlp, params, None, batch)[0], -0.1))
    else:
        assert_close(state[:2], ({"~": {"w": -0.1 * batch["y"].mean()}}, {"~": {"calls": 1}}))


def test_haikus_other_ways_to_transform_still_get_a_key():
    def draw(batch):
        return hk.get_parameter("w", (), init=jnp.zeros) * jax.random.uniform(hk.next_rng_key())

    plain, params = hk.transform(draw), {"~": {"w": np.float32(0)}}
    for loss, model_state in [
        (hk.with_empty_state(plain), {}),
        (hk.multi_transform(lambda: (draw, [draw])).apply[0], None),
        (hk.Transformed(plain.init, lambda p, key, x: plain.apply(p, key, x)), None),
    ]:
        step = nfopt.make_train_step(loss, nfopt.SGD(params, 0.1))
        assert "threefry" in step.lower(step.abstract(params, model_state), BATCH).as_text()
