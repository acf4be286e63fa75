"""Convolution as matrix products, in three ways.

Each computes its outputs by *cell*, a rectangle of P neighbouring positions, as z (P, M, F), where
M counts the cells of all the images. A pool that follows takes a cell as its window.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn.layers.base import Shape
from jnn.layers.cpu.kernels import outer, permute
from jnn.layers.cpu.patches import Patches
from jnn.layers.cpu.sums import mix
from jnn.layers.window import Pair, Window


@dataclass(frozen=True)
class Direct:
    """One patch of the input for each output, times the kernel."""

    window: Window
    cell: Pair
    grid: Pair

    def take(self, x: Array) -> Array:
        """What the kernel is multiplied by."""
        return self.patches().take(x)

    def put(self, dtaken: Array, shape: Shape) -> Array:
        """The transpose of `take`."""
        return self.patches().put(dtaken, shape)

    def forward(self, taken: Array, weight: Array) -> Array:
        z = _rows(taken) @ _rows(weight)
        return z.reshape(len(taken), -1, z.shape[-1])

    def backward(self, taken: Array, weight: Array, dz: Array) -> tuple[Array, Array]:
        """The gradients of the weight and of the patches."""
        dweight = outer(_rows(taken), _rows(dz))
        return dweight.reshape(weight.shape), _rows(dz) @ _rows(weight).T

    def patches(self) -> Patches:
        return self._patches(self.window.size, self._offsets())

    def _offsets(self) -> list[Pair]:
        """Where in the input each position of a cell starts."""
        down, across = self.window.stride
        return [(i * down, j * across) for i, j in np.ndindex(self.cell)]

    def _patches(self, size: Pair, offsets: list[Pair]) -> Patches:
        (down, across), ((top, _), (left, _)) = self.window.stride, self.window.pads
        step = self.cell[0] * down, self.cell[1] * across
        return Patches(size, offsets, step, self.grid, (top, left))


class Block(Direct):
    """One larger patch for each cell, times P shifted copies of the kernel side by side.

    This multiplies by some zeros, but copies far less, and widens a product with few features.
    """

    def forward(self, taken: Array, weight: Array) -> Array:
        z = taken[0] @ self._copies(weight)
        return permute(z.reshape(len(z), -1, weight.shape[-1]), (1, 0, 2))

    def backward(self, taken: Array, weight: Array, dz: Array) -> tuple[Array, Array]:
        dz = permute(dz, (1, 0, 2)).reshape(dz.shape[1], -1)
        height, width, channels, features = weight.shape
        dcopies = outer(taken[0], dz).reshape(*self.patches().size, channels, -1, features)
        parts = [
            dcopies[i : i + height, j : j + width, :, p] for p, (i, j) in enumerate(self._offsets())
        ]
        return sum(parts[1:], parts[0]), dz @ self._copies(weight).T

    def patches(self) -> Patches:
        (height, width), (down, across) = self.window.size, self._offsets()[-1]
        return self._patches((height + down, width + across), [(0, 0)])

    def _copies(self, weight: Array) -> Array:
        down, across = self._offsets()[-1]
        shifted = [
            jnp.pad(weight, [(i, down - i), (j, across - j), (0, 0), (0, 0)])
            for i, j in self._offsets()
        ]
        return _rows(jnp.concatenate(shifted, -1))


def _both_ways(matrix: list[list[float]]) -> np.ndarray:
    """M x Mᵀ as one matrix, for a square x laid out row by row."""
    return np.kron(matrix, matrix)


class Winograd(Direct):
    """A 3x3 kernel's 2x2 cell in 16 products instead of 36: z = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A.

    F(2x2, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
    """

    AT = _both_ways([[1, 1, 1, 0], [0, 1, -1, -1]])
    BT = _both_ways([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    G = _both_ways([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])

    def take(self, x: Array) -> Array:
        sums, pixels = (
            self.patches().sums(x.shape).mixed(self.BT),
            x.reshape(len(x), -1, x.shape[-1]),
        )
        return sums.to_cells(pixels, 16, math.prod(self.grid)).reshape(16, -1, x.shape[-1])

    def put(self, dtaken: Array, shape: Shape) -> Array:
        sums, cells = (
            self.patches().sums(shape).mixed(self.BT),
            dtaken.reshape(16, shape[0], -1, shape[-1]),
        )
        return sums.to_image(cells, shape[1] * shape[2]).reshape(shape)

    def forward(self, taken: Array, weight: Array) -> Array:
        return mix(self.AT, taken @ self._taps(weight))

    def backward(self, taken: Array, weight: Array, dz: Array) -> tuple[Array, Array]:
        dm = mix(self.AT.T, dz)
        dweight = mix(self.G.T, outer(taken, dm)).reshape(weight.shape)
        return dweight, dm @ self._taps(weight).mT

    def patches(self) -> Patches:
        return self._patches((1, 1), [(i, j) for i in range(4) for j in range(4)])

    def _taps(self, weight: Array) -> Array:
        return mix(self.G, weight.reshape(9, *weight.shape[2:]))


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def choose(window: Window, weight: Array, images: int, pool: Pair | None) -> Direct:
    """Pick the way from the shapes. ``pool`` is the window of a max-pool to be fused."""
    *_, channels, features = weight.shape

    def way(kind: type[Direct], cell: Pair) -> Direct:
        whole = math.floor if pool else math.ceil  # what a pool would drop is never computed
        return kind(window, cell, (whole(window.out[0] / cell[0]), whole(window.out[1] / cell[1])))

    if (
        (window.size, window.stride) == ((3, 3), (1, 1))
        and pool in (None, (2, 2))
        and min(channels, features) >= 16  # the products saved must pay for the sums
        and images * math.prod(window.out) >= 8 * features  # and for transforming the kernel
        and weight.dtype.itemsize >= 4  # the sums would cost bfloat16 a digit
    ):
        return way(Winograd, (2, 2))
    # Where the positions' patches overlap, a block holds no value that the cell does not use.
    if pool and all(k >= s for k, s in zip(window.size, window.stride, strict=True)):
        block = way(Block, pool)
        waste = math.prod(block.patches().size) / math.prod(window.size)
        if features * waste <= 48:
            return block
    return way(Direct, pool or (1, 1))
