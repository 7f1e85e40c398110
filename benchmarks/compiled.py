"""Compiles every update for an H100, beside optax's, and prints what each would cost. Needs no GPU.

uv run --isolated --group gpu-compiler benchmarks/compiled.py
uv run --isolated --group gpu-compiler benchmarks/compiled.py --rows sgd --steps --large --peaks
uv run --isolated --group gpu-compiler benchmarks/compiled.py --rows --steps --large --peaks 7B
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import nfopt
from common import networks
from common.models import MODELS, Params, abstract
from common.peers import optax
from common.report import MODELS_WITH_TARGETS, judged, print_cells, print_header, versions
from common.rows import ROWS, Row, by_path
from common.timing import lower
from cost import large, offline, peaks
from cost.offline import Cost

ROOT = Path(__file__).parent.parent
MOST_PEAK = 1.03  # of optax's, in a whole step
PEAKS, LARGEST = [*peaks.SETTINGS, "largest"], ("float32", "int8", "adafactor")
LEGEND = """\
These are the compiler's figures for an NVIDIA H100, with params and states donated. None is a time.
Pairs are nfopt / optax. Passes are the bytes that kernels read and write, and the peak is the bytes
held on one device, both over the params' bytes. Where a step branches, the passes in brackets are
those of a call that skips the branch. Bold figures miss their targets."""


class Figures(NamedTuple):
    """A `Cost`, with its bytes in units of the params'."""

    passes: float
    idle_passes: float
    peak: float
    cost: Cost

    @classmethod
    def of(cls, lowered: jax.stages.Lowered, params: Params) -> "Figures":
        compiled = lowered.compile()
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
        busy, idle = offline.cost(compiled), offline.cost(compiled, busy=False)
        return cls(busy.traffic / size, idle.traffic / size, busy.peak / size, busy)


def update_figures(init: Any, update: Any, params: Params) -> Figures:
    args = offline.shapes_on(offline.one_h100(), (params, params, jax.eval_shape(init, params)))
    return Figures.of(lower(update, *args), params)


def row_figures(row: Row, params: Params, packed: bool = False) -> dict[str, Figures]:
    updates = row.updates(params, packed)
    return {name: update_figures(*update, params) for name, update in updates.items()}


def has_too_many_kernels(ours: Figures, theirs: Figures) -> bool:
    return ours.cost.kernels > 1.25 * theirs.cost.kernels + 4


def step_misses(ours: Figures, theirs: Figures) -> set[str]:
    over = {
        "Peak": ours.peak > MOST_PEAK * theirs.peak,
        "Kernels": has_too_many_kernels(ours, theirs),
        "Branches": ours.cost.branches,
    }
    return {column for column in over if over[column]}


def misses(row: Row, ours: Figures, theirs: Figures | None) -> set[str]:
    """The columns in which nfopt is over its target."""
    passes, peak = row.floor or (math.inf, math.inf)
    is_float32 = "state_dtype" not in row.config
    over = {
        "Passes": ours.passes > passes or ours.idle_passes > (row.idle_passes or passes),
        "Peak": ours.peak > peak,
        "Kernels": is_float32 and theirs and has_too_many_kernels(ours, theirs),
        "Branches": ours.cost.branches and not row.may_branch,
    }
    return {column for column in over if over[column]}


COLUMNS: dict[str, Callable[[Figures], str]] = {
    "Passes": lambda x: f"{x.passes:.2f}" + (f" ({x.idle_passes:.2f})" if x.cost.branches else ""),
    "Peak": lambda x: f"{x.peak:.2f}",
    "Kernels": lambda x: str(x.cost.kernels),
    "Collectives": lambda x: str(x.cost.collectives),
    "Branches": lambda x: str(x.cost.branches),
}


def cells(columns: dict[str, Any], missed: set[str], *peers: Figures | None) -> Iterator[str]:
    for title, show in columns.items():
        yield judged(" / ".join(show(x) for x in peers if x), title not in missed)


def print_updates(models: list[str], rows: list[str], packed: bool) -> None:
    print_header(["Model", "Update", *COLUMNS])
    for model in models:
        params = abstract(MODELS[model]())
        for row in (ROWS[name] for name in rows if ROWS[name].only_on in (None, model)):
            found = row_figures(row, params, packed)
            theirs = found.pop("optax", None)
            for name, ours in found.items():
                missed = misses(row, ours, theirs) if model in MODELS_WITH_TARGETS else set()
                label = f"{model}, packed" if name == "packed" else model
                print_cells([label, row.title, *cells(COLUMNS, missed, ours, theirs)])


def step_figures(step: nfopt.TrainStep, params: Params, batch: Any) -> Figures:
    return Figures.of(step.lower(step.abstract(params), batch), params)


def nfnet_step(widen: int = 12) -> tuple[Figures, Figures]:
    """configs/nfnet.yaml on the example's conv net, through `make_train_step` and by hand."""
    sys.path.append(str(ROOT / "examples"))
    import convnet

    net, mesh = convnet.convnet(10, widen), offline.h100_mesh(8)
    batch = jax.ShapeDtypeStruct((64, 8, 8, 1), np.float32), jax.ShapeDtypeStruct((64,), np.int32)

    def loss(params: Params, key: Any, batch: Any) -> jax.Array:
        return networks.cross_entropy(net.apply(params, batch[0]), batch[1])

    params = jax.eval_shape(net.init, jax.random.key(0), batch[0])
    opt = nfopt.from_config(params, ROOT / "configs" / "nfnet.yaml")
    ours = step_figures(nfopt.make_train_step(loss, opt, mesh=mesh), params, batch)

    def has(name: str) -> Any:
        return by_path(lambda path, _: opt.get_hyper(path, name) is not None)

    chain = optax.chain(
        optax.masked(optax.adaptive_grad_clip(opt.clipping, opt.eps), has("clipping")),
        optax.add_decayed_weights(opt.weight_decay, has("weight_decay")),
        optax.sgd(opt.lr, opt.momentum, nesterov=True),
    )

    def step(params: Params, states: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, None, batch)
        updates, states = chain.update(grads, states, params)
        return optax.apply_updates(params, updates), states, value

    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    jitted = jax.jit(step, in_shardings=(whole, whole, split), donate_argnums=(0, 1))
    return ours, Figures.of(jitted.lower(params, jax.eval_shape(chain.init, params), batch), params)


STEPS = {"nfnet": ("configs/nfnet.yaml, 11M conv net", nfnet_step)}


def print_large(names: list[str]) -> None:
    print_header(["Whole step of a transformer", "Peak, GB", "Of optax's", "Collectives"])
    for case in (large.CASES[name] for name in names):
        ours, theirs = large.costs(case)
        missed = large.misses(case, ours, theirs)
        peaks = f"{ours.peak / 1e9:.3g} / {theirs.peak / 1e9:.3g}"
        ratio = judged(f"{ours.peak / theirs.peak:.2f}", "Peak" not in missed)
        collectives = f"{ours.collectives} / {theirs.collectives}"
        print_cells([case.title, peaks, ratio, judged(collectives, "Collectives" not in missed)])
    if "muon" in names:
        share, inside = large.muon_iteration(large.CASES["muon"])
        share_text = judged(f"{share:.3f}", share <= large.MOST_OF_THE_ITERATION)
        print(
            f"\nMuon: a device does {share_text} of the iteration, with {inside} collectives in it."
        )


def print_steps(names: list[str]) -> None:
    # No passes: they would be mostly the model's.
    columns = {"Peak, GB": lambda x: f"{x.cost.peak / 1e9:.3g}"} | COLUMNS
    del columns["Passes"]
    print_header(["Whole step on 8 devices", *columns])
    for title, compile_step in map(STEPS.get, names):
        ours, theirs = compile_step()
        print_cells([title, *cells(columns, step_misses(ours, theirs), ours, theirs)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--packed", action="store_true", help="add a line for packed states")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--large", nargs="*", choices=large.CASES, default=list(large.CASES))
    parser.add_argument("--peaks", nargs="*", choices=PEAKS, default=PEAKS)
    parser.add_argument("--peak-rows", nargs="+", choices=peaks.ROWS, default=list(peaks.ROWS))
    args = parser.parse_args()
    if not offline.is_installed():
        sys.exit(f"This {offline.MISSING}.")
    jax.config.update("jax_platforms", "cpu")
    if args.rows:
        print_updates(args.models, args.rows, args.packed)
        print()
    if args.steps:
        print_steps(args.steps)
        print()
    if args.large:
        print_large(args.large)
        print()
    if settings := [name for name in args.peaks if name in peaks.SETTINGS]:
        peaks.print_peaks(settings, args.peak_rows)
        print("\nIn this table, pairs are without / with update_in_backward.\n")
    if "largest" in args.peaks:
        peaks.print_largest([name for name in args.peak_rows if name in LARGEST])
        print()
    print(f"{LEGEND}\n\n{versions()}.")


if __name__ == "__main__":
    main()
