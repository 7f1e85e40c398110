"""The example that fine-tunes a GPT-2, on weights that need no network."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.data import record_gpt2
from tests.support import recordings
from tests.support.paths import import_from

RECORDING = recordings.load("gpt2.json")
LETTERS = "abcdefghijklmnopqrstuv"
finetune_lm, gpt2, pretrained = (
    import_from("examples", name) for name in ("finetune_lm", "gpt2", "pretrained")
)


def case(name="usual"):
    return gpt2.Config.of(record_gpt2.CONFIGS[name]), record_gpt2.weights(RECORDING[name]["shapes"])


@pytest.fixture
def folder(tmp_path):
    """A model as `transformers` saved them before there was a tokenizer.json."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(record_gpt2.TINY | {"model_type": "gpt2"}))
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(LETTERS)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    save_file(case()[1], folder / "model.safetensors")
    return folder


@pytest.fixture
def run(folder, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("abcdefg" * 100)
    (config := tmp_path / "config.yaml").write_text(
        re.sub(r"max_val: [\w.-]+", "max_val: 0.05", finetune_lm.DEFAULT_CONFIG.read_text())
    )

    def main(*args):
        files = {"model": folder, "text": text, "config": config, "output": tmp_path / "out"}
        finetune_lm.main([*(f"--{key}={x}" for key, x in files.items()), *map(str, args)])
        return capsys.readouterr().out

    return main


@pytest.mark.parametrize("name", record_gpt2.CONFIGS)
@pytest.mark.sampled(2)
def test_the_model_gives_the_logits_of_transformers_and_its_weights_back(name):
    config, weights = case(name)
    params = gpt2.from_torch(config, weights)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(gpt2.gpt2(config).apply)(params, gpt2.probe(config))
    np.testing.assert_allclose(logits[0, -1], RECORDING[name]["logits"], atol=2e-5)
    np.testing.assert_equal(gpt2.to_torch(params), weights)


def test_weights_may_be_in_shards_of_16_bits_with_old_names(folder):
    weights = {key.removeprefix("transformer."): x for key, x in case()[1].items()}
    narrow = {key: x.astype(jnp.bfloat16) for key, x in weights.items()}
    (folder / "model.safetensors").unlink()
    extras = {"h.0.attn.bias": np.ones((1, 1, 16, 16)), "lm_head.weight": narrow["wte.weight"]}
    save_file(narrow, folder / "model-00001-of-00002.safetensors")
    save_file(extras, folder / "model-00002-of-00002.safetensors")
    found = gpt2.to_torch(pretrained.load(str(folder)).params)
    np.testing.assert_equal(found, {f"transformer.{k}": np.float32(x) for k, x in narrow.items()})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "bert"}, "not a GPT-2: its model_type is 'bert'"),
        ({"n_layer": 4}, r"h\.3\..* is missing or differs"),
        ({"n_layer": 2}, r"no place for h\.2\."),
        ({"tie_word_embeddings": False}, r"lm_head\.weight is missing"),
        ({"activation_function": "mish"}, "add 'mish' to ACTIVATIONS"),
    ],
)
def test_another_model_is_refused(run, folder, keys, message):
    (folder / "config.json").write_text(json.dumps(record_gpt2.TINY | keys))
    with pytest.raises(SystemExit, match=message):
        run()


def test_it_writes_over_nothing_and_needs_enough_text(run, folder):
    with pytest.raises(SystemExit, match="model is not empty; name a new folder"):
        run("--output", folder)
    (short := folder / "short.txt").write_text("abc")
    with pytest.raises(SystemExit, match="the text has 3 tokens; give 170"):
        run("--text", short)
    with pytest.raises(SystemExit, match=r"config\.json is not a folder"):
        run("--model", folder / "config.json")
    (folder / "vocab.json").unlink()
    with pytest.raises(SystemExit, match="has no tokenizer"):
        run()


@pytest.mark.slow
def test_it_learns_and_writes_what_it_evaluated(run, tmp_path):
    def perplexities(output):
        return [float(x) for x in re.findall(r"perplexity \w+: (.*)", output)]

    before, after = perplexities(output := run())
    assert before > 10 > 1.5 > after  # Guessing among the text's letters gives 7.
    assert float(re.search(r"held ([\d.]+) bytes", output)[1]) < 6.1  # Nothing is factored here.
    saved = load_file(tmp_path / "out" / "model.safetensors")
    assert {key: list(x.shape) for key, x in saved.items()} == RECORDING["usual"]["shapes"]
    again = run("--model", tmp_path / "out", "--output", tmp_path / "again", "--steps", 2)
    assert perplexities(again)[0] == after


@pytest.mark.exhaustive
def test_the_benchmark_searches_a_rate_for_each_recipe(folder, tmp_path, monkeypatch, capsys):
    benchmark = import_from("benchmarks", "training.finetune")
    monkeypatch.setattr(benchmark, "FIRST_RATE", 0.05)
    (text := tmp_path / "text.txt").write_text("abcdefg" * 100)
    benchmark.main([f"--train={text}", f"--valid={text}", f"--model={folder}", "--steps=20"])
    rows = [x.split(" | ") for x in capsys.readouterr().out.splitlines() if x[:1] == "|"][2:]
    assert [row[0][2:] for row in rows] == list(benchmark.RECIPES)
    assert max(float(row[2].strip("*")) for row in rows) < np.log(7)
    assert float(rows[0][4]) == pytest.approx(12, abs=0.01)
