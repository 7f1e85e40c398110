"""A schedule or a transformation that a config cannot spell is compared by its values."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import nfopt
from nfopt import NfoptError
from nfopt.checkpoints.changes import differences
from nfopt.checkpoints.record import record
from tests.support.checkpoint_states import SHAPES, assert_identical, saved, state_at


def ready(transformation):
    return nfopt.from_config(SHAPES, {"opt": transformation})


def in_a_group(rho):
    inner = nfopt.SGD(SHAPES, lr=0.1, groups=[{"name": "near", "match": "*/w"}])
    return nfopt.SAM(inner, groups={"near": {"rho": lambda itr: rho}})


def drop_at(step):
    return optax.piecewise_constant_schedule(0.1, {step: 0.1})


def warmed_up(steps):
    return lambda itr: 1e-3 * jnp.minimum(1, itr / steps) * (1 - itr / 1e5) ** 2


def clipped(norm, inner):
    return optax.chain(optax.clip_by_global_norm(norm), inner)


CHANGES = {
    "function": (lambda x: nfopt.SGD(SHAPES, lr=lambda itr: x / jnp.sqrt(itr + 1)), 0.1, 0.11),
    "length": (lambda x: nfopt.SGD(SHAPES, lr=optax.cosine_decay_schedule(1, x)), 10**5, 110_000),
    "boundary": (lambda x: nfopt.SGD(SHAPES, lr=drop_at(x)), 30_000, 40_000),
    "near_boundary": (lambda x: nfopt.SGD(SHAPES, lr=drop_at(x)), 80_000, 81_000),
    "pole": (lambda x: nfopt.SGD(SHAPES, lr=lambda itr: x / jnp.sqrt(itr)), 1e-3, 1e-1),
    "past_the_end": (lambda x: nfopt.SGD(SHAPES, lr=warmed_up(x)), 100, 2000),
    "clipped_adam": (lambda x: ready(clipped(x, optax.adamw(1e-3))), 1, 0.5),
    "lion": (lambda x: ready(optax.lion(1e-3, b1=x)), 0.9, 0.95),
    "lamb": (lambda x: ready(optax.lamb(1e-3, b1=x)), 0.9, 0.5),
    "wrapper": (lambda x: nfopt.EMA(nfopt.SGD(SHAPES, lr=1), decay=lambda itr: x), 0.999, 0.9999),
    "wrappers_group": (in_a_group, 0.1, 0.2),
    "rate": (lambda x: ready(optax.adam(x)), 1e-3, 2e-3),
    "schedule": (lambda x: ready(optax.adam(drop_at(x))), 30_000, 40_000),
    "beta": (lambda x: ready(optax.adam(1e-3, b2=x)), 0.999, 0.99),
    "eps": (lambda x: ready(optax.adam(1e-3, eps=x)), 1e-8, 1e-6),
    "decay": (lambda x: ready(optax.adamw(1e-3, weight_decay=x)), 1e-4, 2e-4),
    "momentum": (lambda x: ready(optax.sgd(0.1, x)), 0.9, 0.95),
    "clipping": (lambda x: ready(clipped(x, optax.sgd(1))), 1, 2),
    "mask": (
        lambda x: nfopt.from_config(
            SHAPES, {"opt": "optax.adamw", "lr": 1, "mask": lambda p: {"net": {"w": True, "b": x}}}
        ),
        False,
        True,
    ),
}


@pytest.mark.parametrize(("build", "old", "new"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_found_and_the_same_function_made_again_is_none(build, old, new):
    before, again, after = (record(build(x)._plan) for x in (old, old, new))
    assert differences(before, again) == []
    assert re.search(" (at|after) step ", differences(before, after)[0])


def test_restore_names_the_step_and_both_values(tmp_path):
    old, new = (nfopt.Adam(SHAPES, lr=optax.linear_schedule(0, 1, n)) for n in (10, 20))
    saved(tmp_path, state_at(1), opt=old)
    with pytest.raises(NfoptError, match=r"lr at step 1 was 0\.1 and is now 0\.05 .*adopt=True"):
        nfopt.Checkpoints(tmp_path, new).restore(state_at(0))
    got = nfopt.Checkpoints(tmp_path, new).restore(state_at(0), adopt=True)
    assert_identical(got, state_at(1))


def test_a_schedule_that_is_nan_past_its_end_is_saved_under_debug_nans(tmp_path):
    opt = nfopt.Adam(SHAPES, lr=lambda itr: 0.1 * (1 - itr / 1000) ** 0.9)
    with jax.debug_nans(True):
        assert saved(tmp_path, state_at(1), opt=opt).steps() == [1]


def test_rounding_in_another_precision_is_no_change(x64):
    def build():
        return nfopt.SGD(SHAPES, lr=optax.cosine_decay_schedule(1, 1000))

    wide = record(build()._plan)
    with jax.enable_x64(False):
        assert differences(wide, record(build()._plan)) == []
