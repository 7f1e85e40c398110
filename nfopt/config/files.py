"""Parsing YAML, JSON and TOML files into plain data."""

import json
from pathlib import Path
from typing import Any

from nfopt.errors import NfoptError

MOST_LEVELS = 50
MOST_NODES = 100_000
TOO_DEEP = f"The config is nested over {MOST_LEVELS} levels deep, or refers to itself."


def load(path: Path) -> Any:
    """The data in a config file. Its ending says the format."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise NfoptError(f"A config file's name must end in one of {', '.join(_PARSERS)}.")
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise NfoptError(f"The file cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise NfoptError(f"The file is not Unicode text. Save it as UTF-8. ({error})") from None
    try:
        return parse(text)
    except RecursionError:
        raise NfoptError(TOO_DEEP) from None


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML, YAMLError

    try:
        # A loader remembers a file's %YAML directive, so each file gets a new one.
        _check_yaml(YAML(typ="safe", pure=True).compose(text))
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None or problem is None:
            raise NfoptError(f"Not valid YAML: {error}") from None
        is_glob = "alias" in f"{getattr(error, 'context', '')} {problem}"
        fix = ' Put quotes around a glob that starts with *, as in "*/b".' if is_glob else ""
        raise NfoptError(f"Not valid YAML at line {mark.line + 1}: {problem}.{fix}") from None


def _check_yaml(root: Any) -> None:
    """Refuses what the loader lets through: a duplicate key beside `<<`, and runaway aliases."""
    pending = [] if root is None else [(root, 0)]
    for _ in range(MOST_NODES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MOST_LEVELS:
            raise NfoptError(f"Line {node.start_mark.line + 1}: {TOO_DEEP}")
        if node.id == "sequence":
            pending += [(item, depth + 1) for item in node.value]
        elif node.id == "mapping":
            seen = set()
            for key, value in node.value:
                if key.id != "scalar":
                    raise NfoptError(f"Line {key.start_mark.line + 1}: a key must be plain text.")
                if key.value in seen:
                    raise NfoptError(
                        f"Found duplicate key {key.value!r} at line {key.start_mark.line + 1}. "
                        "Remove one."
                    )
                seen.add(key.value)
                pending.append((value, depth + 1))
    raise NfoptError(f"With its aliases written out, the file has over {MOST_NODES:,} values.")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise NfoptError(f"Not valid JSON at line {error.lineno}: {error.msg}.") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise NfoptError(f"Found duplicate key {key!r}. Remove one.")
        mapping[key] = value
    return mapping


def _parse_toml(text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise NfoptError(f"Not valid TOML: {error}.") from None


_PARSERS = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": _parse_toml}
