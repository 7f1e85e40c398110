"""What every optimizer promises, checked for each rule and wrapper in the registry.

`CASES` is the one list of what is checked: any config, with the keywords that its `step` needs.
"""

import copy
import dataclasses
import functools
import itertools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from nfopt.engine.forms import as_stored
from nfopt.hypers import declared
from nfopt.rules.registry import RULES
from nfopt.wrappers.base import WRAPPERS
from tests.support.cases import (
    CASES,
    GRADIENTS,
    PARAMS,
    Case,
    assert_same,
    draw,
    numbers_on,
    sample,
    stack,
    wrapped,
    wrapper_settings,
)
from tests.support.reference import assert_close

pytestmark = pytest.mark.usefixtures("strict")


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def train(step, states, params=PARAMS, gradients=GRADIENTS):
    for grads in gradients:
        params, states = step(params, grads, states)
    return jax.device_get((params, states))


@functools.cache
def started(case):
    """Shared between tests, so that a case's eager step compiles once."""
    return case.start(PARAMS)


def eager_result(case):
    return train(*started(case))


def largest_difference(a, b):
    return max(jax.tree.leaves(jax.tree.map(lambda x, y: np.abs(x - y).max(), a, b)))


def types(tree):
    return jax.tree.map(lambda leaf: (jax.typeof(leaf), leaf.sharding), tree)


@each_case
def test_step_moves_the_params_and_leaves_its_inputs_alone(case):
    step, states = started(case)
    inputs = jax.device_put((PARAMS, GRADIENTS[0], states))
    before = copy.deepcopy(jax.device_get(inputs))
    first, second = step(*inputs), step(*inputs)
    chex.assert_trees_all_equal(jax.device_get(inputs), before)
    chex.assert_trees_all_equal(*jax.device_get((first, second)))
    assert largest_difference(eager_result(case)[0], PARAMS) > 1e-3


@each_case
def test_types_are_the_same_after_each_step(case):
    step, states = started(case)
    params = jax.device_put(PARAMS)
    before = types((params, states))
    for grads in GRADIENTS:
        params, states = step(params, grads, states)
        assert types((params, states)) == before


@each_case
@pytest.mark.sampled(4)
def test_jit_traces_once_takes_donations_and_equals_eager(case):
    params = jax.tree.map(jnp.array, PARAMS)
    step, states = case.start(params)
    traces = []

    @functools.partial(jax.jit, donate_argnums=(0, 2))
    def jitted(*arguments):
        traces.append(arguments)
        return step(*arguments)

    calls_per_update = case.config.get("accumulate", {"k": 1})["k"]
    for call, grads in enumerate(GRADIENTS):
        donated = jax.tree.leaves((params, as_stored(states)))  # jit drops what is never read
        params, states = jitted(params, grads, states, call // calls_per_update)
        assert all(leaf.is_deleted() for leaf in donated)
    assert len(traces) == 1
    assert_same((params, states), eager_result(case))


@each_case
@pytest.mark.sampled(4)
def test_pmap_equals_eager(case):
    step, states = started(case)
    devices = min(2, jax.local_device_count())
    states, params, gradients = stack([(states, PARAMS, GRADIENTS)] * devices)
    got = train(jax.pmap(step), states, params, gradients)
    assert_same(got, stack([eager_result(case)] * devices))


@each_case
@pytest.mark.sampled(4)
def test_scan_equals_eager(case):
    step, states = started(case)

    def body(carry, grads):
        params, states = carry
        return step(params, grads, states), None

    got, _ = jax.lax.scan(body, (PARAMS, states), stack(GRADIENTS))
    assert_same(got, eager_result(case))


@each_case
@pytest.mark.sampled(4)
def test_zero_scalar_empty_and_none_leaves(case):
    """Zeros stay zero, a scalar acts as a vector of one, and what can't be trained passes by."""

    def odd_tree(seed, ids):
        x = np.float32(np.random.default_rng(seed).normal())
        leaves = {
            "zero": np.zeros((3, 4), np.float32),
            "empty": np.zeros((0, 4), np.float32),
            "scalar": np.asarray(x),
            "vector": np.asarray([x]),
        }
        trained = {module: {"w": leaf, "b": leaf} for module, leaf in leaves.items()}
        return trained | {"other": {"none": None, "ids": ids}}

    params = odd_tree(0, ids=np.arange(3, dtype=np.int32))
    gradients = [odd_tree(seed, ids=None) for seed in range(1, 1 + len(GRADIENTS))]
    got, states = train(*case.start(params), params, gradients)

    chex.assert_trees_all_equal_shapes_and_dtypes(got, params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(states))
    assert not states.get("other")
    for module in ("zero", "other"):
        chex.assert_trees_all_equal(got[module], params[module])
    assert got["scalar"]["w"] != params["scalar"]["w"]
    if "state_dtype" in case.config:  # The two paths draw different bits, for 4-bit mantissas.
        assert_close(got["scalar"], jax.tree.map(np.squeeze, got["vector"]), atol=0.02)
    else:
        assert_same(got["scalar"], jax.tree.map(np.squeeze, got["vector"]))


@each_case
@pytest.mark.sampled(4)
def test_none_gradient_leaves_the_parameter_and_its_state_alone(case):
    step, _ = started(case)
    params, states = eager_result(case)
    module = "net/~/linear"
    gradients = [{module: grads[module] | {"w": None}} for grads in GRADIENTS]
    new_params, new_states = train(step, states, params, gradients)
    np.testing.assert_array_equal(new_params[module]["w"], params[module]["w"])
    chex.assert_trees_all_equal(new_states[module]["w"], states[module]["w"])


@pytest.mark.parametrize(  # Rules see either as float32, so each takes one of the two.
    ("case", "dtype"),
    [*zip(CASES, itertools.cycle([jnp.float16, jnp.bfloat16]))],
    ids=lambda x: getattr(x, "name", None),
)
@pytest.mark.sampled(4)
def test_half_precision_params_keep_float32_buffers(case, dtype):
    params, gradients = cast((PARAMS, GRADIENTS), dtype)
    got, states = train(*case.start(params), params, gradients)
    want, float32_states = eager_result(case)
    chex.assert_trees_all_equal_dtypes(got, params)
    for entry in states["net/~/linear"].values():
        assert entry.pop("compensation").dtype == jnp.bfloat16
    chex.assert_trees_all_equal_dtypes(states, float32_states)
    # Each step rounds the params once, by at most half a unit in the last place.
    rounding = len(GRADIENTS) * float(jnp.finfo(dtype).eps) / 2
    assert_close(got, want, atol=rounding, rtol=rounding)


@each_case
@pytest.mark.sampled(4)
def test_float64_params_get_float64_buffers(case):
    want = eager_result(case)
    params, gradients = cast((PARAMS, GRADIENTS), np.float64)
    with jax.enable_x64(True):
        got = train(*case.start(params), params, gradients)
    assert_same(got, want)
    chex.assert_trees_all_equal_dtypes(got[0], params)
    assert np.dtype("float32") not in {leaf.dtype for leaf in jax.tree.leaves(got[1])}


@each_case
@pytest.mark.sampled(4)
def test_enabling_float64_does_not_widen_float32(case):
    want = eager_result(case)
    with jax.enable_x64(True):
        step, states = case.start(PARAMS)
        got = jax.eval_shape(step, PARAMS, GRADIENTS[0], states, 0)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want)


@each_case
@pytest.mark.sampled(4)
def test_config_round_trip(case):
    saved = json.loads(json.dumps(nfopt.from_config(PARAMS, case.config).to_config()))
    assert nfopt.from_config(PARAMS, saved).to_config() == saved
    rebuilt = dataclasses.replace(case, config=saved)
    chex.assert_trees_all_equal(train(*rebuilt.start(PARAMS)), eager_result(case))


def other_value(hyper, value):
    """A value that a hyperparameter may take in place of this one."""
    choices = {"flag": [not value], "static": hyper.choices}
    candidates = choices.get(hyper.kind, [sample(hyper), sample(hyper, second=True)])
    return next(candidate for candidate in candidates if candidate != value)


@pytest.mark.parametrize("rule", RULES)
def test_every_hyperparameter_changes_some_result(rule):
    """Copies of one matrix get the same gradients, each in a group that changes one setting."""
    config, hypers = numbers_on(rule), dict(declared(RULES[rule]))
    hypers.pop(
        "stack_axes", None
    )  # needs more axes than a matrix has: see rules/test_matrix_rules.py
    others = {name: other_value(x, config.get(name, x.default)) for name, x in hypers.items()}
    # The samples are too small to matter here.
    others |= {name: 4 for name in ("min_dim_size_to_factor", "decay_offset") if name in others}
    config |= {"warmup_steps": 4} if "warmup_steps" in config else {}
    groups = [{"match": f"other_{name}", name: value} for name, value in others.items()]

    def copies(tree):
        return dict.fromkeys(
            ["unchanged", *(f"other_{x}" for x in hypers)], tree["net/~/linear"]["w"]
        )

    # Small params, so that the floors that `eps` puts under norms are reached.
    params = copies(draw(0, scale=0.125))
    step, states = Case(rule, config | {"groups": groups}).start(params)
    got, _ = train(step, states, params, [copies(grads) for grads in GRADIENTS])
    for name in hypers:
        assert largest_difference(got[f"other_{name}"], got["unchanged"]) > 1e-4, name


# Stats changes no step, and SkipSpikes none of so few: see their own tests.
@pytest.mark.parametrize(
    "key", [x for x in WRAPPERS if declared(WRAPPERS[x]) and x not in ("stats", "skip_spikes")]
)
def test_every_wrapper_hyperparameter_changes_some_result(key):
    settings = wrapper_settings(key)

    def result(**changes):
        # With weight decay: on fixed gradients alone, Lookahead's k = 1 and 2 end alike.
        case = wrapped(key, numbers_on("SGD") | {key: settings | changes}, [key])
        trained = train(*case.start(PARAMS))
        return nfopt.from_config(PARAMS, case.config).eval_params(*trained)

    unchanged = result()
    for name, hyper in declared(WRAPPERS[key]).items():
        if needed := WRAPPERS[key].needs.get(name):
            settings[needed] = True
            unchanged = result()
        changed = result(**{name: other_value(hyper, settings.get(name, hyper.default))})
        assert largest_difference(changed, unchanged) > 1e-4, f"{name} changes nothing"
