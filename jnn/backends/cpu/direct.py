"""A convolution as one product over the windows, which are never copied.

The forward and both gradients differ only in which axes are rows, terms and columns. (Dukhan, The
Indirect Convolution Algorithm, 2019.)
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jnn.backends.cpu.plan import Block, Plan
from jnn.backends.cpu.steps import block_of, product
from jnn.backends.cpu.views import View
from jnn.layers.window import Window

CACHE_BYTES = 1 << 20
"""About a core's second-level cache."""
BLOCK_PIXELS = 128
"""Small images go through several at a time, so that each weight serves about so many outputs."""


@dataclass(frozen=True)
class Direct:
    plan: Plan
    window: Window
    images: int
    channels: int
    features: int

    @property
    def is_exact(self) -> bool:
        """Whether each output is computed from its own window alone."""
        return type(self) is Direct

    @property
    def multiplications(self) -> int:
        """In the forward product, not counting empty lanes."""
        return (
            self.images
            * math.prod((*self.window.out, *self.window.size))
            * self.channels
            * self.features
        )

    @property
    def work(self) -> float:
        """Vector operations in the forward product. dW and dx take about as many."""
        pixels, taps = math.prod(self.window.out), math.prod(self.window.size)
        return self.images * pixels * self._row_work(taps * self.channels)

    @property
    def block(self) -> int:
        return -(-BLOCK_PIXELS * self._heaviness // math.prod(self.window.out))

    @property
    def extent(self) -> tuple[int, ...]:
        """The size of the z that is written, and of the dz that is read."""
        return self.window.out

    @property
    def margin(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """How far x and dx must reach with their padding, and how much of it comes first."""
        return (*self.window.reach, 0), self.window.before

    @property
    def sums_shape(self) -> tuple[int, ...]:
        """Of what `add_dparams` adds to: (taps, C, F padded)."""
        return math.prod(self.window.size), self.channels, self.plan.whole(self.features)

    def prepare(self, weight: View, bias: View | None) -> tuple[View, View | None]:
        """Return a weight (taps, C, F) and a bias as `forward` takes them."""
        return widened(self.plan, weight.reshape(-1, self.features)), bias

    def forward(
        self, block: Block, x: View, weights: View, bias: View | None, z: View, relu: bool
    ) -> None:
        """Write z. Here and below x and dx have their `margin`."""
        product(block, self.windows(x)(self._roles("r", "t")), weights("tc"), z(), bias, relu=relu)

    def add_dparams(self, block: Block, x: View, dz: View, sums: View, lines: View | None) -> None:
        """Add to the sums for dW, and to ``lines``, a line of dz whose own sum is db."""
        windows = self.windows(x)(self._roles("t", "r"))
        product(block, windows, dz(self._roles("t") + "c"), sums(), add=True)
        self._add_lines(block, dz, lines)

    def dweight(self, block: Block, sums: View, dweight: View) -> None:
        """Turn some channels' sums into their dW."""
        block.copy(sums[..., : self.features], dweight)

    def transposed_weights(self, weight: View) -> View:
        """Prepare a weight (taps, C, F) for `dx`."""
        return transposed(self.plan, weight.reshape(math.prod(self._runs), -1, self.features))

    def dx(self, block: Block, dz: View, weights: View, dx: View) -> None:
        """Each output adds to its window, whose rows are each a run of pixels side by side."""
        window, out = self.window, self.windows(dx)
        is_tiled = window.size == window.stride == window.span and dx.shape[1:-1] == window.reach
        if not is_tiled:
            block.fill(dx)
            # Down each column, so that one row of the product does not wait for the last one's sum.
            out, dz = (_by_columns(a, len(window.size)) for a in (out, dz))
        weights, rows = weights.reshape(*self._runs, *weights.shape[1:]), self._roles("r")
        for place in np.ndindex(self._runs[:-1]):
            own = out[(slice(None),) * len(rows) + place]
            a, target = dz[..., : self.features], own(f"{rows}s".ljust(len(own.shape), "c"))
            product(block, a(f"{rows}t"), weights[place]("stc"), target, add=not is_tiled)

    def gradients(
        self, block: Block, x: Any, dz: View, sums: Any, lines: Any, weights: Any, dx: Any
    ) -> None:
        """`add_dparams` if there is an x, and `dx` if there is one of those."""
        if x:
            self.add_dparams(block, x, dz, sums, lines)
        if dx:
            self.dx(block, dz, weights, dx)

    @property
    def _runs(self) -> tuple[int, ...]:
        """The axes of the window that count its runs of pixels side by side."""
        size = self.window.size
        return size if self.window.dilation[-1] > 1 else size[:-1]

    def _roles(self, pixels: str, window: str = "") -> str:
        """A letter for the images' axis and each of the pixels', and one for each of a window's."""
        return "".join(role * (len(self.window.size) + 1) for role in (pixels, window))

    def _add_lines(self, block: Block, dz: View, lines: View | None) -> None:
        if lines:
            block.run("total", dz("t" * len(self.window.size) + "cc"), lines("cc"), lines("cc"))

    @property
    def _heaviness(self) -> int:
        """Weights that come from beyond the cache take so many times as long to go through."""
        return min(4, 1 + math.prod(self.sums_shape) * self.plan.dtype.itemsize // CACHE_BYTES)

    def _row_work(self, terms: int) -> float:
        """A product one or two vectors wide waits for its loads. Each has fixed costs too."""
        vectors = self.plan.whole(self.features) // self.plan.lanes
        return (terms + 4) * {1: 1.55, 2: 2.2}.get(vectors, vectors)

    def windows(self, x: View) -> View:
        """Of x with its padding."""
        return x.windows(
            self.window.size, self.window.stride, self.window.out, self.window.dilation
        )


def _by_columns(view: View, rank: int) -> View:
    return view.transpose(0, *range(rank, 0, -1), *range(rank + 1, len(view.shape)))


def widened(plan: Plan, matrix: View) -> View:
    """A matrix with its rows padded to whole vectors, made in a stage of its own if need be."""
    rows, width = matrix.shape
    if width % plan.lanes == 0:
        return matrix
    wide = plan.scratch((rows, plan.whole(width)))[0]
    for block in plan.stage(rows, block_of(plan, (width,)), 4 * rows * width / plan.lanes):
        block.run("copy", block.of(matrix)(), block.of(wide)(), 0)
    return wide


def transposed(plan: Plan, matrices: View) -> View:
    """From (S, R, C) to (S, C, R padded to whole vectors), in a stage of its own."""
    count, rows, width = matrices.shape
    turned = plan.scratch((count, width, plan.whole(rows)))[0]
    for block in plan.stage(count, 1, 12 * count * rows * width / plan.lanes):
        block.run("transpose", block.of(matrices)("src"), block.of(turned)("src"))
    return turned
