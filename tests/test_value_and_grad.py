"""`nfopt.value_and_grad` against `jax.value_and_grad`."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import nfopt

ROWS = 7
RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(ROWS, 3)).astype(np.float32)
PARAMS = {"t": TABLE, "w": RNG.normal(size=3).astype(np.float32)}
IDS = np.array([[1, 4, 1], [5, 0, 4]], np.int32)
WILD = np.array([[-1, 7, 2], [-7, -8, 100]], np.int32)


def score(x):
    """A loss that gives each position another gradient, so that a wrong layout shows."""
    x = x.astype(jnp.float32).ravel()
    x = lax.select(x == x, x, lax.full_like(x, 0))  # `take` reads NaN out of range
    return jnp.sum(jnp.sin(x + jnp.arange(x.size, dtype=x.dtype)))


def densify(grads, params):
    def dense(param, grad):
        return grad.to_dense(len(param)) if isinstance(grad, nfopt.SparseGrad) else grad

    return jax.tree.map(dense, params, grads)


def assert_close(got, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), got, expected)


def check(loss, params, *args, sparse="t", tables=1, **options):
    """Compares the value and the gradients with JAX's, and returns the sparse gradients."""

    def both(params, *args):
        value, grads = nfopt.value_and_grad(loss, sparse=sparse, **options)(params, *args)
        expected = jax.value_and_grad(loss, has_aux=options.get("has_aux", False))(params, *args)
        return grads, (value, densify(grads, params)), expected

    grads, got, expected = jax.jit(both)(params, *args)
    assert_close(got, expected)
    leaves = jax.tree.leaves(grads, is_leaf=lambda x: isinstance(x, nfopt.SparseGrad))
    assert sum(isinstance(leaf, nfopt.SparseGrad) for leaf in leaves) == tables
    return grads


def touched(grad):
    return {int(i) for i in grad.indices if 0 <= i < ROWS}


LOOKUPS = {
    "index": lambda t, i: t[i],
    "scalar": lambda t, i: t[i[0, 1]],
    "constant": lambda t, i: t[-1] * t[0],
    "no ids": lambda t, i: t[i[:0]],
    "uint8": lambda t, i: t[i.astype(jnp.uint8)],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "take clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "take wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "take fill": lambda t, i: jnp.take(t, i, axis=0, mode="fill", fill_value=2),
    "take scalar": lambda t, i: jnp.take(t, i[0, 2], axis=0),
    "no wrap": lambda t, i: t.at[i].get(mode="fill", wrap_negative_indices=False),
    "slice": lambda t, i: t[2:5],
    "stride": lambda t, i: t[1::2],
    "dynamic slice": lambda t, i: lax.dynamic_slice_in_dim(t, i[0, 1], 3),
    "vmap index": lambda t, i: jax.vmap(lambda j: t[j])(i.ravel()),
    "vmap columns": lambda t, i: jax.vmap(lambda j: t[j], in_axes=1, out_axes=1)(i),
    "vmap slice": lambda t, i: jax.vmap(lambda j: lax.dynamic_slice_in_dim(t, j, 2))(i.ravel()),
}


@pytest.mark.parametrize("shape", [(ROWS, 3), (ROWS,), (ROWS, 2, 3)], ids=str)
@pytest.mark.sampled(2)
def test_lookups_with_negative_and_out_of_range_ids(shape):
    table = np.random.default_rng(1).normal(size=shape).astype(np.float32)

    def loss(tables, ids):
        return sum(score(lookup(tables[name], ids)) for name, lookup in LOOKUPS.items()) / 8

    ids = np.concatenate([WILD, IDS])
    check(loss, dict.fromkeys(LOOKUPS, table), ids, sparse="*", tables=len(LOOKUPS))


def look(p, i):
    return score(p["t"][i] * p["w"])


def scanned(step, p, ids, **options):
    total, each = lax.scan(lambda c, i: (c / 2 + step(p, i), step(p, i + 1)), 0.0, ids, **options)
    return total + score(each)


def branched(p, i):
    return lax.cond(i.ravel()[0] > 2, look, lambda p, i: score(p["t"][i + 1]), p, i)


def carried(p, ids):
    return lax.scan(lambda c, i: ((c[0], c[1] + look(c[0], i)), None), (p, 0.0), ids)[0][1]


PROGRAMS = {
    "one jit twice": lambda p, i: jax.jit(look)(p, i) * jax.jit(look)(p, i + 1),
    "table out of jit": lambda p, i: look(jax.jit(lambda p: p)(p), i),
    "table out of cond": lambda p, i: look(lax.cond(i[0, 0] > 0, lambda: p, lambda: p), i),
    "ids from a lookup": lambda p, i: look(p, jnp.argmax(p["t"][i], axis=-1)),
    "scan": lambda p, i: scanned(look, p, i),
    "reverse scan": lambda p, i: scanned(look, p, i.T, reverse=True, unroll=2),
    "scan in scan": lambda p, i: scanned(lambda p, j: scanned(look, p, j), p, i),
    "params in the carry": carried,
    "fori_loop": lambda p, i: lax.fori_loop(0, 3, lambda j, c: c + look(p, j), 0.0),
    "remat": jax.checkpoint(look),
    "cond": branched,
    "switch": lambda p, i: lax.switch(i[0, 0], [lambda *_: 0.0, look, branched], p, i),
    "vmap of scan": lambda p, i: score(jax.vmap(lambda j: scanned(look, p, j))(i)),
    "nested": lambda p, i: scanned(jax.checkpoint(jax.jit(branched)), p, i),
    "cast": lambda p, i: score(p["t"].astype(jnp.float16)[i[1]]),
    "copy": lambda p, i: score(jnp.array(p["t"])[i]),
    "unused": lambda p, i: score(p["w"]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(3)
def test_lookups_inside_transformations(name):
    check(PROGRAMS[name], PARAMS, IDS)


def test_eager_call_with_keywords_and_strict_promotion(strict):
    def loss(p, *, ids):
        return score(p["t"][ids])

    params = jax.tree.map(jnp.asarray, PARAMS)
    value, grads = nfopt.value_and_grad(loss, sparse="t")(params, ids=IDS)
    assert_close((value, densify(grads, params)), jax.value_and_grad(loss)(params, ids=IDS))


def test_the_branch_not_taken_touches_no_row():
    assert touched(check(branched, PARAMS, np.array([4, 5]))["t"]) == {4, 5}


class ScaledEmbed(hk.Embed):
    def __call__(self, ids):
        return 3 * super().__call__(ids) + self.embeddings[2]


def haiku_model(ids):
    words, places = hk.Embed(ROWS, 3, name="words"), ScaledEmbed(5, 3, name="places")
    x = words(ids) + places(jnp.arange(3)) * hk.remat(words)(ids[::-1])
    x += hk.cond(ids[0, 0] > 0, words, lambda i: 2 * words(i + 1), ids)
    x += hk.scan(lambda c, i: (c, words(i)), None, ids)[1]
    x += hk.vmap(words, split_rng=False)(ids)
    return score(hk.Linear(2)(x)) / 8


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_haiku(wrap):
    model = hk.without_apply_rng(hk.transform(haiku_model))
    shapes = jax.eval_shape(model.init, jax.random.key(0), IDS)
    rng = np.random.default_rng(2)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), shapes)
    check(wrap(model.apply), params, IDS, sparse="*/embeddings", tables=2)


@pytest.mark.parametrize("rows", [ROWS, 1])
def test_flax_linen(rows):
    model, params = nn.Embed(rows, 3), {"params": {"embedding": TABLE[:rows]}}
    check(lambda p, i: score(model.apply(p, i)), params, WILD % (rows + 1), sparse="*/embedding")


@pytest.mark.parametrize("rows", [ROWS, 1])
def test_flax_nnx(rows):
    model = nnx.Embed(rows, 3, embedding_init=lambda *_: jnp.array(TABLE[:rows]), rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)
    check(lambda p, i: score(nnx.merge(graph, p)(i)), params, IDS % rows, sparse="embedding*")


def test_indexing_a_table_of_one_row():
    def loss(p, i):
        return look(p, i) + score(p["t"][0]) + score(p["t"][i[0, 0]])

    check(loss, {**PARAMS, "t": TABLE[:1]}, IDS * 0)


def sparse_grad(p, i):
    return nfopt.value_and_grad(PROGRAMS["nested"], sparse="t")(p, i)[1]


@pytest.mark.parametrize("outer", [jax.vmap, jax.pmap])
def test_under_an_outer_map(outer):
    ids = np.stack([IDS, IDS[::-1] - 1])
    got = outer(lambda p, i: densify(sparse_grad(p, i), p), in_axes=(None, 0))(PARAMS, ids)
    assert_close(got, jax.jit(jax.vmap(jax.grad(PROGRAMS["nested"]), (None, 0)))(PARAMS, ids))


@pytest.mark.parametrize("params_are", ["replicated", "varying", "unchecked"])
def test_under_shard_map(params_are):
    """Where JAX sums the gradients of replicated params over the devices, so must nfopt."""

    def loss(p, i):
        inner = lax.map(lambda j: look(p, j), i[0]).sum()
        # Both devices take one branch: JAX's own sum inside it would otherwise deadlock.
        return look(p, i) * score(p["t"][1:3]) / 8 + inner + branched(p, i + 2)

    def body(p, i):
        if params_are == "varying":
            p = lax.pcast(p, "d", to="varying")
        grads = densify(nfopt.value_and_grad(loss, sparse="t")(p, i)[1], p)
        return grads, jax.grad(loss)(p, i)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "d")
    specs = {"in_specs": (P(), P("d")), "out_specs": P("d")}
    mapped = jax.shard_map(body, mesh=mesh, check_vma=params_are != "unchecked", **specs)
    assert_close(*jax.jit(mapped)(PARAMS, IDS))


def test_an_outer_gradient_reaches_the_table():
    def after_a_step(value_and_grad, p):
        value, grads = value_and_grad(p, IDS)
        return value + look(jax.tree.map(lambda x, g: x - g / 8, p, densify(grads, p)), IDS)

    def outer(inner):
        return jax.jit(jax.grad(lambda p: after_a_step(inner, p)))(PARAMS)

    assert_close(outer(nfopt.value_and_grad(look, sparse="t")), outer(jax.value_and_grad(look)))


@jax.custom_vjp
def custom_lookup(table, ids):
    return table[ids]


custom_lookup.defvjp(
    lambda table, ids: (table[ids], ids),
    lambda ids, g: (jnp.zeros((ROWS, 3)).at[ids].add(2 * g), None),
)

DENSE_USES = {
    "tied": lambda t, i: score(t[i] @ t.T),
    "L2": lambda t, i: jnp.sum(t**2),
    "custom_vjp": lambda t, i: score(custom_lookup(t, i)),
    "custom_jvp": lambda t, i: score(jax.nn.relu(t)[i]),
    "columns": lambda t, i: score(t[:, i[0] % 3]),
    "part of a row": lambda t, i: score(t[i, :2]),
    "scanned over": lambda t, i: score(lax.map(jnp.sum, t)),
    "in scan": lambda t, i: scanned(lambda t, j: score(t * j), t, i) / 8,
    "in remat": lambda t, i: jax.checkpoint(score)(t),
    "in one branch": lambda t, i: score(lax.cond(i[0, 0] > 0, lambda: t, lambda: 2 * t)[i]),
}


@pytest.mark.parametrize("name", DENSE_USES)
@pytest.mark.sampled(2)
def test_a_dense_use_is_an_error_or_gives_a_dense_gradient(name):
    def loss(p, i):
        return look(p, i) + DENSE_USES[name](p["t"], i) + score(p["u"][i])

    params = {**PARAMS, "u": TABLE}
    with pytest.raises(ValueError, match=r"'t' is also used densely, by `\w+` at .*on_dense"):
        jax.eval_shape(nfopt.value_and_grad(loss, sparse=["t", "u"]), params, IDS)
    grads = check(loss, params, IDS, sparse=["t", "u"], on_dense="dense")
    assert isinstance(grads["u"], nfopt.SparseGrad)


def with_metric(p, i):
    return look(p, i), jnp.linalg.norm(p["t"]) + p["t"][6].sum()


def summed_in_scan(p, ids):
    def add(total, i):
        return jax.tree.map(jnp.add, total, with_metric(p, i)), None

    return lax.scan(add, (0.0, 0.0), ids)[0]


HARMLESS = {
    "metric": with_metric,
    "table as aux": lambda p, i: (look(p, i), p),
    "stopped table": lambda p, i: (look(p, i) + score(lax.stop_gradient(p["t"])), {}),
    "stopped rows": lambda p, i: (look(p, i) + score(lax.stop_gradient(p["t"][i + 1])), {}),
    "argmax": lambda p, i: (look(p, i), jnp.argmax(p["t"] @ p["w"])),
    "metric in remat": jax.checkpoint(with_metric),
    "metric in cond": lambda p, i: lax.cond(i[0, 0] > 0, with_metric, lambda *_: (0.0, 0.0), p, i),
    "metric in scan": summed_in_scan,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_use_without_gradient_is_no_error_and_touches_no_row(name):
    """A touched row decays and moves with its momentum, so a metric would change the training."""
    assert touched(check(HARMLESS[name], PARAMS, IDS, has_aux=True)["t"]) == set(IDS.flat)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparse": "tt"}, "tt"),
        ({"sparse": "s"}, "a scalar"),
        ({"sparse": "t", "has_aux": True}, "must return a pair"),
        ({"sparse": "t", "on_dense": "ignore"}, "on_dense"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        nfopt.value_and_grad(look, **options)({**PARAMS, "s": np.ones((), np.float32)}, IDS)


def test_a_table_inside_the_newer_remat_gets_its_rows():
    def loss(params, ids):
        return jax.checkpoint(lambda table: jnp.sum(table[ids] ** 2))(params["table"])

    params, ids = {"table": jnp.arange(8.0).reshape(4, 2)}, jnp.array([1, 3])
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        _, grads = nfopt.value_and_grad(loss, sparse="table")(params, ids)
    finally:
        jax.config.update("jax_remat3", before)
    np.testing.assert_array_equal(grads["table"].indices, ids)
    np.testing.assert_array_equal(grads["table"].values, 2 * params["table"][ids])
