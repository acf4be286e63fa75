"""The data that comes with jnn."""

from pathlib import Path

import numpy as np

from jnn.datasets.idx import read_idx_split
from jnn.memory import aligned_empty

Pair = tuple[np.ndarray, np.ndarray]

MNIST_FOLDER = Path(__file__).parent / "data"


def mnist() -> tuple[Pair, Pair]:
    """Return ``(train, test)``, each float32 images (N, 28, 28, 1) in [0, 1] and int32 labels.

    MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges.
    """
    return mnist_split("train"), mnist_split("test")


def mnist_split(split: str) -> Pair:
    raw = read_idx_split(MNIST_FOLDER, split)
    assert raw is not None
    images = raw.x[..., None]
    return np.divide(images, np.float32(255), aligned_empty(images.shape)), raw.y.astype(np.int32)


def xor() -> tuple[Pair, Pair]:
    """Return ``(train, test)``, both the four rows of XOR: float32 inputs (4, 2), int32 labels."""
    x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32), np.array([0, 1, 1, 0], np.int32)
    return (x, y), (x.copy(), y.copy())
