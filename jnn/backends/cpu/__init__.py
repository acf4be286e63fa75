"""Kernels for the CPU. Each has the name and the arguments of a function in `backends.plain`.

A kernel writes a `plan`: calls of a few `routines`, which Numba compiles, on tables of offsets.
XLA hands the plan to the `runtime`, which shares it out between XLA's threads.

A kernel returns its plain function's arrays in order, in any shape, or raises `Declined`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jnn.backends.cpu import attention, conv, dense, passes, recurrent, statistics
from jnn.backends.cpu.library import Declined
from jnn.backends.plain import MatmulSettings

__all__ = ["KERNELS", "Declined", "warm_up"]

KERNELS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (attention, conv, dense, passes, recurrent, statistics)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__
}


def warm_up() -> None:
    """Load, or compile, what every kernel needs: the runtime and the product."""
    square = jax.ShapeDtypeStruct((64, 64), np.float32)
    with contextlib.suppress(Declined):
        jax.eval_shape(lambda a: dense.matmul(a, a, None, MatmulSettings()), square)
