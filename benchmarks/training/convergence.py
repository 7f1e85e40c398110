"""The steps and the time that each recipe needs to reach tuned AdamW's loss, on a transformer.

    uv run benchmarks/trained.py convergence --train TRAIN.txt --valid VALID.txt --results FILE

`language.py` has the method, and `recipes.py` the recipes. Seconds are the processor's, over all
its cores: pin the run to one, as with `taskset -c 0`.
"""

from pathlib import Path

import numpy as np

from common.report import describe_machine, judged, print_cells, print_header
from training.language import Task, Trainer, make_parser, spread
from training.recipes import RECIPES, RULES, VARIANTS

SHARES = [0.75, 0.5, 0.375]  # of AdamW's steps
TARGET = 2


def steps_to(loss: float, lengths: list[int], losses: np.ndarray) -> tuple[float, str]:
    """The length of run that ends at `loss`, and whether that is only a bound."""
    if losses[0] <= loss:
        return lengths[0], "at most "
    for i in range(1, len(lengths)):
        if losses[i] <= loss:
            return np.interp(loss, losses[[i, i - 1]], [lengths[i], lengths[i - 1]]), ""
    return lengths[-1], "over "


def shortened_runs(
    trainer: Trainer, rate: float, goal: float, shares: list[float]
) -> dict[int, np.ndarray]:
    """By length, from the longest one that misses the goal to the full one."""
    curve = {}
    for steps in (
        max(1, round(share * trainer.task.steps)) for share in (1, *sorted(shares, reverse=True))
    ):
        curve[steps] = trainer.seeds(rate, steps)
        if not curve[steps][0].mean() < goal:
            break
    return dict(sorted(curve.items()))


def plot(path: Path, curves: dict[str, dict[int, np.ndarray]], goal: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        losses, seconds = np.moveaxis(list(curve.values()), 1, 0)
        by_steps.errorbar(list(curve), losses.mean(1), losses.std(1), marker="o", label=name)
        by_time.errorbar(seconds.mean(1), losses.mean(1), losses.std(1), marker="o")
    for axes, label in ((by_steps, "steps in the run"), (by_time, "seconds of training")):
        axes.axhline(goal, color="gray", linestyle=":")
        axes.set_xlabel(label)
    by_steps.set_ylabel("final validation loss")
    by_steps.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=[*RULES, *VARIANTS])
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES, help="the shorter runs")
    args = parser.parse_args(argv)
    task, curves = Task(args), {}
    adamw = Trainer(task, RECIPES["AdamW"])
    goal = adamw.seeds(adamw.tuned()[0], args.steps)[0].mean()

    titles = ["Recipe", "Rate", "Tuning loss", f"Loss at {args.steps}", "Steps to AdamW's loss"]
    print_header([*titles, "Times fewer", "Seconds"])
    for name in dict.fromkeys(["AdamW", *args.recipes]):
        trainer = Trainer(task, RECIPES[name])
        rate, tuning_loss = trainer.tuned()
        curve = curves[name] = shortened_runs(trainer, rate, goal, args.shares)
        losses, seconds = np.mean(list(curve.values()), axis=2).T
        needed, bound = steps_to(goal, list(curve), losses)
        gain = "" if bound == "over " else f"{args.steps / needed:.2f}"
        bound = "" if name == "AdamW" else bound
        cells = [name, f"{rate:g}", f"{tuning_loss:.3f}", spread(curve[args.steps][0])]
        cells += [f"{bound}{needed:.0f}", gain and judged(gain, args.steps / needed >= TARGET)]
        print_cells([*cells, f"{bound}{np.interp(needed, list(curve), seconds):.1f}"])
    if args.plot:
        plot(args.plot, curves, goal)
    print(
        f"\nMeans and standard deviations over {args.seeds} seeds. Bold gains are under {TARGET}. "
        + describe_machine()
    )
