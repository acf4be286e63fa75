"""Convolutions in groups. Their ``channels`` are one group's, and their ``features`` all."""

import math
from dataclasses import dataclass

import numpy as np

from jnn.backends.cpu.direct import Direct, transposed, widened
from jnn.backends.cpu.plan import Block
from jnn.backends.cpu.steps import padded, product
from jnn.backends.cpu.views import View


@dataclass(frozen=True)
class Grouped(Direct):
    """The direct product, once for each group."""

    groups: int

    is_exact = True

    @property
    def sums_shape(self) -> tuple[int, ...]:
        width = self.plan.whole(self.features // self.groups)
        return math.prod(self.window.size), self.channels, self.groups * width

    def prepare(self, weight: View, bias: View | None) -> tuple[View, View | None]:
        wide = widened(self.plan, weight.reshape(-1, self.features // self.groups))
        return wide.reshape(-1, self.groups, wide.shape[-1]), bias and self._split(bias)

    def forward(
        self, block: Block, x: View, weights: View, bias: View | None, z: View, relu: bool
    ) -> None:
        out = self._split(z[..., : self.features])
        windows = self._split(self.windows(x))(self._roles("r", "t")[:-1] + "st")
        product(block, windows, weights("tsc"), out(self._roles("r") + "sc"), bias, relu=relu)

    def add_dparams(self, block: Block, x: View, dz: View, sums: View, lines: View | None) -> None:
        windows = self._split(self.windows(x))
        wide = padded(block, self._split(dz[..., : self.features]))(self._roles("t") + "sc")
        a = windows(self._roles("t", "r")[:-1] + "sr")
        product(block, a, wide, self._split(sums)("rrsc"), add=True)
        self._add_lines(block, dz, lines)

    def dweight(self, block: Block, sums: View, dweight: View) -> None:
        block.copy(self._split(sums)[..., : self.features // self.groups], self._split(dweight))

    def transposed_weights(self, weight: View) -> View:
        turned = transposed(self.plan, weight)
        return turned.reshape(*self.window.size, self.groups, -1, turned.shape[-1])

    def dx(self, block: Block, dz: View, weights: View, dx: View) -> None:
        rows = self._roles("r")
        a = self._split(dz[..., : self.features])(f"{rows}st")
        block.fill(dx)
        for tap in np.ndindex(self.window.size):
            out = self._split(self.windows(dx))[..., *tap, :, :]
            product(block, a, weights[tap]("stc"), out(f"{rows}sc"), add=True)

    def _split(self, view: View) -> View:
        return view.reshape(*view.shape[:-1], self.groups, -1)


class Depthwise(Direct):
    """One channel and one feature a group. Each lane of a vector is then a group."""

    is_exact = True

    def forward(
        self, block: Block, x: View, weights: View, bias: View | None, z: View, relu: bool
    ) -> None:
        windows = self.windows(x)(self._roles("r", "t")[:-1] + "c")
        product(block, windows, weights("tc"), z(), bias, relu=relu, by_column=True)

    def add_dparams(self, block: Block, x: View, dz: View, sums: View, lines: View | None) -> None:
        windows = self.windows(x)(self._roles("t", "r")[:-1] + "c")
        product(block, windows, dz(self._roles("t") + "c"), sums(), add=True, by_column=True)
        self._add_lines(block, dz, lines)

    def transposed_weights(self, weight: View) -> View:
        return self.prepare(weight, None)[0]

    def dx(self, block: Block, dz: View, weights: View, dx: View) -> None:
        """The forward product with each window backward, on dz spread out among zeros."""
        window, rank = self.window, len(self.window.size)
        each = zip(window.image, window.pads, window.span, strict=True)
        lengths = [n + sum(pads) + span - 1 for n, pads, span in each]
        spread = block.scratch((block.size, *lengths, dz.shape[-1]))[0]
        block.fill(spread, once=True)
        places = zip(window.span, window.reach, window.stride, strict=True)
        block.copy(dz, spread[:, *(slice(span - 1, reach, step) for span, reach, step in places)])
        inside = spread[:, *(slice(before, None) for before in window.before)]
        windows = inside.windows(window.size, [1] * rank, window.image, window.dilation)
        image = dx[:, *(slice(a, a + n) for a, n in zip(window.before, window.image, strict=True))]
        a = windows[..., *[slice(None, None, -1)] * rank, :](self._roles("r", "t")[:-1] + "c")
        product(block, a, weights("tc"), image(), by_column=True)

    @property
    def margin(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The channels too are padded, to whole vectors."""
        return self.window.reach, self.window.before
