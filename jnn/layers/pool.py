"""Pooling over height and width."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.layers.base import Layer, Shape, as_float
from jnn.layers.window import Padding, Pair, Size, Window, check_images, normal_padding, pair
from jnn.trees import Params


def max_pool_forward(x: Array, window: Window) -> tuple[Array, tuple[Array, Array]]:
    """y = the largest value in each window, or NaN if it holds one. Saves x and y."""
    y, *others = (read(x, offset, window) for offset in window.offsets)
    for value in others:  # lax.reduce_window's maximum loses NaNs on some CPUs
        y = jnp.where((y >= value) | jnp.isnan(y), y, value)
    return y, (x, y)


def max_pool_backward(
    saved: tuple[Array, Array], dy: Array, window: Window, ties: str = "first"
) -> Array:
    """dy goes to each window's first maximum, or whole to each of its tied maxima."""
    x, y = saved
    shares = [jnp.where(wins, dy, 0) for wins in winners(x, y, window, ties)]
    return add_back(shares, window, x.shape)


def winners(x: Array, y: Array, window: Window, ties: str) -> list[Array]:
    """For each position in the window, where it gets the gradient."""
    unclaimed, found = jnp.ones(y.shape, bool), []
    for offset in window.offsets:
        value = read(x, offset, window)
        found.append(unclaimed & ((value == y) | jnp.isnan(value)))
        if ties == "first":
            unclaimed &= ~found[-1]
    return found


def avg_pool_forward(x: Array, window: Window) -> tuple[Array, Array]:
    """y = the mean of each window, not counting padding. Saves x, for its shape."""
    return averaged(_sums(x, window), window, x.shape), x


def avg_pool_backward(x: Array, dy: Array, window: Window) -> Array:
    """Each value in a window gets an equal share of dy."""
    return add_back([averaged(dy, window, x.shape)] * len(window.offsets), window, x.shape)


def global_avg_pool_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y[c] = the mean of x[h, w, c] over h and w. Saves x, for its shape."""
    check_images(x.shape)
    return x.mean((-3, -2)), x


def global_avg_pool_backward(params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
    """dx[h, w, c] = dy[c] / (H W)."""
    return {}, jnp.broadcast_to(dy[..., None, None, :] / (x.shape[-3] * x.shape[-2]), x.shape)


@dataclass(frozen=True)
class Pool(Layer):
    """The settings that pools share. The stride defaults to the window."""

    window: Size
    stride: Size | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        what = type(self).__name__
        window = pair(self.window, f"{what} window")
        stride = window if self.stride is None else pair(self.stride, f"{what} stride")
        padding = normal_padding(self.padding, f"{what} padding")
        if not isinstance(padding, str) and (padding[0] >= window[0] or padding[1] >= window[1]):
            raise ValueError(
                f"{what} padding {padding} must be narrower than its window {window}, "
                "or some windows would hold only padding"
            )
        for setting, value in ("window", window), ("stride", stride), ("padding", padding):
            object.__setattr__(self, setting, value)

    def over(self, shape: Shape) -> Window:
        return Window.over(shape, self.window, self.stride or self.window, self.padding)


@dataclass(frozen=True)
class MaxPool(Pool):
    """Keep each window's maximum. ``ties="all"`` is cnn.js's rule, and is no true gradient."""

    ties: str = "first"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ties not in ("first", "all"):
            raise ValueError(f'MaxPool ties must be "first" or "all", got {self.ties!r}')

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        return max_pool_forward(as_float(x), self.over(x.shape))

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        return {}, max_pool_backward(saved, dy, self.over(saved[0].shape), self.ties)


@dataclass(frozen=True)
class AvgPool(Pool):
    """Keep each window's mean."""

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        return avg_pool_forward(as_float(x), self.over(x.shape))

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, avg_pool_backward(saved, dy, self.over(saved.shape))


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Average each channel over the whole image: (..., H, W, C) to (..., C)."""

    forward = staticmethod(global_avg_pool_forward)
    backward = staticmethod(global_avg_pool_backward)


def averaged(sums: Array, window: Window, shape: Shape) -> Array:
    """Divide each window's entry by the number of the image's pixels that it covers."""
    covered = []
    for n, k, s, (before, _), m in zip(shape[-3:-1], *window, strict=True):
        starts = np.arange(m) * s - before
        covered.append(np.minimum(starts + k, n) - np.maximum(starts, 0))
    counts = np.outer(*covered).reshape((1,) * (sums.ndim - 3) + (*window.out, 1))
    return sums / counts.astype(sums.dtype)


def _sums(x: Array, window: Window) -> Array:
    lead = x.ndim - 3
    return lax.reduce_window(
        x,
        np.zeros((), x.dtype),
        lax.add,
        (1,) * lead + (*window.size, 1),
        (1,) * lead + (*window.stride, 1),
        ((0, 0),) * lead + (*window.pads, (0, 0)),
    )


def _margins(offset: Pair, window: Window, shape: Shape) -> list[tuple[int, int, int]]:
    """For `lax.pad`: how far from the image's edges, and from each other, ``offset`` falls."""
    spatial = [
        (i - before, n + before - i - (m - 1) * s - 1, s - 1)
        for i, n, _, s, (before, _), m in zip(offset, shape[-3:-1], *window, strict=True)
    ]
    return [(0, 0, 0)] * (len(shape) - 3) + [*spatial, (0, 0, 0)]


def read(x: Array, offset: Pair, window: Window) -> Array:
    """The value at ``offset`` in every window; minus infinity in the padding."""
    margins = _margins(offset, window, x.shape)
    trimmed = lax.pad(x, np.array(-np.inf, x.dtype), [(-a, -b, 0) for a, b, _ in margins])
    return lax.slice(trimmed, (0,) * x.ndim, trimmed.shape, [gap + 1 for *_, gap in margins])


def add_back(shares: list[Array], window: Window, shape: Shape) -> Array:
    """The transpose of `read`, summed over the offsets."""
    zero = np.zeros((), shares[0].dtype)
    placed = (
        lax.pad(share, zero, _margins(offset, window, shape))
        for share, offset in zip(shares, window.offsets, strict=True)
    )
    return sum(placed, start=jnp.zeros(shape, zero.dtype))
