"""The long benchmarks, for a few steps each, and how they choose and keep their runs."""

import json
import math

import jax
import numpy as np
import pytest

import nfopt
from tests.support.idx_files import write_idx
from tests.support.paths import ROOT, import_from

convergence, language, published, recipes, sam, spikes, transfer, tuning = (
    import_from("benchmarks", f"training.{name}")
    for name in (
        *("convergence", "language", "published", "recipes", "sam_label_noise", "spikes"),
        *("transfer", "tuning"),
    )
)
TINY = language.transformer.Size(vocabulary=8, width=8, layers=1)


def rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [[x.strip() for x in line.split("|")[1:-1]] for line in lines if line[:1] == "|"][2:]


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text("one two three four five six seven " * 60)
    return ["--train", str(file), "--valid", str(file)]


def test_the_grid_grows_until_the_best_is_inside_it():
    tried = set()

    def loss(setting):
        tried.add((setting["a"], setting["b"]))
        return math.nan if setting["b"] > 1 else abs(math.log2(setting["a"] / 8)) + 1 / setting["b"]

    assert tuning.search(loss, {"a": 1, "b": 1}) == ({"a": 8, "b": 1}, 1)
    assert tried == {(a, b) for a in (0.5, 1, 2, 4, 8, 16) for b in (0.5, 1, 2)}
    with pytest.raises(SystemExit, match="still on the edge"):
        tuning.search(lambda setting: setting["a"], {"a": 1})


@pytest.mark.parametrize(
    ("loss", "expected"), [(2.5, (150, "")), (4, (100, "at most ")), (0, (400, "over "))]
)
def test_steps_to_a_loss_are_interpolated_or_marked_as_bounds(loss, expected):
    assert convergence.steps_to(loss, [100, 200, 400], np.array([3.0, 2.0, 1.0])) == expected


def test_a_descent_takes_exactly_its_runs_and_finds_a_valley():
    tried = []

    def loss(point):
        tried.append(point)
        return abs(math.log2(point.lr / 8)) + abs(point.momentum - 0.6) + abs(point.decay - 0.1)

    best = tuning.descend(loss, recipes.Setting(1), language.moved, 25)
    assert (best.lr, best.momentum, best.decay) == (8, 0.6, 0.1)
    assert len(tried) == len(set(tried)) == 25


def test_the_language_benchmarks_choose_on_one_text_and_reuse_their_runs(
    text, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(language.SIZES, "0.23M", TINY)
    results = tmp_path / "runs.jsonl"
    common = [*text, "--steps", "8", "--seeds", "1", "--runs", "3", "--recipes", "AdamW"]
    convergence.main([*common, "--results", str(results)])
    ((_, setting, _, loss, *_),) = first = rows(capsys)
    *tuning_runs, last = map(json.loads, results.read_text().splitlines())
    best = min(tuning_runs, key=lambda x: x["result"]["loss"])
    assert [x["run"]["seed"] for x in (*tuning_runs, last)] == [0, 0, 0, 1]
    assert (last["run"]["groups"], loss) == (
        best["run"]["groups"],
        f"{last['result']['loss']:.3f} ± 0.000",
    )
    assert float(setting.split(",")[0]) == best["run"]["groups"]["hidden"]["lr"]

    monkeypatch.delattr(language.Trainer, "_train")
    convergence.main([*common, "--results", str(results)])
    assert rows(capsys) == first


def test_the_transfer_benchmark_sweeps_both_widths(text, monkeypatch, capsys):
    monkeypatch.setitem(language.SIZES, "0.23M", TINY)
    options = ["--steps", "8", "--runs", "1", "--recipes", "AdamW", "--widths", "8", "16"]
    transfer.main([*text, *options])
    carried, plain = rows(capsys)
    assert (carried[:2], plain[:2], carried[2]) == (["AdamW", "yes"], ["AdamW", "no"], plain[2])
    assert carried[5] != plain[5]


@pytest.mark.parametrize("name", recipes.RECIPES)
@pytest.mark.sampled(8)
def test_each_of_a_recipes_five_settings_changes_its_run(name, text, monkeypatch):
    monkeypatch.setitem(language.SIZES, "0.23M", TINY)
    task = language.Task(language.make_parser("test").parse_args(text))
    trainer, start = language.Trainer(task, recipes.RECIPES[name]), recipes.RECIPES[name].start
    settings = [start, *(language.moved(start, axis, 2) for axis in range(5))]
    assert len({trainer.run(0, x, 12)["loss"] for x in settings}) == 6


@pytest.mark.parametrize("file", recipes.SHIPPED)
def test_a_shipped_config_is_the_recipe_that_was_measured(file):
    name, setting = recipes.SHIPPED[file]
    shapes = jax.eval_shape(language.transformer.init_params, jax.random.key(0))
    shipped, measured = (
        nfopt.from_config(language.transformer.read_model(), source)
        for source in (ROOT / "configs" / file, recipes.RECIPES[name].config(setting))
    )
    assert jax.eval_shape(shipped.init, shapes) == jax.eval_shape(measured.init, shapes)
    assert shipped.max_norm == measured.max_norm
    for path in (f"{module}/{key}" for module in shapes for key in shapes[module]):
        ours, theirs = (opt.get_opt_params(path, 100) for opt in (shipped, measured))
        assert float(ours.pop("lr")) == pytest.approx(theirs.pop("lr")), path
        assert ours == theirs, path


def test_the_published_runs_learn(tmp_path, monkeypatch, capsys):
    write_idx(tmp_path, 64, 10, side=4)
    monkeypatch.setattr(published, "BATCH_SIZE", 4)
    monkeypatch.setattr(published, "ROWS", dict([*published.ROWS.items()][:1]))
    published.main([str(tmp_path), "--epochs", "5", "--seeds", "1"])
    assert rows(capsys)[0][3:] == ["**100.0 ± 0.0**", "90.7"]


def test_sam_and_sgd_get_as_many_gradients_on_labels_of_which_40_percent_are_wrong(
    tmp_path, monkeypatch
):
    labels = np.arange(1000) % 10
    assert np.mean(sam.noisy(labels, 0) != labels) == 0.4
    write_idx(tmp_path, 384, 10, side=4)
    monkeypatch.setattr(sam, "TRAIN_SIZE", 256)
    data, runs = sam.load(tmp_path), sam.saved.Saved(None)
    sgd, by_8 = sam.Method(data, None, 2, runs), sam.Method(data, 8, 4, runs)
    assert sgd.epochs == by_8.epochs
    assert sgd.run({"lr": 0.1}, 0) == by_8.run({"lr": 0.1, "rho": 0.0}, 0)
    assert sgd.run({"lr": 0.1}, 0)["test"] == 100


def test_the_spikes_benchmark_corrupts_the_steps_that_it_names():
    batches = spikes.stream(np.arange(100), 0, {1})
    assert [len(np.unique(next(batches))) == 1 for _ in range(3)] == [False, True, False]


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulates its devices")
def test_several_devices_end_where_one_does_and_a_plain_pmean_does_not(capsys):
    import_from("benchmarks", "training.devices").main(["--steps", "10"])
    *ours, by_hand = (float(row[2]) for row in rows(capsys))
    assert len(ours) == 5
    assert max(ours) < 1e-5 < 1e-3 < by_hand
