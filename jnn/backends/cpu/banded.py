"""A convolution with few features, as one with a wider window and several outputs' features.

Six features fill little of a vector, and eight neighbouring outputs' fill three. The wider kernel
holds a shifted copy of the weight for each of those outputs, and zeros elsewhere.
"""

import math
from dataclasses import dataclass, replace

from jnn.backends.cpu.direct import Direct
from jnn.backends.cpu.plan import Block
from jnn.backends.cpu.views import View


@dataclass(frozen=True)
class Banded(Direct):
    """For the forward and for dW. dx is as wide as its window already."""

    wide: Direct  # any method, for the wide kernel

    @staticmethod
    def problem(narrow: Direct, cell: int) -> Direct:
        """The convolution that gives ``cell`` outputs side by side at a time."""
        (height, width), (down, across), _, (rows, columns), *_ = narrow.window
        window = narrow.window._replace(
            size=(height, width + (cell - 1) * across),
            stride=(down, across * cell),
            out=(rows, -(-columns // cell)),
        )
        return replace(narrow, window=window, features=cell * narrow.features)

    @property
    def cell(self) -> int:
        return self.wide.features // self.features

    @property
    def is_exact(self) -> bool:
        return self.wide.is_exact

    @property
    def multiplications(self) -> int:
        return self.wide.multiplications

    @property
    def block(self) -> int:
        return self.wide.block

    @property
    def work(self) -> float:
        return self.wide.work

    @property
    def extent(self) -> tuple[int, ...]:
        rows, cells = self.wide.extent
        return rows, cells * self.cell, self.features

    @property
    def margin(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.wide.margin

    @property
    def sums_shape(self) -> tuple[int, ...]:
        return self.wide.sums_shape

    def prepare(self, weight: View, bias: View | None) -> tuple[View, View | None]:
        weights = self.plan.scratch(
            (math.prod(self.wide.window.size), self.channels, self.wide.features)
        )[0]
        biases = bias and self.plan.scratch((self.cell, self.features))[0]
        for block in self.plan.stage(1, 1, 0):
            block.fill(weights)
            for band in self._bands(weights):
                block.copy(weight.reshape(*band.shape), band)
            if bias and biases:
                block.copy(bias.broadcast(biases.shape), biases)
        return self.wide.prepare(weights, biases and biases.reshape(-1))

    def forward(
        self, block: Block, x: View, weights: View, bias: View | None, z: View, relu: bool
    ) -> None:
        self.wide.forward(block, x, weights, bias, self._cells(z), relu)

    def add_dparams(self, block: Block, x: View, dz: View, sums: View, lines: View | None) -> None:
        self.wide.gradients(block, x, self._cells(dz), sums, lines, None, None)

    def dweight(self, block: Block, sums: View, dweight: View) -> None:
        wide = block.scratch((math.prod(self.wide.window.size), *sums.shape[1:]))[0]
        self.wide.dweight(block, sums, wide)
        for number, band in enumerate(self._bands(wide)):
            target = dweight.reshape(*band.shape)
            block.each("finish", [band, target if number else None, target], False)

    def _cells(self, z: View) -> View:
        return z.reshape(*z.shape[:2], -1, self.wide.features)

    def _bands(self, weights: View) -> list[View]:
        """Where each output's copy lies in the wide kernel."""
        (_, width), (_, across) = self.window.size, self.window.stride
        whole = weights.reshape(*self.wide.window.size, -1, self.cell, self.features)
        return [whole[:, i * across : i * across + width, :, i] for i in range(self.cell)]
