"""The examples and their configs."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import nfopt
from tests.support.idx_files import write_idx
from tests.support.paths import ROOT, import_from


def run(script, *args):
    command = [sys.executable, script, *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def train(*args):
    return run("examples/train.py", *args)


def final_accuracy(result):
    assert result.returncode == 0, result.stderr
    last_line = result.stdout.splitlines()[-1]
    assert re.fullmatch(r"test accuracy: \d\.\d{3}", last_line)
    return float(last_line.split()[-1])


images = import_from("examples", "images")
convnet = import_from("examples", "convnet").convnet


@pytest.mark.usefixtures("usual_compiler")
def test_main_job_learns_the_digits():
    result = train("--config", "configs/hybrid.yaml", "--devices", 4)
    assert final_accuracy(result) >= 0.98
    assert "SGD_AGC" in result.stdout
    assert "Adam" in result.stdout
    assert "on 4 x cpu" in result.stdout or jax.default_backend() != "cpu"
    assert "600/600" in result.stderr
    assert "warning" not in result.stderr.lower()


@pytest.fixture
def quick_compiles(monkeypatch):
    """For scripts that spend longer compiling than running."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.exhaustive
def test_own_data_of_another_size_with_gaps_in_its_labels(tmp_path):
    rng = np.random.default_rng(0)
    channel = rng.integers(3, size=100)
    pixels = rng.integers(128, size=(100, 5, 7, 3)) + 127 * np.eye(3)[channel][:, None, None]
    data, config = tmp_path / "colours.npz", tmp_path / "short.yaml"
    np.savez(data, images=pixels.astype(np.uint8), labels=np.array([-1, 4, 9])[channel])
    config.write_text(
        "opt: Adam\nlr: {schedule: CosineDecay, min_val: 0, max_val: 0.01, num_steps: 20}"
    )
    options = ("--steps", 25, "--batch-size", 10, "--plot", tmp_path / "run.svg")
    result = train("--data", data, "--config", config, *options)
    assert "lr/default" in (tmp_path / "run.svg").read_text()
    assert final_accuracy(result) == 1
    assert "80 training and 20 test images, 3 classes" in result.stdout
    assert "scaled from 20 updates to 25" in result.stdout


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_pmap_loop_fits_the_sine():
    result = run("examples/pmap_loop.py")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 0.005  # the best straight line has 0.17


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--steps 0", "--steps must be"),
        ("--plot missing/run.png", "a folder that exists"),
        ("--data missing.npz", "error: cannot read missing.npz"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_bad_input_exits_with_a_message(monkeypatch, capsys, args, message):
    # Eight devices, because this process has started with that many.
    monkeypatch.setattr(sys, "argv", ["train.py", "--devices", "8", *args.split()])
    with pytest.raises(SystemExit) as raised:
        import_from("examples", "train").main()
    assert raised.value.code
    assert message in f"{capsys.readouterr().err}{raised.value.code}"


GOOD = {"images": np.zeros((6, 4, 4)), "labels": np.arange(6)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": GOOD["images"], "y": GOOD["labels"]}, r"holds \['x', 'y'\]; save it with"),
        (GOOD | {"images": np.zeros((6, 16))}, r"images \(6, 16\)"),
        (GOOD | {"images": np.zeros((6, 0, 4))}, r"images \(6, 0, 4\)"),
        (GOOD | {"images": np.full((6, 4, 4), np.nan)}, "finite"),
        (GOOD | {"labels": np.arange(5)}, r"labels \(5,\)"),
        (GOOD | {"labels": np.arange(6.0)}, "must be integers, got float64"),
        (GOOD | {"labels": np.arange(6).astype(object)}, "plain arrays"),
        (GOOD | {"labels": np.zeros(6, int)}, "2 classes"),
        ({name: array[:4] for name, array in GOOD.items()}, "at least 5 images"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        images.load(tmp_path / "bad.npz")


def test_other_files_are_refused(tmp_path):
    np.save(tmp_path / "images.npy", GOOD["images"])
    with pytest.raises(ValueError, match=r"images\.npy is not an \.npz file"):
        images.load(tmp_path / "images.npy")


def test_channels_may_come_first(tmp_path):
    last = np.random.default_rng(0).normal(size=(50, 8, 6, 3))
    np.savez(tmp_path / "first.npz", images=last.transpose(0, 3, 1, 2), labels=np.arange(50))
    np.testing.assert_array_equal(images.read_npz(tmp_path / "first.npz")[0], last)


def test_test_images_are_held_out_the_same_way_every_time(tmp_path):
    np.savez(tmp_path / "ids.npz", images=np.ones((50, 2, 2)), labels=np.arange(50))
    first, second = (images.load(tmp_path / "ids.npz") for _ in range(2))
    assert sorted([*first.train.labels, *first.test.labels]) == list(range(50))
    assert first.test.labels.tolist() == second.test.labels.tolist()
    assert np.isfinite(first.train.images).all()  # although no pixel varies


def test_a_folder_of_idx_files_keeps_its_own_test_part(tmp_path):
    (tmp_path := tmp_path / "raw").mkdir()
    (pixels, labels), test = write_idx(tmp_path, 7, 3)
    data = images.load(tmp_path)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([*labels], [*test[1]])
    expected = (test[0] - pixels.mean()) / pixels.std()
    np.testing.assert_allclose(data.test.images[..., 0], expected, atol=1e-5)

    for path in list(tmp_path.glob("train*")):  # as a browser leaves them
        path.with_name(f"{path.name}.crdownload").write_bytes(b"")
        path.rename(f"{path}.gz")
    np.testing.assert_array_equal(images.load(tmp_path).train.images, data.train.images)
    with pytest.raises(ValueError, match="Give the folder that has it"):
        images.load(tmp_path.parent)

    for name, message in (
        ("t10k-labels-idx1-ubyte.gz", "cannot read"),
        ("train-l*.gz", "not a whole"),
    ):
        (file,) = tmp_path.glob(name)
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(ValueError, match=message):
            images.load(tmp_path)
    file.unlink()
    with pytest.raises(ValueError, match="has no file train-labels-idx1-ubyte"):
        images.load(tmp_path)


@pytest.fixture(scope="module")
def params():
    return jax.eval_shape(convnet(10).init, jax.random.key(0), np.zeros((1, 8, 8, 1), np.float32))


def build(params, config):
    """The config's optimizer, and the paths of the model."""
    paths = [f"{module}/{name}" for module in params for name in params[module]]
    model = nfopt.read_model(convnet(10).apply, params, np.zeros((1, 8, 8, 1), np.float32))
    return nfopt.from_config(model, ROOT / "configs" / f"{config}.yaml"), paths


def states_by_path(opt):
    states = opt.states()
    return {
        f"{module}/{name}": states[module][name] for module in states for name in states[module]
    }


def test_hybrid_config_gives_sgd_to_the_kernels_and_adam_to_the_rest(params):
    opt, paths = build(params, "hybrid")
    states = states_by_path(opt)
    for path in paths:
        is_kernel = path.endswith("/w") and path != "head/w"
        buffers = {"momentum"} if is_kernel else {"exp_avg", "exp_avg_sq"}
        assert set(states[path]) == {"step", *buffers}, path


def test_nfnet_config_does_not_clip_the_classifier(params):
    opt, paths = build(params, "nfnet")
    assert {path for path in paths if not opt.get_hyper(path, "clipping")} == {"head/w", "head/b"}


@pytest.mark.parametrize("config", ["nfnet", "adamw", "finetune", "sam", "lookahead"])
@pytest.mark.sampled(2)
def test_config_decays_weights_but_not_gains_or_biases(params, config):
    opt, paths = build(params, config)
    for path in set(paths) & set(states_by_path(opt)):
        assert bool(opt.get_hyper(path, "weight_decay")) == path.endswith("/w"), path


@pytest.mark.parametrize(
    ("config", "wrapper"), [("sam", nfopt.SAM), ("lookahead", nfopt.Lookahead)]
)
def test_config_is_wrapped_as_its_name_says(params, config, wrapper):
    assert isinstance(build(params, config)[0], wrapper)


def test_finetune_config_freezes_the_stem_and_halves_the_rate_with_each_block(params):
    opt, _ = build(params, "finetune")
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params)
    after, _ = opt.step(zeros, jax.tree.map(np.ones_like, zeros), opt.states(), 100)
    scales = {"stem": 0, "block_0": 0.25, "block_1": 0.5, "head": 1}
    for module, arrays in after.items():
        for moved in arrays.values():  # Adam's first step is as long as its rate
            np.testing.assert_allclose(moved, -0.02 * scales[module.split("/")[0]], rtol=1e-4)
