"""What the plots share. Matplotlib is imported only when one is drawn."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jnn.files import write_atomically
from jnn.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2a6fb0", "#e07b1a", "#b4bcc4"


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save(figure: "Figure", path: str | Path) -> None:
    """Write a figure, whole or not at all, in the format that the path's suffix names."""
    content = io.BytesIO()
    figure.savefig(content, format=Path(path).suffix[1:].lower() or "png", dpi=110)
    write_atomically(path, content.getvalue())


def draw_example(ax: Any, x: np.ndarray, signed: bool = False) -> Any:
    """Draw an image, or a vector as bars."""
    if x.ndim != 3:
        ax.bar(range(x.size), x.ravel(), color=BLUE)
    elif signed:
        draw_signed(ax, x.sum(-1))
    else:
        pixels = (x - x.min()) / (np.ptp(x) or 1)
        ax.imshow(pixels if x.shape[-1] == 3 else pixels.mean(-1), cmap="gray")
        ax.set_axis_off()
    return ax


def draw_signed(ax: Any, values: np.ndarray) -> None:
    """Red above zero, blue below."""
    from matplotlib import colormaps

    limit = np.nanmax(abs(values)) or 1
    ax.imshow(
        values,
        cmap=colormaps["RdBu_r"].with_extremes(bad="white"),
        vmin=-limit,
        vmax=limit,
        interpolation="nearest",
    )
    ax.set_axis_off()


def plain(text: Any, most: int = 24) -> str:
    """A user's words as a label: short, and never taken for mathematics."""
    text = printable(text)
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")
