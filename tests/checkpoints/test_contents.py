"""Nothing in a state is silently lost: a leading axis, plain data, or a change of optimizer."""

import dataclasses
import enum
import functools
import gc
import json
import pathlib
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import nfopt
from nfopt import NfoptError
from nfopt.arrays import checksums, devices
from nfopt.checkpoints import older, record
from nfopt.checkpoints.changes import differences
from tests.support.checkpoint_states import ADAM, SHAPES, assert_identical, saved, state_at

needs_four = pytest.mark.skipif("jax.local_device_count() < 4", reason="needs four devices")


def rewrite(folder, change):
    file = folder / "1/manifest/metadata"
    content = change({k: x for k, x in json.loads(file.read_text()).items() if k != "crc32"})
    crc32 = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    file.write_text(json.dumps({**content, "crc32": crc32}))


def as_of_0_1(content):
    """A manifest without what 0.1 did not write."""
    recorded = content["optimizer"]
    groups = [{key: x[key] for key in ("paths", "settings")} for x in recorded["groups"]]
    wrappers = [{key: x[key] for key in ("name", "settings")} for x in recorded["wrappers"]]
    rest = {k: x for k, x in content.items() if k not in ("plain", "non_finite")}
    return rest | {"optimizer": {**recorded, "groups": groups, "wrappers": wrappers}}


def record_of_0_1(recorded):
    """The record as it is read from a checkpoint of 0.1."""
    return older.upgraded(as_of_0_1({"format": 1, "optimizer": recorded}))["optimizer"]


def stacked(*seeds, step=1):
    states = [state_at(seed)._replace(step=jnp.int32(step)) for seed in seeds]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *states)


def over_devices(state):
    mesh = devices.line(jax.local_devices()[: len(state.step)], "devices")
    return jax.device_put(state, NamedSharding(mesh, PartitionSpec("devices")))


def copies(count, seed=1):
    return nfopt.broadcast(state_at(seed), jax.local_devices()[:count])


def test_a_step_vmapped_over_three_rates_keeps_each(tmp_path):
    def advance(state, lr):
        changes = {"lr": lr}
        new = ADAM.step(state.params, state.params, state.opt_states, overrides=changes)
        return state._replace(params=new[0], opt_states=new[1], step=state.step + 1)

    step = functools.partial(jax.jit(jax.vmap(advance)), lr=jnp.float32([0.1, 0.2, 0.3]))
    first = stacked(0, 0, 0, step=0)
    checkpoints = saved(tmp_path, first, state := step(step(first)))
    assert len(np.unique(state.opt_states["net"]["w"]["exp_avg"], axis=0)) == 3
    assert_identical(checkpoints.restore(first), state)
    assert_identical(checkpoints.restore(first, adopt=True), state)
    assert_identical(checkpoints.restore().params, state.params)
    assert_identical(checkpoints.restore(state, step=0), first)
    for other in (state_at(0), stacked(0, 0)):
        with pytest.raises(NfoptError, match=r"holds 3 runs.*template with the same axis"):
            checkpoints.restore(other)


PLACES = {"one_device": lambda state: state, "host": jax.device_get, "devices": over_devices}


@needs_four
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_entries_that_differ_are_kept_wherever_they_lie(tmp_path, place):
    state, like = place(stacked(1, 2, 3)), place(stacked(0, 0, 0))
    got = saved(tmp_path, state).restore(like)
    assert_identical(got, state)
    adopted = ADAM.adopt(state.params, state.opt_states)
    assert_identical(adopted, state.opt_states)
    for x in jax.tree.leaves((got.params, adopted)):
        assert devices.is_pmaps(x) == (place is over_devices)


@needs_four
def test_a_sweep_may_lie_on_an_explicit_mesh_axis(tmp_path):
    mesh = jax.make_mesh((2,), ("runs",), axis_types=(jax.sharding.AxisType.Explicit,))
    state = jax.device_put(stacked(1, 2, 3, 4), NamedSharding(mesh, PartitionSpec("runs")))
    got = saved(tmp_path, state).restore(state)
    assert_identical(got, state)
    assert got.params["net"]["w"].sharding == state.params["net"]["w"].sharding


def test_adopt_gives_more_runs_than_devices_each_their_fresh_buffers():
    state = stacked(*range(jax.local_device_count() + 1))
    opt = nfopt.EMA(nfopt.Adam(SHAPES, lr=0.1), decay=0.9)
    entry = opt.adopt(state.params, state.opt_states)["net"]["w"]
    assert_identical(entry, state.opt_states["net"]["w"] | {"ema": state.params["net"]["w"]})


def test_adopt_refuses_axes_that_disagree():
    with pytest.raises(NfoptError, match=r"leading axes of \[2, 3\]"):
        ADAM.adopt(stacked(1, 2).params, stacked(1, 2, 3).opt_states)


def test_adopt_prints_no_array():
    with pytest.raises(NfoptError, match=r"the dict from opt\.states\(\); got a list\.$"):
        ADAM.adopt(SHAPES, [np.arange(900.0)])


def test_entries_at_different_steps_are_refused(tmp_path):
    with pytest.raises(NfoptError, match="different steps"):
        saved(tmp_path, stacked(1, 2)._replace(step=jnp.arange(2)))


@needs_four
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("fetch", [lambda state: state, jax.device_get], ids=["placed", "fetched"])
def test_pmaps_copies_are_saved_once_even_from_the_host(tmp_path, fetch, count):
    state = fetch(copies(count))
    checkpoints = saved(tmp_path, state)
    assert_identical(checkpoints.restore().params, state_at(1).params)
    assert_identical(checkpoints.restore(copies(2, seed=0)), copies(2))
    assert_identical(checkpoints.restore(fetch(copies(count, seed=0))), state)
    adopted = ADAM.adopt(state.params, state.opt_states)
    assert_identical(adopted, state.opt_states)
    assert all(map(devices.is_pmaps, jax.tree.leaves(adopted)))


@needs_four
def test_fetched_replicas_with_their_own_statistics_resume_anywhere(tmp_path):
    means = np.arange(8, dtype=np.float32).reshape(4, 2)
    state = jax.device_get(copies(4))._replace(model_state={"mean": means})
    checkpoints = saved(tmp_path, state)
    assert_identical(checkpoints.restore(state), state)
    with pytest.warns(UserWarning, match="4 replicas that differ.*Taking the first"):
        got = checkpoints.restore(state_at(0)._replace(model_state={"mean": means[3]}))
    assert_identical(got, state_at(1)._replace(model_state={"mean": means[0]}))


@needs_four
def test_arrays_that_a_pmap_loop_keeps_on_the_host_stay_whole(tmp_path):
    kept = {"as_long": np.arange(4), "other": np.arange(2), "scalar": np.float32(3)}
    checkpoints = saved(tmp_path, copies(4)._replace(model_state=kept))
    like = copies(2, seed=0)._replace(model_state=jax.tree.map(lambda x: x * 0, kept))
    assert_identical(checkpoints.restore(like), copies(2)._replace(model_state=kept))


def bytes_on_first_device():
    own = [x for x in jax.live_arrays() if x.devices() == {jax.local_devices()[0]}]
    split = [x.addressable_data(0) for x in jax.live_arrays() if len(x.devices()) > 1]
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in own + split}.values())


@needs_four
def test_under_pmap_the_first_device_holds_the_state_and_one_array_more(tmp_path, monkeypatch):
    params = {name: np.ones(4096, np.float32) for name in "abcd"}
    opt, one = nfopt.Adam(params, lr=0.1), params["a"].nbytes
    state = nfopt.broadcast(state_at(1, opt, params), jax.local_devices()[:2])
    seen = []

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*args, **keywords):
            result = real(*args, **keywords)
            seen.append(bytes_on_first_device())
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(checksums, "_checksum_on_host")
    watch(jax, "make_array_from_single_device_arrays")
    gc.collect()
    before, small = bytes_on_first_device(), 1000
    checkpoints = saved(tmp_path, state, opt=opt)
    assert max(seen) - before <= one + small
    assert_identical(checkpoints.restore(state), state)
    assert 12 * one <= max(seen) - before <= 12 * one + one + small


class Phase(enum.StrEnum):
    WARMUP, FINETUNE = "warmup", "finetune"


def with_model_state(value, step=1):
    return state_at(step)._replace(model_state=value)


def test_plain_data_is_saved(tmp_path):
    data = {
        "phase": "finetune",
        "enum": Phase.FINETUNE,
        "rng": np.random.default_rng(1).bit_generator.state,
        "other_rng": np.random.MT19937(1).state["bit_generator"],
        "ints": [2**63, -(2**64), 3, 10**5000],
        "rest": (b"\xff", 1 + 2j, None, "set", "\ud800"),
    }
    blank = {
        "phase": "",
        "enum": Phase.WARMUP,
        "rng": np.random.default_rng(2).bit_generator.state,
        "other_rng": "",
        "ints": [0, 0, 2**70, 0],
        "rest": (b"", 0j, "unset", None, ""),
    }
    checkpoints = saved(tmp_path, with_model_state(data))
    got = checkpoints.restore(with_model_state(blank, 0)).model_state
    assert (got, type(got["enum"])) == (data, Phase)
    assert checkpoints.restore().model_state["phase"] == "finetune"
    with pytest.raises(NfoptError, match="another state of step 1"):
        checkpoints.save(with_model_state(data | {"phase": "other"}))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({}, "the template lacks 'model_state/phase'"),
        ({"phase": "", "name": ""}, "it lacks 'model_state/name'"),
        ({"phase": np.ones(2)}, r"'model_state/phase' is of type str, and float64\[2\]"),
    ],
)
def test_plain_data_must_fit_the_template(tmp_path, like, message):
    with pytest.raises(NfoptError, match=message):
        saved(tmp_path, with_model_state({"phase": "a"})).restore(with_model_state(like))


def test_plain_data_that_0_1_did_not_save_comes_from_the_template(tmp_path):
    checkpoints = saved(tmp_path, with_model_state({"phase": "a", "seed": np.uint64(2**63)}))
    rewrite(tmp_path, as_of_0_1)
    got = checkpoints.restore(with_model_state({"phase": "b", "seed": 0}, 0))
    assert got.model_state == {"phase": "b", "seed": 2**63}


def test_functions_and_dtypes_come_from_the_template(tmp_path):
    def state(function, dtype):
        return with_model_state([function, functools.partial(function), np.dtype(dtype)])

    like = state(jnp.tanh, "f2")
    got = saved(tmp_path, state(jax.nn.relu, "f4")).restore(like).model_state
    assert all(a is b for a, b in zip(got, like.model_state, strict=True))


def holding_itself():
    items = [1]
    items.append({"again": items})
    return items


REFUSED = {
    "generator": (lambda: np.random.default_rng(0), "Generator at '.*x'. Save its bit_generator"),
    "set": (lambda: {1, 2}, "the set at"),
    "path": (pathlib.Path, "Path at"),
    "masked": (lambda: np.ma.masked_equal([1, 2], 2), "MaskedArray at .* its data and its mask"),
    "big_endian": (lambda: np.ones(2, ">f4"), "dtype >f4 at .*newbyteorder"),
    "long_double": (lambda: np.ones(2, np.longdouble), "ndarray of dtype float"),
    "times": (lambda: np.ones(2, "m8[s]"), "dtype timedelta64"),
    "words": (lambda: np.array(["a"]), "dtype <U1"),
    "subclass": (type("Settings", (dict,), {}), "the Settings at"),
    "shape": (lambda: jax.ShapeDtypeStruct((2,), "f4"), "the ShapeDtypeStruct at"),
    "cycle": (holding_itself, "list at '.*x/1/again' holds itself"),
}


@pytest.mark.parametrize("where", ["model_state", "data"])
@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_what_would_not_come_back_exactly_is_refused(tmp_path, make, message, where):
    value = {"x": make()}
    whole = with_model_state(value) if where == "model_state" else {"a": state_at(1), "b": value}
    with pytest.raises(NfoptError, match=message):
        saved(tmp_path, whole)
    assert not list(tmp_path.iterdir())


def test_an_object_in_the_template_is_refused_unless_an_earlier_release_left_it_out(tmp_path):
    checkpoints, like = saved(tmp_path, with_model_state({})), with_model_state({"seen": {1}})
    with pytest.raises(NfoptError, match="it lacks 'model_state/seen'"):
        checkpoints.restore(like)
    rewrite(tmp_path, lambda content: {k: x for k, x in content.items() if k != "non_finite"})
    with pytest.warns(UserWarning, match="did not save the object at 'model_state/seen'"):
        assert checkpoints.restore(like).model_state == {"seen": {1}}


def sam(pattern, name="near", **values):
    inner = nfopt.SGD(SHAPES, lr=0.1, groups=[{"name": name, "match": pattern}])
    return nfopt.SAM(inner, groups={name: {"rho": 0.2}}, **values)


@pytest.mark.parametrize("written", [lambda x: x, record_of_0_1], ids=["now", "by_0.1"])
def test_a_wrappers_values_are_compared_by_path(written):
    def found(opt):
        before = written(record.record(sam("*/w")._plan))
        return differences(before, record.record(opt._plan))

    assert found(sam("*/w", name="renamed")) == []
    assert found(sam("*/w", rho=0.1)) == ["SAM's rho was 0.05 and is now 0.1"]
    assert sorted(found(sam("*/b"))) == [
        "SAM's rho was 0.05 and is now 0.2 for 'net/b'",
        "SAM's rho was 0.2 and is now 0.05 for 'net/w'",
    ]


def descent(**more):
    """An optimizer whose rule has these fields too, with their defaults."""

    def update(self, param, grad, buffers, t):
        return param - self.lr * grad, buffers

    fields = [("lr", float), *((name, float, default) for name, default in more.items())]
    members = {"init": lambda self, param: {}, "update": update}
    rule = dataclasses.make_dataclass(
        "Descent", fields, bases=(nfopt.Rule,), namespace=members, frozen=True
    )
    return lambda **values: nfopt.Optimizer(SHAPES, {"opt": rule, "lr": 0.1, **values})


def test_a_new_hyperparameter_at_its_default_equals_an_absent_one(tmp_path):
    old, new = descent()(), descent(damping=0.0)
    state = state_at(1, old)
    saved(tmp_path, state, opt=old)
    rewrite(tmp_path, as_of_0_1)
    checkpoints = nfopt.Checkpoints(tmp_path, new())
    assert_identical(checkpoints.restore(state_at(0, old)), state)
    checkpoints.save(state)
    with pytest.raises(NfoptError, match=r"another optimizer: damping was 0\.0 and is now 0\.5"):
        nfopt.Checkpoints(tmp_path, new(damping=0.5)).restore(state)


def test_a_hyperparameter_that_is_gone_matters_unless_it_had_its_default():
    now, with_damping = record.record(descent()()._plan), descent(damping=0.0)
    assert differences(record.record(with_damping()._plan), now) == []
    (change,) = differences(record.record(with_damping(damping=0.5)._plan), now)
    assert change.startswith("damping was 0.5 and is now 0.0")


NEWER = {
    "wrapper": (
        lambda x: {"ema": {"decay": 0.9, "warmup": x}},
        lambda old: old["wrappers"][0]["settings"].pop("warmup"),
        (False, True),
    ),
    "storage": (
        lambda x: {"rounding": x},
        lambda old: old["groups"][0]["settings"].pop("rounding"),
        ("compensated", "nearest"),
    ),
    "sketch": (
        lambda x: {"groups": [{"match": "*/w", "sketch": {"size": 0.5, "track_error": x}}]},
        lambda old: old["groups"][0]["settings"]["sketch"].pop("track_error"),
        (False, True),
    ),
}


@pytest.mark.filterwarnings("ignore:.*rounding")
@pytest.mark.parametrize("newer", NEWER.values(), ids=NEWER)
def test_the_same_holds_for_every_other_kind_of_setting(newer):
    config, forget, values = newer
    default, other = (
        record.record(nfopt.from_config(SHAPES, {"opt": "Adam", "lr": 0.1} | config(x))._plan)
        for x in values
    )
    old = record_of_0_1(json.loads(json.dumps(default)))
    forget(old)
    assert (len(differences(old, default)), len(differences(old, other))) == (0, 1)


@needs_four
def test_a_sweep_with_a_run_on_each_device_keeps_what_only_its_model_state_has(tmp_path):
    state = nfopt.broadcast(state_at(1), jax.local_devices()[:4])
    rates = jax.device_put(np.float32([1, 2, 3, 4]), state.step.sharding)
    state = state._replace(model_state={"lr": rates})
    checkpoints = saved(tmp_path, state)
    assert_identical(checkpoints.restore(state), state)
    first = nfopt.gather(state)
    assert_identical(checkpoints.restore(first), first)
    assert checkpoints.restore().model_state == {"lr": 1}
