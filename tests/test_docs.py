"""The README's code runs as it stands, and the manual's after the model of Getting started.

A block whose first line is a comment with a file's name is saved under it. Every YAML block is
checked as a config, and every `nfopt` command is run.
"""

import functools
import re
import shlex
import sys
from pathlib import Path

import jax
import pytest

import nfopt
from nfopt.cli.main import main

ROOT = Path(__file__).parent.parent
START = ROOT / "docs" / "index.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page):
    """Each block's language, and its code with empty lines in front so that line numbers fit."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield block[1], "\n" * text.count("\n", 0, block.start(2)) + block[2]


def run(page, language, code, names):
    if named := re.match(r"\s*# (\w+\.\w+)\n", code):
        Path(named[1]).write_text(code)
    if language == "python" and not named:
        exec(compile(code, page, "exec"), names)
    elif language == "yaml":
        Path("block.yaml").write_text(code)
        assert main(["check", "block.yaml"]) == 0
    elif language == "sh":
        for command in re.findall(r"^nfopt ([^>#\n]*)", code, re.MULTILINE):
            assert main(shlex.split(command)) == 0


@functools.cache
def first_names():
    """Those that the first block of Getting started makes."""
    names = {"__name__": __name__}
    run(START, *next(blocks(START)), names)
    return names


def copied(value):
    """A page may donate its arrays."""
    is_data = isinstance(value, dict | jax.Array)
    return jax.device_put(value, may_alias=False) if is_data else value


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, own_registry, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {name: x if name[0] == "_" else copied(x) for name, x in first_names().items()}
    run(START, *list(blocks(START))[1], names)
    for language, code in blocks(page):
        run(page, language, code, names)
    sys.modules.pop("model", None)
    assert page.name == "checkpoints.md" or "warning" not in capsys.readouterr().err


def test_the_readmes_example_prints_its_table(capsys):
    (_, code), (_, shown), *_ = blocks(ROOT / "README.md")
    exec(code, {"__name__": __name__})
    lines = [line for line in shown.splitlines() if line not in ("", "...")]
    assert [line for line in capsys.readouterr().out.splitlines() if line in lines] == lines


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    listed = re.findall(r"^::: nfopt\.(\w+)$", text, re.MULTILINE)
    listed += re.findall(r"^### (\w+)\n\n`\1\(", text, re.MULTILINE)
    assert sorted(listed) == sorted(nfopt.__all__)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_outside_the_manual_lead_somewhere(name):
    links = re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)", (ROOT / name).read_text("utf-8"))
    assert links
    for file, anchor in links:
        titles = re.findall(r"^#+ (.*)", (ROOT / file).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"\W+", "-", title.lower()) for title in titles)], file
