"""Convolution (cross-correlation) in any number of dimensions, and its transpose.

The equations are written for images. The weight is (*kernel, C / groups, F).
"""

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
from jnn.layers.window import Padding, Size, Window, check_images, normal_padding, sizes


def conv_forward(
    params: Params,
    x: Array,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
) -> tuple[Array, Array]:
    """y[h, w, f] = Σ x[h·s + i·d, w·s + j·d, c] W[i, j, c, f] + b[f], over i, j and c. Saves x."""
    x = as_float(x, params["weight"].dtype)
    window = conv_window(params, x, stride, padding, dilation, groups)
    y = _slid(x, params["weight"], window, groups)
    return y + spread(params["bias"], y) if "bias" in params else y, x


def conv_backward(
    params: Params,
    x: Array,
    dy: Array,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
) -> tuple[Params, Array]:
    """dW correlates x with dy over the batch; dx correlates dy with the flipped kernel."""
    window = conv_window(params, x, stride, padding, dilation, groups)
    dparams = {"weight": _dweight(x, dy, window, groups)}
    dparams |= {"bias": sum_leading(dy)} if "bias" in params else {}
    return dparams, _slid_back(dy, params["weight"], window, groups)


def _slid(x: Array, weight: Array, window: Window, groups: int = 1) -> Array:
    options = {"rhs_dilation": window.dilation, "feature_group_count": groups}
    y = _correlate(_batch(x, window), weight, "N*C *IO N*C", window.stride, window.pads, **options)
    return y.reshape(x.shape[: x.ndim - y.ndim + 1] + y.shape[1:])


def _dweight(x: Array, dy: Array, window: Window, groups: int = 1) -> Array:
    """dy is the kernel here, so the stride and the dilation change places."""
    options = {"rhs_dilation": window.stride, "batch_group_count": groups}
    x, dy = _batch(x, window), _batch(dy, window)
    return _correlate(x, dy, "C*N I*O *NC", window.dilation, window.margins, **options)


def _slid_back(dy: Array, weight: Array, window: Window, groups: int = 1) -> Array:
    """A stride s spreads the entries of dy s apart. Each group's channels and features swap."""
    *kernel, channels, features = weight.shape
    flipped = lax.rev(weight, range(len(kernel))).reshape(*kernel, channels, groups, -1)
    flipped = flipped.swapaxes(-3, -1).reshape(*kernel, features // groups, -1)
    pads = [(k - 1 - a, k - 1 - b) for k, (a, b) in zip(window.span, window.margins, strict=True)]
    options = {"lhs_dilation": window.stride, "rhs_dilation": window.dilation}
    dx = _correlate(
        _batch(dy, window),
        flipped,
        "N*C *IO N*C",
        (1,) * len(kernel),
        pads,
        feature_group_count=groups,
        **options,
    )
    return dx.reshape(dy.shape[: dy.ndim - dx.ndim + 1] + dx.shape[1:])


@dataclass(frozen=True)
class _Kernels(Layer):
    """The settings that a convolution and its transpose share."""

    features: int
    kernel: Size
    stride: Size = 1
    padding: Padding = "valid"
    bias: bool = True
    weight_init: Initializer | None = field(default=None, kw_only=True, repr=False)

    linear = True

    @property
    def stepwise(self) -> bool:  # type: ignore[override]
        """With a stride, "same" pads the start of a sequence by an amount that its length sets."""
        return len(sizes(self.kernel, "")) == 1 and (self.padding != "same" or self.stride == (1,))

    def __post_init__(self) -> None:
        what = type(self).__name__
        positive(self.features, f"{what} features")
        kernel = sizes(self.kernel, f"{what} kernel")
        stride = sizes(self.stride, f"{what} stride", len(kernel))
        padding = normal_padding(self.padding, f"{what} padding", len(kernel))
        vars(self).update(kernel=kernel, stride=stride, padding=padding)


@dataclass(frozen=True)
class Conv(_Kernels):
    """Slide ``features`` kernels over images (..., H, W, C).

    A kernel of (3,) slides over sequences (..., T, C), and one of (3, 3, 3) over volumes. With
    ``groups``, the channels and the features are cut into so many, and each sees only its own.
    """

    dilation: Size = 1
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        dilation = sizes(self.dilation, "Conv dilation", len(sizes(self.kernel, "")))
        vars(self)["dilation"] = dilation if max(dilation) > 1 else 1
        if self.features % positive(self.groups, "Conv groups"):
            raise ValueError(f"{self.groups} groups do not divide {self.features} features")

    def init(self, key: Array, shape: Shape) -> Params:
        if shape[-1] % self.groups:
            raise ShapeError(f"{self.groups} groups do not divide {shape[-1]} channels")
        shape = *self.over(shape).size, shape[-1] // self.groups, self.features
        return init_weight_and_bias(key, shape, self.bias, self.weight_init)

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        return conv_forward(params, x, self.stride, self.padding, self.dilation, self.groups)

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        return conv_backward(params, x, dy, self.stride, self.padding, self.dilation, self.groups)

    @property
    def factors(self) -> Any:
        """With one group, a convolution is a dense layer on each window."""

        def factors(x: Array, dy: Array) -> tuple[Array, Array]:
            windows = self.over(x.shape).unfold(x, 0)
            return dense_factors(windows.reshape(*dy.shape[:-1], math.prod(windows.shape[-2:])), dy)

        return factors if self.groups == 1 else None

    def over(self, shape: Shape) -> Window:
        return Window.over(shape, self.kernel, self.stride, self.padding, self.dilation)

    def lengths_after(self, lengths: Array, shape: Shape) -> Array:
        return self.over(shape).places_in(lengths)


@dataclass(frozen=True)
class ConvTranspose(_Kernels):
    """A convolution from ``features`` to the input's channels, with forward and dx exchanged.

    A length n becomes (n - 1) stride + kernel, less any padding; with "same", n stride.
    """

    def init(self, key: Array, shape: Shape) -> Params:
        shape = *self.over(shape).size, self.features, shape[-1]
        params = init_weight_and_bias(key, shape, False, self.weight_init)
        return params | ({"bias": jnp.zeros(self.features)} if self.bias else {})

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        """y[h·s + i, w·s + j, f] += x[h, w, c] W[i, j, f, c], and then y += b. Saves x."""
        weight = params["weight"]
        if x.shape[-1:] != weight.shape[-1:]:
            raise ShapeError(f"expected {weight.shape[-1]} channels, got shape {x.shape}")
        x = as_float(x, weight.dtype)
        y = _slid_back(x, weight, self.over(x.shape))
        return y + spread(params["bias"], y) if "bias" in params else y, x

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        """dx is the convolution of dy, and dW is that convolution's, with x as its cotangent."""
        window = self.over(x.shape)
        dparams = {"weight": _dweight(dy, x, window)}
        dparams |= {"bias": sum_leading(dy)} if "bias" in params else {}
        return dparams, _slid(dy, params["weight"], window)

    def lengths_after(self, lengths: Array, shape: Shape) -> Array:
        window = self.over(shape)
        return window.image[0] - (shape[-2] - lengths) * window.stride[0]

    def over(self, shape: Shape) -> Window:
        """Over the output."""
        rank = len(kernel := sizes(self.kernel, ""))
        check_images(shape, rank)
        lengths, stride = shape[-rank - 1 : -1], sizes(self.stride, "", rank)
        image = [(n - 1) * s + k for n, s, k in zip(lengths, stride, kernel, strict=True)]
        if self.padding in ("same", "causal"):
            image = [n * s for n, s in zip(lengths, stride, strict=True)]
        else:
            pads = Window.over((*image, 1), kernel, stride, self.padding).pads
            image = [n - sum(both) for n, both in zip(image, pads, strict=True)]
        return Window.over((*image, 1), kernel, stride, self.padding)


def conv_window(
    params: Params, x: Array, stride: Size, padding: Padding, dilation: Size = 1, groups: int = 1
) -> Window:
    *kernel, channels, _ = params["weight"].shape
    check_images(x.shape, len(kernel))
    if x.shape[-1] != channels * groups:
        raise ShapeError(
            f"expected {channels * groups} channels on the last axis, got shape {x.shape}. "
            "Images are (..., height, width, channels)"
        )
    return Window.over(x.shape, tuple(kernel), stride, padding, dilation)


def _batch(x: Array, window: Window) -> Array:
    """With exactly one leading axis."""
    lead = x.ndim - len(window.size) - 1
    return x.reshape(math.prod(x.shape[:lead]), *x.shape[lead:])


def _correlate(a: Array, b: Array, layouts: str, stride: Any, pads: Any, **options: Any) -> Array:
    """``layouts`` names the axes of a, b and the result, with * for those that the window has."""
    dtype = jnp.result_type(a, b)
    axes: Any = tuple(layouts.replace("*", "012345"[: a.ndim - 2]).split())
    return lax.conv_general_dilated(
        a.astype(dtype), b.astype(dtype), stride, pads, dimension_numbers=axes, **options
    )
