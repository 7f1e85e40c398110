"""A rule from outside the package, `support/lion.py`, gets every feature."""

import runpy
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nfopt
from nfopt.wrappers.base import WRAPPERS
from tests.support.cases import wrapper_settings
from tests.support.paths import SUPPORT

SOURCE = SUPPORT / "lion.py"
LION = {"opt": "lion", "lr": 0.02, "betas": [0.8, 0.95], "weight_decay": 0.1}
RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=(4, 40)).astype(np.float32) for name in ("body", "head")}
GRADS = [jax.tree.map(lambda p: RNG.normal(size=p.shape).astype("f"), PARAMS) for _ in range(6)]

pytestmark = pytest.mark.usefixtures("registered")


@pytest.fixture
def registered(own_registry):
    runpy.run_path(str(SOURCE))


def train(config, **keywords):
    opt = nfopt.from_config(PARAMS, config)
    params, states = PARAMS, opt.states()
    for grads in GRADS:
        params, states = opt.step(params, grads, states, **keywords)
    return params, opt.eval_params(params, states)


def test_it_takes_at_most_20_lines():
    assert len(SOURCE.read_text().splitlines()) <= 20


def test_from_a_file_and_in_a_hybrid_it_matches_optax(tmp_path):
    path = tmp_path / "hybrid.yaml"
    path.write_text(f"groups:\n- {LION | {'match': 'body'}}\n- {{opt: SGD, lr: 0.1}}\n")
    rules = {"body": optax.lion(0.02, 0.8, 0.95, weight_decay=0.1), "head": optax.sgd(0.1)}
    tx = optax.partition(rules, {name: name for name in rules})
    params, state = PARAMS, tx.init(PARAMS)
    for grads in GRADS:
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_close(train(path)[0], params, atol=1e-6)


@pytest.mark.parametrize("key", WRAPPERS)
def test_under_each_wrapper_it_matches_optax_under_that_wrapper(key):
    theirs = {"opt": "optax.lion", "lr": 0.02, "b1": 0.8, "b2": 0.95, "weight_decay": 0.1}
    keywords = {"grad_fn": lambda p: jax.tree.map(jnp.sin, p)} if key == "sam" else {}
    got, expected = (train(c | {key: wrapper_settings(key)}, **keywords) for c in (LION, theirs))
    chex.assert_trees_all_close(got, expected, atol=1e-6)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_with_int8_state_and_all_wrappers_it_trains_under_pmap_and_resumes(tmp_path):
    def loss(params, rng, batch):
        return sum(jnp.mean((p - batch.mean()) ** 2) for p in params.values())

    wrappers = dict.fromkeys(["sam", "skip_nonfinite", "lookahead"], True)
    config = LION | wrappers | {"accumulate": 2, "clip_norm": 1, "ema": 0.5}
    opt = nfopt.from_config(PARAMS, config | {"lr": 0.1, "state_dtype": "int8"})
    step, batch = nfopt.make_train_step(loss, opt, devices=4), np.ones(8, np.float32)

    def run(state, steps):
        for _ in range(steps):
            state, metrics = step(state, batch)
        return state, float(metrics["loss"])

    state, early = run(step.init(jax.random.key(0), PARAMS), 5)
    assert state.opt_states["body"]["m"].dtype == jnp.int8
    with nfopt.Checkpoints(tmp_path, opt) as checkpoints:
        checkpoints.save(state)
    restored = nfopt.Checkpoints(tmp_path, opt).restore(step.init(jax.random.key(1), PARAMS))
    (unbroken, late), (resumed, _) = run(state, 95), run(restored, 95)
    assert late < early / 10
    chex.assert_trees_all_equal(resumed[:3], unbroken[:3])


class Blank(nfopt.Rule):
    def update(self, param, grad, buffers, t):
        return param, buffers


def test_texts_and_choices_of_a_rule():
    class Texts(Blank):
        mode: "Literal['a', 'none'] | None" = None
        label: str = "x"

    opt = nfopt.from_config(PARAMS, {"opt": Texts, "mode": "NONE", "label": "off"})
    assert (opt.mode, opt.label) == ("none", "off")
    with pytest.raises(ValueError, match="mode cannot be 'b'"):
        nfopt.from_config(PARAMS, {"opt": Texts, "mode": "b"})


def test_names_that_nfopt_uses_are_refused_and_no_others():
    class Field(Blank):
        frozen: float = 0.5

    class Buffer(Blank):
        def init(self, param):
            return {"m": param, "m_scale": param}

    for rule, message in [(Field, "field 'frozen' is a config key"), (Buffer, "named 'm_scale'")]:
        with pytest.raises(ValueError, match=message):
            nfopt.from_config(PARAMS, {"opt": rule})
