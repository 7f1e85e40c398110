"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import nfopt

PACKAGE = Path(nfopt.__file__).parent
# From the bottom up. A part may import only those before it.
PARTS = [
    *("errors", "names", "arrays", "backend", "schedules", "hypers", "rules", "storage"),
    *("wrappers", "plan", "engine", "optimizers", "interop", "autodiff", "train", "checkpoints"),
    "config",
    *("__init__", "cli", "__main__"),
]


def module_of(dotted):
    """The module in which a dotted name under `nfopt` is found, as a path."""
    path = PACKAGE.joinpath(*dotted.split(".")[1:])
    if path.is_dir():
        return path / "__init__.py"
    return (
        path.with_suffix(".py")
        if path.with_suffix(".py").exists()
        else module_of(dotted.rpartition(".")[0])
    )


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (module_of(name) for name in names if name.split(".")[0] == "nfopt")


GRAPH = {path: set(imports(path)) for path in PACKAGE.rglob("*.py")}


def part(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_no_part_imports_one_above_it():
    assert {part(path) for path in GRAPH} == set(PARTS)
    pairs = {(part(path), part(other)) for path, others in GRAPH.items() for other in others}
    assert [(a, b) for a, b in pairs if PARTS.index(a) < PARTS.index(b)] == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_parts_know_no_particular_rule_or_wrapper():
    rules = {path for path in PACKAGE.glob("rules/*.py") if "\n@register" in path.read_text()}
    wrappers = {
        path for path in PACKAGE.glob("wrappers/*.py") if "\n    key = " in path.read_text()
    }
    assert len(rules) >= 9
    assert len(wrappers) >= 6
    for path, others in GRAPH.items():
        if part(path) in ("storage", "plan", "engine") or path in wrappers:
            assert not others & (rules | wrappers), path
