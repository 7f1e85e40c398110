"""What each wrapper does, on numbers small enough to check by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.reference import assert_close

pytestmark = pytest.mark.usefixtures("strict")


def pair(body, head):
    return {"body": np.float32([body]), "head": np.float32([head])}


ZEROS, ONES = pair(0, 0), pair(1, 1)
HEAD = [{"name": "head", "match": "head"}]


def sgd(**hypers):
    """With a rate of 1, the change of a parameter shows the gradient that reached the rule."""
    return nfopt.SGD(ZEROS, **{"lr": 1, "groups": HEAD, **hypers})


def run(opt, gradients, params=ZEROS, states=None, **keywords):
    states = opt.init(params) if states is None else states
    for grads in gradients:
        params, states = opt.step(params, grads, states, **keywords)
    return params, states


def check(tree, body, head):
    assert_close(tree, pair(body, head), atol=2e-6)


def identity(params):
    return params


def nearby_point(opt, params, grads, **keywords):
    seen = []
    run(opt, [grads], params, grad_fn=lambda p: seen.append(p) or p, **keywords)
    (point,) = seen
    return point


# SAM


def test_sam_steps_from_the_untouched_params_with_the_nearby_gradient():
    opt = nfopt.SAM(sgd(lr=0.5), rho=0.5)
    check(nearby_point(opt, pair(1, 2), pair(3, -4)), 1.3, 1.6)
    check(run(opt, [pair(3, -4)], pair(1, 2), grad_fn=identity)[0], 1 - 0.65, 2 - 0.8)


def test_asam_measures_the_distance_relative_to_the_weights():
    # |p| * g is (3, 4), so the move is 0.5 * p^2 * g / 5.
    opt = nfopt.SAM(sgd(), rho=0.5, adaptive=True)
    check(nearby_point(opt, pair(-3, 2), pair(1, 2)), -3 + 0.9, 2 + 0.8)


def test_asams_eta_is_added_to_the_weights_and_leaves_biases_unscaled():
    params = {"norm": {"scale": jnp.array([-2.5]), "offset": jnp.array([7.0])}}
    grads = {"norm": {"scale": jnp.ones(1), "offset": jnp.array([4.0])}}
    opt = nfopt.SAM(nfopt.SGD(params, lr=1.0), rho=0.5, adaptive=True, eta=0.5)
    # The scaled gradient is (3, 4). With the identity as grad_fn, the step leaves minus the move.
    new, _ = opt.step(params, grads, opt.pack(opt.states()), grad_fn=identity)
    assert [-new["norm"][name][0] for name in ("scale", "offset")] == pytest.approx([0.9, 0.4])
    with pytest.raises(nfopt.NfoptError, match="eta does nothing without adaptive=True"):
        nfopt.SAM(sgd(), eta=0.01)


def test_sam_neither_moves_nor_counts_a_frozen_parameter():
    opt = nfopt.SAM(sgd(groups=[{"match": "body", "frozen": True}]), rho=0.5)
    check(nearby_point(opt, ONES, pair(100, 2)), 1, 1.5)


def test_rho_by_group_override_schedule_and_setting():
    opt, grads = nfopt.SAM(sgd(), rho=1, groups={"head": {"rho": 10}}), pair(3, 4)
    check(nearby_point(opt, ZEROS, grads), 0.6, 8)
    with pytest.raises(nfopt.NfoptError, match="differ in rho"):
        nearby_point(opt, ZEROS, grads, overrides={"rho": 5})
    check(nearby_point(opt, ZEROS, grads, overrides={"head": {"rho": 5}}), 0.6, 4)
    opt.rho = nfopt.CosineDecay(0, 4, num_steps=2)
    check(nearby_point(opt, ZEROS, grads, itr=1), 1.2, 8)


def test_eager_sam_compiles_nothing_for_a_new_closure(caplog):
    opt = nfopt.SAM(sgd(), rho=0.5)
    params, states = jax.device_put(ZEROS), opt.states()
    compilations = []
    for slope in (1, 2, 3):
        caplog.clear()
        with jax.log_compiles():
            params, states = opt.step(
                params, ONES, states, grad_fn=lambda _, slope=slope: pair(slope, 0)
            )
        compilations.append(caplog.text.count("Compiling"))
    assert compilations[0] > 0
    assert compilations[1:] == [0, 0]
    check(params, -6, 0)


def test_a_bad_gradient_in_either_of_sams_passes_is_skipped():
    opt, bad = nfopt.SAM(nfopt.SkipNonFinite(sgd())), pair(1, np.inf)
    params, states = run(opt, [bad], grad_fn=lambda _: ONES)
    params, states = run(opt, [ONES], params, states, grad_fn=lambda _: bad)
    check(params, 0, 0)
    assert int(opt.metrics(states)["skipped_steps"]) == 2


def test_samsgd_is_sam_over_sgd():
    short = nfopt.SAMSGD(ZEROS, 0.1, 0.9, 0.2, 0.3, True, 0.4, groups=[HEAD[0] | {"rho": 2}])
    inner = sgd(lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.3, nesterov=True)
    long = nfopt.SAM(inner, rho=0.4, groups={"head": {"rho": 2}})
    got, want = (run(opt, [pair(3, 4)] * 2, ONES, grad_fn=identity) for opt in (short, long))
    chex.assert_trees_all_equal(got, want)


def test_samsgd_keeps_no_buffer_without_momentum():
    states = nfopt.SAMSGD(ZEROS, 0.1, groups=[HEAD[0] | {"momentum": 0.9}]).states()
    assert (set(states["body"]), set(states["head"])) == ({"step"}, {"step", "momentum"})


# SkipNonFinite, Accumulate and ClipGlobalNorm


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_skipped_step_changes_nothing_but_the_counter(bad):
    opt = nfopt.SkipNonFinite(nfopt.Accumulate(nfopt.EMA(sgd(momentum=0.5), 0.5), 2))
    before = run(opt, [ONES] * 3)
    params, states = run(opt, [pair(1, bad)], *before)
    assert int(jax.jit(opt.metrics)(states)["skipped_steps"]) == 1
    states["_nfopt"]["skipped_steps"] -= 1
    chex.assert_trees_all_equal((params, states), before)


def test_a_huge_finite_gradient_is_not_skipped():
    opt = nfopt.SkipNonFinite(sgd(lr=2.0**-100))
    assert_close(run(opt, [pair(2.0**127, 2.0**127)])[0], pair(-(2**27), -(2**27)), atol=0)


def test_accumulate_updates_at_every_kth_call_and_schedules_count_updates():
    opt = nfopt.Accumulate(sgd(lr=lambda itr: 1 + itr), k=2)
    params, states = ZEROS, opt.states()
    for grad, want in [(1, 0), (3, -2), (10, -2), (20, -32)]:
        params, states = opt.step(params, pair(grad, grad), states)
        check(params, want, want)
    assert_close(opt.metrics(states), {"lr/default": 3, "lr/head": 3}, atol=0)


def test_a_window_of_weight_zero_makes_no_update():
    opt = nfopt.Accumulate(sgd(weight_decay=0.5), k=2)
    params, states = run(opt, [pair(np.nan, 1)] * 2, ONES, weight=0)
    check(params, 1, 1)
    assert int(states["_nfopt"]["count"]) == int(states["body"]["step"]) == 0
    check(run(opt, [ONES] * 2, params, states, weight=2)[0], -0.5, -0.5)


def test_accumulate_averages_over_the_calls_that_had_a_gradient():
    opt, no_head = nfopt.Accumulate(sgd(), k=2), ONES | {"head": None}
    check(run(opt, [no_head, pair(3, 4)])[0], -2, -4)
    params, states = run(opt, [pair(3, 7), no_head])
    check(params, -2, 0)
    check(run(opt, [ONES, ONES], params, states)[0], -3, -3)


def test_clipping_scales_all_groups_by_one_factor():
    opt = nfopt.ClipGlobalNorm(sgd(), max_norm=1)
    check(run(opt, [pair(3, -4)])[0], -0.6, 0.8)
    check(run(opt, [pair(0.3, -0.4)])[0], -0.3, 0.4)
    check(run(opt, [ZEROS])[0], 0, 0)
    check(run(opt, [pair(3, -4)], overrides={"max_norm": 2.5})[0], -1.5, 2)


def test_the_norm_of_float16_gradients_does_not_overflow():
    grads = jax.tree.map(np.float16, pair(3000, 4000))
    check(run(nfopt.ClipGlobalNorm(sgd(), 1), [grads])[0], -0.6, -0.8)


# EMA and Lookahead


@pytest.mark.parametrize(("warmup", "want"), [(False, 6.75), (True, 2 / 11 * 7.1 + 9 / 11 * 6)])
def test_ema_starts_from_the_params_of_the_first_update(warmup, want):
    opt, start = nfopt.EMA(sgd(), 0.5, warmup), pair(8, 8)
    check(opt.eval_params(start, opt.states()), 8, 8)
    params, states = run(opt, [ONES] * 2, start, opt.states())
    check(params, 6, 6)
    check(jax.jit(opt.eval_params)(params, states), want, want)


def test_a_rules_name_wins_over_a_wrappers_in_overrides():
    opt = nfopt.EMA(nfopt.RMSProp(ZEROS, lr=1, decay=0.5, eps=0), decay=0.75)
    params, states = run(opt, [pair(4, 4)], overrides={"decay": 1})
    check(params, -4, -4)
    check(opt.eval_params(params, states), -1, -1)


@pytest.mark.parametrize(
    ("init_slow", "fast", "slow"),
    [("start", [7, 7, 6, 6], [8, 7, 7, 6]), ("first_sync", [7, 6, 5, 5], [7, 6, 6, 5])],
)
def test_lookahead_syncs_after_every_kth_update(init_slow, fast, slow):
    opt = nfopt.Lookahead(sgd(), alpha=0.5, k=2, init_slow=init_slow)
    params, states = pair(8, 8), opt.states()
    for want_fast, want_slow in zip(fast, slow, strict=True):
        params, states = opt.step(params, ONES, states)
        check(params, want_fast, want_fast)
        check(opt.eval_params(params, states), want_slow, want_slow)


def test_lookahead_by_group():
    opt = nfopt.Lookahead(sgd(), alpha=0.5, k=2, groups={"head": {"alpha": 0.25, "k": 3}})
    check(run(opt, [ONES] * 3)[0], -2, -0.75)


def test_eval_params_prefers_the_ema_however_they_nest():
    outside = nfopt.EMA(nfopt.Lookahead(sgd(), alpha=0.5, k=1), 0.75)
    inside = nfopt.Lookahead(nfopt.EMA(sgd(), 0.75), alpha=0.5, k=1)
    check(outside.eval_params(*run(outside, [ONES])), -0.125, -0.125)
    check(inside.eval_params(*run(inside, [ONES])), -0.25, -0.25)


def test_sync_lookahead_moves_now_and_changes_no_count():
    opt = nfopt.ClipGlobalNorm(nfopt.Lookahead(sgd(), alpha=0.25, k=3), 100)
    check(opt.sync_lookahead(ONES, opt.states())[0], 1, 1)
    params, states = opt.sync_lookahead(*run(opt, [ONES] * 2))
    check(params, -0.5, -0.5)
    check(opt.eval_params(params, states), -0.5, -0.5)
    assert int(states["_nfopt"]["count"]) == int(states["head"]["step"]) == 2
    check(jax.jit(opt.step, donate_argnums=(0, 2))(params, ONES, states)[0], -0.75, -0.75)


def test_sync_lookahead_can_be_the_first_sync():
    opt = nfopt.Lookahead(sgd(), alpha=0.5, k=3, init_slow="first_sync")
    params, states = opt.sync_lookahead(*run(opt, [ONES]))
    check(params, -1, -1)
    check(run(opt, [ONES] * 2, params, states)[0], -2, -2)


def test_eval_params_and_sync_lookahead_take_a_device_axis():
    opt = nfopt.Lookahead(sgd(), alpha=0.5, k=3)
    params, states = jax.pmap(opt.step)(*nfopt.broadcast((ONES, ONES)), opt.broadcast())
    check(nfopt.gather(opt.eval_params(params, states)), 1, 1)
    params, states = opt.sync_lookahead(params, states)
    check(nfopt.gather(params), 0.5, 0.5)
    check(nfopt.gather(jax.pmap(opt.step)(params, params, states)[0]), 0, 0)


# States


def test_adopt_into_wrappers_and_out_again():
    plain = sgd(momentum=0.5)
    params, states = run(plain, [ONES] * 2)
    opt = nfopt.from_config(
        ZEROS,
        plain.to_config()
        | {"skip_nonfinite": True, "accumulate": 2, "ema": 0.5, "lookahead": {"k": 3}},
    )
    adopted = opt.adopt(params, states)
    check(opt.eval_params(ZEROS, adopted), -2.5, -2.5)
    chex.assert_trees_all_equal(plain.adopt(params, adopted), states)

    # The third update: the momentum is 1.75, and Lookahead halves the move.
    params, adopted = run(opt, [ONES] * 2, params, adopted)
    check(params, -3.375, -3.375)
    check(opt.eval_params(params, adopted), -2.9375, -2.9375)
    assert_close(plain.adopt(params, adopted), run(plain, [ONES] * 3)[1], atol=0)


def test_adopt_keeps_an_open_window_the_average_and_the_skips():
    def stack(inner):
        return nfopt.SkipNonFinite(nfopt.Accumulate(nfopt.EMA(inner, 0.5), 2))

    params, states = run(stack(sgd()), [ONES, ONES, pair(np.nan, 0), pair(3, 3)])
    regrouped = stack(sgd(groups=None))
    chex.assert_trees_all_equal(regrouped.adopt(params, states), states)


def test_wrapping_leaves_the_inner_optimizer_as_it_is():
    inner = sgd()
    opt = nfopt.EMA(inner, 0.5)
    opt.lr = 2
    check(run(opt, [ONES])[0], -2, -2)
    check(run(inner, [ONES])[0], -1, -1)
    assert set(inner.states()["head"]) == {"step"}
    with pytest.raises(nfopt.NfoptError, match="Set it on the wrapper"):
        inner.lr = 3
    assert opt.lr == 2


def test_wrapping_an_optimizer_that_holds_a_run_points_to_adopt():
    inner = sgd()
    inner.plugin(run(inner, [ONES])[1])
    with pytest.raises(nfopt.NfoptError, match="adopt"):
        nfopt.EMA(inner, 0.5).states()


def test_describe_shows_the_wrappers_and_counts_their_buffers():
    opt = nfopt.SAM(nfopt.EMA(sgd(), 0.99), rho=0.25, groups={"head": {"rho": 2}})
    text = opt.describe()
    assert text.index("SAM(rho=0.25; head: rho=2)") < text.index("EMA(decay=0.99)")
    total = next(line for line in text.splitlines() if line.startswith("total"))
    assert int(total.split()[-1]) == sum(leaf.nbytes for leaf in jax.tree.leaves(opt.states()))


# Configs

YAML = """
lookahead: {alpha: 0.25, k: 2, groups: {head: {k: 1}}}
clip_norm: {schedule: CosineDecay, min_val: 1, max_val: 2, num_steps: 4}
opt: SGD
accumulate: 2
lr: 1
ema: {decay: 0.5, warmup: true}
groups: [{name: head, match: head}]
skip_nonfinite: true
sam: {rho: 5e-1, groups: {head: {rho: 2}}}
"""


def test_a_config_nests_in_the_fixed_order_whatever_the_order_of_its_keys(tmp_path):
    opt = nfopt.EMA(nfopt.Lookahead(sgd(), 0.25, 2, groups={"head": {"k": 1}}), 0.5, True)
    opt = nfopt.Accumulate(nfopt.ClipGlobalNorm(opt, nfopt.CosineDecay(1, 2, 4)), 2)
    opt = nfopt.SAM(nfopt.SkipNonFinite(opt), 0.5, groups={"head": {"rho": 2}})
    (tmp_path / "stack.yaml").write_text(YAML)
    read = nfopt.from_config(ZEROS, tmp_path / "stack.yaml")
    assert read.to_config() == opt.to_config()
    rebuilt = nfopt.from_config(ZEROS, read.to_config())
    got, want = (run(x, [pair(3, 4)] * 5, ONES, grad_fn=identity) for x in (rebuilt, opt))
    chex.assert_trees_all_equal(got, want)


def test_false_and_null_switch_a_wrapper_off():
    config = sgd().to_config()
    opt = nfopt.from_config(ZEROS, config | {"skip_nonfinite": False, "sam": None, "ema": None})
    assert opt.to_config() == config


# Errors


def configured(**entries):
    return nfopt.from_config(ZEROS, {"opt": "SGD", "lr": 1, **entries})


def stepped(opt, **keywords):
    return run(opt, [ONES], **keywords)


ERRORS = {
    "first argument is the optimizer": lambda: nfopt.EMA(ZEROS, 0.5),
    "EMA already": lambda: nfopt.EMA(nfopt.SkipNonFinite(nfopt.EMA(sgd(), 0.5)), 0.9),
    "EMA needs a value for decay": lambda: nfopt.EMA(sgd()),
    "decay.*1.5": lambda: nfopt.EMA(sgd(), 1.5),
    "rho.*-0.1": lambda: nfopt.SAM(sgd(), -0.1),
    "alpha.*nan": lambda: nfopt.Lookahead(sgd(), np.nan),
    "k must be.*got 0": lambda: nfopt.Lookahead(sgd(), k=0),
    "whole number.*2.5": lambda: nfopt.Accumulate(sgd(), 2.5),
    "max_norm.*-1": lambda: configured(clip_norm=-1),
    "'first'.*first_sync": lambda: nfopt.Lookahead(sgd(), init_slow="first"),
    "'haed'.*did you mean.*head": lambda: nfopt.SAM(sgd(), groups={"haed": {"rho": 1}}),
    "head.*rho.*-1": lambda: nfopt.SAM(sgd(), groups={"head": {"rho": -1}}),
    "takes no groups": lambda: nfopt.EMA(sgd(), 0.5, groups={"head": {"decay": 0.1}}),
    "'roh'.*did you mean.*rho": lambda: configured(sam={"roh": 1}),
    "'lookahed'.*did you mean.*lookahead": lambda: configured(lookahed={"k": 2}),
    "true or false, not 3": lambda: configured(skip_nonfinite=3),
    "head.*clip_norm": lambda: configured(groups=[HEAD[0] | {"clip_norm": 1}]),
    "cannot express EMA around SAM": lambda: nfopt.EMA(nfopt.SAM(sgd()), 0.5).to_config(),
    "SAM needs.*grad_fn": lambda: stepped(nfopt.EMA(nfopt.SAM(sgd()), 0.5)),
    "grad_fn.*only SAM": lambda: stepped(sgd(), grad_fn=identity),
    "weight.*only Accumulate": lambda: stepped(nfopt.EMA(sgd(), 0.5), weight=1),
    "weight.*-1": lambda: stepped(nfopt.Accumulate(sgd(), 2), weight=-1),
    "weight must be one number": lambda: stepped(nfopt.Accumulate(sgd(), 2), weight=jnp.ones(2)),
    "grad_fn.*head": lambda: stepped(nfopt.SAM(sgd()), grad_fn=lambda p: {"body": p["body"]}),
    "'k'.*cannot be overridden": lambda: stepped(nfopt.Lookahead(sgd()), overrides={"k": 2}),
    "slow.*missing.*adopt": lambda: stepped(nfopt.Lookahead(sgd()), states=sgd().states()),
    "needs a Lookahead": lambda: nfopt.SAM(sgd()).sync_lookahead(ZEROS, sgd().states()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error(message):
    with pytest.raises(ValueError, match=f"(?is){message}"):
        ERRORS[message]()
