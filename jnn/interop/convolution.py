"""`jax.lax.conv_general_dilated`, on jnn's kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jnn.backends.fusion import on_cpu
from jnn.core.arrays import is_float
from jnn.layers.conv import Conv


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Array:
    """For Flax's ``Conv(conv_general_dilated=)``. What the kernels do not cover goes to lax.

    They cover a CPU, floats, one to three axes in any layout, strides, padding that is not
    negative, a dilated kernel and groups of features.
    """
    options = lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count, batch_group_count
    others = precision, preferred_element_type, out_sharding

    def by_lax(lhs: Array, rhs: Array) -> Array:
        return lax.conv_general_dilated(lhs, rhs, window_strides, padding, *options, *others)

    result = jax.eval_shape(by_lax, lhs, rhs)  # which raises lax's own errors
    is_plain = batch_group_count == 1 and out_sharding is None and set(lhs_dilation or [1]) == {1}
    is_known = all(isinstance(n, int) and n > 0 for n in (*result.shape, *lhs.shape, *rhs.shape))
    is_covered = is_plain and is_known and is_float(lhs) and result.dtype == lhs.dtype
    if not (is_covered and 3 <= lhs.ndim <= 5 and on_cpu()):
        return by_lax(lhs, rhs)

    # Each layout lists the axes of the batch or the features, the channels, and then the space.
    inputs, kernel, outputs = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    x = lax.transpose(lhs, (inputs[0], *inputs[2:], inputs[1]))
    weight = lax.transpose(rhs, (*kernel[2:], kernel[1], kernel[0]))
    size, dilation = weight.shape[:-2], tuple(rhs_dilation or [1] * (lhs.ndim - 2))
    if isinstance(padding, str):
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        pads = lax.padtype_to_pads(x.shape[1:-1], spans, window_strides, padding)
    else:
        pads = padding
    if np.min(pads) < 0:
        return by_lax(lhs, rhs)
    geometry = tuple(window_strides), tuple((int(a), int(b)) for a, b in pads)
    layer = Conv(weight.shape[-1], size, *geometry, False, dilation, feature_group_count)
    y = layer.apply({"weight": weight}, x)
    return lax.transpose(y, np.argsort((outputs[0], *outputs[2:], outputs[1])))
