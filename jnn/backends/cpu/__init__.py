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

from jnn.backends.cpu import attention, conv, dense, passes, recurrent
from jnn.backends.cpu.library import Declined
from jnn.backends.plain import MatmulSettings

__all__ = ["KERNELS", "Declined", "warm_up"]

KERNELS: dict[str, Callable[..., Any]] = {
    "conv": conv.conv,
    "conv_dx": conv.conv_dx,
    "conv_dparams": conv.conv_dparams,
    "conv_image_dparams": conv.conv_image_dparams,
    "conv_between_norms": conv.conv_between_norms,
    "conv_gradients": conv.conv_gradients,
    "matmul": dense.matmul,
    "tail_forward": passes.tail_forward,
    "tail_backward": passes.tail_backward,
    "column_sums": passes.column_sums,
    "moments": passes.moments,
    "normalise": passes.normalise,
    "norm_sums": passes.norm_sums,
    "norm_dx": passes.norm_dx,
    "heads_forward": attention.heads_forward,
    "heads_backward": attention.heads_backward,
    "recurrent_forward": recurrent.recurrent_forward,
    "recurrent_backward": recurrent.recurrent_backward,
}


def warm_up() -> None:
    """Load, or compile, what every kernel needs: the runtime and the product."""
    square = jax.ShapeDtypeStruct((64, 64), np.float32)
    with contextlib.suppress(Declined):
        jax.eval_shape(lambda a: dense.matmul(a, a, None, MatmulSettings()), square)
