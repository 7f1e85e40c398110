"""The contract of layouts: a stack steps as its layers would, and a weight as its matrix would.

The reference is the same optimizer without layouts, on a list of each weight's layers.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import nfopt
from nfopt.arrays.layouts import Layout
from nfopt.rules.registry import RULES
from nfopt.wrappers.base import WRAPPERS
from tests.support.cases import all_on, quartic_gradients, wrapper_settings
from tests.support.reference import assert_close


class Factored(nfopt.Rule):
    """Reads its array's shape, starts from its values, and has buffers of every other shape."""

    lr: float

    def init(self, param):
        outputs = jnp.zeros(param.shape[1:], param.dtype)
        return {"m": jnp.zeros_like(param), "by": {"output": outputs, "start": jnp.sum(param**2)}}

    def update(self, param, grad, buffers, t):
        m = 0.5 * buffers["m"] + grad
        by = buffers["by"] | {
            "output": buffers["by"]["output"] + (grad**2).sum(0 if grad.ndim else ())
        }
        move = m / jnp.sqrt(jnp.broadcast_to(by["output"], m.shape) + by["start"])
        return param - self.lr * (1 + param.ndim) * move, {"m": m, "by": by}


CONFIGS = {name: all_on(name) for name in RULES} | {"own": {"opt": Factored, "lr": 0.1}}
CONFIGS["SOAP"]["max_precond_dim"] = (
    3  # A long side has a null space, where rounding picks a basis.
)
# By name: the stored shape, its layout, and how NumPy makes a stack of layers of it.
WEIGHTS = {
    "heads": ((3, 2, 2, 2), "isoo", lambda x: x.transpose(1, 0, 2, 3).reshape(2, 3, 4)),
    "conv": ((3, 2, 2), "oi*", lambda x: x.reshape(3, 4).T[None]),
    "experts": ((2, 2, 3, 4), "s*io", lambda x: x.reshape(4, 3, 4)),
    "v_gains": ((2, 1, 4), "si*o", lambda x: x[:, 0]),
    "v_scalars": ((2,), "si*o", lambda x: x),
}


def layers(tree):
    return {
        path: list(WEIGHTS[path.partition("/")[2]][2](np.asarray(x))) for path, x in tree.items()
    }


def problem(rules, names):
    """The config, its layouts, and the params followed by each step's gradients."""
    paths = [
        f"{r}/{n}" for r in rules for n in names if not (r.endswith("Muon") and n.startswith("v_"))
    ]
    config = {"groups": [{"match": f"{rule}/*", **CONFIGS[rule]} for rule in rules]}
    rng = np.random.default_rng(0)

    def draw(path):
        x = rng.normal(size=WEIGHTS[path.partition("/")[2]][0]).astype(np.float32)
        x[..., 0] *= 4  # Neither layers nor units are alike.
        return x

    layouts = {f"*/{name}": WEIGHTS[name][1] for name in names if any(name in p for p in paths)}
    return config, layouts, [{path: draw(path) for path in paths} for _ in range(5)]


def train(config, trees, prepare=lambda opt, states: states, **keywords):
    opt = nfopt.from_config(trees[0], config)
    params, states = trees[0], prepare(opt, opt.states())
    for grads in trees[1:]:
        params, states = opt.step(params, grads, states, **keywords)
    return opt.eval_params(params, states), states


def assert_same(got, want):
    assert_close(layers(got), want, atol=2e-5, rtol=1e-4)


@functools.cache
def by_layer(rule):
    config, _, trees = problem([rule], WEIGHTS)
    return train(config, list(map(layers, trees)))[0]


@pytest.mark.parametrize("rule", CONFIGS)
def test_both_laws(rule, strict):
    config, layouts, trees = problem([rule], WEIGHTS)
    assert_same(train(config | {"layouts": layouts}, trees)[0], by_layer(rule))


@pytest.mark.exhaustive
def test_with_every_wrapper_and_packed():
    config, layouts, trees = problem(CONFIGS, ["heads"])
    config |= {key: wrapper_settings(key) for key in WRAPPERS}
    expected, _ = train(config, list(map(layers, trees)), grad_fn=quartic_gradients)

    # Twice each weight, so that there is something to pack. The second has no gradient.
    def doubled(tree, second):
        return tree | {path.replace("/", "/second/"): second(x) for path, x in tree.items()}

    def grad_fn(params):
        return doubled(quartic_gradients({path: params[path] for path in expected}), jnp.zeros_like)

    trees = [doubled(trees[0], np.copy), *(doubled(x, np.zeros_like) for x in trees[1:])]
    got, states = train(config | {"layouts": layouts}, trees, nfopt.Optimizer.pack, grad_fn=grad_fn)
    assert len(states.vectors["step"]) == 2 * len(expected)
    assert_same({path: got[path] for path in expected}, expected)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type):
    mesh = jax.make_mesh((2, 2), ("layers", "model"), (jax.sharding.AxisType[axis_type],) * 2)
    where = jax.NamedSharding(mesh, jax.P(None, "layers", "model"))
    problems = {rule: problem([rule], WEIGHTS) for rule in CONFIGS}
    config = {"groups": [x[0]["groups"][0] for x in problems.values()], "layouts": {"*": "isoo"}}
    trees = [{f"{r}/heads": x[2][i][f"{r}/heads"] for r, x in problems.items()} for i in range(5)]
    got, states = train(config, jax.device_put(trees, where))
    assert_same(got, {f"{rule}/heads": by_layer(rule)[f"{rule}/heads"] for rule in CONFIGS})
    assert states["own/heads"]["m"].sharding == where
    assert states["own/heads"]["by"]["output"].sharding.spec == jax.P("layers", None)
    assert states["SOAP/heads"]["left"].sharding.spec == jax.P("layers", None, None)


@pytest.mark.parametrize("rule", ["AdamW", "RMSProp", "Fromage", "optax.lion"])
def test_a_list_gives_each_layer_its_rate_and_0_keeps_every_bit(rule, strict):
    config = CONFIGS.get(rule, {"opt": rule, "lr": 0.1})
    trees = [{"x/heads": tree["SGD/heads"]} for tree in problem(["SGD"], ["heads"])[2]]
    trees[0]["x/heads"][0, 0, 0, 0] = -0.0
    for grads in trees[1:]:
        grads["x/heads"][1, 0, 0, 0] = np.nan
    scales = {"*": [0, 0.5], "x/*": 3}
    got, _ = train(config | {"layouts": {"*": "isoo"}, "lr_scales": scales}, trees)
    expected, _ = train(config | {"lr_scales": {"*": 1.5}}, list(map(layers, trees)))
    assert layers(got)["x/heads"][0].tobytes() == layers(trees[0])["x/heads"][0].tobytes()
    assert_close(layers(got)["x/heads"][1], expected["x/heads"][1], atol=1e-5, rtol=1e-5)


def test_packed_stacks_in_16_bits_keep_their_own_lists():
    params = dict.fromkeys("ab", jnp.ones((2, 3, 4), jnp.bfloat16))
    opt = nfopt.SGD(params, 0.25, layouts={"*": "ssi*"}, lr_scales={"a": [0, 1], "b": np.arange(6)})
    new, _ = opt.step(params, params, opt.pack(opt.states()))
    assert new["a"][..., 0].tolist() == [[1, 1, 1], [0.75, 0.75, 0.75]]
    assert new["b"][..., 0].tolist() == [[1, 0.75, 0.5], [0.25, 0, -0.25]]


@pytest.mark.parametrize("storage", [{"state_dtype": "int8"}, {"sketch": 0.5}], ids=str)
def test_narrow_state_sketches_and_sparse_rows_keep_the_stored_axes(storage, forms):
    class Momentum(nfopt.Rule):
        lr: float
        rowwise = True

        def init(self, param):
            return {"m": jnp.zeros_like(param)}

        def direction(self, param, grad, buffers, t):
            ranks.add(param.ndim)
            return (m := 0.5 * buffers["m"] + grad), {"m": m}

        def bound(self, buffers):
            ranks.add(buffers["m"].ndim)
            return buffers

    table = np.random.default_rng(0).normal(size=(12, 2, 3)).astype(np.float32)
    trees = [table, *(nfopt.SparseGrad(np.int32([i, 5]), table[i : i + 2]) for i in range(2))]
    config, ranks = {"opt": Momentum, "lr": 0.1, **storage}, set()
    with forms("cuda"):  # where the step does not depend on the rounding of its own buffers
        got = train(config | {"layouts": {"*": "ioo"}}, trees)
        assert ranks == {2}
        assert_close(got, train(config, trees), atol=1e-6, rtol=0)


@given(st.lists(st.tuples(st.sampled_from("sio"), st.integers(1, 3)), max_size=5))
def test_any_layout_reads_each_element_once_and_puts_it_back(axes):
    letters, shape = "".join(x for x, _ in axes), tuple(n for _, n in axes)
    layout, x = Layout.of(letters, shape), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    seen = np.asarray(layout.to_layers(x))
    by_letter = sorted(range(len(axes)), key=lambda axis: "sio".index(letters[axis]))
    assert seen.ravel().tolist() == x.transpose(by_letter).ravel().tolist()
    assert seen.ndim - letters.count("s") == (2 if layout.is_matrix else bool(letters.strip("s")))
    np.testing.assert_array_equal(layout.from_layers(seen, shape), x)
