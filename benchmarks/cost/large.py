"""Compiles whole train steps of large transformers with FSDP for H100s, beside hand-written optax.

It is part of compiled.py, and needs no GPU.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import nfopt
from common.decoder import LAYOUTS, MODEL_1B, MODEL_7B, MODEL_70B, WIDE_MLP, Model, loss
from common.models import Params
from common.rows import ROWS
from cost import offline

MOST_OF_THE_ITERATION = 1.3 / 8  # of Muon's products, for each of 8 devices
ADAMW = ROWS["clip-skip"].config
MUON = {"groups": [{"match": "layers/*", "kind": "matrix", "opt": "Muon", "lr": 0.01}]}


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
