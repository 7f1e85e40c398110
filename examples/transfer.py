"""Sweeps the rate on a narrow transformer, and trains a wide one with the winner.

uv run examples/transfer.py
uv run examples/transfer.py --text FILE --widths 32 256 --plot rates.png

For the chart, it also sweeps the wide model, with and without `tuned_on`. A real run would not.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path

import haiku as hk
import jax
import text
import transformer

import nfopt

RATES = [0.0025, 0.005, 0.01, 0.02, 0.04]
Losses = dict[float, float]  # by rate


def model_of(width: int) -> hk.Transformed:
    return hk.transform(functools.partial(transformer.loss, size=transformer.Size(width=width)))


def trainer(
    corpus: text.Corpus, steps: int, width: int, tuned_on: int | None = None
) -> Callable[[float], float]:
    """From a peak rate to the validation loss of a run. All runs share one compiled step."""
    model = model_of(width)
    opt = nfopt.AdamW(
        transformer.read_model(model),
        lr=nfopt.Piecewise([0, 0.05 * steps, 0.6 * steps, steps], [0, 1, 1, 0]),
        weight_decay=0.1,
        groups=[{"role": "vector", "weight_decay": None}],
        tuned_on=transformer.read_model(model_of(tuned_on)) if tuned_on else None,
    )
    step = nfopt.make_train_step(model, nfopt.ClipGlobalNorm(opt, 1.0))
    params = jax.jit(transformer.init_params, static_argnums=1)(jax.random.key(0), model)

    @functools.cache
    def run(rate: float) -> float:
        windows = text.windows(corpus.train, transformer.LENGTH + 1)
        stream = text.batches(windows, transformer.BATCH_SIZE, seed=0)
        state = step.init(jax.random.key(0), params)
        for _ in range(steps):
            state, _ = step(state, next(stream), overrides={"lr_scale": rate})
        return transformer.validation_loss(state.params, corpus.valid, model)

    return run


def sweep(title: str, run: Callable[[float], float], rates: list[float]) -> Losses:
    losses = {rate: run(rate) for rate in rates}
    print(f"{title}: " + ", ".join(f"{x:.3f} at {rate:g}" for rate, x in losses.items()))
    return losses


def plot(path: Path, sweeps: dict[str, Losses]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for title, losses in sweeps.items():
        axes.semilogx(list(losses), list(losses.values()), "o-", base=2, label=title)
    axes.set(xlabel="peak rate, as configured", ylabel="validation loss")
    axes.legend()
    figure.savefig(path, dpi=110)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file; default: the Python documentation")
    add("--widths", type=int, nargs=2, default=[16, 128], help="narrow and wide; default: 16 128")
    add("--rates", type=float, nargs="+", default=RATES)
    add("--steps", type=int, default=200, help="of each run; default: 200")
    add("--plot", type=Path, default=Path("transfer.png"), help="default: transfer.png")
    args = parser.parse_args()
    if args.steps < 1 or min(args.rates) <= 0:
        parser.error("--steps and --rates must be positive")
    if any(width < 1 or width % transformer.HEAD_SIZE for width in args.widths):
        parser.error(f"--widths must be multiples of {transformer.HEAD_SIZE}")
    return args


def main() -> None:
    args = parse_args()
    try:
        corpus, (narrow, wide) = text.load(args.text), args.widths
        train = functools.partial(trainer, corpus, args.steps)
        sweeps = {f"width {narrow}": sweep(f"width {narrow}", train(narrow), args.rates)}
        losses = {rate: x for rate, x in sweeps[f"width {narrow}"].items() if math.isfinite(x)}
        best, carried = min(losses, key=losses.get, default=min(args.rates)), train(wide, narrow)
        print(f"width {wide} with tuned_on, at the winner {best:g}: {carried(best):.3f}")
        for title, run in ((f"width {wide}, tuned_on", carried), (f"width {wide}", train(wide))):
            sweeps[title] = sweep(title, run, args.rates)
        plot(args.plot, sweeps)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"The chart is in {args.plot}.")


if __name__ == "__main__":
    main()
