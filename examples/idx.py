"""MNIST's file format, in which Fashion-MNIST comes too."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

Part = tuple[np.ndarray, np.ndarray]  # images (N, height, width) and their labels, as bytes


def read_folder(folder: Path) -> tuple[Part, Part]:
    """The training and the test part, from the four files, each of which may be gzipped."""
    parts = []
    for part in ("train", "t10k"):
        images, labels = _read(folder, f"{part}-images", 3), _read(folder, f"{part}-labels", 1)
        if not 0 < len(images) == len(labels):
            raise ValueError(f"{folder} has {len(images)} {part} images and {len(labels)} labels")
        parts.append((images, labels))
    if parts[0][0].shape[1:] != parts[1][0].shape[1:]:
        raise ValueError(f"{folder} has train and t10k images of different sizes")
    return parts[0], parts[1]


def _read(folder: Path, name: str, rank: int) -> np.ndarray:
    found = sorted(filter(Path.is_file, folder.rglob(f"{name}[-.]idx{rank}-ubyte*")))
    found = [path for path in found if path.name.endswith(("-ubyte", "-ubyte.gz"))]
    path = next((path for path in found if path.parent == folder), None)
    if path is None:
        fix = f". Give the folder that has it, such as {found[0].parent}" if found else ""
        raise ValueError(f"{folder} has no file {name}-idx{rank}-ubyte, with or without .gz{fix}")
    try:
        data = path.read_bytes()  # Browsers unpack these files and keep the name.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    start = 4 + 4 * rank
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != start + math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes; download it again")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
