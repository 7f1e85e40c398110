"""A whole train step from `make_train_step`, and the same one written by hand with optax."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import nfopt
from common.models import Params
from common.rows import Row
from common.timing import Runner


class Task(NamedTuple):
    loss: Callable[[Params, Any, Any], jax.Array]
    params: Params
    batch: Any
    row: Row


class Loop(Runner):
    """Steps on one batch. `step(state, batch)` returns the state and the metrics."""

    def __init__(self, step: Any, state: Any, batch: Any, gather: Callable[[Any], Any]) -> None:
        self.step, self.state, self.batch, self.gather = step, state, batch, gather
        # Simulated devices deadlock on a long queue. nfopt's step waits for them by itself.
        is_simulated = jax.default_backend() == "cpu" and gather is nfopt.gather
        self.waits = itertools.cycle([False] * 7 + [is_simulated])

    @property
    def params(self) -> Params:
        return self.gather(self.state)[0]

    def launch(self, steps: int) -> None:
        for _ in range(steps):
            self.state, self.metrics = self.step(self.state, self.batch)
            if next(self.waits):
                self.wait()

    def wait(self) -> None:
        jax.block_until_ready(self.metrics)


def with_nfopt(task: Task, devices: int | None) -> Loop:
    opt = nfopt.from_config(task.params, task.row.config)
    step = nfopt.make_train_step(task.loss, opt, devices=devices)
    return Loop(step, step.init(jax.random.key(0), task.params), task.batch, step.gather)


def with_optax(task: Task, devices: int | None) -> Loop:
    def step(state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(task.loss)(state[0], None, batch)
        if devices:
            loss, grads = jax.lax.pmean((loss, grads), "devices")
        return task.row.optax_step(state[0], grads, state[1]), {"loss": loss}

    state = (task.params, task.row.equivalent.init(task.params))
    if not devices:
        state = jax.tree.map(lambda x: x.copy(), state)
        return Loop(jax.jit(step, donate_argnums=0), state, task.batch, lambda state: state)
    batch = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), task.batch)
    state = nfopt.broadcast(state, jax.local_devices()[:devices])
    return Loop(jax.pmap(step, "devices", donate_argnums=0), state, batch, nfopt.gather)
