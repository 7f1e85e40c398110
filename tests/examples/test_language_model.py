"""The language-model example."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.paths import import_from

example = import_from("examples", "language_model")
WORDS = 50
CYCLE = " ".join(f"w{i % WORDS}" for i in range(1000))


def test_words_keep_their_combining_marks(tmp_path):
    (tmp_path / "marks.txt").write_text("हिन्दी cafe\u0301 caf\u00e9, " * 500, "utf-8")
    words = import_from("examples", "text").read_words(tmp_path / "marks.txt")
    assert words[:4] == ["हिन्दी", "caf\u00e9", "caf\u00e9", ","]


@pytest.fixture
def main(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cycle.txt").write_text(CYCLE)
    (tmp_path / "short.txt").write_text("too few words")
    (tmp_path / "latin.txt").write_bytes("déjà vu ".encode("latin-1") * 200)
    (tmp_path / "adamax.yaml").write_text("opt: Adamax")

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["language_model.py", *args])
        example.main()

    return call


def test_it_learns_the_users_text(main, capsys):
    main("--text", "cycle.txt", "--steps", "60", "--plot", "run.svg")
    assert "training loss" in Path("run.svg").read_text()
    out = capsys.readouterr().out
    assert f"900 training words, {WORDS + 1} distinct" in out
    assert 1 <= float(re.search(r"validation perplexity: (\S+)", out)[1]) < 1.5
    sketched, dense = re.search(r"embedding has (\S+) MB \(dense Adam: (\S+) MB", out).groups()
    assert float(sketched) < float(dense) / 2


def test_the_default_text_needs_no_file():
    corpus = example.text.load(None)
    assert len(corpus.train) > 10_000
    assert np.concatenate([corpus.train, corpus.valid]).max() == corpus.vocabulary - 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--text", "missing.txt"], "missing.txt"),
        (["--text", "short.txt"], "has 3 words"),
        (["--text", "latin.txt"], "not UTF-8"),
        (["--text", "cycle.txt", "--config", "missing.yaml"], "missing.yaml"),
        (["--text", "cycle.txt", "--config", "adamax.yaml"], "Adamax.*SparseGrad"),
    ],
)
def test_bad_input_ends_with_a_message(main, args, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        main(*args)


def test_zero_steps_are_refused(main, capsys):
    with pytest.raises(SystemExit, match="2"):
        main("--steps", "0")
    assert "at least 1" in capsys.readouterr().err
