"""Winograd's method down the image only, and a direct product across it.

It saves fewer multiplications than `Winograd`, but transforms whole lines of pixels, so few
channels waste no lanes. It also takes a stride s: s lines side by side are one line of an image
that has no stride, under a kernel s times as wide and 1/s as tall.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jnn.backends.cpu.direct import Direct, transposed
from jnn.backends.cpu.plan import Block
from jnn.backends.cpu.steps import cropped, padded, product
from jnn.backends.cpu.views import Operand, View
from jnn.backends.cpu.winograd import WEIGHT_WORK, matrices, transform

CHUNK_PIXELS = 72
"""About how many rows each product has."""
TRANSFORM_WORK = 9
"""The time to transform one vector, in multiplications."""


@dataclass(frozen=True)
class Lines(Direct):
    side: int  # the lines that go into a tile
    width: int  # of the image

    @property
    def taps(self) -> int:
        """The kernel's height without the stride."""
        return -(-self.window.size[0] // self.window.stride[0])

    @property
    def step(self) -> int:
        """The lines that come out of a tile."""
        return self.side - self.taps + 1

    @property
    def tiles(self) -> int:
        return -(-self.window.out[0] // self.step)

    @property
    def multiplications(self) -> int:
        return (
            self.images
            * self.tiles
            * self.window.out[1]
            * math.prod(self.sums_shape[:2])
            * self.features
        )

    @property
    def work(self) -> float:
        terms, vectors = (
            self.sums_shape[0] // self.side * self.channels,
            self.sums_shape[2] / self.plan.lanes,
        )
        inputs = math.prod(self.window.stride) * self.channels / self.plan.lanes
        pixel = self._row_work(terms) + TRANSFORM_WORK * (inputs + vectors)
        return self.side * (
            self.images * self.tiles * self.window.out[1] * pixel
            + WEIGHT_WORK * self._heaviness * terms * vectors
        )

    @property
    def block(self) -> int:
        return max(1, round(CHUNK_PIXELS * self._heaviness / (self.tiles * self.window.out[1])))

    @property
    def extent(self) -> tuple[int, ...]:
        return self.tiles * self.step, self.window.out[1]

    @property
    def sums_shape(self) -> tuple[int, ...]:
        return self.side * self.window.stride[0] * self.window.size[1], *super().sums_shape[1:]

    def prepare(self, weight: View, bias: View | None) -> tuple[View, View | None]:
        result = self.plan.scratch(self.sums_shape)[0]
        work = WEIGHT_WORK * math.prod(result.shape) / self.plan.lanes
        for block in self.plan.stage(self.channels, 16, work):
            source = padded(block, block.of(weight, 1)[None], (self._padded_taps,))[0]
            self._transform(
                block, 2, _split(source, self.taps), _split(block.of(result, 1), self.side)
            )
        return result.reshape(self.side, -1, result.shape[-1]), bias

    def forward(
        self, block: Block, x: View, weights: View, bias: View | None, z: View, relu: bool
    ) -> None:
        inputs, outputs = self._input_tiles(x), self._output_tiles(z)
        for tiles, v, m in self._chunks(block):
            self._transform(block, 1, inputs[tiles], v("trccc"))
            product(block, self._across(v)("srrttt"), weights("stc"), m("srrc"))
            if bias:  # every output takes the product at the point 1 once
                centre = m[1, ..., : self.features]
                block.each("finish", [centre, bias.broadcast(centre.shape), centre], False)
            self._transform(block, 0, m("trcc"), outputs[tiles], relu=relu)

    def gradients(
        self, block: Block, x: Any, dz: View, sums: Any, lines: Any, weights: Any, dx: Any
    ) -> None:
        if dx:
            block.fill(dx)
        for tiles, v, dm in self._chunks(block):
            self._transform(block, 0, self._output_tiles(dz)[tiles], dm("trcc"), transpose=True)
            if x:
                self._transform(block, 1, self._input_tiles(x)[tiles], v("trccc"))
                by_point = sums.reshape(self.side, -1, sums.shape[-1])
                product(block, self._across(v)("sttrrr"), dm("sttc"), by_point("src"), add=True)
            if lines:
                block.run("total", dm[1]("tcc"), lines("cc"), lines("cc"))
            if dx:
                self._spread(block, dm, weights, v)
                inputs = self._input_tiles(dx)[tiles]
                self._transform(block, 1, v("trccc"), inputs, transpose=True, add=True)

    def dweight(self, block: Block, sums: View, dweight: View) -> None:
        with cropped(block, dweight[None], (self._padded_taps,)) as tall:
            self._transform(
                block, 2, _split(sums, self.side), _split(tall[0], self.taps), transpose=True
            )

    def transposed_weights(self, weight: View) -> View:
        weights = self.prepare(weight, None)[0][..., : self.features]
        return transposed(
            self.plan, weights.reshape(self.side * self.window.stride[0], -1, self.features)
        )

    def _spread(self, block: Block, dm: View, weights: View, dv: View) -> None:
        """Each output adds to its window across the line."""
        block.fill(dv)
        a = dm[..., : self.features].transpose(0, 2, 1, 3)("srrt")
        out = self._across(dv).transpose(0, 2, 1, 3, 4, 5)
        for line in range(step := self.window.stride[0]):
            product(block, a, weights[line::step]("stc"), out[:, :, :, line]("srrcc"), add=True)

    @property
    def _padded_taps(self) -> int:
        return self.taps * self.window.stride[0] * self.window.size[1]

    @property
    def margin(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The padded image's lines are whole vectors long."""
        window, pixels = self.window, self.plan.lanes // math.gcd(self.channels, self.plan.lanes)
        width = -(-max(window.reach[1], window.before[1] + self.width) // pixels) * pixels
        return (
            (self.extent[0] + self.taps - 1) * window.stride[0],
            width,
            self.channels,
        ), window.before

    def _transform(
        self,
        block: Block,
        which: int,
        x: Operand,
        y: Operand,
        transpose: bool = False,
        **flags: bool,
    ) -> None:
        """By Aᵀ, Bᵀ or G, for ``which`` 0, 1 or 2."""
        matrix = matrices(self.side, self.taps)[which]
        transform(block, matrix.T if transpose else matrix, x, y, across=False, **flags)

    def _input_tiles(self, x: View) -> Operand:
        height, step = self.margin[0][0], self.window.stride[0]
        joined = x[:, :height].reshape(x.shape[0], height // step, -1)
        return joined.windows([self.side], [self.step], [self.tiles])("rrtc")

    def _output_tiles(self, z: View) -> Operand:
        return z.reshape(z.shape[0], self.tiles, self.step, -1)("rrtc")

    def _across(self, v: View) -> View:
        """From (side, tiles, s, W, C) to windows along those lines, (side, tiles, W, s, k, C)."""
        size, stride, _, out, *_ = self.window
        return v.windows(size[1:], stride[1:], out[1:]).transpose(0, 1, 3, 2, 4, 5)

    def _chunks(self, block: Block) -> Iterator[tuple[slice, View, View]]:
        """Yield some of the block's tiles, and room for their inputs and outputs transformed."""
        count, across = block.size * self.tiles, self.window.out[1]
        size = -(-count // max(1, round(count * across / (CHUNK_PIXELS * self._heaviness))))
        v = block.scratch((size, self.window.stride[0], *self.margin[0][1:]), self.side)
        m = block.scratch((size, across, self.sums_shape[-1]), self.side)
        for first in range(0, count, size):
            yield slice(first, first + size), v[:, : count - first], m[:, : count - first]


def _split(weights: View, count: int) -> Operand:
    """(taps, C, F) as ``count`` terms, down the kernel."""
    return weights.reshape(count, -1, *weights.shape[1:])("trrc")
