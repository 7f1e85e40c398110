"""Times nfopt's jitted, donated update beside optax's equivalent, and prints a Markdown table.

    uv run benchmarks/step.py
    uv run benchmarks/step.py --rows sgd agc --models resnet50 --rounds 30

To add a row, add to ROWS; to add a column, add to COLUMNS.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import optax
from models import MODELS, Params, params_and_grads
from peers import ADAMW, Pair
from report import describe_machine, parse_timing_args, print_cells, print_header, verdict
from timing import Spread, take_turns


@dataclass(frozen=True)
class Row(Pair):
    """An update, and nfopt's targets for it."""

    min_speedup: float
    max_temp_share: float | None = 0.02  # of the params' size


# Weight decay is large, so that the check would notice a peer that left it out.
NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
OPTAX_NESTEROV = (optax.add_decayed_weights(0.01), optax.sgd(0.1, momentum=0.9, nesterov=True))


def as_matrix(param: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
    """By default, optax gives conv kernels to Adam."""
    inputs = tuple(range(param.ndim - 1))
    return optax.contrib.MuonDimensionNumbers(inputs, param.ndim - 1) if inputs else None


ROWS = {
    "sgd": Row(
        "Nesterov SGD with weight decay",
        {"opt": "SGD", **NESTEROV},
        optax.chain(*OPTAX_NESTEROV),
        min_speedup=2,
    ),
    "agc": Row(
        "The same with AGC",
        {"opt": "SGD_AGC", **NESTEROV, "clipping": 0.01, "eps": 1e-3},
        optax.chain(optax.adaptive_grad_clip(0.01, eps=1e-3), *OPTAX_NESTEROV),
        min_speedup=2,
    ),
    "adamw": Row(ADAMW.title, ADAMW.config, ADAMW.equivalent, min_speedup=0.95),
    # With a tiny eps, Adam ignores the gradient's scale, and the check would not see the clipping.
    "clip": Row(
        "Global clipping and AdamW",
        ADAMW.config | {"eps": 1e-3, "clip_norm": 0.5},
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-3, weight_decay=0.1)),
        min_speedup=2,
    ),
    "muon": Row(
        "Muon on matrices and kernels",
        {"opt": "Muon", "lr": 0.02, "nesterov": False, "groups": [{"max_ndim": 1, **ADAMW.config}]},
        optax.contrib.muon(
            0.02,
            muon_weight_dimension_numbers=lambda params: jax.tree.map(as_matrix, params),
            nesterov=False,  # With it, optax would give the vectors Nesterov Adam.
            adam_learning_rate=0.01,
            adam_weight_decay=0.1,
        ),
        min_speedup=1,
        max_temp_share=None,
    ),
}


@dataclass(frozen=True)
class Cost:
    step_seconds: float
    compile_seconds: float
    temp_share: float


@dataclass(frozen=True)
class Result:
    row: Row
    model: str
    ours: Cost
    theirs: Cost
    speedup: Spread

    def both(self, show: Callable[[Cost], str]) -> str:
        return f"{show(self.ours)} / {show(self.theirs)}"


COLUMNS: dict[str, Callable[[Result], str]] = {
    "Model": lambda r: r.model,
    "Update": lambda r: r.row.title,
    "Step, ms": lambda r: r.both(lambda cost: f"{1000 * cost.step_seconds:.2f}"),
    "Speed-up": lambda r: str(r.speedup),
    "Speed target": lambda r: verdict(
        r.model, f"at least {r.row.min_speedup}", r.speedup.median >= r.row.min_speedup
    ),
    "Temporary memory": lambda r: r.both(lambda cost: f"{cost.temp_share:.1%}"),
    "Memory target": lambda r: (
        verdict(
            r.model,
            f"at most {r.row.max_temp_share:.0%}",
            r.ours.temp_share <= r.row.max_temp_share,
        )
        if r.row.max_temp_share
        else "none"
    ),
    "Compile, s": lambda r: r.both(lambda cost: f"{cost.compile_seconds:.1f}"),
}
LEGEND = (
    "Pairs are nfopt / optax. The speed-up is the median, over {rounds} rounds, of optax's time\n"
    "over nfopt's, with its quartiles. Temporary memory is XLA's, as a share of the params' size.\n"
    "Compile time includes tracing."
)


def measure(row: Row, model: str, params: Params, grads: Params, rounds: int) -> Result:
    peers = row.checked_peers(params, grads)
    seconds = take_turns(peers, rounds)
    size = sum(array.nbytes for array in jax.tree.leaves(params))
    ours, theirs = (
        Cost(Spread.of(times).median, peer.compile_seconds, peer.temp_bytes / size)
        for peer, times in zip(peers, seconds, strict=True)
    )
    return Result(row, model, ours, theirs, Spread.of(seconds[1] / seconds[0]))


def main() -> None:
    args = parse_timing_args(__doc__, ROWS)
    print_header(COLUMNS)
    for model in args.models:
        params, grads = params_and_grads(MODELS[model]())
        for name in args.rows:
            result = measure(ROWS[name], model, params, grads, args.rounds)
            print_cells(show(result) for show in COLUMNS.values())
    print(f"\n{LEGEND.format(rounds=args.rounds)}\n\n{describe_machine()}")


if __name__ == "__main__":
    main()
