"""The transformer example and its configs."""

import collections
import math
import subprocess
import sys
import threading

import jax
import pytest
from tensorboardX.proto.event_pb2 import Event

import nfopt
from tests.support.paths import ROOT, import_from
from tests.support.ports import free_port

transformer = import_from("examples", "transformer")


def scalars_in(folder):
    """By name, the steps and values in TensorBoard's file: records of a length and an `Event`."""
    (file,), found = folder.iterdir(), collections.defaultdict(list)
    data = file.read_bytes()
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        for value in event.summary.value:
            found[value.tag].append((event.step, value.simple_value))
    return found


def test_it_learns_a_text_with_the_muon_config(tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("one two three four five six seven " * 100)
    arguments = ["--text", str(tmp_path / "text.txt"), "--steps", "50"]
    arguments += ["--plot", str(plot := tmp_path / "run.svg"), "--log", str(tmp_path / "log")]
    monkeypatch.setattr(sys, "argv", ["transformer.py", *arguments])
    transformer.main()
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert float(last_line.split()[2]) < math.log(7) / 4  # far better than guessing
    assert "lr/" in plot.read_text()
    assert "grad_norm" in plot.read_text()
    logged = scalars_in(tmp_path / "log")
    assert [step for step, _ in logged["update_ratio/hidden"]] == list(range(1, 51))
    assert {value for _, value in logged["batch_weight"]} == {16}
    assert logged["loss"][0][1] > 5 > logged["loss"][-1][1]


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_with_fsdp_two_hosts_and_then_8_devices_end_as_one_device_does(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("one two three four five six seven " * 100)
    common = ["--text", str(tmp_path / "text.txt")]
    saved = [*common, "--parallel", "fsdp", "--checkpoint", str(tmp_path / "run")]
    command = [sys.executable, "-m", "tests.support.transformer_host", str(free_port())]
    hosts = [
        subprocess.Popen([*command, str(index), *saved, "--steps", "4"], cwd=ROOT)
        for index in (0, 1)
    ]
    try:
        assert [host.wait(timeout=240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert nfopt.Checkpoints(tmp_path / "run").steps() == [4]

    def final_loss(arguments, devices):
        monkeypatch.setattr(sys, "argv", ["transformer.py", *arguments, "--steps", "8"])
        return transformer.train(transformer.parse_args(), devices, threading.Event())

    assert final_loss(saved, jax.devices()) == pytest.approx(final_loss(common, []), rel=1e-4)


def test_the_muon_config_gives_muon_the_hidden_matrices_only():
    params = jax.eval_shape(transformer.init_params, jax.random.key(0))
    opt = nfopt.from_config(transformer.read_model(), ROOT / "configs" / "muon.yaml")
    states = jax.eval_shape(opt.init, params)
    for module, arrays in params.items():
        for name in arrays:
            is_hidden = module.startswith("layers") and name == "w"
            assert ("momentum" in states[module][name]) == is_hidden, (module, name)
