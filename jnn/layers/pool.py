"""Pooling, over as many axes as the window has."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.core.arrays import Shape, Value, as_float, spread
from jnn.core.errors import positive
from jnn.core.layer import Layer
from jnn.core.padding import blanked, gradient_for, is_padded, real_steps, values_of
from jnn.core.trees import Params
from jnn.layers.window import Padding, Size, Window, check_images, normal_padding, sizes


def max_pool_forward(x: Array, window: Window) -> tuple[Array, list[Any]]:
    """y = the largest value in each window, or NaN if it holds one. Saves the windows."""
    x, saved = as_float(x), []
    for each in window.passes:
        values = each.unfold(x, -np.inf)
        # Autodiff of a plain maximum would share the gradient out between ties.
        x = jnp.where(winners(values, "first"), values, 0).sum(-2)
        saved.append(values)
    return x, saved


def max_pool_backward(saved: list[Array], dy: Array, window: Window, ties: str = "first") -> Array:
    """dy goes to each window's first maximum, or whole to each of its tied maxima."""
    for each, values in zip(window.passes[::-1], saved[::-1], strict=True):
        dy = each.fold(jnp.where(winners(values, ties), dy[..., None, :], 0))
    return dy


def winners(values: Array, ties: str) -> Array:
    """Which of the values in each window, (..., P, C), get the gradient. A NaN beats any number."""
    if ties == "all":
        return (values == values.max(-2, keepdims=True)) | jnp.isnan(values)
    positions = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 2)
    return positions == values.argmax(-2, keepdims=True).astype(jnp.int32)


def avg_pool_forward(x: Array, window: Window) -> tuple[Array, Array]:
    """y = the mean of each window, not counting padding. Saves x, for its shape."""
    y = as_float(x)
    for each in window.passes:
        y = averaged(each.unfold(y, 0).sum(-2), each)
    return y, x


def avg_pool_backward(x: Array, dy: Array, window: Window) -> Array:
    """Each value in a window gets an equal share of dy."""
    for each in window.passes[::-1]:
        dy = each.fold(averaged(dy, each)[..., None, :].repeat(len(each.offsets), -2))
    return dy


def global_avg_pool_forward(params: Params, x: Array, axes: int = 2) -> tuple[Array, Array]:
    """y[c] = the mean of x[h, w, c] over h and w. Saves x, for its shape."""
    check_images(x.shape, axes)
    return as_float(x).mean(tuple(range(-axes - 1, -1))), x


def global_avg_pool_backward(
    params: Params, x: Array, dy: Array, axes: int = 2
) -> tuple[Params, Array]:
    """dx[h, w, c] = dy[c] / (H W)."""
    share = dy / math.prod(x.shape[-axes - 1 : -1])
    return {}, jnp.broadcast_to(share[..., *[None] * axes, :], x.shape)


@dataclass(frozen=True)
class Pool(Layer):
    """The settings that pools share. The stride defaults to the window."""

    window: Size
    stride: Size | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        what = type(self).__name__
        window = sizes(self.window, f"{what} window")
        stride = sizes(
            window if self.stride is None else self.stride, f"{what} stride", len(window)
        )
        padding = normal_padding(self.padding, f"{what} padding", len(window))
        if isinstance(padding, tuple) and any(
            np.max(p) >= k for p, k in zip(padding, window, strict=True)
        ):
            raise ValueError(
                f"{what} padding {padding} must be narrower than its window {window}, "
                "or some windows would hold only padding"
            )
        for setting, value in ("window", window), ("stride", stride), ("padding", padding):
            object.__setattr__(self, setting, value)

    def init(self, key: Array, shape: Shape) -> Params:
        self.over(shape)  # raises if the window does not fit
        return {}

    def over(self, shape: Shape) -> Window:
        return Window.over(shape, self.window, self.stride or self.window, self.padding)

    @property
    def stepwise(self) -> bool:  # type: ignore[override]
        """A window that hung over a sequence's end would take the zeros there for values."""
        return len(sizes(self.window, "")) == 1 and self.padding in ("valid", (0,))

    def lengths_after(self, lengths: Array, shape: Shape) -> Array:
        return self.over(shape).places_in(lengths)


@dataclass(frozen=True)
class MaxPool(Pool):
    """Keep each window's maximum. ``ties="all"`` is cnn.js's rule, and is no true gradient."""

    ties: str = "first"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ties not in ("first", "all"):
            raise ValueError(f'MaxPool ties must be "first" or "all", got {self.ties!r}')

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        y, windows = max_pool_forward(x, self.over(x.shape))
        return y, (x, windows)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        return {}, max_pool_backward(saved[1], dy, self.over(saved[0].shape), self.ties)


@dataclass(frozen=True)
class AvgPool(Pool):
    """Keep each window's mean."""

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        return avg_pool_forward(x, self.over(x.shape))

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, avg_pool_backward(saved, dy, self.over(saved.shape))


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Average each channel over the whole image: (..., H, W, C) to (..., C).

    ``axes`` is 1 for sequences, and 3 for volumes.
    """

    axes: int = 2

    reads_lengths = property(lambda self: self.axes == 1)

    def init(self, key: Array, shape: Any) -> Params:
        check_images(values_of(shape), positive(self.axes, "GlobalAvgPool axes"))
        return {}

    def forward(self, params: Params, x: Value) -> tuple[Array, Value]:
        if not is_padded(x):
            return global_avg_pool_forward(params, x, self.axes)
        return as_float(blanked(x)).sum(-2) / x["lengths"][..., None].clip(1), x

    def backward(self, params: Params, x: Value, dy: Array) -> tuple[Params, Value]:
        if not is_padded(x):
            return global_avg_pool_backward(params, x, dy, self.axes)
        share = (dy / x["lengths"][..., None].clip(1))[..., None, :]
        return {}, gradient_for(x, jnp.where(real_steps(x), share, 0))


def averaged(sums: Array, window: Window) -> Array:
    """Divide each window's entry by the number of the image's pixels that it covers."""
    covered = []
    for k, s, (before, _), m, n, _ in zip(*window, strict=True):
        starts = np.arange(m) * s - before
        covered.append(np.minimum(starts + k, n) - np.maximum(starts, 0))
    counts = np.array(math.prod(np.ix_(*covered)), sums.dtype)
    return sums / spread(jnp.asarray(counts)[..., None], sums)
