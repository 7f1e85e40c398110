"""The error that nfopt raises for bad input, and the pieces of its messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class NfoptError(ValueError):
    """Bad input. The message names the place, the value and the fix."""

    def __init__(
        self, message: str, *, keys: tuple[Any, ...] = (), line: int | None = None
    ) -> None:
        super().__init__(message)
        # Where in a config the fault lies: the keys and indices that lead to it, or else its line.
        self._keys, self._line = keys, line


# What other libraries call our names. Spelling alone would not find these.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "step_size": "lr",
    "b1": "beta1",
    "b2": "beta2",
    "epsilon": "eps",
    "wd": "weight_decay",
    "optimizer": "opt",
    "param_groups": "groups",
    "freeze": "frozen",
    "pattern": "match",
}


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, and one that lists them."""
    choices = {choice.lower(): choice for choice in known}
    word = str(name).lower()
    if _OTHER_NAMES.get(word) in choices:
        word = _OTHER_NAMES[word]
    swapped = [choice for choice in choices if sorted(choice) == sorted(word)]
    close = difflib.get_close_matches(word, swapped or choices, n=1) or swapped
    guess = f"Did you mean {choices[close[0]]!r}? " if close else ""
    return f"{guess}Known: {', '.join(choices.values()) or 'none'}."


def nearest(text: str, paths: Iterable[str]) -> str:
    """A sentence with the paths that look most like `text`."""
    close = difflib.get_close_matches(text, list(paths), n=3, cutoff=0)
    return f"Nearest paths: {some(close)}."


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, quoted, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "none") + rest


@contextmanager
def located(place: str, *keys: Any) -> Iterator[None]:
    """Starts the message of a `ValueError` raised inside with `place`, and its keys with `keys`."""
    start = f"{place}: " if place else ""
    try:
        yield
    except NfoptError as error:
        moved = NfoptError(f"{start}{error}", keys=keys + error._keys, line=error._line)
        raise moved.with_traceback(error.__traceback__) from None
    except ValueError as error:
        raise NfoptError(f"{start}{error}", keys=keys) from error
