"""`read_model`, against layouts and roles that are written by hand."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import nfopt
from nfopt import NfoptError
from tests.support import library_models
from tests.support.library_models import CASES

E, L, D, F, V, T, N = 3, 4, 6, 10, 11, 5, 2
X, IDS = jnp.ones((N, T, D)), jnp.ones((N, T), int)


def shapes(**by_name):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in by_name.items()}


def found(model):
    return {p: " ".join(filter(None, (model.roles[p], x))) for p, x in model.layouts.items()}


@pytest.mark.parametrize("name", CASES)
def test_models_as_their_libraries_ship_them(name):
    model, case = library_models.model(name), library_models.case(name)
    assert found(model) == {path: " ".join(case.of(path)) for path in model.layouts}


def experts(p, x):
    gates = jax.nn.softmax(x @ p["a"] + p["f"])
    h = jax.nn.relu(jnp.einsum("ntd,edf->ntef", x, p["b"]) + p["c"])
    return jnp.einsum("nte,nted->ntd", gates, jnp.einsum("ntef,efd->nted", h, p["d"])) @ p["e"]


def routed(p, x):
    gates = jax.nn.softmax(x @ p["a"])
    h = jnp.einsum("nted,edf->ntef", gates[..., None] * x[:, :, None], p["b"]).sum(2)
    chosen = jnp.einsum("ntf,ntfd->ntd", h, p["c"][gates.argmax(-1)])
    return jax.lax.ragged_dot(chosen.reshape(-1, D), p["d"], jnp.array([3, 3, 4])) @ p["e"]


def lora(p, x):
    x = jnp.tanh(x @ p["a"] + x @ p["b"] @ p["c"])
    return jnp.tanh(x @ (p["a"].T + (p["e"] @ p["d"]).T)) @ p["f"]


def language(p, ids):
    x = p["a"][ids] + p["b"][: ids.shape[1]] + p["c"][jnp.arange(T)]
    for i in range(L):
        x = x + jnp.tanh(x * p["d"][i]) @ p["e"][i]
    x = jax.lax.fori_loop(0, L, lambda i, x: x + x @ p["f"][:, i], x)
    return x @ p["a"].T


def regularized(p, x):
    penalty = sum(jnp.vdot(w, w) + jnp.sum(w**2) for w in p.values())
    penalty += jnp.sum((p["a"].T @ p["a"] - jnp.eye(F)) ** 2)
    return jnp.sum(jnp.tanh(x @ p["a"]) @ p["b"]) + penalty


def masked(p, x):
    mask = jax.random.bernoulli(jax.random.key(0), 0.5, (D, F)) & (x[0, 0, 0] > 0)
    h = jnp.tanh(x @ (p["a"] * mask * p["b"][:, None]).astype(jnp.bfloat16))
    return h @ p["c"][:, np.arange(D)[::-1]] @ p["d"]


def perceiver(p, x):
    x = jnp.concatenate([jnp.tile(p["a"], (N, 1, 1)), x @ p["b"]], axis=1) + p["c"]
    queries = jnp.broadcast_to(p["d"], (N, E, D)) @ p["e"]
    return jax.nn.softmax(queries @ x.mT) @ x @ p["f"]


def blocks(p, x):
    def block(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)

    x = jax.lax.scan(jax.checkpoint(block), x @ p["a"], p["b"].reshape(2, 2, D, D))[0]
    chunks = jnp.moveaxis(p["c"].reshape(D, 2, F // 2), 1, 0)
    return jax.lax.map(lambda w: jax.lax.cond(x.sum() > 0, jnp.dot, jnp.dot, x, w), chunks)


PLAIN = {
    experts: (
        X,
        {
            "a": ((D, E), "input io"),
            "b": ((E, D, F), "input sio"),
            "c": ((E, F), "vector so"),
            "d": ((E, F, D), "hidden sio"),
            "e": ((D, 1), "head io"),
            "f": ((E,), "vector o"),
        },
    ),
    routed: (
        X,
        {
            "a": ((D, E), "input io"),
            "b": ((E, D, F), "hidden sio"),
            "c": ((E, F, D), "hidden sio"),
            "d": ((E, D, F), "hidden sio"),
            "e": ((F,), "head i"),
        },
    ),
    lora: (
        X,
        {
            "a": ((D, F), ""),
            "b": ((D, 2), "input io"),
            "c": ((2, F), "hidden io"),
            "d": ((2, F), "hidden oi"),
            "e": ((D, 2), "hidden oi"),
            "f": ((D, 1), "head io"),
        },
    ),
    language: (
        IDS,
        {
            "a": ((V, D), "embedding io"),
            "b": ((9, D), "embedding io"),
            "c": ((T, D), "embedding io"),
            "d": ((L, D), "vector so"),
            "e": ((L, D, D), "hidden sio"),
            "f": ((D, L, D), "hidden iso"),
        },
    ),
    regularized: (X, {"a": ((D, F), "input io"), "b": ((F, 1), "head io")}),
    masked: (
        X,
        {
            "a": ((D, F), "input io"),
            "b": ((D,), "vector o"),
            "c": ((F, D), "hidden io"),
            "d": ((D, 2), "head io"),
        },
    ),
    perceiver: (
        X,
        {
            "a": ((1, 1, D), "vector ooo"),
            "b": ((D, D), "input io"),
            "c": ((T + 1, D), "embedding io"),
            "d": ((E, D), "embedding io"),
            "e": ((D, D), "hidden io"),
            "f": ((D, 2), "head io"),
        },
    ),
    blocks: (
        X,
        {"a": ((D, D), "input io"), "b": ((L, D, D), "hidden sio"), "c": ((D, F), "head io")},
    ),
}


@pytest.mark.parametrize("is_closed_over", [False, True], ids=["argument", "closed_over"])
@pytest.mark.parametrize("f", PLAIN, ids=lambda f: f.__name__)
def test_plain_jax_with_names_that_say_nothing(f, is_closed_over):
    x, expected = PLAIN[f]
    params = shapes(**{name: shape for name, (shape, _) in expected.items()})
    if is_closed_over:
        model = nfopt.read_model(lambda p: f(p, x), params)
    else:
        model = nfopt.read_model(f, params, x)
    assert found(model) == {name: text for name, (_, text) in expected.items()}


@given(st.lists(st.sampled_from("sio"), max_size=3), st.randoms())
def test_a_weight_may_be_stored_in_any_order_and_split_into_any_axes(more, random):
    letters = ["i", "o", *more]
    random.shuffle(letters)
    shape = [random.randint(2, 4) for _ in letters]
    axes = [[axis for axis, x in enumerate(letters) if x == letter] for letter in "sio"]
    layers, inputs, outputs = (int(np.prod([shape[axis] for axis in own])) for own in axes)

    def f(w, x):
        stack = w.transpose(*itertools.chain(*axes)).reshape(layers, inputs, outputs)
        return jax.lax.map(lambda layer: x @ layer, stack)

    model = nfopt.read_model(f, np.ones(shape, np.float32), np.ones((2, inputs), np.float32))
    assert model.layouts == {"": "".join(letters)}


def test_tokens_in_front_leave_positions_a_table_and_one_hot_rows_may_be_experts():
    def f(p, x):
        x = jnp.concatenate([jnp.tile(p["a"], (N, 1, 1)), x @ p["b"]], 1) + p["c"]
        own = jnp.einsum("ne,edf->ndf", jax.nn.one_hot(x[:, 0, 0].astype(int), E), p["d"])
        return jnp.einsum("ntd,ndf->ntf", x, own)

    model = nfopt.read_model(f, shapes(a=(1, 2, D), b=(D, D), c=(1, T + 2, D), d=(E, D, F)), X)
    assert list(found(model).values()) == ["embedding oio", "input io", "embedding oio", "head sio"]


def test_learned_queries_are_not_taken_for_a_factor():
    def f(p, x):
        return jax.nn.softmax((p["a"] @ p["b"]) @ (x[0] @ p["c"]).T) @ x[0]

    model = nfopt.read_model(f, shapes(a=(E, D), b=(D, D), c=(D, D)), X)
    assert model.layouts == {"a": None, "b": None, "c": "io"}


def test_biases_tell_of_experts_that_share_their_input_and_a_guess_keeps_the_stack():
    def f(p, x):
        x = jax.lax.scan(lambda x, w: (x @ w @ w.T, None), x, p["a"])[0]
        return jnp.einsum("ntd,edf->ntef", x, p["w"]) + p["b"]

    model = nfopt.read_model(f, shapes(a=(L, D, F), w=(E, D, 2), b=(E, 2)), X)
    with pytest.raises(NfoptError, match=r'layouts: \{"a": "sio"\}'):
        nfopt.LAMB(model, 1)
    assert "w (3, 6, 2) head sio tree" in " ".join(nfopt.Adam(model, 1).describe().split())


def doubtful():
    def f(p, x):
        x = jnp.tanh(x @ p["tied"]) @ p["tied"].T
        return x @ jax.scipy.linalg.inv(p["odd"]) @ p["last"] + jnp.fft.fft(p["gain"]).real

    params = shapes(tied=(D, F), odd=(D, D), last=(D, 2), gain=(2,), spare=(D, 2))
    return nfopt.read_model(f, params, X)


def test_the_table_says_what_is_not_known():
    model = doubtful()
    assert model.layouts == {"gain": "o", "last": "io", "odd": None, "spare": None, "tied": None}
    assert (model.roles["tied"], model.roles["last"]) == (None, "head")
    rows = {line.split()[0]: line for line in str(model).splitlines()}
    assert "not known: its uses disagree about axis 0" in rows["tied"]
    assert "cannot be followed through lu at" in rows["odd"]
    assert "does not use it" in rows["spare"]


@pytest.mark.parametrize(
    "config",
    [
        {"opt": "LAMB", "lr": 1},
        {"opt": "Adam", "lr": 1, "cautious": True},
        {"opt": "Adam", "lr": 1, "groups": [{"kind": "vector", "lr": 2}]},
        {"opt": "Adam", "lr": 1, "groups": [{"role": "hidden", "opt": "Muon", "lr": 1}]},
    ],
)
def test_that_is_an_error_only_where_it_matters_and_its_line_settles_it(config):
    nfopt.AdamW(model := doubtful(), lr=1, groups=[{"match": "t*", "lr": 2}])
    nfopt.from_config(model, config | {"groups": [{"regex": "odd|spare|tied", "frozen": True}]})
    with pytest.raises(NfoptError, match=r"'odd'.*cannot be followed") as raised:
        nfopt.from_config(model, config)
    opt = nfopt.from_config(model, config | library_models.line_in(raised.value))
    assert "odd (6, 6) hidden io layouts" in " ".join(opt.describe().split())


def test_other_arguments_may_be_anything_and_nothing_is_allocated():
    def f(p, key, batch, *, act, layers):
        x = jax.lax.pmean(p["a"][batch["ids"]], "i") + jax.random.normal(key, ())
        for layer in range(layers):
            x = x + getattr(jax.nn, act)(x @ p[f"b{layer}"]) @ p[f"c{layer}"]
        return {"logits": x @ p["d"], "name": act}

    width, hidden = 8192, 3 * 8192  # 70B parameters
    params = shapes(a=(128_000, width), d=(width, 128_000))
    for layer in range(170):
        params |= shapes(**{f"b{layer}": (width, hidden), f"c{layer}": (hidden, width)})
    key, batch = jax.eval_shape(jax.random.key, 0), {"ids": jax.ShapeDtypeStruct((8, 4096), int)}
    before = len(jax.live_arrays())
    model = nfopt.read_model(f, params, key, batch, act="gelu", layers=170)
    assert len(jax.live_arrays()) <= before
    assert set(found(model).values()) == {"embedding io", "hidden io", "head io"}
    assert pickle.loads(pickle.dumps(model)).roles == model.roles


def test_mistakes_are_named_and_the_models_own_pass_through():
    params = shapes(a=(D, F))
    with pytest.raises(NfoptError, match=r"a function and then .*got a dict and a function"):
        nfopt.read_model(params, experts, X)
    with pytest.raises(NameError, match="unheard_of"):
        nfopt.read_model(lambda p: unheard_of, params)  # noqa: F821
    model = nfopt.read_model(lambda p, x: x @ p["a"], params, X)
    with pytest.raises(NfoptError, match="replicated says otherwise"):
        nfopt.Adam(model, lr=1, replicated=True)
    with pytest.raises(NfoptError, match="in place of the params when an optimizer is built"):
        nfopt.Adam(model, lr=1).init(model)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
def test_it_keeps_shardings_boxes_and_pmaps_axis():
    case, mesh = library_models.case("linen_transformer"), jax.make_mesh((2,), ("x",))

    def split(x):
        return x.update(sharding=jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "x")))

    params = jax.tree.map(split, case.shapes)
    model = nfopt.read_model(case.forward, params, case.x)
    build = functools.partial(nfopt.Adam, lr=1, groups=[{"match": "*/scale", "lr": 2}])
    assert build(model).state_shardings() == build(params).state_shardings()

    replicated = nfopt.broadcast({"a": np.ones((D, F), np.float32)})
    model = nfopt.read_model(lambda p, x: x @ p["a"], replicated, X)
    assert model.layouts == {"a": "io"}
    assert nfopt.Adam(model, lr=1).states()["a"]["exp_avg"].shape == replicated["a"].shape
