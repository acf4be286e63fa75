"""What the kernels need to know about the processor."""

import functools
import os
from typing import NamedTuple

import numpy as np

from jnn.host import usable_cores


class Machine(NamedTuple):
    vector_bytes: int
    registers: int  # how many hold vectors
    cores: int

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def tiles(self) -> dict[int, tuple[int, ...]]:
        """The product's register tiles: for each width in vectors, the heights, tallest last.

        A tile leaves a register for each vector of B and one for A. Nine rows fit 3x3 kernels.
        """
        if self.registers < 32:
            return {1: (8, 9), 2: (3, 6), 3: (4,)}
        return {1: (8, 9), 2: (5, 9), 3: (4, 8), 4: (2, 6)}


AVX512, AVX2, NEON = (64, 32), (32, 16), (16, 32)
"""Vector bytes and registers. LLVM can compile any of them for any processor."""


@functools.cache
def processor() -> tuple[str, str]:
    """LLVM's name for this processor, and its features. Numba's settings override them."""
    from llvmlite import binding

    name = os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name())
    features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


@functools.cache
def this_machine() -> Machine:
    features = processor()[1].split(",")
    vectors = AVX512 if "+avx512f" in features else AVX2 if "+avx" in features else NEON
    return Machine(*vectors, usable_cores())
