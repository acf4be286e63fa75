"""Host memory that XLA's CPU backend can use without a copy."""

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
