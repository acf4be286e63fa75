"""MNIST, XOR, and users' own files as arrays ready to train on."""

from jnn.datasets.bundled import mnist, xor
from jnn.datasets.idx import read_idx
from jnn.datasets.loading import Dataset, load
from jnn.datasets.preprocessing import Preprocessing
from jnn.datasets.splits import hold_out

__all__ = ["Dataset", "Preprocessing", "hold_out", "load", "mnist", "read_idx", "xor"]
