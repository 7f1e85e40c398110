"""The benchmarks compare like with like, and judge their figures rightly. No time is judged."""

import dataclasses
import json
import math
import subprocess
import sys

import jax
import numpy as np
import pytest

from nfopt.rules.registry import RULES
from nfopt.wrappers.base import WRAPPERS
from tests.support.paths import ROOT, import_from

models = import_from("benchmarks", "common.models")
benchmark = import_from("benchmarks", "times.updates")
peers = import_from("benchmarks", "common.peers")
on_device = import_from("benchmarks", "on_device")
train_step = import_from("benchmarks", "times.train_steps")


@pytest.mark.parametrize(
    ("model", "arrays", "parameters"),
    [("resnet50", 161, 25_557_032), ("gpt", 76, 81_912_576), ("tiny", 1000, 36_000)],
)
def test_benchmark_models_have_their_true_sizes(model, arrays, parameters):
    """The first two are the sizes of torchvision's ResNet-50 and of DistilGPT2."""
    shapes = [shape for module in models.MODELS[model]().values() for shape in module.values()]
    assert (len(shapes), sum(map(math.prod, shapes))) == (arrays, parameters)


@pytest.fixture
def small_model(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # only fair compile times need it
    shapes = {"stem": {"w": (3, 3, 2, 4), "b": (4,)}, "head": {"w": (4, 2)}}
    monkeypatch.setattr(benchmark, "STREAM_BYTES", 2**10)
    return models.params_and_grads(shapes)


def given_times(*ms):
    def take_turns(peers, *options):
        return np.array(ms[: len(peers) - 1] + ms[-1:], float)[:, None] / 1000

    return take_turns


@pytest.mark.parametrize("name", [name for name, row in benchmark.ROWS.items() if row.equivalent])
@pytest.mark.sampled(3)
def test_benchmark_row_agrees_with_optax(monkeypatch, small_model, name):
    monkeypatch.setattr(benchmark, "take_turns", given_times(2, 3, 5, 1))
    (result,) = benchmark.measure(benchmark.ROWS[name], "gpt", *small_model, rounds=1)
    is_missed = name in ("sgd", "agc", "fromage", "clip")  # Their targets are 2.5 and more.
    assert benchmark.over_optax(result) == (
        "**1.50 (1.50 to 1.50)**" if is_missed else "1.50 (1.50 to 1.50)"
    )


@pytest.mark.parametrize("name", benchmark.ROWS)
@pytest.mark.sampled(3)
def test_every_row_lowers_for_a_tpu(small_model, name):
    init, step = benchmark.ROWS[name].updates(small_model[0])["nfopt"]
    args = (*small_model, jax.eval_shape(init, small_model[0]))
    exported = jax.export.export(jax.jit(step), platforms=["tpu"])(*args)
    assert [x.shape for x in exported.out_avals] == [x.shape for x in jax.tree.leaves(args[::2])]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_quick_run_on_a_device_writes_its_checks_and_times(monkeypatch, tmp_path):
    monkeypatch.setattr(benchmark, "STREAM_BYTES", 2**10)
    assert on_device.main([str(tmp_path / "results.json"), "--quick"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    passed = {check["name"] for check in results["checks"] if check["passed"]}
    assert passed >= {*RULES, *WRAPPERS, "bfloat16 state", "int8 state", "sparse rows", "sketch"}
    inside, usual = (x["last_loss"] for x in results["in_backward"])
    assert inside == pytest.approx(usual, rel=1e-2)
    timed = results["train_steps"] + results["updates"]
    assert [set(x["ms"]) - {"PyTorch"} for x in timed] == [{"nfopt", "optax"}] * 4


def test_a_check_on_a_device_fails_for_a_wrong_rule(monkeypatch):
    monkeypatch.setattr("nfopt.rules.adam.bias_correction", lambda beta, t: 1 - beta ** (t + 1))
    check = on_device.CHECKS["AdamW"]
    assert check.error() > 100 * check.tolerance


def test_the_run_on_a_device_needs_no_peer():
    hidden = dict.fromkeys(["optax", "torch", "haiku", "tree", "ruamel"])
    code = (
        f"import sys; sys.modules.update({hidden}); import on_device; from common import models;"
        "print(*on_device.ROWS['clip'].updates(models.abstract(models.gpt())))"
    )
    found = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT / "benchmarks", text=True
    )
    assert found.split() == ["nfopt"]


def test_the_table_has_the_limit_packed_states_and_a_chart(monkeypatch, small_model, tmp_path):
    monkeypatch.setattr(benchmark, "take_turns", given_times(8, 1, 4, 5, 2))
    usual, packed = benchmark.measure(benchmark.ROWS["clip"], "tiny", *small_model, rounds=1)
    cells = [[show(r) for show in benchmark.COLUMNS.values()] for r in (usual, packed)]
    assert [line[2:4] for line in cells] == [["8", "4"], ["1", "4"]]
    # 84 numbers: p, m and v read and written, and g read twice; and four counts.
    assert usual.seconds["limit"] == pytest.approx((84 * 4 * 8 + 32) / (3 * 2**10 / 0.002))
    assert benchmark.mean_speedups([usual, packed]).endswith("tiny **0.50**; tiny, packed 4.00.")
    benchmark.plot([usual, packed], tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
def test_the_train_steps_agree(small_model):
    def loss(params, key, batch):
        return sum(((p - batch.mean()) ** 2).sum() for p in jax.tree.leaves(params))

    task = train_step.Task(loss, small_model[0], np.arange(4.0), benchmark.ROWS["sgd"])
    ours, theirs = train_step.with_nfopt(task, 2), train_step.with_optax(task, 2)
    ours.run(2), theirs.run(2)
    np.testing.assert_allclose(ours.params["head"]["w"], theirs.params["head"]["w"], rtol=1e-5)


@pytest.mark.parametrize(
    ("pair", "left_out"),
    [
        (benchmark.ROWS["agc"], "weight_decay"),
        (benchmark.ROWS["adamw"], "weight_decay"),
        (benchmark.ROWS["clip"], "clip_norm"),
        (peers.with_lookahead(2), "lookahead"),
        (benchmark.ROWS["accumulate"], "accumulate"),
    ],
)
def test_benchmark_refuses_peers_that_do_different_work(small_model, pair, left_out):
    lazy = dataclasses.replace(pair, config=pair.config | {left_out: None})
    with pytest.raises(SystemExit, match="nfopt and optax differ"):
        lazy.checked_peers(*small_model)


def test_a_comparison_is_judged_by_its_median_ratio(monkeypatch, capsys):
    timing = import_from("benchmarks", "common.timing")
    monkeypatch.setattr(
        timing, "take_turns", lambda *a, **k: np.array([[2, 3, 40], [2, 2, 2]]) / 1e3
    )
    for most in (1.5, 1.4):
        timing.print_comparison("a / b", (None, None), 3, most)
    met, missed = capsys.readouterr().out.splitlines()
    assert met == "| a / b | 3 / 2 | 1.50 (1.25 to 10.75) | at most 1.5 |"
    assert missed.endswith("| **at most 1.4** |")
