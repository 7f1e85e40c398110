"""A corpus as word ids: the user's text, or the Python documentation that ships with Python."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

UNKNOWN = 0
LEAST_WORDS = 200


class Corpus(NamedTuple):
    """Ids go by frequency in the training text. `UNKNOWN` is any word that is not in it."""

    train: np.ndarray
    valid: np.ndarray
    vocabulary: int


def read_words(path: Path | None) -> list[str]:
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(dict.fromkeys(topics.values()))
    else:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it in that encoding") from None
    words = re.findall(r"<unk>|\w+|[^\w\s]+", text)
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


def batches(examples: np.ndarray, size: int, seed: int) -> Iterator[np.ndarray]:
    """Shuffled passes over the examples, without end."""
    rng, order = np.random.default_rng(seed), np.zeros(0, int)
    while True:
        while len(order) < size:
            order = np.concatenate([order, rng.permutation(len(examples))])
        yield examples[order[:size]]
        order = order[size:]
