"""The example that tunes a narrow transformer for a wide one."""

import sys

from tests.support.paths import import_from

transfer = import_from("examples", "transfer")


def test_it_trains_the_wide_model_at_the_narrow_ones_best_rate(tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("one two three four five six seven " * 60)
    arguments = ["--text", str(tmp_path / "text.txt"), "--plot", str(plot := tmp_path / "a.svg")]
    arguments += ["--widths", "16", "32", "--steps", "10", "--rates", "1e-6", "0.02"]
    monkeypatch.setattr(sys, "argv", ["transfer.py", *arguments])
    transfer.main()
    _, winner, carried, plain, _ = capsys.readouterr().out.splitlines()
    assert (
        f"{winner.removeprefix('width 32 with tuned_on, at the winner 0.02: ')} at 0.02" in carried
    )
    assert carried.split(":")[1] != plain.split(":")[1]
    assert "tuned_on" in plot.read_text()
