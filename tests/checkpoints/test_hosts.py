"""Two real processes on 127.0.0.1: what goes wrong on one host stops both."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

import nfopt
from tests.support.paths import ROOT
from tests.support.ports import free_port

WORKER = "tests.support.checkpoint_host"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_failure_or_an_early_signal_on_one_host_stops_all(tmp_path):
    # gRPC would send even loopback traffic through a proxy.
    env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    port, logs = free_port(), [tmp_path / f"host_{index}.log" for index in range(2)]
    with contextlib.ExitStack() as stack:
        hosts = []
        for index, log in enumerate(logs):
            command = [sys.executable, "-m", WORKER, str(index), str(port), tmp_path]
            output = stack.enter_context(log.open("w"))
            host = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=output, stderr=subprocess.STDOUT
            )
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for host in hosts:
                host.wait(200)
        codes = [host.poll() for host in hosts]
    assert codes == [0, 0], "\n".join(log.read_text()[-4000:] for log in logs)

    culprits = {
        "claim": 0,
        "first_write": 0,
        "write": 1,
        "late_write": 1,
        "merge": 0,
        "publish": 0,
        "read": 1,
        "aside": 0,
        "rollback": 0,
    }
    for index in range(2):
        seen = json.loads((tmp_path / f"host_{index}.json").read_text())
        for name, culprit in culprits.items():
            assert "broken" in seen[name], name
            assert f"On host {culprit}" in seen[name] or index == culprit, name
        assert "hosts differ at 'step'" in seen["apart"]
        assert (seen["saved"], seen["older"], seen["last"]) == ([1, 2], 1, [1, 3])
        assert "hosts differ at 'epoch'" in seen["other_number"]
        assert "hosts differ at 'order'" in seen["other_array"]
        assert "hosts differ at 'host_0', 'host_1'" in seen["other_keys"]
        assert "hosts differ at 'step'. Roll back" in seen["other_step"]
        assert seen["dict"] == [[3], 1, [0], [[2 * index + step] for step in (1, 2, 1)]]
        assert (seen["rows"], seen["first_row"]) == ([True, True], [0, 0, 7, 3])
        assert "hosts differ at 'params/w'" in seen["params_by_host"]
        assert "devices differ at 'params/w'" in seen["params_on_one"]
        assert "hosts differ at 'rng'" in seen["own_key"]
        assert seen["signal"] == "stopped at step 0, before training"
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"1", "3", "damaged"}
    assert nfopt.Checkpoints(tmp_path / "at_exit").restore().params["w"].tolist() == [1, 2, 3, 4]
