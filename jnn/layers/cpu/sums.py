"""Sparse linear maps over pixels, each as one loop that gathers a few rows and adds them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.layers.cpu.kernels import kernel


class Sums(NamedTuple):
    """A matrix from the pixels of an image to P planes of M cells, as a list of its entries.

    Each means ``z[plane, n, cell, c] += factor * x[n, pixel, c]``, for every n and c.
    """

    plane: np.ndarray
    cell: np.ndarray
    pixel: np.ndarray
    factor: np.ndarray

    def mixed(self, matrix: np.ndarray) -> "Sums":
        """This map, followed by ``matrix`` across the planes."""
        plane, entry = np.nonzero(matrix[:, self.plane])
        factor = self.factor[entry] * matrix[plane, self.plane[entry]]
        return Sums(plane, self.cell[entry], self.pixel[entry], factor)

    def to_cells(self, x: Array, planes: int, cells: int) -> Array:
        """From x (N, pixels, C) to (P, N, M, C)."""
        targets = self.plane * cells + self.cell
        return _add(x[None], self.pixel, self.factor, targets, (planes, cells))

    def to_image(self, z: Array, pixels: int) -> Array:
        """The transpose: from z (P, N, M, C) to (N, pixels, C)."""
        sources = self.plane * z.shape[1] * z.shape[2] + self.cell
        return _add(z, sources, self.factor, self.pixel, (1, pixels))[0]


def mix(matrix: np.ndarray, x: Array) -> Array:
    """``matrix`` times the leading axis of x. Its zeros are skipped, so they spread no NaN."""
    rows, columns = np.nonzero(matrix)
    mixed = _add(
        x.reshape(len(x), 1, 1, -1), columns, matrix[rows, columns], rows, (len(matrix), 1)
    )
    return mixed.reshape(-1, *x.shape[1:])


def _add(
    x: Array, sources: np.ndarray, factors: np.ndarray, targets: np.ndarray, out: tuple[int, int]
) -> Array:
    """Add up ``factors`` times the rows ``sources`` of x (P, N, M, C), by target, for each n.

    The sources are given for n = 0. The result is (``out[0]``, N, ``out[1]``, C).
    """
    order = np.argsort(targets, kind="stable")
    targets = targets[order]
    turns = np.arange(len(targets)) - np.searchsorted(targets, targets)  # among its target's terms
    table = np.zeros((turns.max(initial=0) + 1, out[0] * out[1]))
    starts = np.zeros(table.shape, np.int32)
    table[turns, targets], starts[turns, targets] = factors[order], sources[order]
    (_, images, per_image, channels), shape = x.shape, (out[0], 1, out[1], 1)
    flat, layout = x.reshape(-1, channels), lax.GatherDimensionNumbers((3,), (0,), (0,))

    def term(factors: np.ndarray, starts: np.ndarray) -> Array:
        shift = per_image * lax.broadcasted_iota(np.int32, (1, images, 1, 1), 1)
        places, factors = starts.reshape(shape) + shift, factors.reshape(shape)
        rows = lax.gather(flat, places, layout, (1, channels), mode="promise_in_bounds")
        rows = rows if factors.all() else jnp.where(factors != 0, rows, 0)
        return rows if np.isin(factors, (0, 1)).all() else rows * factors.astype(x.dtype)

    return kernel(lambda: sum(map(term, table[1:], starts[1:]), term(table[0], starts[0])))
