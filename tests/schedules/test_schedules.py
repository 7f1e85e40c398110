"""The schedules' values, at ordinary steps and at the edges of their phases."""

import copy
import dataclasses
import json
from typing import Literal

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import nfopt
from nfopt.checkpoints.changes import differences
from nfopt.checkpoints.older import upgraded
from nfopt.checkpoints.record import record
from nfopt.cli import plot
from nfopt.cli.listing import listing
from nfopt.cli.schema import schema
from tests.support import reference
from tests.support.reference import assert_close

pytestmark = pytest.mark.usefixtures("strict")

ORDINARY = [
    ("CosineDecay", (0.1, 0.5, 10)),
    ("WarmupCosineDecay", (0.02, 0.1, 0.5, 12, 4)),
    ("WarmupExpDecay", (0.02, 0.5, 4, 0.7, 3)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 12, 4, 5)),
    ("WarmupRsqrtDecay", (0.02, 0.5, 4, 3, 12, 5)),
]
FRACTIONAL = [
    ("CosineDecay", (0.1, 0.5, 7.5)),
    ("CosineDecay", (0.1, 0.5, 0.5)),
    ("WarmupCosineDecay", (0.02, 0.1, 0.5, 11.25, 2.5)),
    ("WarmupCosineDecay", (0.02, 0.1, 0.5, 1.25, 0.5)),
    ("WarmupExpDecay", (0.02, 0.5, 2.5, 0.7, 1.5)),
    ("WarmupExpDecay", (0.02, 0.5, 0.5, 0.9, 0.25)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 11.5, 2.5, 3.25)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 4.25, 0.5, 0.5)),
    ("WarmupRsqrtDecay", (0.02, 0.5, 2.5, 0.5, 11.5, 3.25)),
]
DEGENERATE = [
    ("WarmupRsqrtDecay", (0.02, 0.5, 0, 3)),
    ("WarmupRsqrtDecay", (0.02, 0.5, 4, 3, 8)),
    ("CosineDecay", (0.1, 0.5, 0)),
    ("WarmupCosineDecay", (0.02, 0.1, 0.5, 8, 0)),
    ("WarmupCosineDecay", (0.02, 0.1, 0.5, 8, 8)),
    ("WarmupCosineDecay", (0.02, 0.1, 0.5, 0, 0)),
    ("WarmupExpDecay", (0.02, 0.5, 0, 0.7, 3)),
    ("WarmupExpDecay", (0.02, 0.5, 4, 0, 3)),
    ("WarmupExpDecay", (0.02, 0.5, 4, 1, 3)),
    ("WarmupExpDecay", (0, 1, 5000, 0.01, 1)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 8, 0, 3)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 8, 3, 0)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 8, 3, 5)),
    ("WarmupStableDecay", (0.02, 0.1, 0.5, 0, 0, 0)),
]


def at_each(schedule, steps):
    return jax.jit(jax.vmap(schedule))(np.asarray(steps))


@pytest.mark.parametrize(("name", "arguments"), ORDINARY + FRACTIONAL + DEGENERATE, ids=str)
def test_is_finite_and_follows_its_formula(name, arguments):
    steps = [*range(20), 1000, 10**6, 2**31 - 1]
    want = np.array([reference.SCHEDULES[name](itr, *arguments) for itr in steps])
    assert_close(at_each(getattr(nfopt, name)(*arguments), steps), want, atol=2e-7)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "arguments"), ORDINARY, ids=str)
def test_is_exact_between_whole_steps_in_float64(name, arguments):
    steps = np.arange(0, 15, 0.25)
    want = np.array([reference.SCHEDULES[name](itr, *arguments) for itr in steps])
    assert_close(at_each(getattr(nfopt, name)(*arguments), steps), want, atol=1e-14)


@pytest.mark.parametrize(("name", "arguments"), ORDINARY, ids=str)
def test_takes_any_kind_of_number_eagerly(name, arguments):
    schedule = getattr(nfopt, name)(*arguments)
    assert isinstance(schedule, nfopt.Schedule)
    for value in (2, 8):
        want = reference.SCHEDULES[name](value, *arguments)
        for kind in (int, float, np.int64, np.uint32, jnp.int32, jnp.float32):
            assert_close(schedule(kind(value)), want, atol=2e-7)


@pytest.mark.parametrize(
    ("name", "arguments", "values"),
    [
        ("CosineDecay", (1, 3, 2), [3, 2, 1, 1]),
        ("WarmupCosineDecay", (0, 2, 4, 4, 2), [0, 2, 4, 3, 2, 2]),
        ("WarmupExpDecay", (0, 8, 2, 0.5, 2), [0, 4, 8, 8, 4, 4, 2]),
        ("WarmupStableDecay", (0, 1, 4, 7, 2, 3), [0, 2, 4, 4, 4, 3, 2, 1, 1]),
    ],
)
def test_worked_values(name, arguments, values):
    got = at_each(getattr(nfopt, name)(*arguments), range(len(values)))
    assert_close(got, np.array(values), atol=1e-6)


@pytest.mark.parametrize("interval", [3, 7, 41, 47, 55, 61, 97, 1251, 100_003])
def test_decays_exactly_at_each_boundary_under_jit(interval):
    """XLA divides by multiplying with the reciprocal, and in float32 41 * (1 / 41) is below 1."""
    schedule = nfopt.WarmupExpDecay(0, 1, 5, decay_factor=0.5, decay_interval=interval)
    decays = np.arange(1, 60)
    boundaries = 5 + interval * decays
    assert_close(at_each(schedule, boundaries - 1), 0.5 ** (decays - 1), atol=0, rtol=1e-5)
    assert_close(at_each(schedule, boundaries), 0.5**decays, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "culprit"),
    [
        ("WarmupCosineDecay", (0, 0, 1, 10, 11), "warmup_steps"),
        ("WarmupStableDecay", (0, 0, 1, 10, 6, 5), "decay_steps"),
        ("WarmupExpDecay", (0, 1, 2, 1.5, 3), "decay_factor"),
        ("WarmupExpDecay", (0, 1, 2, -0.5, 3), "decay_factor"),
        ("WarmupExpDecay", (0, 1, 2, 0.5, 0), "decay_interval"),
        ("WarmupRsqrtDecay", (0, 1, 2, 0), "timescale must be above 0"),
        ("WarmupRsqrtDecay", (0, 1, 2, None), "timescale must be a number"),
        ("WarmupRsqrtDecay", (0, 1, 2, 3, None, 4), "cooldown_steps needs num_steps"),
        ("WarmupRsqrtDecay", (0, 1, 2, 3, 5, 4), "cooldown_steps=4 must be at most num_steps=5"),
        ("CosineDecay", (0, 1, None), "num_steps must be a number"),
        ("CosineDecay", (0, 1, -1), "num_steps"),
        ("CosineDecay", (0, float("nan"), 10), "max_val"),
    ],
)
def test_refuses_an_impossible_schedule(name, arguments, culprit):
    with pytest.raises(ValueError, match=culprit):
        getattr(nfopt, name)(*arguments)


def test_step_shows_a_schedule_itr_or_else_the_count():
    params, grads = {"w": np.float32([0])}, {"w": np.float32([-1])}
    opt = nfopt.SGD(params, lr=nfopt.WarmupStableDecay(10, 0, 110, 200, 100, 0))
    states, rates = opt.states(), []
    for itr in (None, None, 50, 0, None):
        moved, states = opt.step(params, grads, states, itr)
        rates.append(moved["w"].item())
    assert rates == pytest.approx([10, 11, 60, 10, 14])


STABLE = {"start_val": 0, "min_val": 1, "max_val": 5, "num_steps": 12, "warmup_steps": 2}
STABLE |= {"decay_steps": 8}
RSQRT = {"start_val": 0, "max_val": 1, "warmup_steps": 2, "timescale": 3}


def with_rate(name, arguments):
    """Through JSON, so that no text is the very object that a default is."""
    config = {"opt": "SGD", "lr": {"schedule": name, **arguments}}
    return nfopt.from_config(np.ones(2, np.float32), json.loads(json.dumps(config)))


@pytest.mark.parametrize(
    ("shape", "left"),
    [
        ("Linear", lambda x: 1 - x),
        ("COSINE", lambda x: np.cos(np.pi * x / 2) ** 2),
        ("sqrt", lambda x: 1 - x**0.5),
    ],
)
def test_the_shape_of_a_decay(shape, left):
    schedule = with_rate("warmupstabledecay", STABLE | {"Shape": shape}).lr
    want = np.array([0, 2.5, 5, 5, *(1 + 4 * left(np.arange(9) / 8)), 1])
    assert_close(at_each(schedule, range(14)), want, atol=1e-6)


def test_a_square_root_decay_has_a_finite_derivative_before_it_starts():
    def rate(length):
        return nfopt.WarmupStableDecay(0, 1, 5, 12, 2, length, shape="sqrt")(3)

    assert jax.jit(jax.grad(rate))(8.0) == 0


@pytest.mark.parametrize("shape", ["cosin", None, 2, ["sqrt"]])
def test_an_unknown_shape_is_refused(shape):
    with pytest.raises(nfopt.NfoptError, match=r"shape cannot be .*Known: linear, cosine, sqrt\.$"):
        with_rate("WarmupStableDecay", STABLE | {"shape": shape})


def test_a_record_from_before_shape_has_the_default_one_and_another_is_a_change():
    plain, linear, cosine = (
        with_rate("WarmupStableDecay", STABLE | more)
        for more in ({}, {"shape": "linear"}, {"shape": "cosine"})
    )
    assert all("shape='cosine'" in text for text in (cosine.describe(), repr(cosine.lr)))
    first = copy.deepcopy(record(plain._plan))
    group = first["groups"][0]
    del group["defaults"], group["samples"], group["settings"]["lr"]["shape"]  # as 0.1 wrote it
    first = upgraded({"format": 1, "optimizer": first})["optimizer"]
    assert differences(first, record(linear._plan)) == []
    assert differences(first, record(cosine._plan))
    assert differences(record(cosine._plan), record(plain._plan))


def test_a_subclass_keeps_its_own_field():
    cls = dataclasses.make_dataclass(
        "Own", [("power", float)], bases=(nfopt.WarmupStableDecay,), frozen=True
    )
    schedule = cls(*STABLE.values(), 3)
    assert (schedule.power, schedule(6)) == (3, 4)


@pytest.mark.parametrize(
    ("name", "arguments", "plotted"),
    [
        ("WarmupStableDecay", STABLE | {"shape": "sqrt"}, 12),
        ("WarmupRsqrtDecay", RSQRT | {"num_steps": "none"}, 32),
        ("WarmupRsqrtDecay", RSQRT | {"num_steps": 9, "cooldown_steps": 2}, 9),
    ],
)
def test_a_config_is_written_validated_read_back_and_plotted(name, arguments, plotted):
    opt = with_rate(name, arguments)
    config, validator = opt.to_config(), jsonschema.Draft7Validator(schema())
    assert with_rate(name, config["lr"]).lr == opt.lr
    assert validator.is_valid(config)
    for wrong in ({"shape": "round"}, {"warmup_steps": None}):
        assert not validator.is_valid(config | {"lr": config["lr"] | wrong})
    assert plot.curves(opt._plan, None)[0][-1] == plotted


def test_a_cooldown_is_refused_for_what_may_not_be_zero():
    opt = nfopt.SGD(np.ones(2, np.float32), 0.1)
    nfopt.ClipGlobalNorm(opt, nfopt.WarmupRsqrtDecay(1, 2, 3, 4))
    with pytest.raises(nfopt.NfoptError, match="last value of max_norm"):
        nfopt.ClipGlobalNorm(opt, nfopt.WarmupRsqrtDecay(1, 2, 3, 4, 9, 2))


class WithFields(nfopt.Schedule):
    Peak: float = nfopt.hyper(within="[0, 1]")
    shape: Literal["flat", "falling"] = "falling"

    def __call__(self, itr):
        return self.Peak / (1 + jnp.asarray(itr, float) * float(self.shape == "falling"))


class WithInit(nfopt.Schedule):
    def __init__(self, Peak, shape="falling"):
        self.Peak, self.slope = 2 * Peak, float(shape == "falling")

    def __call__(self, itr):
        return self.Peak / 2 / (1 + jnp.asarray(itr, float) * self.slope)


@pytest.mark.parametrize("cls", [WithFields, WithInit])
def test_a_registered_schedule_works_wherever_a_built_in_one_does(cls, own_registry, tmp_path):
    name, params = nfopt.register(cls).__name__, jnp.ones(2)
    path = tmp_path / "own.yaml"
    path.write_text(f"opt: SGD\nlr: {{schedule: {name.lower()}, Peak: '5e-1'}}\n")
    opt = nfopt.from_config(params, path)
    assert opt.step(params, params, opt.states(), 1)[0].tolist() == [0.75, 0.75]
    assert f"lr={name}(Peak=0.5" in opt.describe()
    assert f"{name}(Peak, shape='falling')" in listing()

    config = json.loads(json.dumps(nfopt.SGD(params, cls(0.5, "flat")).to_config()))
    assert config["lr"] == {"schedule": name, "Peak": 0.5, "shape": "flat"}
    jsonschema.validate(config, schema())
    assert nfopt.from_config(params, config).get_opt_params("", 9)["lr"] == 0.5
    for given, message in [({}, "needs a value for Peak"), ({"peek": 1}, "Did you mean 'Peak'")]:
        with pytest.raises(nfopt.NfoptError, match=message):
            nfopt.from_config(params, {"opt": "SGD", "lr": {"schedule": name, **given}})


def test_a_registered_schedule_may_have_a_list(own_registry):
    @nfopt.register
    class Drops(nfopt.Schedule):
        at: list[int]

        def __call__(self, itr):
            return 0.5 ** jnp.sum(itr >= jnp.array(self.at), dtype=float)

    config = nfopt.SGD(jnp.ones(2), Drops([2, 4])).to_config()
    assert nfopt.from_config(jnp.ones(2), config).get_opt_params("", 5)["lr"] == 0.25


def test_what_register_refuses_of_a_schedule(own_registry):
    nfopt.register(WithFields)
    with pytest.raises(nfopt.NfoptError, match=r"Peak must be a finite number in \[0, 1\]"):
        nfopt.from_config(jnp.ones(2), {"opt": "SGD", "lr": {"schedule": "WithFields", "Peak": 2}})
    for cls, message in [
        (type("withfields", (WithFields,), {}), "is taken"),
        (type("Blank", (nfopt.Schedule,), {}), "must define __call__"),
        (lambda itr: 1.0, "subclass of nfopt.Rule or nfopt.Schedule"),
    ]:
        with pytest.raises(nfopt.NfoptError, match=message):
            nfopt.register(cls)
