"""Labelled images for the example: scikit-learn's digits, an `.npz` file, or MNIST's four files."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import idx
import numpy as np

HELD_OUT = 5  # one image in this many is kept for the test
MOST_CHANNELS = 4
FORMAT = (
    "save it with np.savez(path, images=..., labels=...), where images has shape "
    "(N, height, width) or (N, height, width, channels) and labels holds N integers"
)


class Split(NamedTuple):
    images: np.ndarray  # float32, (N, height, width, channels)
    labels: np.ndarray  # int32, (N,), from 0


class Dataset(NamedTuple):
    train: Split
    test: Split
    num_classes: int


def load(path: Path | None = None) -> Dataset:
    """Splits the images, the same way every time, and standardizes them by the training part."""
    if path and path.is_dir():  # These files come with a test part of their own.
        first, second = idx.read_folder(path)
        images, labels = map(np.concatenate, zip(first, second, strict=True))
        train, test = np.split(np.arange(len(labels)), [len(first[1])])
    else:
        images, labels = read_digits() if path is None else read_npz(path)
        order = np.random.RandomState(0).permutation(len(labels))  # a stream NumPy never changes
        test, train = np.split(order, [len(labels) // HELD_OUT])
    images = images.reshape(*images.shape[:3], -1).astype(np.float32)
    classes, labels = np.unique(labels, return_inverse=True)
    labels = labels.astype(np.int32)

    mean = images[train].mean((0, 1, 2), dtype=np.float64)
    std = images[train].std((0, 1, 2), dtype=np.float64)
    images -= mean
    images /= np.where(std > 0, std, 1)
    return Dataset(
        Split(images[train], labels[train]), Split(images[test], labels[test]), len(classes)
    )


def read_digits() -> tuple[np.ndarray, np.ndarray]:
    """The 1,797 handwritten 8 x 8 digits that install with scikit-learn."""
    from sklearn.datasets import load_digits  # slow to import, and of no use to other data

    digits = load_digits()
    return digits.images, digits.target


def read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the file's `images` and `labels`, or raises a ValueError that says what is wrong."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = archive.files
            images, labels = archive.get("images"), archive.get("labels")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not an .npz file of plain arrays; {FORMAT}") from error

    if not isinstance(images, np.ndarray) or not isinstance(labels, np.ndarray):
        raise ValueError(f"{path} holds {names}; {FORMAT}")
    if images.ndim not in (3, 4) or 0 in images.shape[1:] or labels.shape != images.shape[:1]:
        raise ValueError(f"{path} has images {images.shape} and labels {labels.shape}; {FORMAT}")
    if images.dtype.kind not in "biuf" or not np.isfinite(images).all():
        raise ValueError(f"{path}: images must hold finite real numbers only")
    if labels.dtype.kind not in "biu":
        raise ValueError(f"{path}: labels must be integers, got {labels.dtype}")
    if len(labels) < HELD_OUT or len(np.unique(labels)) < 2:
        raise ValueError(f"{path} needs at least {HELD_OUT} images, of at least 2 classes")
    if images.ndim == 4 and images.shape[1] <= MOST_CHANNELS < min(images.shape[2:]):
        images = images.transpose(0, 2, 3, 1)  # Channels first, as PyTorch keeps them.
    return images, labels


def batches(split: Split, size: int, seed: int) -> Iterator[Split]:
    """Endless shuffled batches, each image moved by up to a pixel."""
    rng = np.random.default_rng(seed)
    queue = np.empty(0, int)
    while True:
        while len(queue) < size:
            queue = np.concatenate([queue, rng.permutation(len(split.labels))])
        chosen, queue = queue[:size], queue[size:]
        yield Split(jitter(split.images[chosen], rng), split.labels[chosen])


def jitter(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shifts each image by a random fraction of a pixel along its height and its width."""
    for axis in (1, 2):
        index = np.arange(images.shape[axis])
        before, after = (images.take(index + step, axis, mode="clip") for step in (-1, 1))
        shift = rng.uniform(-1, 1, (len(images), 1, 1, 1)).astype(np.float32)
        images = images + np.abs(shift) * (np.where(shift > 0, before, after) - images)
    return images
