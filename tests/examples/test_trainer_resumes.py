"""The example trainer under signals and kills: a short form of the benchmark kill_and_resume."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT

SCRIPT = ROOT / "benchmarks" / "trained.py"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
@pytest.mark.exhaustive
def test_trainer_ends_as_if_it_had_never_been_stopped():
    trainer = ["--devices", "2", "--parallel", "zero", "--batch-size", "4"]
    command = [
        sys.executable,
        SCRIPT,
        "kill_and_resume",
        "--kills",
        "1",
        "--signals",
        "SIGTERM",
        *trainer,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "equals the unbroken run's bit for bit" in result.stdout
