"""The walker follows values through every kind of call. Autodiff is the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nfopt.jaxprs.mixing import Mixing, mixing
from nfopt.jaxprs.trace import Trace


@jax.custom_jvp
def forward(a, b):
    return b, 2 * a


forward.defjvp(lambda x, t: (forward(*x), (t[1], 2 * t[0])))


@jax.custom_vjp
def backward(a, b):
    return b, 3 * a


backward.defvjp(lambda a, b: (backward(a, b), None), lambda _, t: (3 * t[1], t[0]))


def scanned(a, b):
    """`b` reaches the first result only in the loop's third trip."""

    def body(carry, x):
        return (carry[1], carry[2], b + x), None

    return jax.lax.scan(body, (a, a, a), jnp.ones(3))[0][0], a


CALLS = [
    jax.jit(lambda a, b: (a * b, b)),
    jax.checkpoint(lambda a, b: (b, a + 1)),
    lambda a, b: jax.lax.cond(True, lambda: (b, b * b), lambda: (b + 1, b)),
    lambda a, b: (jax.lax.scan(lambda c, x: (c + x, b), a, jnp.ones(2))[0], b),
    forward,
    backward,
]


@pytest.mark.parametrize("seed", range(8))
def test_a_result_depends_on_the_arguments_that_its_derivative_does(seed):
    rng = np.random.default_rng(seed)
    program = [(CALLS[rng.integers(len(CALLS))], *rng.permutation(4)[:2]) for _ in range(4)]

    def function(*values):
        values = list(values)
        for call, i, j in program:
            values[i], values[j] = call(values[i], values[j])
        return values[:2]

    args = [jnp.float32(x) for x in (1.5, 2, 3, 5)]
    moves = np.array(jax.jacrev(function, range(4))(*args)) != 0
    trace = Trace(function, *args)
    assert list(trace.used_arguments()) == moves.any(0).tolist()
    assert [trace.dependent_results(i) for i in range(4)] == moves.T.tolist()


def test_a_loop_is_followed_until_nothing_changes_and_a_condition_counts():
    assert Trace(scanned, 1.0, 1.0).dependent_results(1) == (True, False)
    choose = Trace(lambda a, b: jax.lax.cond(a > 0, lambda: 1.0, lambda: 2.0), 1.0, 1.0)
    assert choose.used_arguments() == (True, False)


def test_a_fill_is_known_only_where_every_element_is_that_number():
    def make(x):
        filled = jax.jit(lambda: jnp.full((2, 3), 0.1).T.astype(jnp.bfloat16))()
        return filled, jnp.zeros_like(x), jnp.eye(2), x, jnp.ones(2).at[0].set(3)

    fills = Trace(make, jnp.ones(2)).fills()
    assert fills == [jnp.bfloat16(0.1), 0, None, None, None]


@pytest.mark.parametrize(
    ("function", "level"),
    [
        (lambda a, b: (jax.nn.relu(a) * b, b), Mixing.NONE),
        (lambda a, b: a / jnp.sqrt(sum(jnp.sum(x * x) for x in (a, b))), Mixing.NONE),
        (lambda a, b: a / jnp.linalg.norm(a), Mixing.WHOLE_ARRAYS),
        (lambda a, b: a / (jnp.sum(a * a) + 1e-6), Mixing.WHOLE_ARRAYS),
        (lambda a, b: (a, jnp.max(b)), Mixing.WHOLE_ARRAYS),
        (lambda a, b: jax.checkpoint(lambda x: x - x.mean(0))(a), Mixing.ALONG_AXES),
        (lambda a, b: jax.lax.map(jnp.sin, a), Mixing.ALONG_AXES),
    ],
)
def test_mixing(function, level):
    assert mixing(Trace(function, jnp.ones((2, 3)), jnp.ones((2, 3))), [(2, 3)]) == level
