"""Under devices, a mesh and micro-batches, a step equals that on one device, or is refused."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nfopt
from nfopt import NfoptError
from tests.support.train_models import RNG, assert_close, host, mesh_of

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
WAYS = {
    "pmap": lambda: {"devices": 2},
    "micro": lambda: {"micro_batches": 4},
    "ones": lambda: {"devices": 4, "micro_batches": 2},  # Each part is one example.
    "mesh": lambda: {"mesh": mesh_of("Explicit", data=2), "micro_batches": 2},
    "fsdp": lambda: {"mesh": mesh_of("Explicit", data=2), "fsdp": True, "micro_batches": 2},
}
each_way = pytest.mark.parametrize("way", WAYS)
W = np.float32([0.5, -1.0, 2.0])
BATCH = {
    "x": np.float32(np.random.default_rng(0).normal(size=(8, 3))),
    "mask": np.float32([1, 1, 1, 1, 1, 0, 0, 0]),
    "ids": np.int32([0, 0, 1, 1, 1, 2, 3, 3]),
}


def one_step(loss, batch=BATCH, params=W, state=None, config=(), **options):
    """The params, the model state and the metrics."""
    opt = nfopt.from_config(params, {"opt": "SGD", "lr": 1.0, **dict(config)})
    step = nfopt.make_train_step(loss, opt, **options)
    state, metrics = step(step.init(RNG, params, state), batch)
    return host((*step.gather(state)[:2], metrics))


def by_jax(loss, batch=BATCH, params=W, state=None):
    """The same, without nfopt."""

    def of(params):
        out, new = loss(params, state, RNG, batch) if state else (loss(params, RNG, batch), None)
        value, metrics = out if isinstance(out, tuple) else (out, {})
        return value, (new, {"loss": value, "lr/default": 1, **metrics})

    grads, rest = jax.jit(jax.grad(of, has_aux=True))(params)
    return host((jax.tree.map(jnp.subtract, params, grads), *rest))


def errors(w, batch):
    return jnp.tanh(batch["x"] @ w) ** 2


def everything(w, state, rng, batch):
    each, mask, n = errors(w, batch), batch["mask"], len(batch["x"])
    loads = jnp.bincount(batch["ids"], length=4)
    metrics = {
        **{"size": n, "tokens": mask.sum(), "ones": jnp.ones_like(mask).sum(), "mean": each.mean()},
        **{
            "largest": 2 * each.max(),
            "least": -jnp.abs(batch["x"]).max(0),
            "any": (mask == 0).any(),
        },
        **{"each": each, "across": batch["x"].T, "right": jnp.sum(each > 0.5)},
        "own_divisor": jnp.sum(each * batch["ids"]) / jnp.maximum(batch["ids"].sum(), 1),
    }
    state = {
        "load": state["load"] + loads,
        "fading": 0.9 * state["fading"] + loads,
        "calls": state["calls"] + 1,
        "seen": state["seen"] + n,
        "hits": jnp.asarray(state["hits"]).at[batch["ids"]].add(1),
        "layers": jnp.asarray(state["layers"]).at[1].set(state["layers"][1] + loads),
        "history": jnp.roll(state["history"], 1).at[0].set(jnp.nanmax(each)),
        "peak": jnp.maximum(state["peak"], each.max()),
    }
    return (jnp.sum(each * mask) / jnp.sum(mask) + 0.1 * jnp.sum(w**2), metrics), state


STATE = {"calls": np.int32(5), "seen": np.int32(40), "peak": np.float32(0)}
STATE |= {"layers": np.ones((2, 4), "f"), "history": np.float32([1, 2])}
STATE |= {"load": np.arange(4, dtype="i4"), "hits": np.ones(4, "i4"), "fading": np.ones(4, "f")}


@each_way
def test_the_loss_the_metrics_and_the_model_state_are_one_devices(way):
    got = one_step(everything, state=STATE, **WAYS[way]())
    assert_close(got, by_jax(everything, state=STATE))
    assert (got[1]["load"] - STATE["load"]).tolist() == [2, 3, 1, 2]
    assert jax.tree.map(np.result_type, got[1]) == jax.tree.map(np.result_type, STATE)


def chunked(w, batch):
    def add(total, one):
        return total + jnp.tanh(one @ w) ** 2, None

    return jax.lax.scan(add, 0.0, batch["x"])[0]


# Each is a term of a loss, with what it is a mean over: 0 for a sum, and `None` for a penalty.
TERMS = [
    (lambda w, b: errors(w, b).mean(), "n"),
    (lambda w, b: jnp.sum(jax.lax.map(lambda x: jnp.sin(x @ w), b["x"])) * (1 / len(b["x"])), "n"),
    (lambda w, b: chunked(w, b) / len(b["x"]), "n"),
    (
        lambda w, b: optax.softmax_cross_entropy_with_integer_labels(
            b["x"] * w, b["ids"] % 3
        ).mean(),
        "n",
    ),
    (lambda w, b: errors(w, b).sum() / 2, 0),
    (lambda w, b: errors(w, b).sum() / 8, 0),
    (lambda w, b: chunked(w, b), 0),
    (lambda w, b: jnp.sum(w**2), None),
    (lambda w, b: errors(w, b) @ b["mask"] / (b["mask"].sum() + 1e-9), "mask"),
    (lambda w, b: jnp.sum(errors(w, b) * (b["mask"] / jnp.clip(b["mask"].sum(), 1))), "mask"),
    (lambda w, b: jnp.mean(errors(w, b) * b["mask"]) / jnp.maximum(b["mask"].mean(), 1e-9), "mask"),
    (
        lambda w, b: jnp.sum(errors(w, b) * b["mask"]) / (3 * jnp.maximum(b["mask"].sum(), 1)),
        "mask",
    ),
    (lambda w, b: jnp.mean(errors(w, b), where=b["ids"] > 0), "ids"),
    (lambda w, b: errors(w, b) @ (b["ids"] > 0) / jnp.sum(b["ids"] > 0), "ids"),
]


@pytest.mark.parametrize("seed", range(2 * len(TERMS)))
@pytest.mark.sampled(2)
def test_a_random_loss_steps_as_on_one_device_or_has_no_one_divisor(seed):
    rng = np.random.default_rng(seed)
    first = TERMS[seed // 2]
    others = [x for x in TERMS if x[1] in (None, first[1])] if rng.random() < 0.7 else TERMS
    terms, factors = [first, others[rng.integers(len(others))]], rng.normal(size=2).tolist()
    batch = BATCH | {"mask": np.float32(rng.random(8) < 0.6), "ids": rng.integers(0, 3, 8, "i4")}

    def loss(w, key, batch):
        return sum(factor * f(w, batch) for (f, _), factor in zip(terms, factors, strict=True))

    run = functools.partial(one_step, loss, batch, **WAYS[rng.choice(list(WAYS))]())
    if len({kind for _, kind in terms} - {None}) > 1:
        with pytest.raises(NfoptError, match="do not tell the whole"):
            run()
    else:
        assert_close(run(), by_jax(loss, batch))


def test_the_divisor_is_the_weight_even_if_it_is_drawn_or_goes_by_the_params():
    def loss(w, key, batch):
        return jnp.sum(w * batch["x"] * batch["mask"]) / jnp.sum(batch["mask"])

    batch = {"x": np.float32([1, 1, 1, 1, 9, 0, 0, 0]), "mask": BATCH["mask"]}
    assert one_step(loss, batch, np.float32(0), devices=2)[0] == pytest.approx(-2.6)

    def hard(w, key, batch):
        return jnp.mean(each := errors(w, batch), where=each > 0.7)

    assert_close(one_step(hard, micro_batches=2), by_jax(hard))

    def drawn(w, key, batch):
        mask = jax.random.bernoulli(key, 0.5, batch["mask"].shape)
        return jnp.mean(each := errors(w, batch), where=mask), {"each": each, "mask": mask}

    metrics = one_step(drawn, devices=2)[2]
    assert metrics["loss"] == pytest.approx(metrics["each"][metrics["mask"] == 1].mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, key, b: errors(w, b).sum() / (b["mask"].sum() + 5),
        lambda w, key, b: jnp.mean((b["x"] * w).sum(0) / jnp.sum(b["x"] > 0, 0)),
        lambda w, key, b: errors(w, b).max(),
        lambda w, key, b: jnp.sqrt(errors(w, b).sum()) / 2,
    ],
)
def test_a_loss_with_no_such_divisor_is_refused_until_it_is_settled(loss):
    with pytest.raises(NfoptError, match="do not tell the whole"):
        one_step(loss, micro_batches=2)
    halves = [by_jax(loss, jax.tree.map(lambda x, i=i: x[i : i + 4], BATCH))[0] for i in (0, 4)]
    assert_close(one_step(loss, micro_batches=2, reduce={"loss": "mean"})[0], np.mean(halves, 0))


def test_weights_that_add_up_to_less_than_the_guard():
    def loss(w, key, batch):
        soft = batch["mask"] * 0.4
        return jnp.sum(errors(w, batch) * soft) / jnp.maximum(soft.sum(), 1)

    for way in ("pmap", "ones"):
        assert_close(one_step(loss, **WAYS[way]()), by_jax(loss))


def test_a_recurrence_that_is_meant_keeps_its_divisor():
    def loss(w, key, batch):
        fits = jnp.cumsum(batch["mask"]) < 100
        return jnp.sum(errors(w, batch) * fits * batch["mask"]) / batch["mask"].sum()

    assert_close(one_step(loss, devices=2, reduce={"loss": "mean"}), by_jax(loss))


def test_a_model_that_fits_few_sizes_is_still_checked():
    def timed(w, key, batch):
        x = batch["x"] + jnp.ones((8, 3))[: len(batch["x"])]
        return jax.lax.scan(lambda h, x: (jnp.tanh(h * w + x),) * 2, 0 * w, x)[1].mean()

    def masked(w, key, batch):
        return jnp.sum(errors(w, batch).reshape(4) * batch["mask"]) / batch["mask"].sum()

    with pytest.raises(NfoptError, match="batch_axis"):
        one_step(timed, **WAYS["ones"]())
    with pytest.raises(NfoptError, match="weight="):
        one_step(masked, devices=2)


@functools.cache
def rnn(unroll):
    @hk.transform
    def loss(batch):
        core, x = hk.LSTM(3), batch["x"] * batch["gain"]
        outputs, _ = unroll(core, x, core.initial_state(x.shape[1]))
        return jnp.mean((outputs - batch["y"]) ** 2), {"last": outputs[-1, :, 0]}

    rng = np.random.default_rng(0)
    batch = {name: np.float32(rng.normal(size=(4, 8, 3))) for name in "xy"} | {
        "gain": np.float32(2)
    }
    return loss.apply, batch, host(jax.jit(loss.init)(RNG, batch))


@pytest.mark.parametrize("unroll", [hk.dynamic_unroll, hk.static_unroll])
def test_a_cut_along_time_is_refused(unroll):
    with pytest.raises(NfoptError, match=r"runs through, in a (scan|loop).*batch_axis=1"):
        one_step(*rnn(unroll), devices=2, batch_axis={"x": 0, "y": 0, "gain": None})


@pytest.mark.parametrize("way", ["pmap", "fsdp"])
def test_batch_axis_cuts_it_along_the_examples(way):
    axes, model = {"x": 1, "y": -2, "gain": None}, rnn(hk.dynamic_unroll)
    weigh = {"weight": lambda batch: batch["gain"] * batch["x"].shape[1]} if way == "pmap" else {}
    assert_close(one_step(*model, batch_axis=axes, **weigh, **WAYS[way]()), by_jax(*model))


@pytest.mark.parametrize("run", [jnp.cumsum, lambda x: jnp.convolve(x, jnp.ones(2), "same")])
def test_so_is_one_along_a_cumulative_sum_or_a_convolution(run):
    with pytest.raises(NfoptError, match=r"in (cumsum|conv_general_dilated) at.*batch_axis"):
        one_step(lambda w, key, batch: run(errors(w, batch)).mean(), micro_batches=2)


def test_an_integer_that_cannot_be_placed_is_refused_and_reduce_settles_or_overrules():
    def loss(w, state, key, batch):
        distinct = jnp.count_nonzero(jnp.bincount(batch["ids"], length=4))
        metrics = {"distinct": distinct, "tokens": batch["mask"].sum(), "rms": batch["x"].std()}
        return (errors(w, batch).mean(), metrics), {
            "net": {"used": state["net"]["used"] + distinct}
        }

    run = functools.partial(one_step, loss, state={"net": {"used": np.int32(10)}}, devices=2)
    with pytest.raises(
        NfoptError, match=r'\'distinct\' is an integer.*reduce=\{"distinct": "sum"\}'
    ):
        run()
    _, state, metrics = run(reduce={"distinct": "max", "net/*": "sum", "tokens": "mean"})
    assert (metrics["distinct"], metrics["tokens"], state["net"]["used"]) == (3, 2.5, 15)
    assert metrics["rms"] == pytest.approx(BATCH["x"].reshape(2, -1).std(1).mean())
    with pytest.raises(NfoptError, match=r"reduce: glob 'distinkt' picks nothing"):
        run(reduce={"distinkt": "sum"})


def test_a_loss_may_do_its_own_collectives_or_fit_one_size_alone():
    def collective(w, key, batch):
        count = jax.lax.psum(jnp.sum(batch["mask"] > 0), "devices")
        return 2 * jnp.sum(errors(w, batch) * batch["mask"]) / count, {"count": count}

    def masked(w, key, batch):
        return jnp.mean(errors(w, batch), where=batch["mask"] > 0), {"count": 5}

    assert_close(one_step(collective, devices=2), by_jax(masked))
    rigid = one_step(lambda w, key, batch: errors(w, batch).reshape(4).mean(), devices=2)
    assert_close(rigid, by_jax(lambda w, key, batch: errors(w, batch).mean()))


@pytest.mark.parametrize("config", [{"sam": {"rho": 0.5}}, {"accumulate": 1, "stats": True}])
def test_wrappers_see_what_they_do_on_one_device(config):
    options = {"config": config, "share_perturbation": "sam" in config, "state": STATE}
    assert_close(one_step(everything, **options, **WAYS["mesh"]()), one_step(everything, **options))


def test_sparse_gradients_of_a_sum_with_a_penalty():
    def loss(params, key, batch):
        return jnp.sum(params["table"][batch["ids"]] @ params["w"]) + jnp.sum(params["w"] ** 2)

    params = {"table": BATCH["x"][:5], "w": W}
    assert_close(
        one_step(loss, params=params, sparse="table", **WAYS["ones"]()), by_jax(loss, params=params)
    )


class Dropping(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(3, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(x))


@pytest.mark.parametrize("way", ["pmap", "micro"])
def test_each_part_and_step_draws_its_own_mask_from_keys_in_the_model_state(way):
    graph, params, rest = nnx.split(Dropping(nnx.Rngs(0)), nnx.Param, ...)

    def loss(params, rest, key, batch):
        model = nnx.merge(graph, params, rest, copy=True)
        outputs = model(batch["x"])
        return (jnp.mean(outputs**2), {"kept": outputs != 0}), nnx.state(model, nnx.Not(nnx.Param))

    step = nfopt.make_train_step(loss, nfopt.SGD(params, 0.01), **WAYS[way]())
    state, masks = step.init(RNG, params, rest), set()
    for _ in range(2):
        state, metrics = step(state, BATCH)
        masks |= {row.tobytes() for row in np.array(metrics["kept"])}
    assert len(masks) == 16
    own = step.gather(state).model_state["dropout"]["rngs"]
    assert (own["key"][...], own["count"][...]) == (rest["dropout"]["rngs"]["key"][...], 2)


def test_keys_in_the_params_are_refused_if_the_loss_draws_from_them():
    model = Dropping(nnx.Rngs(0))
    opt = nfopt.SGD(model, 0.01)
    step = nfopt.make_train_step(lambda model, key, batch: nnx.clone(model)(batch["x"]).mean(), opt)
    with pytest.raises(
        NfoptError, match=r"draws random numbers from 'dropout/rngs/key'.*nnx.split"
    ):
        step(step.init(RNG, model), BATCH)
    step = nfopt.make_train_step(lambda model, key, batch: model.linear(batch["x"]).mean(), opt)
    assert np.isfinite(step(step.init(RNG, model), BATCH)[1]["loss"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_axis": None}, "batch_axis must be"),
        ({"batch_axis": "time"}, "batch_axis must be"),
        ({"batch_axis": 1}, r"batch_axis is 1, and an array of the batch has shape \(8,\)"),
        ({"batch_axis": {"x": 0}}, "does not fit the batch"),
        ({"reduce": "sum"}, "reduce must be a dict"),
        ({"reduce": {"a": "total"}}, "cannot be 'total'"),
        ({"reduce": {"loss": "max"}}, "cannot be 'max'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(NfoptError, match=message):
        one_step(lambda w, key, batch: errors(w, batch).mean(), **options)
