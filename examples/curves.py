"""A plot of a run's loss and learning rates."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def plot_file(text: str) -> Path:
    """An argparse type, so that a bad name fails before the run and not after it."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("give a .png, .svg or .pdf file in a folder that exists")
    return path


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=plot_file, metavar="FILE", help="draw the loss and rates")


def save(history: Mapping[int, Mapping[str, Any]], path: Path) -> None:
    """`history` has the train step's metrics by step."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    loss, rates = figure.subplots(2, sharex=True)
    for name in next(iter(history.values()), ()):
        if name == "loss" or name.startswith("lr/"):
            values = [float(metrics[name]) for metrics in history.values()]
            label = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
            (loss if name == "loss" else rates).plot(list(history), values, label=label)
    loss.set(ylabel="training loss")
    rates.set(xlabel="step", ylabel="learning rate")
    if rates.lines:
        for text in rates.legend().get_texts():
            text.set_parse_math(False)  # A group's name may have a $.
    figure.savefig(path)
