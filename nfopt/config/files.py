"""Parsing YAML, JSON and TOML files into plain data."""

import json
from pathlib import Path
from typing import Any

from nfopt.errors import NfoptError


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
        raise NfoptError("The file is nested too deeply to be a config.") from None


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML, YAMLError

    try:
        # A loader remembers a file's %YAML directive, so each file gets a new one.
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None or problem is None:
            raise NfoptError(f"Not valid YAML: {error}") from None
        is_glob = "alias" in f"{getattr(error, 'context', '')} {problem}"
        fix = ' Put quotes around a glob that starts with *, as in "*/b".' if is_glob else ""
        raise NfoptError(f"Not valid YAML at line {mark.line + 1}: {problem}.{fix}") from None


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
