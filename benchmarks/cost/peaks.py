"""The bytes that a whole train step holds for each parameter, with and without its gradient.

It is part of compiled.py, and needs no GPU.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import nfopt
from common import decoder
from common.decoder import LAYOUTS, MODEL_7B, MODEL_70B, WIDE_MLP, Model
from common.report import judged, print_cells, print_header
from cost import offline

TOKENS = 1024  # for each device and step
ROOM = 80e9  # bytes, of an H100's 85e9. The rest is for CUDA itself.
ADAMW = {"opt": "AdamW", "lr": 1e-3}
STOCHASTIC = {"rounding": "stochastic"}
INT8 = STOCHASTIC | {"state_dtype": "int8"}
ADAFACTOR = {"opt": "Adafactor", "lr": 1e-3} | STOCHASTIC
MUON = {"match": "layers*/*", "kind": "matrix", "opt": "Muon", "lr": 0.01} | INT8


class Row(NamedTuple):
    """`most` is the target with `update_in_backward`, or with micro-batches that without it."""

    title: str
    config: dict[str, Any]
    dtype: str = "bfloat16"
    most: float = np.inf
    micro_batches: int = 1


ROWS = {
    "float32": Row("float32, AdamW", ADAMW, "float32", 12.9),
    "micro": Row("the same with micro_batches=2", ADAMW, "float32", 16.7, micro_batches=2),
    "bfloat16": Row("bfloat16 with compensation, AdamW", ADAMW),
    "int8": Row("bfloat16, stochastic rounding, AdamW with int8 state", ADAMW | INT8, most=4.8),
    "clip": Row("the same with clipping", ADAMW | INT8 | {"clip_norm": 1.0}, most=4.8),
    "muon": Row("Muon with int8 state, and Adafactor", ADAFACTOR | {"groups": [MUON]}, most=4.0),
    "adafactor": Row("Adafactor", ADAFACTOR, most=2.6),
}
# By name: the model, its devices, and whether the targets are for it.
SETTINGS = {
    "7B": (MODEL_7B, 1, True),
    "wide": (WIDE_MLP, 1, True),
    "shallow": (MODEL_7B._replace(layers=12), 1, False),
    "unrolled": (MODEL_7B._replace(layers=8, is_stacked=False), 1, False),
    "long": (MODEL_7B._replace(length=16 * TOKENS), 1, False),
    "fsdp": (MODEL_7B, 8, False),
}


@functools.cache
def cost(name: str, model: Model, devices: int, in_backward: bool) -> offline.Cost:
    row, options = ROWS[name], {"update_in_backward": in_backward}
    params = {path: x.update(dtype=np.dtype(row.dtype)) for path, x in model.shapes().items()}
    opt = nfopt.from_config(params, row.config, layouts=LAYOUTS if model.is_stacked else None)
    if devices == 1:
        params = offline.shapes_on(offline.one_h100(), params)
    else:
        options |= {"mesh": offline.h100_mesh(devices), "fsdp": True}
    step = nfopt.make_train_step(decoder.loss, opt, micro_batches=row.micro_batches, **options)
    tokens = model.length if model.length > MODEL_7B.length else TOKENS
    shape = devices * row.micro_batches, tokens // row.micro_batches + 1
    batch = jax.ShapeDtypeStruct(shape, np.int32)
    return offline.cost(step.lower(step.abstract(params), batch).compile())


def print_peaks(settings: list[str], rows: list[str]) -> None:
    """Pairs are the usual step's figure, and that with `update_in_backward`."""
    print_header(["Model", "Step", "Peak, bytes each", "Bytes moved, each", "Collectives"])
    for setting in settings:
        model, devices, has_targets = SETTINGS[setting]
        for name, row in ((name, ROWS[name]) for name in rows):
            ways = (False, True) if row.micro_batches == 1 else (False,)
            found = [cost(name, model, devices, in_backward) for in_backward in ways]
            (usual, last), size = (found[0], found[-1]), model.size / devices
            is_one_pass = "clip_norm" not in row.config
            peaks = " / ".join(f"{x.peak / size:.2f}" for x in found)
            moved = " / ".join(f"{x.traffic / size:.0f}" for x in found)
            collectives = " / ".join(str(x.collectives) for x in found)
            print_cells(
                [
                    setting,
                    row.title,
                    judged(peaks, not has_targets or last.peak <= row.most * size),
                    judged(moved, not is_one_pass or last.traffic <= usual.traffic),
                    judged(collectives, not is_one_pass or last.collectives <= usual.collectives),
                ]
            )


def largest(name: str) -> tuple[Model, int]:
    """The deepest model of the 69B one's width that fits one H100, and its peak."""

    def peak(layers: int) -> int:
        return cost(name, MODEL_70B._replace(layers=layers), 1, True).peak

    layers = 2 + int((ROOM - peak(2)) / (peak(4) - peak(2)) * 2)
    while peak(layers) > ROOM:
        layers -= 1
    return MODEL_70B._replace(layers=layers), peak(layers)


def print_largest(rows: list[str]) -> None:
    print_header(["With update_in_backward", "Largest model for one H100", "Peak, GB"])
    for name in rows:
        model, peak = largest(name)
        print_cells([ROWS[name].title, f"{model.size / 1e9:.3g}B", f"{peak / 1e9:.3g}"])
