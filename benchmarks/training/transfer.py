"""How far the best rate moves from a narrow transformer to a wide one, with and without tuned_on.

    uv run benchmarks/trained.py transfer --train TRAIN.txt --valid VALID.txt --results FILE

Each recipe has the settings that `language.py` has tuned, and only its rate is searched again, on a
grid of factors of 2. The losses are those that choose: seed 0's, on the first half.
"""

import math
from typing import Any, NamedTuple

from common.report import count, describe_machine, judged, print_cells, print_header
from training.language import SIZES, Task, Trainer, make_parser
from training.recipes import RECIPES, Setting
from training.tuning import search

MOST_STEPS, MOST_LOSS = 1, 0.02  # that the best rate may move, and that the carried one may lose


class Sweep(NamedTuple):
    best: float
    runs: dict[float, dict[str, Any]]  # by rate

    @classmethod
    def of(cls, trainer: Trainer, setting: Setting) -> "Sweep":
        runs = {}

        def loss(rate: dict[str, float]) -> float:
            runs[rate["lr"]] = trainer.run(0, setting._replace(**rate), trainer.task.steps)
            return runs[rate["lr"]]["loss"]

        return cls(search(loss, {"lr": setting.lr})[0]["lr"], runs)

    @property
    def seconds(self) -> float:
        return sum(run["seconds"] for run in self.runs.values())


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["AdamW", "Muon"])
    parser.add_argument("--widths", nargs=2, type=count, default=[32, 256])
    args = parser.parse_args(argv)
    task, (narrow, wide) = Task(args), (SIZES["0.23M"]._replace(width=x) for x in args.widths)

    titles = ["Recipe", "tuned_on", "Best rate, narrow", "Best rate, wide", "Steps of 2 between"]
    print_header([*titles, "Loss at the narrow's rate", "Best loss", "Seconds"])
    for name in args.recipes:
        recipe = RECIPES[name]
        setting = Trainer(task, recipe).tuned()
        small = Sweep.of(Trainer(task, recipe, narrow), setting)
        carried, plain = (
            Sweep.of(Trainer(task, recipe, wide, tuned_on), setting._replace(lr=small.best))
            for tuned_on in (narrow, None)
        )
        least = min(x.runs[x.best]["loss"] for x in (carried, plain))
        for sweep in (carried, plain):
            steps, run = round(math.log2(sweep.best / small.best)), sweep.runs[small.best]
            is_plain = sweep is plain
            cells = [name, "no" if is_plain else "yes", f"{small.best:g}", f"{sweep.best:g}"]
            cells.append(judged(str(steps), is_plain or abs(steps) <= MOST_STEPS))
            cells.append(judged(f"{run['loss']:.3f}", is_plain or run["loss"] <= least + MOST_LOSS))
            seconds = sweep.seconds if is_plain else small.seconds + run["seconds"]
            print_cells([*cells, f"{sweep.runs[sweep.best]['loss']:.3f}", f"{seconds:.0f}"])
    print(
        "\nSeconds are the processor's: with tuned_on, for the narrow sweep and one wide run; and "
        f"without, for the wide sweep. {describe_machine()}"
    )
