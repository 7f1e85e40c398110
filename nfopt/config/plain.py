"""A config as plain dicts and lists, within the limits on its size."""

from collections.abc import Sequence
from typing import Any

from nfopt.config.words import MOST_LEVELS, MOST_TEXT, MOST_VALUES, TOO_DEEP
from nfopt.errors import NfoptError
from nfopt.plan.containers import Unordered, opened

_SUBTREES = ("params", "mask")  # They keep the model's own containers.


def plain(config: Any) -> Any:
    """Dicts and lists in place of other libraries' containers.

    What occurs several times, as through an alias, counts each time. So whatever reads the result
    may recurse into it, or print it.
    """
    values = characters = 0

    def visit(node: Any, keys: tuple[Any, ...]) -> Any:
        nonlocal values, characters
        values += 1
        characters += sum(len(x) for x in (node, *keys[-1:]) if isinstance(x, str | bytes))
        if problem := _excess(len(keys), values, characters):
            raise NfoptError(problem, keys=keys[:3])  # as far as a key of a group
        copy: Any
        node, given = opened(node), node
        if hasattr(node, "items") and hasattr(node, "keys"):
            copy = {key: visit(x, (*keys, key)) for key, x in node.items()}
            copy = Unordered(copy) if isinstance(node, Unordered) else copy
        elif isinstance(node, Sequence) and not (
            isinstance(node, str | bytes) or hasattr(node, "_fields")
        ):
            copy = [visit(item, (*keys, index)) for index, item in enumerate(node)]
        else:
            return node
        return given if _is_subtree(keys) else copy

    return visit(config, ())


def _is_subtree(keys: tuple[Any, ...]) -> bool:
    """In a mapping of groups, one may have such a name."""
    return bool(keys) and keys[-1] in _SUBTREES and keys[-2:-1] != ("groups",)


def _excess(levels: int, values: int, characters: int) -> str | None:
    if levels > MOST_LEVELS:
        return TOO_DEEP
    if values > MOST_VALUES:
        return f"The config has over {MOST_VALUES:,} values. Globs make long lists short."
    if characters > MOST_TEXT:
        return (
            f"The config has over {MOST_TEXT:,} characters of text, counting any aliases. Remove "
            "the aliases of long texts."
        )
    return None
