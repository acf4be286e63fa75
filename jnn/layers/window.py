"""The geometry of a window that slides along one, two or three axes before the channels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.core.arrays import Shape
from jnn.core.errors import ShapeError, positive

Size = int | tuple[int, ...]
Padding = str | int | tuple[Any, ...]

MOST_SLICES = 7
"""A longer window is read by a table of indices, so that no program grows with a window."""


def sizes(size: Size, what: str, rank: int | None = None) -> Shape:
    """One for each of ``rank`` axes. With no rank, an int is for height and width."""
    each = tuple(size) if isinstance(size, Sequence) else (size,) * (rank or 2)
    if len(each) != (rank or len(each)) or not each:
        raise ValueError(f"{what} must be an int, or one for each axis of the window; got {size!r}")
    return tuple(positive(n, what) for n in each)


def normal_padding(padding: Any, what: str, rank: int) -> Padding:
    """A word, or for each axis a number or a pair of them: before and after."""
    if isinstance(padding, str):
        if padding.lower() not in ("valid", "same", "causal"):
            raise ValueError(
                f'{what} must be "valid", "same", "causal" or numbers, got {padding!r}'
            )
        return padding.lower()
    each = tuple(padding) if isinstance(padding, Sequence) else (padding,) * rank
    each = (each,) if (rank, len(each)) == (1, 2) else each
    if len(each) != rank or any(isinstance(p, Sequence) and len(p) != 2 for p in each):
        raise ValueError(f"{what} must have a number or a pair for each axis, got {padding!r}")
    return tuple(
        tuple(positive(n, what, 0) for n in p) if isinstance(p, Sequence) else positive(p, what, 0)
        for p in each
    )


class Window(NamedTuple):
    """A window laid over an image of known size. Each field has an entry for each axis."""

    size: Shape
    stride: Shape
    pads: tuple[tuple[int, int], ...]  # before and after
    out: Shape  # the number of places where the window fits
    image: Shape
    dilation: Shape

    @staticmethod
    def over(
        shape: Shape, size: Size, stride: Size = 1, padding: Padding = "valid", dilation: Size = 1
    ) -> "Window":
        """Lay a window over images of ``shape``: (..., H, W, C), if it has two axes."""
        rank = len(size := sizes(size, "the window"))
        check_images(shape, rank)
        stride, dilation = sizes(stride, "the stride", rank), sizes(dilation, "dilation", rank)
        image, given = tuple(shape[-rank - 1 : -1]), normal_padding(padding, "padding", rank)
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        each = given if isinstance(given, tuple) else (given,) * rank
        pads = tuple(map(_pads, each, image, spans, stride))
        out = tuple(
            (n + sum(p) - k) // s + 1 for n, p, k, s in zip(image, pads, spans, stride, strict=True)
        )
        if min(out) < 1:
            window, picture = ("x".join(map(str, lengths)) for lengths in (spans, image))
            raise ShapeError(
                f"a {window} window does not fit a {picture} image. "
                'Use a smaller window, larger images or padding="same"'
            )
        return Window(size, stride, pads, out, image, dilation)

    @property
    def before(self) -> Shape:
        """The padding before the image."""
        return tuple(before for before, _ in self.pads)

    @property
    def span(self) -> Shape:
        """From a window's first value to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def reach(self) -> Shape:
        """How much of the padded image the windows cover."""
        each = zip(self.out, self.stride, self.span, strict=True)
        return tuple((m - 1) * s + k for m, s, k in each)

    @property
    def margins(self) -> list[tuple[int, int]]:
        """What to add before and after the image to get that much. It may be negative."""
        each = zip(self.image, self.before, self.reach, strict=True)
        return [(before, reach - n - before) for n, before, reach in each]

    @property
    def offsets(self) -> list[Shape]:
        """The positions in the window, row by row."""
        return list(itertools.product(*map(range, self.size)))

    @property
    def passes(self) -> list["Window"]:
        """Windows that pool, one after the other, as this one does.

        Where windows overlap much, pooling along one axis at a time reads far fewer values.
        """
        if math.prod(self.size) <= 4 * math.prod(self.stride):
            return [self]
        found, image = [], self.image
        for axis in reversed(range(len(image))):
            only = [
                tuple(n if i == axis else neutral for i, n in enumerate(field))
                for field, neutral in ((self.size, 1), (self.stride, 1), (self.pads, 0))
            ]
            found.append(Window.over((*image, 1), *only))  # type: ignore[arg-type]
            image = found[-1].out
        return found

    def places_in(self, lengths: Array) -> Array:
        """How often a window with one axis fits in shorter sequences than the one it lies over."""
        return jnp.maximum((lengths + sum(self.pads[0]) - self.span[0]) // self.stride[0] + 1, 0)

    def unfold(self, x: Array, padding: Any) -> Array:
        """The values in each window: (..., H, W, C) to (..., H', W', P, C)."""
        rank, lead = len(self.size), x.ndim - len(self.size) - 1
        x = lax.pad(x, np.array(padding, x.dtype), self._for_pad(lead, 1))
        for axis in reversed(range(rank)):
            x = jnp.moveaxis(
                _unfold(x, lead + axis, self._places(axis)), lead + axis + 1, lead + rank
            )
        return x.reshape(*x.shape[: lead + rank], math.prod(self.size), x.shape[-1])

    def fold(self, windows: Array) -> Array:
        """The transpose of `unfold`: add each window's values into their places in the image."""
        rank, lead = len(self.size), windows.ndim - len(self.size) - 2
        x = windows.reshape(*windows.shape[:-2], *self.size, windows.shape[-1])
        for axis in range(rank):
            x = _fold(
                jnp.moveaxis(x, lead + rank, lead + axis + 1), lead + axis, self._places(axis)
            )
        return lax.pad(x, np.zeros((), x.dtype), self._for_pad(lead, -1))

    def _places(self, axis: int) -> list[range]:
        """For each position in the window, where it falls as the window slides."""
        starts, stride = range(0, self.span[axis], self.dilation[axis]), self.stride[axis]
        return [range(i, i + (self.out[axis] - 1) * stride + 1, stride) for i in starts]

    def _for_pad(self, lead: int, sign: int) -> list[tuple[int, int, int]]:
        return [(0, 0, 0)] * lead + [(sign * a, sign * b, 0) for a, b in self.margins] + [(0, 0, 0)]


def _pads(padding: Any, length: int, span: int, stride: int) -> tuple[int, int]:
    if padding == "same":
        total = max((-(-length // stride) - 1) * stride + span - length, 0)
        return total // 2, total - total // 2
    padding = {"valid": 0, "causal": (span - 1, 0)}.get(padding, padding)
    return padding if isinstance(padding, tuple) else (padding, padding)


def _unfold(x: Array, axis: int, places: list[range]) -> Array:
    """Put two axes in the place of one: the window, and the position in it."""
    if len(places) > MOST_SLICES:
        return x[*[slice(None)] * axis, np.transpose(places)]
    return jnp.stack([lax.slice_in_dim(x, p.start, p.stop, p.step, axis) for p in places], axis + 1)


def _fold(x: Array, axis: int, places: list[range]) -> Array:
    length = places[-1].stop
    total = jnp.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    if len(places) > MOST_SLICES:
        return total.at[*[slice(None)] * axis, np.transpose(places)].add(x)
    for p, part in zip(places, jnp.unstack(x, axis=axis + 1), strict=True):
        gaps = [(0, 0, 0)] * part.ndim
        gaps[axis] = p.start, length - p.stop, p.step - 1
        total += lax.pad(part, np.zeros((), x.dtype), gaps)
    return total


def check_images(shape: Shape, rank: int = 2) -> None:
    if len(shape) <= rank:
        wanted = {1: "sequences (..., steps", 2: "images (..., height, width"}
        hint = "Grey images need a channel axis: x[..., None]. For sequences, give sizes as (3,), "
        hint = f"{hint}and use GlobalAvgPool(1)" if rank == 2 else "One channel is x[..., None]"
        start = wanted.get(rank, f"(..., {rank} axes")
        raise ShapeError(f"expected {start}, channels), got shape {shape}. {hint}")
