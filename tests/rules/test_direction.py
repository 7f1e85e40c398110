"""A rule that defines `direction`, or `matrix_part`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt.rules.registry import RULES
from tests.support.cases import GRADIENTS, PARAMS, all_off, all_on

ONES = jnp.ones(2)


class Lion(nfopt.Rule):
    lr: float
    weight_decay: float | None = None

    def init(self, param):
        return {"m": jnp.zeros_like(param)}

    def direction(self, param, grad, buffers, t):
        return jnp.sign(0.9 * buffers["m"] + 0.1 * grad), {"m": 0.99 * buffers["m"] + 0.01 * grad}


def one_step(rule, **values):
    opt = nfopt.from_config(ONES, {"opt": rule, **values})
    return opt.step(ONES, 3 * ONES, opt.states())[0][0]


@pytest.mark.parametrize("weight_decay", [None, 0.3])
def test_nfopt_applies_the_rate_and_a_decoupled_decay(weight_decay):
    rate = optax.linear_schedule(0.2, 0.1, 4)
    config = {"opt": Lion, "lr": rate, "weight_decay": weight_decay, "lr_scales": {"*": 0.5}}
    opt = nfopt.from_config(PARAMS, config)
    tx = optax.lion(lambda itr: rate(itr) / 2, weight_decay=weight_decay or 0)
    ours, states, theirs, state = PARAMS, opt.states(), PARAMS, tx.init(PARAMS)
    for grads in GRADIENTS:
        ours, states = opt.step(ours, grads, states)
        updates, state = tx.update(grads, state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


def test_update_wins_and_may_build_on_the_direction():
    class Own(Lion):
        def update(self, param, grad, buffers, t):
            return param - 7, buffers

    class Clamped(Lion):
        def update(self, param, grad, buffers, t):
            param, buffers = super().update(param, grad, buffers, t)
            return jnp.maximum(param, 0.6), buffers

    assert one_step(Own, lr=0.25, weight_decay=1) == -6
    assert one_step(Lion, lr=0.25, weight_decay=1) == 0.5
    assert one_step(Clamped, lr=0.25, weight_decay=1) == np.float32(0.6)


@pytest.mark.parametrize("name", ["direction", "rowwise"])
def test_a_field_cannot_hide_a_member_of_rule(name):
    rule = type("Own", (Lion,), {"__annotations__": {name: float}, name: 1.0})
    with pytest.raises(nfopt.NfoptError, match=f"{name}.*Rename"):
        one_step(rule, lr=0.5)


class Whiten(nfopt.Rule):
    """Reads its rate, starts a buffer from the weights, and keeps one that is no matrix."""

    lr: float

    def init(self, param):
        return {"m": 0.5 * param, "gram": jnp.eye(param.shape[1])}

    def buffer_axes(self, shape):
        return {"gram": (None, None)}

    def elementwise_part(self, grad, buffers):
        return (m := 0.9 * buffers["m"] + grad), {"m": m}

    def matrix_part(self, x, buffers, t):
        gram = buffers["gram"] + self.lr * x.T @ x
        return x @ jnp.linalg.inv(gram) / t, {"gram": gram}


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize("where", ["one", "pmap", "fsdp"])
def test_a_users_rule_for_matrices_is_shared_out_over_the_devices(where):
    rng = np.random.default_rng(0)
    w, g = (rng.normal(size=(6, 4, 4)).astype(np.float32) for _ in range(2))
    scales = np.linspace(0.5, 1, 6).astype(np.float32)
    config = {"opt": Whiten, "lr": 0.1, "layouts": {"*": "sio"}, "lr_scales": {"*": scales}}
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    on = {"one": {}, "pmap": {"devices": 4}, "fsdp": {"mesh": mesh, "fsdp": True}}[where]
    step = nfopt.make_train_step(
        lambda p, rng, x: jnp.sum(p * g), nfopt.from_config(w, config), **on
    )
    state, batch = step.init(jax.random.key(0), w), np.ones(4)
    # Each device has 2 of the 8 matrices that the stack is padded to.
    assert ("tensor<2x4x4xf32>" in step.lower(state, batch).as_text()) == (where != "one")
    m, gram, lr = 0.5 * w, np.eye(4), 0.1 * scales[:, None, None]
    for t in (1, 2):
        state, _ = step(state, batch)
        m = 0.9 * m + g
        gram = gram + lr * m.mT @ m
        w = w - lr * m @ np.linalg.inv(gram) / t
    np.testing.assert_allclose(step.gather(state).params, w, atol=1e-5)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, r"must define update\(.*or direction"),
        ({"direction": lambda self, p, g, b, t: (g, b)}, "needs a rate"),
        ({"direction": lambda self, p, g, b, t: (g.sum(), b), "lr": 1.0}, "in the shapes"),
        ({"direction": lambda self, p, g, b, t: g, "lr": 1.0}, "in the shapes"),
    ],
)
def test_mistakes_are_named(members, message):
    fields = {"__annotations__": {"lr": float} if "lr" in members else {}}
    with pytest.raises(nfopt.NfoptError, match=message):
        one_step(type("Own", (nfopt.Rule,), members | fields))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"couples_decay": True}, "never sees the weight"),
        ({"init": lambda self, p: {"m": (p, p)}}, "must be one array"),
        ({"elementwise_part": lambda self, g, b: (g / jnp.linalg.norm(g), {})}, "by element"),
        ({"elementwise_part": lambda self, g, b: (g * b["gram"][0, 0], {})}, "by element"),
        ({"matrix_part": lambda self, x, b, t: (x, b | {"m": x})}, "returns 'm', as"),
    ],
)
def test_what_several_devices_could_not_run_is_refused_on_one(members, message):
    w, config = jnp.ones((3, 4)), {"opt": type("Own", (Whiten,), members), "lr": 0.1}
    with pytest.raises(nfopt.NfoptError, match=message):  # noqa: PT012
        opt = nfopt.from_config(w, config)
        opt.step(w, w, opt.states())


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
def test_a_rule_for_matrices_may_have_a_vector_on_a_mesh():
    class ByColumn(nfopt.Rule):
        lr: float

        def init(self, param):
            return {"sums": jnp.zeros(param.shape[-1])}

        def matrix_part(self, x, buffers, t):
            return x / (sums := buffers["sums"] + x.sum(0)), {"sums": sums}

    w = jax.device_put(jnp.ones((4, 6)), jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))
    opt = nfopt.from_config(w, {"opt": ByColumn, "lr": 1})
    new, states = opt.step(w, w, opt.states())
    assert (np.unique(new).tolist(), states["sums"].tolist()) == ([0.75], [4] * 6)


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_the_least_eps_still_keeps_a_zero_gradient_from_nan(name):
    opt = getattr(nfopt, name)(ONES, lr=0.1, eps=float(np.finfo("float32").tiny))
    assert opt.step(ONES, 0 * ONES, opt.states())[0].tolist() == [1, 1]


def bound(config):
    plan = nfopt.from_config(jnp.ones((3, 4)), config | {"lr": 0.1})._plan
    return plan.rule(**plan.active[0].values(0, {}))


def test_built_in_rules_have_a_direction_where_they_have_that_form():
    rates_in_momentum = {"RMSProp", "LARS", "Adafactor"}
    for name in RULES.keys() - {"Fromage", "ScheduleFreeAdamW"} - rates_in_momentum:
        assert bound(all_on(name)).has_direction(), name
    for name in rates_in_momentum:
        assert bound(all_off(name)).has_direction()
        assert not bound(all_on(name)).has_direction()


@pytest.mark.parametrize("name", RULES)
def test_a_built_in_rules_buffers_have_the_axes_that_it_declares(name):
    rule, shape = bound(all_on(name)), (3, 5)
    declared = rule.buffer_axes(shape)
    for buffer, x in jax.eval_shape(rule.init, jnp.ones(shape)).items():
        for axis, length in zip(declared.get(buffer, (0, 1)[: x.ndim]), x.shape, strict=True):
            assert axis is None or shape[axis] == length


@pytest.mark.parametrize("inputs", [4, 6])
@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_preconditioners_are_split_alike_whether_or_not_they_have_the_parameters_shape(inputs):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("layers", "model"))
    spec = jax.P("layers", None, "model")
    w = jax.device_put(jnp.ones((2, inputs, 4)), jax.NamedSharding(mesh, spec))
    opt = nfopt.SOAP(w, 0.1, stack_axes=1)
    places = opt.state_shardings()
    assert (places["exp_avg"].spec, places["left"].spec) == (spec, jax.P("layers", "model", None))
    _, states = jax.jit(opt.step)(w, w, opt.states())
    assert states["left"].sharding.is_equivalent_to(places["left"], 3)
