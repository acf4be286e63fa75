"""Copy rectangles out of images, and add them back."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.layers.base import Shape
from jnn.layers.cpu.kernels import kernel
from jnn.layers.cpu.sums import Sums
from jnn.layers.window import Pair


class Patches(NamedTuple):
    """Rectangles of ``size``: one at each of P ``offsets`` in each cell of a grid on each image.

    The offset is the leading axis of the result, so that whatever compares or combines the
    positions of a cell runs over long, contiguous rows.
    """

    size: Pair
    offsets: list[Pair]
    step: Pair  # from one cell to the next
    grid: Pair  # the number of cells
    before: Pair  # the padding above and to the left; that on the far sides follows from the grid

    def take(self, x: Array, fill: float = 0) -> Array:
        """From x (N, H, W, C) to (P, N · cells, values in a rectangle)."""
        pads = self._pads(x.shape)
        x = lax.pad(x, np.array(fill, x.dtype), pads)
        n, h, w, c = x.shape
        rows, starts = x.reshape(n * h, w * c), self._starts(x.shape)
        layout, size = (
            lax.GatherDimensionNumbers((1, 2), (), (0, 1)),
            (self.size[0], self.size[1] * c),
        )
        taken = kernel(lambda: lax.gather(rows, starts, layout, size, mode="promise_in_bounds"))
        return taken.reshape(len(self.offsets), -1, self.size[0] * self.size[1] * c)

    def put(self, patches: Array, shape: Shape) -> Array:
        """The transpose of `take`: where rectangles overlap, they add up."""
        # A scatter runs on one core, but has long rows even where the channels are few.
        if self._overlap() <= (16 if shape[-1] >= 16 else 1):
            by_pixel = patches.reshape(len(self.offsets), shape[0], -1, shape[-1])
            return self.sums(shape).to_image(by_pixel, shape[1] * shape[2]).reshape(shape)
        pads = self._pads(shape)
        n, h, w, c = (size + a + b for size, (a, b, _) in zip(shape, pads, strict=True))
        added = lax.scatter_add(
            jnp.zeros((n * h, w * c), patches.dtype),
            self._starts((n, h, w, c)),
            patches.reshape(-1, self.size[0], self.size[1] * c),
            lax.ScatterDimensionNumbers((1, 2), (), (0, 1)),
            mode="promise_in_bounds",
        )
        crop = [(-a, -b, 0) for a, b, _ in pads]
        return lax.pad(added.reshape(n, h, w, c), np.zeros((), added.dtype), crop)

    def sums(self, shape: Shape) -> Sums:
        """`take` as a matrix, with each pixel of each rectangle as a cell."""
        counts = len(self.offsets), *self.grid, *self.size
        p, row, column, i, j = np.indices(counts).reshape(5, -1)
        down, across = (np.array(self.offsets)[p] - self.before).T
        y, x = row * self.step[0] + down + i, column * self.step[1] + across + j
        inside = np.flatnonzero((y >= 0) & (y < shape[1]) & (x >= 0) & (x < shape[2]))
        cell = inside % math.prod(counts[1:])
        return Sums(p[inside], cell, (y * shape[2] + x)[inside], np.ones(len(inside)))

    def _overlap(self) -> int:
        """The most rectangles that can cover one pixel."""
        covered = np.array(self.offsets)[:, None] + np.array(list(np.ndindex(self.size)))[None]
        return np.unique(covered.reshape(-1, 2) % self.step, axis=0, return_counts=True)[1].max()

    def _pads(self, shape: Shape) -> list[tuple[int, int, int]]:
        reach = np.max(self.offsets, 0) + (np.array(self.grid) - 1) * self.step + self.size
        after = np.maximum(reach - self.before - shape[1:3], 0)
        return [
            (0, 0, 0),
            *((a, int(b), 0) for a, b in zip(self.before, after, strict=True)),
            (0, 0, 0),
        ]

    def _starts(self, shape: Shape) -> np.ndarray:
        n, h, _, c = shape
        p, image, row, column = np.indices((len(self.offsets), n, *self.grid)).reshape(4, -1)
        down, across = np.array(self.offsets)[p].T
        starts = image * h + row * self.step[0] + down, (column * self.step[1] + across) * c
        return np.stack(starts, 1).astype(np.int32)
