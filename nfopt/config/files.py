"""Parsing YAML, JSON and TOML files into plain data, and finding the line of a key."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nfopt import names
from nfopt.config.words import DECIMAL_COMMA, MOST_BYTES, MOST_LEVELS, TOO_DEEP, WORDS
from nfopt.errors import NfoptError, brief

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_TOKEN = re.compile(
    rf"({_STRING})|('[^'\n]*+')|((?://|#)[^\n]*+|/\*.*?(?:\*/|\Z))|([\w.+-]++)|\".*", re.DOTALL
)
_TOML_TEXT = rf"\"\"\".*?\"\"\"|'''.*?'''|{_STRING}|'[^'\n]*+'|#[^\n]*+"
_TOML_WORD = re.compile(
    rf"{_TOML_TEXT}|(?<=[=,\[\s])({'|'.join(WORDS)})(?=[ \t]*+(?:[,\]}}#\n]|\Z))|\".*",
    re.DOTALL | re.IGNORECASE,
)
_MARK = "__line_"


class File:
    """A config file. Its ending says the format."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _PARSERS:
            raise NfoptError(f"A config file's name must end in one of {', '.join(_PARSERS)}.")
        self._parse: Callable[[str], Any] = _PARSERS[path.suffix.lower()]
        try:
            with path.open("rb") as file:
                raw = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise NfoptError(f"The file cannot be read: {error.strerror}.") from error
        if len(raw) > MOST_BYTES:
            raise NfoptError("The file is over 1 MB. Is it a config? Globs make long lists short.")
        try:
            text = raw.decode(json.detect_encoding(raw))
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise NfoptError("The file is not Unicode text. Save it as UTF-8.", line=line) from None
        # Text that is pasted from a web page has no-break spaces.
        self.text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")

    def data(self) -> Any:
        try:
            return self._parse(self.text)
        except RecursionError:
            raise NfoptError(TOO_DEEP) from None

    def line_of(self, keys: Sequence[Any]) -> int | None:
        """The line of the key at that place in the data, or of the nearest one around it.

        The parsers keep no positions. So each occurrence of the key gets its line appended, and
        the file is parsed again to see which of them ends up at that place.
        """
        node = self.data()
        place: list[Any] = []
        for key in keys:
            if isinstance(key, int) and isinstance(node, dict):  # in a mapping of groups
                key = next(itertools.islice(node, key, None), key)
            is_absent = isinstance(node, dict) and names.find(key, node) is None
            if is_absent and isinstance(node.get("kwargs"), dict):
                node, place = node["kwargs"], [*place, "kwargs"]
            if key in ("beta1", "beta2") and isinstance(node, dict) and names.find("betas", node):
                key = "betas"
            key = names.find(key, node) if isinstance(node, dict) else key
            try:
                node, place = node[key], [*place, key]
            except (LookupError, TypeError):
                break
        if isinstance(node, dict) and node and not (place and isinstance(place[-1], str)):
            place.append(names.find("opt", node) or list(node)[-1])  # Merged keys come first.
        while place and not isinstance(place[-1], str):
            place.pop()
        return self._line_at(place) if place else None

    def _line_at(self, place: list[Any]) -> int | None:
        *outer, key = place
        occurrence = re.compile(rf"(?<!\w){re.escape(key)}(?=[\"']?[ \t]*[:=.\]])")
        lines = enumerate(self.text.split("\n"), 1)
        marked = "\n".join(occurrence.sub(rf"\g<0>{_MARK}{n}", line) for n, line in lines)
        try:
            node = self._parse(marked)
            for step in outer:
                node = node[step]
            found = [
                name.removeprefix(key + _MARK) for name in node if name.startswith(key + _MARK)
            ]
            return int(found[-1])
        except (ValueError, LookupError, TypeError):  # The key is spelled with escapes, say.
            return None


def _parse_yaml(text: str) -> Any:
    from nfopt.config import yaml_data

    return yaml_data.parse(text)


def _parse_json(text: str) -> Any:
    """JSON as people type it: with comments, trailing commas, single quotes and bare words."""

    def strict(token: re.Match[str]) -> str:
        _, single, comment, word = token.groups()
        if comment:
            return "\n" * comment.count("\n")
        if single or (word and word != "null"):  # Numbers too: `words.scalar` reads them.
            return '"' + (single[1:-1].replace('"', '\\"') if single else word) + '"'
        return token[0]

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for marked, value in pairs:
            key, _, line = marked.rpartition("@")
            if key in mapping:
                raise NfoptError(f"Found duplicate key {brief(key)}. Remove one.", line=int(line))
            mapping[key] = value
        return mapping

    at = 1

    def with_line(token: re.Match[str]) -> str:
        """Drops a trailing comma, and ends each key in its line."""
        nonlocal at
        at += token[0] == "\n"
        if token[2] is not None:
            return f'{token[1][:-1]}@{at}"'
        return "" if token[0] == "," else token[0]

    cleaned = _JSON_TOKEN.sub(strict, text)
    cleaned = re.sub(
        rf"({_STRING})((?=\s*+:))?|\".*|,(?=\s*+[\]}}])|\n", with_line, cleaned, flags=re.DOTALL
    )
    try:
        return (
            json.loads(cleaned, object_pairs_hook=without_duplicates) if cleaned.strip() else None
        )
    except json.JSONDecodeError as error:
        several = error.msg == "Extra data" and cleaned[error.pos] == "{"
        problem = "the file has several documents" if several else error.msg
        raise _invalid("JSON", problem, text, error.lineno) from None


def _parse_toml(text: str) -> Any:
    import tomllib

    def quoted(token: re.Match[str]) -> str:
        return f'"{token[1]}"' if token[1] else token[0]

    # tomllib's time grows with the square of a dotted key's length.
    bare = re.sub(rf"{_TOML_TEXT}|\".*", "", text, flags=re.DOTALL)
    if any(key.count(".") > MOST_LEVELS for key in re.split(r"[\n,=]", bare)):
        raise NfoptError(TOO_DEEP)
    try:
        return tomllib.loads(_TOML_WORD.sub(quoted, text))
    except tomllib.TOMLDecodeError as error:
        problem, _, where = str(error).rpartition(" (at ")
        line = re.match(r"line (\d+)", where)
        if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
            problem = f"a duplicate key; remove one ({problem})"
        elif problem == "Invalid value":
            problem += ". Put quotes around text, and a digit on each side of a decimal point"
        raise _invalid(
            "TOML", problem, text, int(line[1]) if line else text.count("\n") + 1
        ) from None


def _invalid(language: str, problem: str, text: str, line: int) -> NfoptError:
    found = text.split("\n")[line - 1].strip()
    fix = f" {DECIMAL_COMMA}" if re.search(r"[:=]\s*-?\d++,\d", found) else ""
    return NfoptError(f"Not valid {language} in {found[:60]!r}: {problem}.{fix}", line=line)


_PARSERS = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": _parse_toml}
