"""Arrays on the host: those that XLA can use without a copy, and those too large to hold whole."""

import math
from typing import Any

import numpy as np

ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """An array that JAX takes on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned(x: np.ndarray) -> np.ndarray:
    """Return x, or an aligned copy: NumPy makes one in a third of the time that JAX takes."""
    if x.flags.c_contiguous and x.ctypes.data % ALIGNMENT == 0:
        return x
    copy = aligned_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


class OneHotRows:
    """A float32 matrix that is mostly 0s and 1s for categories. Indexing its rows gives an array.

    ``dense`` is its first columns. ``ones`` has the columns, or -1, at which each row is 1.
    """

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, dense: np.ndarray, ones: np.ndarray, width: int) -> None:
        self.dense, self.ones, self.shape = dense, ones, (len(dense), width)
        self.nbytes = 4 * len(dense) * width

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, which: Any) -> np.ndarray:
        rows, *columns = which if isinstance(which, tuple) else (which,)
        if isinstance(rows, int | np.integer):
            return self[[rows]][0, *columns]
        dense, ones = self.dense[rows], self.ones[rows]
        x = aligned_empty((len(dense), self.shape[1]))
        x[:, : dense.shape[1]], x[:, dense.shape[1] :] = dense, 0
        x[np.nonzero(ones >= 0)[0], ones[ones >= 0]] = 1
        return x[:, *columns]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def subset(self, rows: np.ndarray) -> "OneHotRows":
        dense, ones = (part.T.take(rows, 1).T for part in (self.dense, self.ones))
        return OneHotRows(dense, ones, self.shape[1])
