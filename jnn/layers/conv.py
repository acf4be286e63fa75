"""Two-dimensional convolution (cross-correlation)."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer

from jnn.core.arrays import Shape, as_float, spread, sum_leading
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.trees import Params
from jnn.layers.dense import dense_factors, init_weight_and_bias
from jnn.layers.window import Padding, Size, Window, check_images, normal_padding, pair


def conv_forward(
    params: Params, x: Array, stride: Size = 1, padding: Padding = "valid"
) -> tuple[Array, Array]:
    """y[h, w, f] = Σ x[h·s + i, w·s + j, c] W[i, j, c, f] + b[f], over i, j and c. Saves x."""
    x = as_float(x, params["weight"].dtype)
    window = conv_window(params, x, stride, padding)
    y = _correlate(
        _images(x), params["weight"], ("NHWC", "HWIO", "NHWC"), window.stride, window.pads
    )
    if "bias" in params:
        y += spread(params["bias"], y)
    return y.reshape(x.shape[:-3] + y.shape[1:]), x


def conv_backward(
    params: Params, x: Array, dy: Array, stride: Size = 1, padding: Padding = "valid"
) -> tuple[Params, Array]:
    """dW correlates x with dy over the batch; dx correlates dy with the flipped kernel.

    In both, a stride s spreads the entries of dy s apart.
    """
    window = conv_window(params, x, stride, padding)
    size, stride = window.size, window.stride
    images, dy = _images(x), _images(dy)
    weight_pads, input_pads = [], []
    for n, k, before, reach in zip(x.shape[-3:-1], size, window.before, window.reach, strict=True):
        weight_pads.append((before, reach - n - before))
        input_pads.append((k - 1 - before, n + before - reach + k - 1))

    dweight = _correlate(
        images, dy, ("CHWN", "IHWO", "HWNC"), (1, 1), weight_pads, rhs_dilation=stride
    )
    flipped = lax.rev(params["weight"], (0, 1))
    dx = _correlate(dy, flipped, ("NHWC", "HWOI", "NHWC"), (1, 1), input_pads, lhs_dilation=stride)
    dparams = {"weight": dweight} | ({"bias": sum_leading(dy)} if "bias" in params else {})
    return dparams, dx.reshape(x.shape)


@dataclass(frozen=True)
class Conv(Layer):
    """Slide ``features`` kernels over images (..., H, W, C)."""

    features: int
    kernel: Size
    stride: Size = 1
    padding: Padding = "valid"
    bias: bool = True
    weight_init: Initializer | None = field(default=None, kw_only=True, repr=False)

    linear = True

    def __post_init__(self) -> None:
        positive(self.features, "Conv features")
        object.__setattr__(self, "kernel", pair(self.kernel, "Conv kernel"))
        object.__setattr__(self, "stride", pair(self.stride, "Conv stride"))
        object.__setattr__(self, "padding", normal_padding(self.padding, "Conv padding"))

    def init(self, key: Array, shape: Shape) -> Params:
        size = Window.over(shape, self.kernel, self.stride, self.padding).size
        return init_weight_and_bias(
            key, (*size, shape[-1], self.features), self.bias, self.weight_init
        )

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        return conv_forward(params, x, self.stride, self.padding)

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return conv_backward(params, saved, dy, self.stride, self.padding)

    def factors(self, x: Array, dy: Array) -> tuple[Array, Array]:
        """A convolution is a dense layer on each window."""
        windows = Window.over(x.shape, self.kernel, self.stride, self.padding).unfold(x, 0)
        return dense_factors(windows.reshape(*dy.shape[:-1], math.prod(windows.shape[-2:])), dy)


def conv_window(params: Params, x: Array, stride: Size, padding: Padding) -> Window:
    check_images(x.shape)
    height, width, channels, _ = params["weight"].shape
    if x.shape[-1] != channels:
        raise ShapeError(
            f"expected {channels} channels on the last axis, got shape {x.shape}. "
            "Images are (..., height, width, channels)"
        )
    return Window.over(x.shape, (height, width), stride, padding)


def _images(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _correlate(a: Array, b: Array, layouts: Any, stride: Any, pads: Any, **dilation: Any) -> Array:
    dtype = jnp.result_type(a, b)
    return lax.conv_general_dilated(
        a.astype(dtype), b.astype(dtype), stride, pads, dimension_numbers=layouts, **dilation
    )
