"""Plain data from the events of ruamel.yaml's parser.

Its loader is not used. That would construct dates and other objects, miss a duplicate key beside
`<<`, and read a whole file before any limit could be checked.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from nfopt.config.words import DECIMAL_COMMA, MOST_LEVELS, MOST_VALUES, TOO_DEEP
from nfopt.errors import NfoptError, brief

_CORE = "tag:yaml.org,2002:"
_DATA_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
_MAY_BE_EMPTY = ("groups", "lr_scales", "kwargs")  # when all their entries are commented out
_QUOTE = 'Put quotes around a glob that starts with *, as in "*/b".'


def parse(text: str) -> Any:
    """Dicts, lists, texts and `None`. Numbers and flags stay text, for `words.scalar`."""
    try:
        return _Reader(YAML(typ="safe", pure=True).parse(text)).document()
    except NfoptError:
        raise
    except (YAMLError, AssertionError, OverflowError, ValueError) as error:  # a bad %YAML or escape
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None or problem is None:
            line = text.count("\n", 0, getattr(error, "position", 0)) + 1
            raise NfoptError(f"Not valid YAML: {str(error).splitlines()[0]}.", line=line) from None
        fix = ""
        if "alias" in f"{getattr(error, 'context', '')} {problem}":
            fix = f" {_QUOTE}"
        elif "\t" in text[mark.index - mark.column : mark.index + 1]:
            fix = " This line has a tab. Use spaces."
        raise NfoptError(f"Not valid YAML: {problem}.{fix}", line=mark.line + 1) from None


def _error(event: Any, message: str) -> NfoptError:
    return NfoptError(message, line=event.start_mark.line + 1)


def _why_empty(key: str) -> str:
    """YAML would read it as null, and so switch off what was probably meant to be on."""
    if re.fullmatch(r"\d+([eE][-+]?\d+)?", key):
        return f"{key} stands alone after a comma. {DECIMAL_COMMA}"
    if ":" in key:
        return f"{brief(key)} has no value. Put a space after its colon."
    return f"{brief(key)} has no value. Give it one, indent what belongs to it, or write null."


class _Reader:
    def __init__(self, stream: Iterator[Any]) -> None:
        self.stream, self.count = stream, 0
        self.anchors: dict[str, tuple[Any, int] | None] = {}  # value and size; None while open

    def document(self) -> Any:
        found = None
        for start in self.stream:
            if isinstance(start, events.DocumentStartEvent):
                value = self._value(next(self.stream), 0)
                if found is not None and value is not None:
                    raise _error(start, "The file has several documents. Keep one, without ---.")
                found = found if value is None else value
        return found

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.stream), end):
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MOST_LEVELS:
            raise _error(event, TOO_DEEP)
        before = self.count
        value, size = self._aliased(event) if isinstance(event, events.AliasEvent) else (None, 1)
        self.count += size
        if self.count > MOST_VALUES:
            raise _error(event, f"The file has over {MOST_VALUES:,} values, counting any aliases.")
        if isinstance(event, events.AliasEvent):
            return value
        if event.tag and event.tag.removeprefix(_CORE) not in _DATA_TAGS:
            raise _error(event, f"A config holds plain data. Remove the tag {brief(event.tag)}.")
        self.anchors[event.anchor] = None
        if isinstance(event, events.MappingStartEvent):
            value = self._mapping(depth)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(events.SequenceEndEvent)]
        elif (
            event.style
            or event.tag == f"{_CORE}str"
            or event.value not in ("", "~", "null", "Null", "NULL")
        ):
            value = event.value
        self.anchors[event.anchor] = value, self.count - before
        return value

    def _aliased(self, event: Any) -> tuple[Any, int]:
        if event.anchor not in self.anchors:
            raise _error(event, f"*{event.anchor} is read as an alias, and has no anchor. {_QUOTE}")
        if (known := self.anchors[event.anchor]) is None:
            raise _error(event, TOO_DEEP)
        return known

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._until(events.MappingEndEvent):
            key = self._value(event, depth + 1)
            if not isinstance(key, str):
                raise _error(event, "A key must be plain text.")
            if key in own:
                raise _error(event, f"Found duplicate key {brief(key)}. Remove one.")
            first = next(self.stream)
            is_empty = getattr(first, "value", None) == "" and not (first.style or first.tag)
            if is_empty and key not in _MAY_BE_EMPTY:
                raise _error(event, _why_empty(key))
            own[key] = self._value(first, depth + 1)
            if key == "<<":
                own[key] = own[key] if isinstance(own[key], list) else [own[key]]
                if not all(isinstance(source, dict) for source in own[key]):
                    raise _error(event, "<< takes an alias of a mapping, or a list of them.")
        # Its own keys win, and then those of the earlier mappings.
        merged = {key: x for source in own.pop("<<", [])[::-1] for key, x in source.items()}
        return {key: x for key, x in merged.items() if key not in own} | own
