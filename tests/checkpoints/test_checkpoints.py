"""What a checkpoint holds, what it refuses, and how many are kept."""

import json
import pickle
import subprocess
import sys
import zlib

import equinox as eqx
import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import nfopt
from nfopt import NfoptError, TrainState
from tests.support.checkpoint_states import ADAM, SHAPES, assert_identical, bits, saved, state_at

KEYS = {
    "typed": jax.random.key,
    "raw": jax.random.PRNGKey,
    "rbg": lambda seed: jax.random.key(seed, impl="rbg"),
    "none": lambda seed: None,
}


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    """A folder with step 1, for tests that only read."""
    folder = tmp_path_factory.mktemp("one_step")
    saved(folder, state_at(1))
    return folder


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("on_host", [(), ("rng", "step"), TrainState._fields], ids=len)
def test_a_hand_written_state_comes_back_with_or_without_a_device_axis(tmp_path, key, on_host):
    def plain(step):
        state = state_at(step)._replace(rng=key(step), model_state={"n": jnp.int32(step)})
        return state if on_host else state._replace(step=jnp.int32(step))

    def spread(state, count):
        fields = {name: x for name, x in state._asdict().items() if name not in on_host}
        return state._replace(**nfopt.broadcast(fields, jax.local_devices()[:count]))

    checkpoints = saved(tmp_path, spread(plain(5), 4))
    assert_identical(checkpoints.restore(spread(plain(0), 2)), spread(plain(5), 2))
    assert_identical(checkpoints.restore(plain(0)), plain(5))


def test_a_step_that_jit_made_an_array_fits_the_first_state(tmp_path):
    later = jax.jit(lambda state: state._replace(step=state.step + 1))(state_at(4))
    assert_identical(saved(tmp_path, later).restore(state_at(0)), state_at(4)._replace(step=5))


def test_a_python_step_fits_a_train_steps_state(one_step):
    like = state_at(0)._replace(step=jnp.int32(0))
    want = state_at(1)._replace(step=jnp.int32(1))
    assert_identical(nfopt.Checkpoints(one_step, ADAM).restore(like), want)


def test_a_step_too_large_for_the_template_is_refused(tmp_path):
    checkpoints = saved(tmp_path, state_at(1)._replace(step=2**31))
    assert checkpoints.restore(state_at(0)).step == 2**31
    with pytest.raises(NfoptError, match="step"):
        checkpoints.restore(state_at(0)._replace(step=jnp.int32(0)))


def test_keys_that_differ_between_devices_are_refused(tmp_path):
    state = nfopt.broadcast(state_at(1))
    keys = jax.random.split(jax.random.key(0), jax.local_device_count() + 1)
    with pytest.raises(NfoptError, match="different keys"):
        saved(tmp_path, state._replace(rng=keys))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


TREES = {
    "dots": lambda: {"a.b": {"c": ones(2)}, "a": {"b.c": ones(2)}, "é ~/x": {"": ones(2)}},
    "zero_size": lambda: {"none": ones(0, 3), "some": ones(2), "scalar": ones()},
    "low_precision": lambda: {"b": ones(3, dtype=jnp.bfloat16), "h": ones(3, dtype=np.float16)},
    "bare": lambda: ones(2),
    "lists": lambda: [ones(2), (ones(2), None, {}), {3: ones(2)}],
    "flax": lambda: flax.core.freeze({"params": {"Dense_0": {"kernel": ones(2)}}}),
    "equinox": lambda: eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)),
}


@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
def test_any_params_come_back_in_their_containers(tmp_path, make):
    params = make()
    opt = nfopt.SGD(params, lr=0.1, momentum=0.9)
    state = state_at(1, opt, params)
    assert_identical(saved(tmp_path, state, opt=opt).restore(state_at(0, opt, params)), state)


@pytest.mark.parametrize("device_axis", [False, True])
def test_a_model_state_may_hold_any_numbers(tmp_path, device_axis):
    def state(step):
        extras = {
            "odd": jax.device_put(np.float32([np.nan, -0.0, np.inf, 1e-45, step])),
            "small": [jax.device_put(np.full(3, step, t)) for t in (bool, "i1", "c8")],
            "key": jax.random.key(step),
        }
        on_host = {"wide": np.full(2, step + 1e-12), "scalar": np.int64(step)}
        plain = state_at(step)._replace(model_state=extras | ({} if device_axis else on_host))
        whole = nfopt.broadcast(plain) if device_axis else plain
        python = {"best": step / 3, "epoch": step, "done": bool(step), "name": "kept"}
        return whole._replace(model_state=whole.model_state | python)

    assert_identical(saved(tmp_path, state(1)).restore(state(0)), state(1))


def test_without_a_template_the_result_is_nested_dicts(tmp_path):
    state = state_at(3)._replace(model_state={}, step=jnp.int32(3))
    saved(tmp_path, nfopt.broadcast(state._replace(params=flax.core.freeze(state.params))))
    assert_identical(nfopt.Checkpoints(tmp_path).restore(), state)


def test_a_template_of_shapes_is_enough(one_step):
    like = jax.eval_shape(lambda: state_at(0))._replace(step=0)
    assert_identical(nfopt.Checkpoints(one_step, ADAM).restore(like), state_at(1))


def test_a_new_folder_restores_nothing_and_is_not_made(tmp_path):
    with nfopt.Checkpoints(tmp_path / "new", ADAM) as checkpoints:
        assert checkpoints.restore(state_at(0)) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ({"w": ones(8, 4, dtype=jnp.bfloat16)}, r"float32\[8, 4\], and bfloat16\[8, 4\]"),
        ({"w": ones(8, 4, dtype=np.float64)}, r"float32\[8, 4\], and float64\[8, 4\]"),
        ({"w": ones(4, 8)}, r"'params/net/w' is float32\[8, 4\], and float32\[4, 8\]"),
        ({"b": 0.0}, r"'params/net/b' is float32\[4\]"),
        ({"w": None}, "the template lacks 'params/net/w'"),
        ({"v": ones(2)}, "it lacks 'params/net/v'"),
    ],
)
def test_nothing_is_cast_reshaped_or_left_out(one_step, net, message):
    like = state_at(0)._replace(params={"net": SHAPES["net"] | net})
    with pytest.raises(NfoptError, match=message):
        nfopt.Checkpoints(one_step, ADAM).restore(like)


def test_a_raw_key_is_not_taken_for_a_typed_one(one_step):
    with pytest.raises(NfoptError, match=r"'rng' is threefry2x32\[2\], and uint32\[2\]"):
        nfopt.Checkpoints(one_step).restore(state_at(0)._replace(rng=jax.random.PRNGKey(0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opt": "Adamax"}, "opt was Adam and is now Adamax"),
        ({"lr": 0.2}, "lr was 0.1 and is now 0.2"),
        ({"use_adamw": True, "weight_decay": 0.1}, "use_adamw was False and is now True"),
        ({"groups": [{"match": "*/b", "frozen": True}]}, "is now frozen for 'net/b'"),
        ({"groups": [{"match": "*/w", "sketch": 0.5}]}, "sketch was None .* for 'net/w'"),
        ({"lr_scales": {"*/w": 0.5}}, "lr_scales was 1 and is now 0.5 for 'net/w'"),
        ({"clip_norm": 1}, "wrappers were none and are now 'ClipGlobalNorm'"),
    ],
)
def test_another_optimizer_is_told_what_differs(one_step, change, message):
    opt = nfopt.from_config(SHAPES, {"opt": "Adam", "lr": 0.1} | change)
    with pytest.raises(NfoptError, match=f"another optimizer: .*{message}.*adopt=True"):
        nfopt.Checkpoints(one_step, opt).restore(state_at(0, opt))


def test_a_wrappers_settings_and_a_schedules_are_compared_too(tmp_path):
    def build(k, num_steps):
        return nfopt.Lookahead(nfopt.SGD(SHAPES, lr=nfopt.CosineDecay(0, 1, num_steps)), k=k)

    old, new = build(5, 100), build(6, 200)
    saved(tmp_path, state_at(1, old), opt=old)
    with pytest.raises(NfoptError, match=r"Lookahead's k was 5 and is now 6; lr was .*100.*200"):
        nfopt.Checkpoints(tmp_path, new).restore(state_at(0, new))


def test_the_same_optimizer_written_otherwise_is_accepted(one_step):
    group = {"name": "all", "match": "*", "opt": "Adam", "lr": 0.1, "use_adamw": False}
    opt = nfopt.Hybrid(SHAPES, groups=[group])
    assert_identical(nfopt.Checkpoints(one_step, opt).restore(state_at(0)), state_at(1))


@pytest.mark.parametrize("spread", [lambda state: state, nfopt.broadcast], ids=["plain", "pmap"])
def test_adopt_keeps_what_still_fits(tmp_path, spread):
    old = state_at(4)._replace(model_state={"mean": jnp.arange(2.0)}, step=jnp.int32(4))
    saved(tmp_path, old)
    biases = {"match": "*/b", "opt": "SGD", "lr": 0.1, "momentum": 0.9}
    opt = nfopt.EMA(nfopt.Adam(SHAPES, lr=0.01, groups=[biases]), decay=0.9)
    zeros = {"mean": jnp.zeros(2)}
    like = state_at(0, opt)._replace(model_state=zeros, ema_model_state=zeros, step=jnp.int32(0))

    params, kept = old.params["net"], old.opt_states["net"]["w"]
    fresh = {"step": jnp.int32(0), "momentum": jnp.zeros(4)}
    state = nfopt.Checkpoints(tmp_path, opt).restore(spread(like), adopt=True)
    assert bits(state).keys() == bits(like).keys()
    for name, entry in {"w": kept, "b": fresh}.items():
        for buffer, value in {**entry, "ema": params[name]}.items():
            assert_identical(state.opt_states["net"][name][buffer], spread(value))
    assert_identical(state.opt_states["_nfopt"]["count"], spread(jnp.int32(4)))
    rest = old._replace(opt_states=None, ema_model_state=old.model_state)
    assert_identical(state._replace(opt_states=None), spread(rest))


@pytest.mark.parametrize(("keep", "kept"), [(1, [10]), (2, [9, 10]), (None, [0, 9, 10])])
def test_the_last_few_are_kept_across_restarts(tmp_path, keep, kept):
    (tmp_path / "notes.txt").touch()
    saved(tmp_path, state_at(0), state_at(9), keep=keep)
    checkpoints = saved(tmp_path, state_at(10), keep=keep)
    assert checkpoints.steps() == kept
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", *map(str, kept)}
    assert_identical(checkpoints.restore(state_at(0), step=kept[0]), state_at(kept[0]))


def test_a_saved_step_is_never_overwritten(tmp_path):
    with saved(tmp_path, state_at(2), state_at(2)) as checkpoints:
        for other in (state_at(1), state_at(3)._replace(step=2)):
            with pytest.raises(NfoptError, match="already has another state of step 2"):
                checkpoints.save(other)
        assert_identical(checkpoints.restore(state_at(0)), state_at(2))


@pytest.mark.parametrize("devices", [None, 1])
def test_a_background_save_is_safe_beside_donation(tmp_path, devices):
    params = {"w": np.random.default_rng(0).random(500_000, np.float32)}
    opt = nfopt.SGD(params, lr=0.1, momentum=0.9)
    step = nfopt.make_train_step(lambda p, rng, x: jnp.sum(p["w"] * x), opt, devices=devices)
    state, wanted = step.init(jax.random.key(0), params), {}
    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        for index in range(3):
            wanted[index] = bits(jax.tree.map(jnp.copy, state))
            checkpoints.save(state, background=True)
            state, _ = step(state, ones(1))
        assert {i: bits(checkpoints.restore(state, step=i)) for i in wanted} == wanted


def test_a_donated_state_is_refused(tmp_path):
    state = state_at(1)
    state.params["net"]["w"].delete()
    with pytest.raises(NfoptError, match="donated"):
        saved(tmp_path, state)


def test_a_background_save_is_safe_from_writes_to_numpy_arrays(tmp_path):
    seen = np.zeros(500_000, np.float32)
    state = state_at(1)._replace(model_state=seen)
    with nfopt.Checkpoints(tmp_path, ADAM) as checkpoints:
        checkpoints.save(state, background=True)
        seen += 1
        assert not checkpoints.restore(state).model_state.any()


def test_nothing_is_pickled_and_the_config_is_plain_json(tmp_path, monkeypatch):
    opt = nfopt.EMA(nfopt.Adam(SHAPES, lr=nfopt.CosineDecay(0, 1, 10)), decay=0.9)
    for name in ("dump", "dumps", "load", "loads", "Pickler", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    state = saved(tmp_path, state_at(1, opt), opt=opt).restore(state_at(0, opt))
    monkeypatch.undo()
    assert_identical(state, state_at(1, opt))
    manifest = json.loads((tmp_path / "1/manifest/metadata").read_text())
    assert manifest["format"] == 1
    assert manifest["optimizer"]["config"] == opt.to_config()


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    checkpoints = saved(tmp_path, state_at(1), state_at(2))
    content = {"format": 3, "contents": "unknown"}
    crc32 = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    (tmp_path / "2/manifest/metadata").write_text(json.dumps({**content, "crc32": crc32}))
    with pytest.raises(NfoptError, match=r"format 3, and .* reads formats 1 and 2\. Upgrade"):
        checkpoints.restore(state_at(0))
    with pytest.raises(NfoptError, match="format 3"):
        checkpoints.save(state_at(2))
    assert checkpoints.steps() == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.save(state_at(2)._asdict()), "holds an nfopt.TrainState"),
        (lambda c: c.save(state_at(2)._replace(step=-1)), "step"),
        (lambda c: c.save(state_at(2)._replace(step=2.5)), "step"),
        (lambda c: c.save(state_at(2)._replace(step=None)), "step"),
        (lambda c: c.save(state_at(2)._replace(step=np.arange(2))), "step"),
        (lambda c: c.save(state_at(2, nfopt.SGD(SHAPES, lr=1))), "exp_avg"),
        (lambda c: c.save(nfopt.broadcast(state_at(2))._replace(params=SHAPES)), "net/"),
        (lambda c: c.restore(step=7), r"no step 7\. Its steps are \[1\]"),
        (lambda c: c.restore(adopt=True), "needs a template"),
        (lambda c: c.restore(SHAPES), "holds an nfopt.TrainState"),
        (lambda c: nfopt.Checkpoints("unused").save(state_at(2)), "pass the optimizer"),
        (lambda c: nfopt.Checkpoints("unused", ADAM, keep=0), "keep"),
        (lambda c: nfopt.Checkpoints("unused", SHAPES), "must be an nfopt optimizer"),
    ],
)
def test_bad_calls_are_named(one_step, call, message):
    checkpoints = nfopt.Checkpoints(one_step, ADAM)
    with pytest.raises(NfoptError, match=message):
        call(checkpoints)
    assert checkpoints.steps() == [1]


def test_plain_orbax_saves_and_restores_states_as_they_are(tmp_path):
    params = {"mlp/~/linear_0": {"w": ones(8, 2), "b": ones(2)}}
    config = {"opt": "Adam", "lr": 0.1, "groups": [{"match": "*/w", "sketch": 0.5}]}
    wrappers = {"skip_nonfinite": True, "accumulate": 2, "ema": 0.9, "lookahead": {"k": 2}}
    opt = nfopt.from_config(params, config | wrappers)
    states = state_at(1, opt, params).opt_states
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "states", states)
        orbax.wait_until_finished()
        opt.plugin(orbax.restore(tmp_path / "states", opt.states()))
    assert_identical(opt.states(), states)


def test_orbax_is_optional():
    script = (
        "import sys, nfopt\n"
        "print([name for name in sys.modules if name.startswith(('orbax', 'tensorstore'))])\n"
        "sys.modules['orbax'] = None\n"
        "nfopt.Checkpoints('unused')"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "[]\n"
    assert "Checkpoints need Orbax. Install orbax-checkpoint" in process.stderr
