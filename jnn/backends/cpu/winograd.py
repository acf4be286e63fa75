"""A convolution with fewer multiplications (Lavin and Gray, Fast Algorithms for CNNs, 2016).

For a tile X of n x n inputs and a kernel W of k x k, the tile of m = n - k + 1 outputs a side is

    Z = Aᵀ [Σ_c (Bᵀ X B) ⊙ (G W Gᵀ)] A,

which is n² products over the channels in place of m² k². The gradients are the same steps
transposed. The methods are those of `Direct`.
"""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jnn.backends.cpu.direct import Direct, transposed
from jnn.backends.cpu.plan import Block
from jnn.backends.cpu.steps import cropped, padded, product
from jnn.backends.cpu.views import Operand, View

POINTS = 0, 1, -1, 2, -2, 0.5, -0.5
"""Where the polynomials are evaluated, besides infinity. More would round too coarsely."""
TILES = 48
"""About how many tiles share each pass over the weights."""
TRANSFORM_WORK, WEIGHT_WORK = {7: 15, 8: 20}, 12
"""The time to transform one vector of an image and of a weight, in multiplications."""


@dataclass(frozen=True)
class Winograd(Direct):
    side: int  # n

    @property
    def step(self) -> int:
        """m."""
        return self.side - self.window.size[0] + 1

    @property
    def grid(self) -> tuple[int, ...]:
        """The tiles down and across an image."""
        return tuple(-(-n // self.step) for n in self.window.out)

    @property
    def multiplications(self) -> int:
        return self.images * math.prod(self.grid) * self.side**2 * self.channels * self.features

    @property
    def work(self) -> float:
        c, f = (-(-n // self.plan.lanes) for n in (self.channels, self.features))
        tile = self._row_work(self.channels) + TRANSFORM_WORK.get(self.side, 10) * (c + f)
        weights = WEIGHT_WORK * self._heaviness * self.channels * f
        return self.side**2 * (self.images * math.prod(self.grid) * tile + weights)

    @property
    def block(self) -> int:
        return max(1, round(TILES * self._heaviness / math.prod(self.grid)))

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(n * self.step for n in self.grid)

    @property
    def sums_shape(self) -> tuple[int, ...]:
        return self.side**2, *super().sums_shape[1:]

    def prepare(self, weight: View, bias: View | None) -> tuple[View, View | None]:
        return self._transformed(weight), bias

    def _transformed(self, weight: View) -> View:
        taps, rows, width = weight.shape
        result = self.plan.scratch((rows, self.plan.whole(width)), self.side**2)
        work = WEIGHT_WORK * math.prod(result.shape) / self.plan.lanes
        for block in self.plan.stage(rows, 16, work):
            source = padded(block, block.of(weight, 1))
            transform(block, self._matrices[2], source("trc"), block.of(result, 1)("trc"))
        return result

    def forward(
        self, block: Block, x: View, weights: View, bias: View | None, z: View, relu: bool
    ) -> None:
        inputs, outputs = self._input_tiles(x), self._output_tiles(z)
        for tiles, v, m in self._chunks(block):
            transform(block, self._matrices[1], inputs[tiles], v("trc"))
            product(block, v[..., : self.channels]("srt"), weights("stc"), m("src"))
            if bias:  # every output takes the product at the point (1, 1) once
                centre = m[self.side + 1, :, : self.features]
                block.each("finish", [centre, bias.broadcast(centre.shape), centre], False)
            transform(block, self._matrices[0], m("trc"), outputs[tiles], relu=relu)

    def gradients(
        self, block: Block, x: Any, dz: View, sums: Any, lines: Any, weights: Any, dx: Any
    ) -> None:
        if dx:
            block.fill(dx)
        for tiles, v, dm in self._chunks(block):
            transform(block, self._matrices[0].T, self._output_tiles(dz)[tiles], dm("trc"))
            if x:
                transform(block, self._matrices[1], self._input_tiles(x)[tiles], v("trc"))
                product(block, v[..., : self.channels]("str"), dm("stc"), sums("src"), add=True)
            if lines:
                block.run("total", dm[self.side + 1]("tc"), lines[0](), lines[0]())
            if dx:
                product(block, dm[..., : self.features]("srt"), weights("stc"), v("src"))
                transform(
                    block, self._matrices[1].T, v("trc"), self._input_tiles(dx)[tiles], add=True
                )

    def dweight(self, block: Block, sums: View, dweight: View) -> None:
        with cropped(block, dweight) as wide:
            transform(block, self._matrices[2].T, sums("trc"), wide("trc"))

    def transposed_weights(self, weight: View) -> View:
        return self._transformed(transposed(self.plan, weight))

    @property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return matrices(self.side, self.window.size[0])

    @property
    def margin(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(n + self.side - self.step for n in self.extent), self.window.before

    def _input_tiles(self, x: View) -> Operand:
        return x.windows((self.side,) * 2, (self.step,) * 2, self.grid)("rrrttc")

    def _output_tiles(self, z: View) -> Operand:
        return z.windows((self.step,) * 2, (self.step,) * 2, self.grid)("rrrttc")

    def _chunks(self, block: Block) -> Iterator[tuple[slice, View, View]]:
        """Yield some of the block's tiles, and room for their inputs and outputs transformed."""
        count = block.size * math.prod(self.grid)
        size = -(-count // max(1, round(count / (TILES * self._heaviness))))
        widths = map(self.plan.whole, (self.channels, self.features))
        v, m = (block.scratch((size, width), self.side**2) for width in widths)
        for first in range(0, count, size):
            yield slice(first, first + size), v[:, : count - first], m[:, : count - first]


@functools.cache
def matrices(side: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aᵀ, Bᵀ and G for n = ``side`` and k = ``taps``, by Cook and Toom's interpolation."""
    points = np.array(POINTS[: side - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    b = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)] + [1]
    return powers(side - taps + 1).T, np.array(b), powers(taps) / np.c_[scales]


def transform(
    block: Block,
    matrix: np.ndarray,
    x: Operand,
    y: Operand,
    add: bool = False,
    relu: bool = False,
    across: bool = True,
) -> None:
    """Y = M X Mᵀ for each tile or, if not ``across``, Y = M X."""
    assert x.width == y.width and x.width % block.plan.lanes == 0
    both = [matrix.tolist(), matrix.tolist() if across else [[1]]]
    block.run("transform", x, y, matrices=json.dumps(both), add=add, relu=relu)
