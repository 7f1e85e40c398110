"""A hand-written pmap loop around `opt.step`, for when `nfopt.make_train_step` does not fit.

It fits a small network to a sine wave, on the machine's accelerators or 4 simulated CPU devices.

    uv run examples/pmap_loop.py
"""

from functools import partial
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import nfopt

STEPS = 500
BATCH_PER_DEVICE = 32

net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([32, 1], activation=jnp.tanh)(x)))


def loss_fn(params: hk.Params, x: jax.Array) -> jax.Array:
    return jnp.mean((net.apply(params, x) - jnp.sin(x)) ** 2)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    grid = np.linspace(-3, 3, 100, dtype=np.float32)[:, None]
    params = jax.jit(net.init)(jax.random.key(0), grid)
    opt = nfopt.Adam(params, lr=nfopt.CosineDecay(min_val=0, max_val=0.03, num_steps=STEPS))

    @partial(jax.pmap, axis_name="devices", donate_argnums=(0, 1))
    def train_step(params: hk.Params, states: Any, x: jax.Array) -> tuple[hk.Params, Any]:
        grads = jax.lax.pmean(jax.grad(loss_fn)(params, x), "devices")  # step does no collectives
        return opt.step(params, grads, states)

    params, states = nfopt.broadcast(params), opt.broadcast()  # each gains a device axis
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        x = rng.uniform(-3, 3, (jax.local_device_count(), BATCH_PER_DEVICE, 1))
        params, states = train_step(params, states, x.astype(np.float32))
        if step % 10 == 0:  # simulated CPU devices deadlock if many collectives are queued
            jax.block_until_ready(params)

    print(f"mean squared error: {jax.jit(loss_fn)(nfopt.gather(params), grid):.5f}")


if __name__ == "__main__":
    main()
