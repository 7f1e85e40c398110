"""The steps and the time that each recipe needs to reach AdamW's loss, after the same search.

    uv run benchmarks/trained.py convergence --train TRAIN.txt --valid VALID.txt --results FILE

`language.py` has the method, and `recipes.py` the recipes. They are tuned on the smaller model, and
reach another with `tuned_on`. Seconds are the processor's, over all its cores: pin the run to one,
as with `taskset -c 0`.
"""

import numpy as np

from common.report import describe_machine, judged, print_cells, print_header
from training.language import SIZES, Task, Trainer, make_parser, spread
from training.recipes import RECIPES, Setting

SHARES = [0.75, 0.55, 0.4]  # of AdamW's steps
TARGETS = {512: 1.5, 4096: 1.8}  # by the words in a batch


def steps_to(loss: float, lengths: list[int], losses: np.ndarray) -> tuple[float, str]:
    """The length of run that ends at `loss`, and whether that is only a bound."""
    if losses[0] <= loss:
        return lengths[0], "at most "
    for i in range(1, len(lengths)):
        if losses[i] <= loss:
            return np.interp(loss, losses[[i, i - 1]], [lengths[i], lengths[i - 1]]), ""
    return lengths[-1], "over "


def shortened_runs(
    trainer: Trainer, setting: Setting, goal: float, shares: list[float]
) -> dict[int, np.ndarray]:
    """By length, from the longest one that misses the goal to the full one."""
    curve = {}
    for steps in (
        max(1, round(share * trainer.task.steps)) for share in (1, *sorted(shares, reverse=True))
    ):
        curve[steps] = trainer.seeds(setting, steps)
        if not curve[steps][0].mean() < goal:
            break
    return dict(sorted(curve.items()))


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--size", choices=SIZES, default="0.23M", help="the model's parameters (default 0.23M)")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--shares", nargs="*", type=float, default=SHARES, help="the shorter runs")
    args = parser.parse_args(argv)
    task, target, baseline = Task(args), TARGETS[args.words], None

    titles = ["Recipe", ", ".join(Setting._fields), "State", f"Loss at {task.steps}"]
    print_header([*titles, "Steps to AdamW's loss", "Times fewer", "Seconds"])
    for name in dict.fromkeys(["AdamW", *args.recipes]):
        trainer = Trainer(task, RECIPES[name])
        setting = trainer.tuned()
        if SIZES[args.size] != trainer.size:
            trainer = Trainer(task, RECIPES[name], SIZES[args.size], tuned_on=trainer.size)
        baseline = baseline or (trainer.seeds(setting, task.steps)[0].mean(), trainer.state_bytes)
        curve = shortened_runs(trainer, setting, baseline[0], args.shares)
        losses, seconds = np.mean(list(curve.values()), axis=2).T
        needed, bound = steps_to(baseline[0], list(curve), losses)
        gain = "" if bound == "over " else f"{task.steps / needed:.2f}"
        bound = "" if name == "AdamW" else bound
        cells = [name, ", ".join(f"{x:g}" for x in setting)]
        cells += [f"{trainer.state_bytes / baseline[1]:.1%}", spread(curve[task.steps][0])]
        cells += [f"{bound}{needed:.0f}", gain and judged(gain, task.steps / needed >= target)]
        print_cells([*cells, f"{bound}{np.interp(needed, list(curve), seconds):.1f}"])
    print(
        f"\nMeans and standard deviations over {args.seeds} seeds. Bold gains are under {target}. "
        + describe_machine()
    )
