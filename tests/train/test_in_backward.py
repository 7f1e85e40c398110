"""`update_in_backward`, beside the usual step."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt.rules.registry import RULES
from tests.support import stacked_models as models
from tests.support.cases import numbers_on
from tests.support.stacked_models import KEY, block, plain_params, scanned, tokens, with_layers
from tests.support.train_models import assert_close, mesh_of

PARAMS, LOSS = plain_params(), with_layers(scanned)
MODEL = nfopt.read_model(LOSS, PARAMS, KEY, tokens(0))
ADAM = {"opt": "AdamW", "lr": 0.01, "eps": 1e-3}


def trained(loss, opt, params, model_state=None, batches=(0, 1, 2), call=(), **options):
    step = nfopt.make_train_step(loss, opt, **options)
    state = step.init(KEY, params, model_state)
    for batch in batches:
        state, metrics = step(
            state, tokens(batch) if isinstance(batch, int) else batch, **dict(call)
        )
    return step.gather(state)._replace(rng=None), metrics


def assert_as_usual(*args, tolerance=1e-5, **options):
    """Returns what the step that updates inside its backward pass has made."""
    usual, ours = (trained(*args, update_in_backward=x, **options) for x in (False, True))
    assert jax.tree.structure(ours) == jax.tree.structure(usual)
    for (keys, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(usual), strict=True):
        assert a.dtype == b.dtype
        a, b = (np.asarray(x, float) for x in (a, b))
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=jax.tree_util.keystr(keys))
    return ours


@pytest.mark.parametrize("make", [models.haiku_stacks, models.linen_scan, models.nnx_scan])
def test_a_model_as_users_write_it(make):
    loss, params, model_state = make()
    opt = nfopt.from_config(params, ADAM | {"clip_norm": 0.5, "ema": 0.9})
    state, _ = assert_as_usual(loss, opt, params, model_state)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), state.params, params)))


def _in_pairs(x, stack):
    pairs = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), stack)
    return jax.lax.scan(jax.checkpoint(lambda x, pair: (scanned(x, pair), None)), x, pairs)[0]


def _standardized(x, stack):
    up = stack["up"] - jnp.mean(stack["up"], 1, keepdims=True)
    halves = [0.5 * stack["down"][..., :4], stack["down"][..., 4:]]
    return scanned(x, stack | {"up": up, "down": jnp.concatenate(halves, -1)})


def _penalized(params, key, ids):
    penalty = sum(0.01 * jnp.sum(x * x) for x in params.values())
    return penalty + LOSS(params, key, ids), {"by layer": jnp.max(params["up"], (1, 2))}


FORMS = {
    "remat of the whole scan": with_layers(jax.checkpoint(jax.jit(scanned))),
    "reversed and unrolled": with_layers(
        lambda x, stack: jax.lax.scan(block, x, stack, reverse=True, unroll=2)[0]
    ),
    "scan of scans": with_layers(_in_pairs),
    "weights changed before the scan": with_layers(_standardized),
    "L2 penalty": _penalized,
}


@pytest.mark.parametrize("loss", FORMS.values(), ids=FORMS)
def test_every_form_of_scan_is_updated_inside_it(loss):
    """A warning would be an error here."""
    assert_as_usual(loss, nfopt.from_config(MODEL, ADAM), PARAMS)


def test_unrolled_layers_with_a_tied_table_and_a_frozen_one():
    def loss(params, key, ids):
        x = params["table"][ids]
        for i in range(3):
            x = jax.checkpoint(block)(x, params[f"layer_{i}"])[0]
        return jnp.mean((x @ params["table"].T - 1) ** 2)

    stack = {name: x for name, x in PARAMS.items() if name not in ("table", "head")}
    params = {f"layer_{i}": jax.tree.map(lambda x, i=i: x[i], stack) for i in range(3)}
    params |= {"table": PARAMS["table"], "unused": jnp.ones(2)}
    groups = [{"match": "layer_1/up", "frozen": True}]
    assert_as_usual(loss, nfopt.from_config(params, ADAM | {"groups": groups}), params)


def with_exact_gradients(axis, dtype):
    """A loss, its params and their layouts. No last bit of a gradient can sway a step here."""
    rng = np.random.default_rng(0)
    slopes = rng.integers(-99, 99, (3, 5, 300)).astype(np.float32)
    params = {"w": jnp.asarray(np.moveaxis(rng.normal(size=slopes.shape), 0, axis), dtype)}

    def loss(params, key, batch):
        layers = jnp.moveaxis(params["w"], axis, 0), slopes
        return jax.lax.scan(lambda x, p: (x + jnp.sum(p[0] * p[1]), None), 0.0, layers)[0]

    return loss, params, {"w": ["sio", "iso"][axis]}


@pytest.mark.parametrize("rule", sorted(RULES))
@pytest.mark.sampled(4)
def test_every_rule(rule):
    loss, params, layouts = with_exact_gradients(len(rule) % 2, np.float32)
    opt = nfopt.from_config(params, numbers_on(rule) | {"lr": 0.01}, layouts=layouts)
    assert_as_usual(loss, opt, params, tolerance=1e-4)


MUON = {"role": "hidden", "opt": "Muon", "lr": 0.02}
FEATURES = {
    "modifiers": {"cautious": True, "groups": [MUON | {"hyperball": True}]},
    "rates by layer": {"lr_scales": {"up": [0, 0.5, 1, 2], "bias": [1, 2, 3, 0]}, "groups": [MUON]},
    "project": {"groups": [{"match": "up", "project": {"max_norm": 0.5}}], "project": jax.nn.relu},
    "trailing copies": {"ema": 0.9, "lookahead": {"k": 2}, "stats": True},
    "stats by layer": {"opt": "SGD_AGC", "eps": 1e-3, "stats": {"by": "path"}},
    "guards": {"clip_norm": 0.1, "skip_nonfinite": True, "skip_spikes": True, "stats": True},
    "optax": {"opt": "optax.adamw", "lr_scales": {"up": [1, 2, 3, 4]}, "clip_norm": 0.1},
}


@pytest.mark.parametrize("config", FEATURES.values(), ids=FEATURES)
@pytest.mark.parametrize("platform", ["default", "cuda"])
@pytest.mark.sampled(3)
def test_features(config, platform, forms):
    with forms(platform):
        opt, call = nfopt.from_config(MODEL, ADAM | config), {"overrides": {"lr_scale": 0.5}}
        assert_as_usual(LOSS, opt, PARAMS, call=call, tolerance=1e-4)


def test_a_ready_optax_chain_sees_its_whole_tree():
    decay = optax.add_decayed_weights(0.1, lambda p: jax.tree.map(lambda x: x.size > 100, p))
    tx = optax.chain(decay, optax.adam(optax.linear_schedule(0.01, 0, 5), eps=1e-3))
    assert_as_usual(LOSS, nfopt.from_config(PARAMS, {"opt": tx}), PARAMS)


@dataclasses.dataclass(frozen=True)
class ByShape(nfopt.Rule):
    """It works element by element, does not say so, and reads the shape."""

    lr: float

    def init(self, param):
        return {"m": jnp.zeros_like(param), "decay": jnp.ones(())}

    def direction(self, param, grad, buffers, t):
        m = 0.9 * buffers["m"] + grad / param.size
        return m * buffers["decay"], {"m": m, "decay": 0.5 * buffers["decay"]}


@pytest.mark.parametrize("params", [MODEL, PARAMS], ids=["with layouts", "without"])
def test_a_users_rule(params):
    assert_as_usual(LOSS, nfopt.from_config(params, {"opt": ByShape, "lr": 0.1}), PARAMS)


@pytest.mark.parametrize(
    "config",
    [
        {"opt": "AdamW", "state_dtype": "int8", "lookahead": {"k": 2}},
        {
            "opt": "Adafactor",
            "min_dim_size_to_factor": 2,
            "state_dtype": {"exp_avg_sq_row": "bfloat16"},
        },
    ],
    ids=["int8", "narrow factors"],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_narrow_storage_draws_the_same_random_bits(config, axis):
    loss, params, layouts = with_exact_gradients(axis, jnp.bfloat16)
    opt = nfopt.from_config(
        params, config | {"lr": 0.01, "rounding": "stochastic"}, layouts=layouts
    )
    assert_as_usual(loss, opt, params, tolerance=1e-6)


def test_mixed_precision_with_a_scale_that_overflows():
    options = {"compute_dtype": jnp.float16, "loss_scale": 2.0**19, "batches": range(6)}
    opt = nfopt.from_config(MODEL, ADAM | {"clip_norm": 0.5})
    state, metrics = assert_as_usual(LOSS, opt, PARAMS, tolerance=2e-3, **options)
    assert metrics["loss_scale"] < 2.0**19
    assert 0 < state.opt_states["up"]["step"] < 6


def test_a_bad_or_empty_batch_changes_nothing():
    def loss(params, key, batch):
        return LOSS(params, key, batch["ids"]) * jnp.mean(batch["factor"])

    batches = [{"ids": tokens(0), "factor": np.full(8, x, np.float32)} for x in (1, np.nan, 0)]
    opt = nfopt.from_config(MODEL, ADAM | {"skip_nonfinite": True, "ema": 0.9, "stats": True})
    options = {"weight": lambda batch: jnp.sum(batch["factor"] != 0), "batches": batches}
    state, metrics = assert_as_usual(loss, opt, PARAMS, **options)
    assert (state.opt_states["up"]["step"], metrics["skipped_steps"]) == (1, 1)


def test_sparse_tables():
    opt = nfopt.from_config(MODEL, ADAM | {"clip_norm": 0.1, "stats": True})
    assert_as_usual(LOSS, opt, PARAMS, sparse="table")


@pytest.mark.parametrize(
    ("axis_type", "offload"),
    [("Auto", False), ("Explicit", True), ("Explicit", False), (None, True)],
)
@pytest.mark.sampled(2)
def test_fsdp_and_offload(axis_type, offload):
    params = plain_params(layers=2, width=256)
    config = ADAM | {"groups": [MUON], "clip_norm": 0.5, "ema": 0.9, "stats": True}
    opt = nfopt.from_config(nfopt.read_model(LOSS, params, KEY, tokens(0)), config)
    options = {"mesh": mesh_of(axis_type, data=4), "fsdp": True} if axis_type else {}
    assert_as_usual(LOSS, opt, params, batches=[0], offload=offload, tolerance=2e-3, **options)


def _by_index(x, stack):
    for i in range(models.LAYERS):
        x = block(x, jax.tree.map(lambda w, i=i: w[i], stack))[0]
    return x


def _in_a_loop(x, stack):
    return jax.lax.fori_loop(0, 4, lambda i, x: block(x, {n: w[i] for n, w in stack.items()})[0], x)


STORED = {
    "indexed": (_by_index, {}, "'bias', 'down', 'up'.*comes from the pad at"),
    "loop": (_in_a_loop, {}, "loop at .* adds it up"),
    "twice": (lambda x, stack: scanned(scanned(x, stack), stack), {}, "outside its last scan"),
    "cond": (
        lambda x, stack: jax.lax.cond(x[0, 0, 0] > 0, scanned, lambda x, _: x, x, stack),
        {},
        "comes from the cond",
    ),
    "shared factor": (
        lambda x, stack: scanned(x, stack | {"up": stack["up"] * x[0, 0, 0]}),
        {},
        "of 'up': .* needed whole",
    ),
    "product": (
        lambda x, stack: scanned(x, stack | {"up": stack["up"] @ np.eye(16, dtype=np.float32)}),
        {},
        "of 'up': a scan takes another array",
    ),
    "one norm": (scanned, {"opt": "LAMB", "layouts": {"*": "i*o"}}, "mixes the slices"),
    "project": (scanned, {"project": lambda w: w / jnp.max(w)}, "function for project mixes"),
}


@pytest.mark.parametrize(("layers", "config", "message"), STORED.values(), ids=STORED)
@pytest.mark.sampled(2)
def test_a_stack_whose_gradient_is_stored_is_named_and_right(layers, config, message):
    with pytest.warns(UserWarning, match=f"stores the whole gradient.*{message}"):
        assert_as_usual(with_layers(layers), nfopt.from_config(PARAMS, ADAM | config), PARAMS)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"sam": True}, {}, "SAM keeps the whole gradient"),
        ({"accumulate": 2}, {}, "Accumulate keeps the whole gradient"),
        ({}, {"micro_batches": 2}, "Micro-batches add up"),
        ({}, {"devices": 2}, "Plain data parallelism.*fsdp=True"),
        (
            {"opt": "optax.lamb", "layouts": {"*": None}},
            {},
            "optax.lamb does not work element by element",
        ),
        ({"opt": optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))}, {}, "element by"),
    ],
)
def test_what_needs_the_whole_gradient_is_refused(config, options, message):
    config = config if isinstance(config.get("opt"), tuple) else ADAM | config
    with pytest.raises(nfopt.NfoptError, match=message):
        nfopt.make_train_step(
            LOSS, nfopt.from_config(PARAMS, config), update_in_backward=True, **options
        )


@pytest.mark.parametrize(
    ("loss", "config", "options"),
    [
        (LOSS, {}, {"compute_dtype": jnp.bfloat16}),
        (_penalized, {"clip_norm": 1, "skip_nonfinite": True, "ema": 0.9}, {}),
    ],
    ids=["cast", "penalty and wrappers"],
)
def test_no_stack_is_stored_or_copied(loss, config, options, usual_compiler):
    params = jax.eval_shape(lambda: plain_params(layers=32, width=256))
    opt = nfopt.from_config(params, ADAM | config)
    step = nfopt.make_train_step(loss, opt, update_in_backward=True, **options)
    compiled = step.lower(step.abstract(params), tokens(0)[:1]).compile(usual_compiler)
    assert compiled.memory_analysis().temp_size_in_bytes < 0.4 * 4 * 2 * params["up"].size


@pytest.mark.parametrize("sparse", [None, "table"])
def test_micro_batches_are_added_in_place(sparse, usual_compiler):
    params = jax.eval_shape(lambda: plain_params(layers=32, width=256))
    step = nfopt.make_train_step(
        LOSS, nfopt.from_config(params, ADAM), micro_batches=2, sparse=sparse
    )
    compiled = step.lower(step.abstract(params), tokens(0)[:2]).compile(usual_compiler)
    assert compiled.memory_analysis().temp_size_in_bytes < 1.3 * 4 * 2 * params["up"].size


@pytest.mark.parametrize("loss", [_penalized, FORMS["weights changed before the scan"]])
def test_micro_batches_of_a_scan_give_the_whole_batchs_step(loss):
    opt = nfopt.SGD(PARAMS, 0.1)
    whole, parts = (
        trained(loss, opt, PARAMS, **x)[0] for x in ({}, {"micro_batches": 2, "devices": 2})
    )
    assert_close(parts.params, whole.params)


def test_a_run_switches_at_a_restart(tmp_path):
    opt = nfopt.from_config(MODEL, ADAM)
    usual, ours = (nfopt.make_train_step(LOSS, opt, update_in_backward=x) for x in (False, True))
    checkpoints = nfopt.Checkpoints(tmp_path, opt)
    checkpoints.save(ours(ours.init(KEY, PARAMS), tokens(0))[0])
    state = usual(checkpoints.restore(usual.init(KEY, PARAMS)), tokens(1))[0]
    assert_close(ours(state, tokens(2))[0].params, trained(LOSS, opt, PARAMS)[0].params)


def test_layers_that_the_loss_stacks_are_named():
    def loss(params, key, ids):
        x = jnp.ones((len(ids), 3))
        return jax.lax.scan(lambda x, w: (x @ w, None), x, jnp.stack(params))[0].mean()

    params = [jnp.eye(3), 2 * jnp.eye(3)]
    with pytest.warns(UserWarning, match="of '0', '1': a scan takes another array"):
        assert_as_usual(loss, nfopt.SGD(params, 0.1), params)


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"update_in_backward": True}])
def test_a_long_chain_and_a_ref_under_remat(options):
    constant = {"grad": False} if jax.__version_info__ >= (0, 12, 2) else {}  # as remat asks there
    factor = jax.new_ref(jnp.ones(()), **constant)

    def layers(x, stack):
        x = jax.checkpoint(lambda x: x * factor[...])(x)
        for _ in range(1100):
            stack = stack | {"bias": -stack["bias"]}
        return scanned(x, stack)

    step = nfopt.make_train_step(with_layers(layers), nfopt.SGD(PARAMS, 0.1), **options)
    found = step(step.init(KEY, PARAMS), tokens(0))[0].params
    grads = jax.grad(LOSS)(PARAMS, KEY, tokens(0))
    assert_close(found, jax.tree.map(lambda x, g: x - 0.1 * g, PARAMS, grads))


def test_two_passes_refuse_a_backward_rule_that_changes_a_ref():
    total, tap = jax.new_ref(jnp.zeros(())), jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: (jax.ref.addupdate(total, (), g.sum()), g)[1:])
    loss, opt = with_layers(lambda x, stack: tap(scanned(x, stack))), nfopt.SGD(PARAMS, 0.1)
    with pytest.raises(nfopt.NfoptError, match=r"changes a jax\.Ref"):
        trained(loss, nfopt.ClipGlobalNorm(opt, 1), PARAMS, update_in_backward=True)


def test_with_everything_frozen():
    config = ADAM | {"groups": [{"match": "*", "frozen": True}], "clip_norm": 1}
    with warnings.catch_warnings(action="ignore"):
        opt = nfopt.from_config(PARAMS, config)
    assert_as_usual(LOSS, opt, PARAMS)


def test_the_norm_costs_one_more_backward_pass_and_no_forward_one():
    def products(config, **options):
        step = nfopt.make_train_step(LOSS, nfopt.from_config(PARAMS, ADAM | config), **options)
        return step.lower(step.abstract(PARAMS), tokens(0)).as_text().count("dot_general")

    inside = {"update_in_backward": True}
    assert products({}) == products({"stats": True, "ema": 0.9}, **inside) == 3 * 3
    assert products({"clip_norm": 1, "skip_nonfinite": True}, **inside) == 5 * 3
