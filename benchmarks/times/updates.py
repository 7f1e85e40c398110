"""Times the jitted, donated update beside optax, PyTorch and the memory limit, as one table.

uv run --with torch benchmarks/timed.py updates --plot step.png
uv run benchmarks/timed.py updates --rows sgd agc --models resnet50 --rounds 30
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from common.models import MODELS, Params, params_and_grads
from common.report import (
    MODELS_WITH_TARGETS,
    describe_machine,
    judged,
    print_cells,
    print_header,
    timing_parser,
)
from common.rows import ROWS, Row
from common.timing import Peer, Spread, take_turns
from common.torch_peer import TorchPeer, torch_device

MIN_MEAN_SPEEDUP = 2
STREAM_BYTES = 2**28  # of each of two operands: far more than any cache
PACKED = "tiny, packed"

LEGEND = """\
Times are in ms. A speed-up is the peer's time over nfopt's: the median over at most {rounds}
rounds, with its quartiles. The limit is the bytes that the update must read and write, over the
bandwidth of p -= g in the same rounds ({bandwidth:.0f} GB/s on average). Pairs are nfopt / optax.
Temporary memory is XLA's, as a share of the params. Compile time includes tracing. Bold figures
miss their targets."""


@dataclass(frozen=True)
class Result:
    """One line of the table. Times are by peer and round."""

    row: Row
    model: str
    seconds: dict[str, np.ndarray]  # "nfopt", "limit", and where they ran "optax" and "PyTorch"
    compile_seconds: dict[str, float]
    temp_share: dict[str, float]
    bandwidth: float

    @property
    def is_real(self) -> bool:
        return self.model in MODELS_WITH_TARGETS

    def ratio(self, above: str, below: str) -> Spread:
        return Spread.of(self.seconds[above] / self.seconds[below])

    def ms(self, peer: str) -> str:
        if peer not in self.seconds:
            return ""
        ms = 1000 * np.median(self.seconds[peer])
        return f"{ms:.0f}" if ms >= 10 else f"{ms:.2g}"


def over_optax(r: Result) -> str:
    if "optax" not in r.seconds:
        return ""
    speedup = r.ratio("optax", "nfopt")
    return judged(str(speedup), speedup.median >= (r.row.min_speedup if r.is_real else 0.95))


def over_limit(r: Result) -> str:
    ratio, most = r.ratio("nfopt", "limit").median, r.row.max_over_limit
    return judged(f"{ratio:.2f}", not most or ratio <= most) if r.is_real else ""


def temporaries(r: Result) -> str:
    most = r.row.max_temp_share
    met = not (r.is_real and most) or r.temp_share["nfopt"] <= most
    return judged(" / ".join(f"{share:.1%}" for share in r.temp_share.values()), met)


def compiling(r: Result) -> str:
    most = r.compile_seconds.get("optax", np.inf) * (r.row.max_compile_share if r.is_real else 1)
    text = " / ".join(f"{seconds:.1f}" for seconds in r.compile_seconds.values())
    return judged(text, r.compile_seconds["nfopt"] <= most)


COLUMNS: dict[str, Callable[[Result], str]] = {
    "Model": lambda r: r.model,
    "Update": lambda r: r.row.title,
    "nfopt": lambda r: r.ms("nfopt"),
    "optax": lambda r: r.ms("optax"),
    "PyTorch": lambda r: r.ms("PyTorch"),
    "Limit": lambda r: r.ms("limit") if r.is_real else "",
    "Speed-up over optax": over_optax,
    "Over PyTorch": lambda r: str(r.ratio("PyTorch", "nfopt")) if "PyTorch" in r.seconds else "",
    "Time over limit": over_limit,
    "Temporary memory": temporaries,
    "Compile, s": compiling,
}


@functools.cache
def stream() -> Peer:
    """p -= g, which moves three times `STREAM_BYTES`."""
    params, grads = ([jnp.ones(STREAM_BYTES // 32) for _ in range(8)] for _ in range(2))
    return Peer(lambda p: (), lambda p, g, s: (jax.tree.map(jnp.subtract, p, g), s), params, grads)


def size_of(tree: object) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(tree))


def least_bytes(row: Row, params: Params, states: object) -> float:
    """The params and states read and written, and the gradients read: twice, to clip or check."""
    size = size_of(params)
    idle = size * (1 - 1 / row.period) if "lookahead" in row.config else 0  # the slow weights
    if "accumulate" in row.config:  # Between updates, only the mean changes.
        idle = size_of(states) * (1 - 1 / row.period)
    reads = 2 if row.config.keys() & {"clip_norm", "skip_nonfinite"} else 1
    return 2 * (size + size_of(states) - idle) + size * reads


def measure(row: Row, model: str, params: Params, grads: Params, rounds: int) -> list[Result]:
    """The row's result; on tiny arrays, a second for packed states."""
    peers: dict[str, Peer | TorchPeer] = {"nfopt": row.ours(params, grads)}
    if model == "tiny":
        peers[PACKED] = row.ours(params, grads, packed=True)
    if row.equivalent:
        peers["optax"] = row.theirs(params, grads)
    if row.torch and torch_device():
        peers["PyTorch"] = TorchPeer(row.torch, params, grads)
    row.check(params, peers)

    *times, streaming = take_turns([*peers.values(), stream()], rounds, True, row.period)
    seconds, bandwidth = dict(zip(peers, times, strict=True)), 3 * STREAM_BYTES / streaming
    seconds["limit"] = least_bytes(row, params, peers["nfopt"].states) / bandwidth

    def result(name: str, own: str) -> Result:
        pair = {"nfopt": peers[own]} | ({"optax": peers["optax"]} if row.equivalent else {})
        return Result(
            row,
            name,
            seconds | {"nfopt": seconds[own]},
            {key: peer.compile_seconds for key, peer in pair.items()},
            {key: peer.temp_bytes / size_of(params) for key, peer in pair.items()},
            float(np.median(bandwidth)),
        )

    return [result(model, "nfopt"), *([result(PACKED, PACKED)] if PACKED in peers else [])]


def against_optax(results: list[Result], model: str) -> list[Result]:
    return [r for r in results if r.model == model and "optax" in r.seconds and not r.row.only_on]


def mean_speedups(results: list[Result]) -> str:
    means = []
    for model in dict.fromkeys(r.model for r in results):
        own = against_optax(results, model)
        if own:
            mean = np.exp(np.mean([np.log(r.ratio("optax", "nfopt").median) for r in own]))
            met = mean >= (MIN_MEAN_SPEEDUP if own[0].is_real else 0.95)
            means.append(f"{model} {judged(f'{mean:.2f}', met)}")
    return f"Geometric mean of the speed-up over optax: {'; '.join(means)}."


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(r.model for r in results))
    figure = Figure(figsize=(3 + 2.4 * len(models), 5), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for model, axes in zip(models, panels, strict=True):
        own = against_optax(results, model)
        low, median, high = np.array([r.ratio("optax", "nfopt") for r in own]).reshape(-1, 3).T
        errors = [list(median - low), list(high - median)]
        axes.barh([r.row.title for r in own], median, xerr=errors)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=model, xlabel="speed-up over optax")
    panels[0].invert_yaxis()
    figure.suptitle(describe_machine(), fontsize="small")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = timing_parser(__doc__, ROWS)
    parser.add_argument("--plot", type=Path, help="save a chart of the speed-ups here")
    args = parser.parse_args()
    print_header(COLUMNS)
    results: list[Result] = []
    for model in args.models:
        params, grads = params_and_grads(MODELS[model]())
        for row in (ROWS[name] for name in args.rows if ROWS[name].only_on in (None, model)):
            for result in measure(row, model, params, grads, args.rounds):
                print_cells(show(result) for show in COLUMNS.values())
                results.append(result)
    bandwidth = np.mean([r.bandwidth for r in results]) / 1e9
    legend = LEGEND.format(rounds=args.rounds, bandwidth=bandwidth)
    print(f"\n{mean_speedups(results)}\n\n{legend}\n\n{describe_machine()}")
    if args.plot:
        plot(results, args.plot)
