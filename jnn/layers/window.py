"""The geometry of a window that slides over height and width."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.core.arrays import Shape
from jnn.core.errors import ShapeError, positive

Pair = tuple[int, int]
Size = int | Pair
Padding = str | Size

MOST_SLICES = 7
"""A longer window is read by a table of indices, so that no program grows with a window."""


def pair(size: Size, what: str, least: int = 1) -> Pair:
    sizes = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"{what} must be an int or a pair, got {size!r}")
    return positive(sizes[0], what, least), positive(sizes[1], what, least)


def normal_padding(padding: Padding, what: str) -> str | Pair:
    if not isinstance(padding, str):
        return pair(padding, what, least=0)
    if padding.lower() not in ("valid", "same"):
        raise ValueError(f'{what} must be "valid", "same" or a number, got {padding!r}')
    return padding.lower()


class Window(NamedTuple):
    """A window laid over an image of known size. Each field is (vertical, horizontal)."""

    size: Pair
    stride: Pair
    pads: tuple[Pair, Pair]  # before and after
    out: Pair  # the number of places where the window fits
    image: Pair

    @staticmethod
    def over(shape: Shape, size: Size, stride: Size = 1, padding: Padding = "valid") -> "Window":
        """Lay a window over images of ``shape`` (..., H, W, C)."""
        check_images(shape)
        size, stride = pair(size, "the window"), pair(stride, "the stride")
        padding = normal_padding(padding, "padding")
        pads, out = [], []
        for axis, (n, k, s) in enumerate(zip(shape[-3:-1], size, stride, strict=True)):
            if isinstance(padding, str):
                total = max((-(-n // s) - 1) * s + k - n, 0) if padding == "same" else 0
            else:
                total = 2 * padding[axis]
            pads.append((total // 2, total - total // 2))
            out.append((n + total - k) // s + 1)
        if min(out) < 1:
            raise ShapeError(
                f"a {size[0]}x{size[1]} window does not fit a {shape[-3]}x{shape[-2]} image. "
                'Use a smaller window, larger images or padding="same"'
            )
        return Window(size, stride, (pads[0], pads[1]), (out[0], out[1]), (shape[-3], shape[-2]))

    @property
    def before(self) -> tuple[int, ...]:
        """The padding before the image."""
        return tuple(before for before, _ in self.pads)

    @property
    def reach(self) -> tuple[int, ...]:
        """How much of the padded image the windows cover."""
        each = zip(self.out, self.stride, self.size, strict=True)
        return tuple((m - 1) * s + k for m, s, k in each)

    @property
    def passes(self) -> list["Window"]:
        """Windows that pool, one after the other, as this one does.

        Where windows overlap much, pooling across and then down reads far fewer values.
        """
        if math.prod(self.size) <= 4 * math.prod(self.stride) or 1 in self.size:
            return [self]
        (height, width), (down, across), none = self.size, self.stride, (0, 0)
        return [
            Window(
                (1, width),
                (1, across),
                (none, self.pads[1]),
                (self.image[0], self.out[1]),
                self.image,
            ),
            Window(
                (height, 1), (down, 1), (self.pads[0], none), self.out, (self.image[0], self.out[1])
            ),
        ]

    @property
    def offsets(self) -> list[Pair]:
        """The positions in the window, row by row."""
        return [(i, j) for i in range(self.size[0]) for j in range(self.size[1])]

    def unfold(self, x: Array, padding: Any) -> Array:
        """The values in each window: (..., H, W, C) to (..., H', W', P, C)."""
        x = lax.pad(x, np.array(padding, x.dtype), self._margins(x.ndim, 1))
        x = _unfold(_unfold(x, x.ndim - 2, *self._along(1)), x.ndim - 3, *self._along(0))
        x = x.swapaxes(-4, -3)
        return x.reshape(*x.shape[:-3], len(self.offsets), x.shape[-1])

    def fold(self, windows: Array) -> Array:
        """The transpose of `unfold`: add each window's values into their places in the image."""
        x = windows.reshape(*windows.shape[:-2], *self.size, windows.shape[-1]).swapaxes(-4, -3)
        for axis in 0, 1:
            x = _fold(x, windows.ndim - 4 + axis, *self._along(axis))
        return lax.pad(x, np.zeros((), x.dtype), self._margins(x.ndim, -1))

    def _along(self, axis: int) -> tuple[int, int, int]:
        return self.size[axis], self.stride[axis], self.out[axis]

    def _margins(self, rank: int, sign: int) -> list[tuple[int, int, int]]:
        """For `lax.pad`: from the image to what the windows cover, or with a sign of -1 back."""
        each = zip(self.image, self.before, self.reach, strict=True)
        margins = [(sign * before, sign * (reach - n - before), 0) for n, before, reach in each]
        return [(0, 0, 0)] * (rank - 3) + [*margins, (0, 0, 0)]


def _unfold(x: Array, axis: int, size: int, stride: int, out: int) -> Array:
    """Put two axes in the place of one: the window, and the position in it."""
    if size > MOST_SLICES:
        return x[_indices(axis, size, stride, out)]
    span = (out - 1) * stride + 1
    return jnp.stack(
        [lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)], axis + 1
    )


def _fold(x: Array, axis: int, size: int, stride: int, out: int) -> Array:
    total = jnp.zeros((*x.shape[:axis], (out - 1) * stride + size, *x.shape[axis + 2 :]), x.dtype)
    if size > MOST_SLICES:
        return total.at[_indices(axis, size, stride, out)].add(x)
    for i, part in enumerate(jnp.unstack(x, axis=axis + 1)):
        gaps = [(i, size - 1 - i, stride - 1) if a == axis else (0, 0, 0) for a in range(part.ndim)]
        total += lax.pad(part, np.zeros((), x.dtype), gaps)
    return total


def _indices(axis: int, size: int, stride: int, out: int) -> tuple[Any, ...]:
    return *[slice(None)] * axis, stride * np.arange(out)[:, None] + np.arange(size)


def check_images(shape: Shape) -> None:
    if len(shape) < 3:
        raise ShapeError(
            f"expected images (..., height, width, channels), got shape {shape}. "
            "Grey images need a channel axis: x[..., None]"
        )
