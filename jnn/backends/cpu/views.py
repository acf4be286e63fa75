"""Views of XLA's buffers, and the tables of offsets as which routines get them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jnn.core.arrays import Shape


@dataclass(frozen=True)
class View:
    """A strided view of one of XLA's buffers.

    ``cells`` has a byte for each value, and is never read or written. It is there so that NumPy
    works out the strides, and refuses any view that leaves the array.
    """

    buffer: int
    dtype: np.dtype
    cells: np.ndarray
    origin: int  # the address that the buffer's first value would have among the cells
    per_block: int = 0  # how many values the view moves on with each block
    per_part: int = 0

    @staticmethod
    def of(buffer: int, dtype: Any, shape: Shape) -> "View":
        cells = np.empty(shape, np.uint8)
        return View(buffer, np.dtype(dtype), cells, cells.ctypes.data)

    @property
    def shape(self) -> Shape:
        return self.cells.shape

    def __getitem__(self, index: Any) -> "View":
        return replace(self, cells=self.cells[index])

    def reshape(self, *shape: int) -> "View":
        return replace(self, cells=self.cells.reshape(shape, copy=False))

    def transpose(self, *axes: int) -> "View":
        return replace(self, cells=self.cells.transpose(axes))

    def broadcast(self, shape: Shape) -> "View":
        return replace(self, cells=np.broadcast_to(self.cells, shape))

    def windows(
        self,
        size: Sequence[int],
        stride: Sequence[int],
        out: Sequence[int],
        dilation: Sequence[int] = (),
    ) -> "View":
        """From images (..., *pixels, C) to the windows on them, (..., *out, *size, C)."""
        dilation = dilation or [1] * len(size)
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        cells = sliding_window_view(self.cells, tuple(spans), tuple(range(-len(size) - 1, -1)))
        places = (slice(0, m * step, step) for m, step in zip(out, stride, strict=True))
        cells = np.moveaxis(cells, -len(size) - 1, -1)
        return replace(self, cells=cells)[
            ..., *places, *(slice(None, None, d) for d in dilation), :
        ]

    def __call__(self, roles: str = "") -> "Operand":
        """Say what each axis is to a routine, by a letter for each.

        Axes ``r`` count rows, and ``t`` terms. Axes ``c`` are the columns, which must lie side by
        side. The routine is called once for each place on an axis ``s``. By default the last axis
        is the columns and the others are rows.
        """
        roles = roles or "r" * (len(self.shape) - 1) + "c"
        axes = list(zip(roles, self.shape, self.cells.strides, strict=True))

        def offsets(role: str) -> np.ndarray:
            table = np.zeros(1, np.int64)
            for size, stride in (axis[1:] for axis in axes if axis[0] == role):
                table = np.add.outer(table, np.arange(size) * stride).ravel()
            return table

        columns = offsets("c")
        assert (columns == np.arange(len(columns))).all(), "the columns are not side by side"
        return Operand(self, offsets("s"), offsets("r"), offsets("t"), len(columns))


@dataclass(frozen=True)
class Operand:
    """A view as tables of offsets."""

    view: View
    repeats: np.ndarray
    rows: np.ndarray
    terms: np.ndarray
    width: int

    def __getitem__(self, rows: slice) -> "Operand":
        return replace(self, rows=self.rows[rows])
