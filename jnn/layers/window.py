"""The geometry of a window that slides over height and width."""

from collections.abc import Sequence
from typing import NamedTuple

from jnn.layers.base import Shape, ShapeError, positive

Pair = tuple[int, int]
Size = int | Pair
Padding = str | Size


def pair(size: Size, what: str, least: int = 1) -> Pair:
    sizes = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"{what} must be an int or a pair, got {size!r}")
    return positive(sizes[0], what, least), positive(sizes[1], what, least)


def normal_padding(padding: Padding, what: str) -> str | Pair:
    if not isinstance(padding, str):
        return pair(padding, what, least=0)
    if padding.lower() not in ("valid", "same"):
        raise ValueError(f'{what} must be "valid", "same" or a number, got {padding!r}')
    return padding.lower()


class Window(NamedTuple):
    """A window laid over an image of known size. Each field is (vertical, horizontal)."""

    size: Pair
    stride: Pair
    pads: tuple[Pair, Pair]  # before and after
    out: Pair  # the number of places where the window fits

    @staticmethod
    def over(shape: Shape, size: Size, stride: Size = 1, padding: Padding = "valid") -> "Window":
        """Lay a window over images of ``shape`` (..., H, W, C)."""
        check_images(shape)
        size, stride = pair(size, "the window"), pair(stride, "the stride")
        padding = normal_padding(padding, "padding")
        pads, out = [], []
        for axis, (n, k, s) in enumerate(zip(shape[-3:-1], size, stride, strict=True)):
            if isinstance(padding, str):
                total = max((-(-n // s) - 1) * s + k - n, 0) if padding == "same" else 0
            else:
                total = 2 * padding[axis]
            pads.append((total // 2, total - total // 2))
            out.append((n + total - k) // s + 1)
        if min(out) < 1:
            raise ShapeError(
                f"a {size[0]}x{size[1]} window does not fit a {shape[-3]}x{shape[-2]} image. "
                'Use a smaller window, larger images or padding="same"'
            )
        return Window(size, stride, (pads[0], pads[1]), (out[0], out[1]))

    @property
    def before(self) -> tuple[int, ...]:
        """The padding before the image."""
        return tuple(before for before, _ in self.pads)

    @property
    def reach(self) -> tuple[int, ...]:
        """How much of the padded image the windows cover."""
        each = zip(self.out, self.stride, self.size, strict=True)
        return tuple((m - 1) * s + k for m, s, k in each)

    @property
    def offsets(self) -> list[Pair]:
        """The positions in the window, row by row."""
        return [(i, j) for i in range(self.size[0]) for j in range(self.size[1])]


def check_images(shape: Shape) -> None:
    if len(shape) < 3:
        raise ShapeError(
            f"expected images (..., height, width, channels), got shape {shape}. "
            "Grey images need a channel axis: x[..., None]"
        )
