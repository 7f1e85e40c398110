"""What the language models share: a corpus as word ids, their options, and their loops."""

import argparse
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import curves
import jax
import numpy as np

import nfopt

UNKNOWN = 0
LEAST_WORDS = 400


class Corpus(NamedTuple):
    """Ids go by frequency in the training text. `UNKNOWN` is any word that is not in it."""

    train: np.ndarray
    valid: np.ndarray
    vocabulary: int


def read(path: Path | None) -> str:
    """That file's text, or else the documentation that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values()))
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it in that encoding") from None


def read_words(path: Path | None) -> list[str]:
    text = unicodedata.normalize("NFC", read(path))
    # Accents, vowel signs and joiners are parts of words, though `\w` leaves them out.
    marks = "".join(x for x in set(text) if unicodedata.category(x)[0] == "M") + "\u200c\u200d"
    words = re.findall(rf"<unk>|\w[\w{marks}]*|[^\w\s]+", text)
    if len(words) < LEAST_WORDS:
        raise ValueError(f"{path} has {len(words)} words; at least {LEAST_WORDS} are needed")
    return words


def load(path: Path | None, valid_path: Path | None = None) -> Corpus:
    """Without a validation file, the last tenth of the text is held out."""
    train = read_words(path)
    if valid_path is None:
        train, valid = train[: -len(train) // 10], train[-len(train) // 10 :]
    else:
        valid = read_words(valid_path)
    ids = {word: rank for rank, (word, _) in enumerate(Counter(train).most_common(), start=1)}
    encoded = (np.array([ids.get(w, UNKNOWN) for w in part], np.int32) for part in (train, valid))
    return Corpus(*encoded, len(ids) + 1)


def windows(ids: np.ndarray, length: int) -> np.ndarray:
    """Every run of `length` consecutive words."""
    return np.lib.stride_tricks.sliding_window_view(ids, length)


def cut(ids: np.ndarray, length: int) -> np.ndarray:
    """Windows of `length` inputs and one more, in which each id is predicted once."""
    return windows(ids, length + 1)[::length]


def batches(examples: np.ndarray, size: int, seed: int) -> Iterator[np.ndarray]:
    """Shuffled passes over the examples, without end."""
    rng, order = np.random.default_rng(seed), np.zeros(0, int)
    while True:
        while len(order) < size:
            order = np.concatenate([order, rng.permutation(len(examples))])
        yield examples[order[:size]]
        order = order[size:]


def make_parser(doc: str, config: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    add = parser.add_argument
    add("--config", type=Path, default=config, help=f"default: configs/{config.name}")
    add("--text", type=Path, help="a UTF-8 file; default: the Python documentation")
    add("--steps", type=int, default=500, help="default: 500, as the default config's schedule")
    add("--seed", type=int, default=0)
    curves.add_options(parser)
    return parser


def parse_args(doc: str, config: Path) -> argparse.Namespace:
    parser = make_parser(doc, config)
    args = parser.parse_args()
    if args.steps < 1 or not 0 <= args.seed < 2**31:
        parser.error("--steps must be at least 1, and --seed in [0, 2^31)")
    return args


def train(
    step: nfopt.TrainStep,
    params: Any,
    stream: Iterator[np.ndarray],
    seed: int,
    steps: Iterable[int],
    overrides: Callable[[int], Any] = lambda itr: None,
    log: curves.Curves | None = None,
) -> nfopt.TrainState:
    state = step.init(jax.random.key(seed), params)
    with log or curves.Curves() as log:
        for itr in steps:
            state, metrics = step(state, next(stream), overrides=overrides(itr))
            log.add(itr + 1, metrics)
    return state


_compiled = functools.cache(jax.jit)


def mean_loss(apply: Callable[..., Any], params: Any, examples: np.ndarray, size: int) -> float:
    """Over all the examples, `size` at a time."""
    parts = [examples[start : start + size] for start in range(0, len(examples), size)]
    total = sum(len(part) * float(_compiled(apply)(params, None, part)) for part in parts)
    return total / len(examples)
