"""The error that nfopt raises for bad input, and the pieces of its messages and tables."""

import difflib
import itertools
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# JAX tells of a collective's axis in no other way than this error. The group is the axis.
UNBOUND_AXIS = re.compile(r"(?:Found an )?unbound axis name: ([^\s.]+)")

MOST_CHARACTERS = 1000  # of a message
_MOST_FOR_VALUE = 160
_MOST_FOR_LIST = 360

_CONTROLS = (
    *range(0x20),
    *range(0x7F, 0xA0),
    *range(0x2028, 0x202F),  # line separators, and overrides of the writing direction
    *range(0x2066, 0x206A),
    *range(0xD800, 0xE000),  # These and the next two cannot stand in an SVG.
    *(0xFFFE, 0xFFFF),
)
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}

_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxstring, _REPR.maxother = 3, _MOST_FOR_VALUE, _MOST_FOR_VALUE


class NfoptError(ValueError):
    """Bad input. The message names the place, the value and the fix.

    It is one line of at most 1,000 characters, with control characters escaped.
    """

    def __init__(
        self, message: str, *, keys: tuple[Any, ...] = (), line: int | None = None
    ) -> None:
        super().__init__(shortened(str(message)))
        self._keys, self._line = keys, line


def origin(error: NfoptError) -> tuple[tuple[Any, ...], int | None]:
    """Where in a config the fault lies: the keys and indices that lead to it, or else its line."""
    return error._keys, error._line


def printable(text: str) -> str:
    """`text`, with its control characters written as Python's escapes."""
    return text.translate(_ESCAPES)


def shortened(text: str, most: int = MOST_CHARACTERS) -> str:
    """`printable(text)`, cut in the middle: a message starts with its place and ends in its fix."""
    text = printable(text if len(text) <= 2 * most else text[:most] + text[-most:])
    head = most * 9 // 20
    return text if len(text) <= most else f"{text[:head]}...{text[head + 3 - most :]}"


def brief(value: object) -> str:
    """A short `repr`. It reads only the first items of a long or deep container."""
    return shortened(_REPR.repr(value), _MOST_FOR_VALUE)


def placed(place: str, error: Exception) -> str:
    """The error's message after `place`, which is shortened if it would crowd the message out."""
    message = str(error)
    room = max(MOST_CHARACTERS - len(message) - 2, _MOST_FOR_VALUE)
    return f"{shortened(place, room)}: {message}" if place else message


# What other libraries call our names. Spelling alone would not find these.
_OTHER_NAMES = {
    "lr": "learning_rate step_size",
    "beta1": "b1 adam_b1 adam_beta1",
    "beta2": "b2 adam_b2 adam_beta2",
    "b1": "adam_b1 adam_beta1",  # in a group of optax's
    "b2": "adam_b2 adam_beta2",
    "eps": "epsilon adam_eps adam_epsilon",
    "weight_decay": "wd adam_weight_decay",
    "opt": "optimizer optim type opt_type optimizer_type",
    "groups": "param_groups",
    "frozen": "freeze",
    "match": "pattern",
    **dict.fromkeys(
        ("clip_norm", "max_norm"),
        "max_grad_norm gradient_clipping gradient_clipping_threshold gradient_clip_val grad_clip",
    ),
    **dict.fromkeys(
        ("accumulate", "k"),
        "gradient_accumulation_steps accumulate_grad_batches grad_accum_steps grad_accum "
        "accum_steps accumulation_steps every_k_schedule",
    ),
    "warmup_steps": "warmup warmup_steps num_warmup_steps",
}
# Where a key goes, if that may not be where it was given.
_PLACES = {
    **dict.fromkeys(("clip_norm", "accumulate"), "at the top level"),
    "warmup_steps": "in a schedule, as in lr: {schedule: WarmupCosineDecay, warmup_steps: ...}",
}


def our_names(name: object) -> list[str]:
    """What another library's name may stand for."""
    word = name[:MOST_CHARACTERS].lower() if isinstance(name, str) else None
    return [ours for ours, theirs in _OTHER_NAMES.items() if word in theirs.split()]


def suggest_key(name: object, known: Collection[str]) -> str:
    """`suggest`, for a config's key, which may belong at another level."""
    for ours in our_names(name):
        if ours in _PLACES and ours not in known:
            return f"Did you mean {ours!r}, {_PLACES[ours]}?"
    return suggest(name, known)


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, and one that lists the first of them."""
    choices = {choice.lower(): choice for choice in known}
    word = (name[:MOST_CHARACTERS] if isinstance(name, str) else brief(name)).lower()
    word = next((ours for ours in our_names(word) if ours in choices), word)
    swapped = [choice for choice in choices if sorted(choice) == sorted(word)]
    close = difflib.get_close_matches(word, swapped or choices, n=1) or swapped
    guess = f"Did you mean {brief(choices[close[0]])}? " if close else ""
    names = [shortened(choice, _MOST_FOR_VALUE) for choice in choices.values()]
    fit = sum(end <= _MOST_FOR_LIST for end in itertools.accumulate(len(x) + 2 for x in names))
    rest = f" and {len(names) - fit} more" if len(names) > fit else ""
    return f"{guess}Known: {', '.join(names[:fit]) or 'none'}{rest}."


def nearest(text: str, paths: Iterable[str]) -> str:
    """A sentence with the paths that look most like `text`."""
    close = difflib.get_close_matches(text[:MOST_CHARACTERS], list(paths), n=3, cutoff=0)
    return f"Nearest paths: {some(close)}."


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, quoted, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(brief, names[:most])) or "none") + rest


@contextmanager
def located(place: str, *keys: Any) -> Iterator[None]:
    """Starts the message of a `ValueError` raised inside with `place`, and its keys with `keys`."""
    try:
        yield
    except NfoptError as error:
        moved = NfoptError(placed(place, error), keys=keys + error._keys, line=error._line)
        raise moved.with_traceback(error.__traceback__) from None
    except ValueError as error:
        raise NfoptError(placed(place, error), keys=keys) from error


def table(rows: Sequence[Sequence[str]], numbers: int) -> list[str]:
    """The rows in aligned columns, of which the last few hold numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "<" * (len(widths) - numbers) + ">" * numbers
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return [line.format(*row).rstrip() for row in rows]
