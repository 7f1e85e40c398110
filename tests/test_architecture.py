"""Imports point one way and parts keep to themselves."""

import ast
import graphlib
import re
from pathlib import Path

import nfopt
from nfopt.wrappers.base import WRAPPERS
from tests.support.paths import ROOT

PACKAGE = Path(nfopt.__file__).parent
# From the bottom up. A part may import only those before it.
PARTS = [
    *("errors", "names", "arrays", "jaxprs", "backend", "schedules", "hypers", "rules", "storage"),
    *(
        "modifiers",
        "wrappers",
        "plan",
        "engine",
        "compat",
        "optimizers",
        "nfnets",
        "interop",
        "autodiff",
        "train",
    ),
    *("checkpoints", "config"),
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
        path for path in PACKAGE.glob("wrappers/**/*.py") if "\n    key = " in path.read_text()
    }
    assert len(rules) >= 9
    assert len(wrappers) >= 6
    for path, others in GRAPH.items():
        if part(path) in ("storage", "plan", "engine") or path in wrappers:
            assert not others & (rules | wrappers), path


def nodes(path, kind):
    return [x for x in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(x, kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_made(path):
    """The private attributes, functions and classes that a module defines."""
    made = {x.name for x in nodes(path, ast.FunctionDef | ast.ClassDef)}
    made |= {x.id for x in nodes(path, ast.Name) if isinstance(x.ctx, ast.Store)}
    made |= {x.attr for x in nodes(path, ast.Attribute) if isinstance(x.ctx, ast.Store)}
    return set(filter(is_private, made))


def private_names_used(path):
    used = {x.attr for x in nodes(path, ast.Attribute) if getattr(x.value, "id", "") != "self"}
    used |= {x.name for x in nodes(path, ast.alias)}
    calls = [x for x in nodes(path, ast.Call) if getattr(x.func, "id", "").endswith("attr")]
    used |= {x.args[1].value for x in calls if isinstance(x.args[1], ast.Constant)}
    return set(filter(is_private, used))


def test_no_part_uses_anothers_private_members():
    made = {name: set() for name in PARTS}
    for path in GRAPH:
        made[part(path)] |= private_names_made(path)
    ours = set().union(*made.values())
    assert "_nfopt_engine" in made["optimizers"]
    strays = {path.name: (private_names_used(path) & ours) - made[part(path)] for path in GRAPH}
    assert {name: found for name, found in strays.items() if found} == {}


def test_only_one_part_reads_jaxprs_and_only_the_backend_has_forms_for_a_compiler():
    def parts_with(pattern):
        return {part(x) for x in GRAPH if re.search(pattern, x.read_text("utf-8"))}

    assert parts_with(r"make_jaxpr|\.jaxpr\b|\.eqns\b|\.primitive\b") == {"jaxprs"}
    assert parts_with(r"by_platform|platform_dependent") == {"backend"}
    barriers = {x for x in GRAPH if "lax.optimization_barrier" in x.read_text("utf-8")}
    assert set(map(part, barriers - {PACKAGE / "jaxprs/graph.py"})) == {"backend"}  # for remat
    assert parts_with(r"jax\._src|jax\.interpreters|eval_jaxpr") == set()


def test_the_core_names_no_wrapper():
    core = ("storage", "plan", "engine", "train", "checkpoints")
    for path in (path for path in GRAPH if part(path) in core):
        assert not {x.value for x in nodes(path, ast.Constant)} & WRAPPERS.keys(), path


def test_tests_mirror_the_package_and_import_no_test():
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders == packages | {"benchmarks", "examples"}
    for path in (*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")):
        imported = [ast.unparse(x) for x in nodes(path, ast.Import | ast.ImportFrom)]
        assert [line for line in imported if re.search(r"\btest_", line)] == [], path
