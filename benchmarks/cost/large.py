"""Compiles whole train steps of large transformers with FSDP for H100s, beside hand-written optax.

It is part of compiled.py, and needs no GPU.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import nfopt
from common import networks
from common.models import Params
from common.rows import ROWS
from cost import offline

HEAD_SIZE = 128
MOST_OF_THE_ITERATION = 1.3 / 8  # of Muon's products, for each of 8 devices
LAYOUTS = {"layers/*": "si*o"}
ADAMW = ROWS["clip-skip"].config
MUON = {"groups": [{"match": "layers/*", "kind": "matrix", "opt": "Muon", "lr": 0.01}]}


class Model(NamedTuple):
    """A decoder with the shapes of Llama 2: gated MLPs, RMS norms, and an untied output."""

    width: int = 4096
    layers: int = 32
    hidden: int = 11008
    key_width: int = 4096
    words: int = 32000
    length: int = 2048

    def shapes(self) -> Params:
        width, keys = self.width, self.key_width
        layer = {"query": (width, width), "key": (width, keys), "value": (width, keys)}
        layer |= {"out": (width, width), "gate": (width, self.hidden), "up": (width, self.hidden)}
        layer |= {"down": (self.hidden, width), "norm_1": (width,), "norm_2": (width,)}
        shapes = {"tokens": (self.words, width), "norm": (width,), "head": (width, self.words)}
        shapes |= {f"layers/{name}": (self.layers, *shape) for name, shape in layer.items()}
        return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


MODEL_7B, MODEL_70B = Model(), Model(8192, 80, 28672, 1024)
WIDE_MLP, MODEL_1B = Model(3584, 28, 18944, 512), Model(2048, 22, 5632, 256)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal, for a few queries at a time: like a fused kernel, it never holds all the scores."""

    @jax.checkpoint
    def of_block(start: jax.Array) -> jax.Array:
        mask = start + jnp.arange(size)[:, None] >= jnp.arange(length)
        queries = jax.lax.dynamic_slice_in_dim(q, start, size, axis=1)
        return jax.nn.dot_product_attention(queries, k, v, mask=mask[None, None])

    length, size = q.shape[1], min(q.shape[1], 256)
    return jnp.moveaxis(jax.lax.map(of_block, jnp.arange(0, length, size)), 0, 1).reshape(q.shape)


def loss(params: Params, key: Any, tokens: jax.Array) -> jax.Array:
    """In bfloat16, with remat. Activations are split by example, and the wide ones over `model`."""
    axes = jax.sharding.get_abstract_mesh().auto_axes  # Without FSDP, the loss sees one slice.
    wide = "model" if "model" in axes else None

    def placed(x: jax.Array, outputs: Any = None) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, jax.P("data", None, outputs)) if axes else x

    def times(x: jax.Array, w: jax.Array, outputs: Any = None) -> jax.Array:
        return placed(x @ w.astype(x.dtype), outputs)

    def normed(x: jax.Array, gain: jax.Array) -> jax.Array:
        mean = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
        return (x * jax.lax.rsqrt(mean + 1e-6) * gain).astype(x.dtype)

    def block(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
        h = normed(x, p["norm_1"])
        q, k, v = (
            times(h, p[name], wide).reshape(*x.shape[:2], -1, HEAD_SIZE)
            for name in ("query", "key", "value")
        )
        x += times(attention(q, k, v).reshape(x.shape), p["out"])
        h = normed(x, p["norm_2"])
        gated = jax.nn.silu(times(h, p["gate"], wide)) * times(h, p["up"], wide)
        return x + times(gated, p["down"]), None

    x = params["tokens"].astype(jnp.bfloat16)[tokens[:, :-1]]
    stacked = {path[7:]: x for path, x in params.items() if path.startswith("layers/")}
    x, _ = jax.lax.scan(jax.checkpoint(block), placed(x), stacked)
    return networks.cross_entropy(times(normed(x, params["norm"]), params["head"]), tokens[:, 1:])


@dataclass(frozen=True, eq=False)
class Case:
    """A row of the table.

    Attributes:
        most_peak, most_collectives: The targets, over those of optax's AdamW on the same mesh.
    """

    title: str
    config: dict[str, Any] = field(default_factory=lambda: ADAMW)
    mesh: tuple[int, ...] = (8,)
    model: Model = MODEL_7B
    options: dict[str, Any] = field(default_factory=lambda: {"fsdp": True})
    most_peak: float = 1.03
    most_collectives: float = np.inf


CASES = {
    "replicated": Case("6.7B on 8, params and state replicated", options={}, most_peak=np.inf),
    "zero": Case("with ZeRO-1", options={"shard_states": True}, most_peak=np.inf),
    "fsdp": Case("with FSDP", most_collectives=1.05),
    "int8": Case("FSDP with int8 state", ADAMW | {"state_dtype": "int8"}, most_peak=0.72),
    "offload": Case("FSDP with offload", options={"fsdp": True, "offload": True}, most_peak=0.85),
    "muon": Case("FSDP with Muon for the layers' matrices", ADAMW | MUON, most_peak=1),
    "64": Case("6.7B on 64, FSDP", mesh=(64,)),
    "8x8": Case("6.7B on 8 x 8, FSDP and tensor parallelism", mesh=(8, 8)),
    "8x8-muon": Case("the same with Muon", ADAMW | MUON, mesh=(8, 8), most_peak=np.inf),
    "70B": Case("69B on 256, FSDP", mesh=(256,), model=MODEL_70B),
    "wide": Case("6.8B with a wide MLP on 8, FSDP", model=WIDE_MLP),
    "wide-muon": Case("the same with Muon", ADAMW | MUON, model=WIDE_MLP),
    "1B": Case("1.1B on 8, FSDP", model=MODEL_1B),
    "1B-muon": Case("the same with Muon", ADAMW | MUON, model=MODEL_1B),
    "one": Case("1.1B on one device", mesh=(1,), model=MODEL_1B, options={}),
    "one-muon": Case("the same with Muon", ADAMW | MUON, mesh=(1,), model=MODEL_1B, options={}),
    "wide-one": Case("6.8B with a wide MLP on one device", mesh=(1,), model=WIDE_MLP, options={}),
    "wide-one-muon": Case("the same with Muon", ADAMW | MUON, (1,), WIDE_MLP, options={}),
}


def _placed(model: Model, shape: tuple[int, ...]) -> tuple[jax.sharding.Mesh, Params, Any]:
    """The mesh, the params and a batch. With a `model` axis, the layers' matrices are sharded."""
    devices = np.reshape(offline.h100s(int(np.prod(shape))), shape)
    mesh, params = jax.sharding.Mesh(devices, ("data", "model")[: len(shape)]), model.shapes()
    for path in (path for path, x in params.items() if x.ndim == 3 and len(shape) == 2):
        axes = ("model", "data") if path.endswith(("out", "down")) else ("data", "model")
        params[path] = offline.shapes_on(jax.NamedSharding(mesh, jax.P(None, *axes)), params[path])
    return mesh, params, jax.ShapeDtypeStruct((shape[0], model.length + 1), np.int32)


@functools.cache
def with_nfopt(case: Case) -> Any:
    mesh, params, tokens = _placed(case.model, case.mesh)
    opt = nfopt.from_config(params, case.config, layouts=LAYOUTS)
    if mesh.size == 1:  # In a plain jit.
        mesh, params = None, offline.shapes_on(offline.one_h100(), params)
    step = nfopt.make_train_step(loss, opt, mesh=mesh, **case.options)
    return step.lower(step.abstract(params), tokens).compile()


@functools.cache
def with_optax(model: Model, shape: tuple[int, ...]) -> Any:
    """Clipping, skipping and AdamW in a plain jit. Each matrix is split along its longest axis."""
    (mesh, params, tokens), row = _placed(model, shape), ROWS["clip-skip"]

    def split(path: Any, x: Any) -> Any:
        param = params.get(getattr(path[-1], "key", None))
        if param is not None and param.sharding is not None:
            return offline.shapes_on(param.sharding, x)
        is_large = x.ndim > 1 and "norm" not in jax.tree_util.keystr(path)
        spec = jax.P(*[None] * int(np.argmax(x.shape)), "data") if is_large else jax.P()
        return offline.shapes_on(jax.NamedSharding(mesh, spec), x)

    def step(params: Params, states: Any, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, None, tokens)
        return row.optax_step(params, grads, states), value

    state = jax.tree.map_with_path(split, (params, jax.eval_shape(row.equivalent.init, params)))
    places = jax.tree.map(lambda x: x.sharding, state), jax.NamedSharding(mesh, jax.P())
    tokens = offline.shapes_on(jax.NamedSharding(mesh, jax.P("data")), tokens)
    with jax.set_mesh(mesh):
        return (
            jax.jit(step, out_shardings=places, donate_argnums=(0, 1))
            .lower(*state, tokens)
            .compile()
        )


def costs(case: Case) -> tuple[offline.Cost, offline.Cost]:
    return offline.cost(with_nfopt(case)), offline.cost(with_optax(case.model, case.mesh))


def misses(case: Case, ours: offline.Cost, theirs: offline.Cost) -> set[str]:
    over = {
        "Peak": ours.peak > case.most_peak * theirs.peak,
        "Collectives": ours.collectives > case.most_collectives * theirs.collectives,
    }
    return {column for column in over if over[column]}


def muon_iteration(case: Case) -> tuple[float, int]:
    """One device's share of the Newton-Schulz products, and the collectives in their loops."""
    opt = nfopt.from_config(case.model.shapes(), case.config, layouts=LAYOUTS)
    steps, whole = opt.get_hyper("layers/out", "ns_steps"), 0
    for layers, *sides in (x.shape for x in case.model.shapes().values() if x.ndim == 3):
        whole += layers * steps * min(sides) ** 2 * (2 * max(sides) + min(sides))
    own, collectives = offline.products_in_loops(with_nfopt(case), steps)
    return own / whole, collectives
