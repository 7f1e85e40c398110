"""The fine-tuning example, on weights that need no network."""

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.data import record_resnet
from tests.support import recordings
from tests.support.paths import import_from

RECORDING = recordings.load("timm_resnet.json")
resnet = import_from("examples", "resnet")


@pytest.fixture(scope="module")
def weights():
    return record_resnet.weights(RECORDING["shapes"])


def test_the_net_gives_timms_logits(weights):
    apply = jax.jit(resnet.resnet(10).apply, static_argnums=3)
    with jax.default_matmul_precision("highest"):
        logits, _ = apply(*resnet.from_torch(weights), resnet.probe(), False)
    np.testing.assert_allclose(logits, RECORDING["logits"], rtol=1e-4, atol=1e-4)


def test_another_nets_weights_are_named(weights):
    with pytest.raises(ValueError, match=r"layer1\.0\.conv1\.weight is missing or differs"):
        resnet.from_torch(weights | {"layer1.0.conv1.weight": np.ones((64, 64, 1, 1))})
    with pytest.raises(ValueError, match=r"no place for layer1\.2\.conv1\.weight"):
        resnet.from_torch(weights | {"layer1.2.conv1.weight": np.ones((64, 64, 3, 3))})


@pytest.mark.slow
def test_it_learns_in_both_stages(weights, tmp_path, monkeypatch, capsys):
    finetune = import_from("examples", "finetune")
    monkeypatch.setattr(finetune, "SIDE", 8)
    monkeypatch.setattr(finetune, "BATCH_SIZE", 8)
    save_file(weights, file := tmp_path / "model.safetensors")
    labels = np.arange(40) % 2
    pixels = np.random.default_rng(0).normal(labels[:, None, None], 0.01, (40, 4, 4))
    np.savez(data := tmp_path / "shades.npz", images=pixels, labels=labels)
    finetune.main(["--weights", str(file), "--data", str(data), "--head-steps=40", "--steps=3"])
    lines = capsys.readouterr().out.splitlines()
    assert [lines[0], lines[-1]] == [
        "test accuracy, with a new head: 1.000",
        "test accuracy: 1.000",
    ]
    assert any("conv1/w (lr x 0.33)" in x for x in lines)
