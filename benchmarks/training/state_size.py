"""Loss against the bytes of the state, for every rule and storage, on a transformer.

    uv run benchmarks/trained.py state_size --train TRAIN.txt --valid VALID.txt --plot FILE.png

`language.py` has the method. A narrow state runs at the rate that was tuned in float32.
"""

from pathlib import Path

import numpy as np

from common.report import describe_machine, print_cells, print_header
from training.language import Task, Trainer, make_parser, spread
from training.recipes import OLDER, RECIPES, RULES

MARKERS = {"float32": "o", "bfloat16": "s", "int8": "^"}
MOST_STATE = 0.15  # of AdamW's

Points = dict[str, tuple[float, np.ndarray]]  # by storage: the share of AdamW's state, and losses


def points(task: Task, name: str, storages: list[str]) -> Points:
    """A storage that saves next to nothing is left out."""
    full, found = Trainer(task, RECIPES["AdamW"]).state_bytes, {}
    rate, least = Trainer(task, RECIPES[name]).tuned()[0], np.inf
    for dtype in storages:
        trainer = Trainer(task, RECIPES[name], dtype)
        if (share := trainer.state_bytes / full) < least - 0.01:
            least, found[dtype] = share, (share, trainer.seeds(rate, task.steps)[0])
    return found


def plot(path: Path, found: dict[str, Points]) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for color, (name, own) in zip(colormaps["tab20"].colors, found.items(), strict=False):
        shares, losses = np.transpose([(100 * share, x.mean()) for share, x in own.values()])
        axes.plot(shares, losses, color=color, label=name)
        for dtype, share, loss in zip(own, shares, losses, strict=True):
            axes.plot(share, loss, MARKERS[dtype], color=color)
    for dtype, marker in MARKERS.items():
        axes.plot([], [], marker, color="gray", label=dtype)
    axes.axhline(next(iter(found["AdamW"].values()))[1].mean(), color="gray", linestyle=":")
    axes.set_xscale("symlog", linthresh=2)
    axes.set_xticks(
        [0, 2, 5, 10, 25, 50, 100, 200], ["0", "2", "5", "10", "25", "50", "100", "200"]
    )
    axes.set(xlim=(-0.2, 320), xlabel="state, in % of AdamW's", ylabel="final validation loss")
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    default = [*RULES, "Muon with Adafactor", *OLDER]
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=default)
    parser.add_argument("--storages", nargs="+", choices=MARKERS, default=list(MARKERS))
    args = parser.parse_args(argv)
    task, found, storages = Task(args), {}, [x for x in MARKERS if x in {"float32", *args.storages}]

    print_header(["Recipe", "Storage", "State, of AdamW's", "Loss", "Small, and no worse"])
    for name in dict.fromkeys(["AdamW", *args.recipes]):
        found[name] = points(task, name, storages)
        goal = found["AdamW"]["float32"][1].mean()
        for dtype, (share, losses) in found[name].items():
            verdict = "yes" if share <= MOST_STATE and losses.mean() <= goal else ""
            print_cells([name, dtype, f"{share:.1%}", spread(losses), verdict])
    if args.plot:
        plot(args.plot, found)
    print(f"\nMeans and standard deviations over {args.seeds} seeds. {describe_machine()}")
