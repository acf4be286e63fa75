"""One prediction, from the inside."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jnn.backprop.features import saliency, strongest_features
from jnn.backprop.trace import trace
from jnn.core import trees
from jnn.core.layer import Layer
from jnn.core.shapes import sites
from jnn.core.trees import Params
from jnn.layers.conv import Conv
from jnn.layers.pool import Pool
from jnn.layers.window import Window
from jnn.plots.drawing import BLUE, GREY, ORANGE, draw_example, draw_signed, new_figure, plain
from jnn.training.inputs import example_shape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_MAPS = 32


def inspection(
    model: Layer, params: Params, x: np.ndarray, scores: np.ndarray, classes: Sequence[Any] | None
) -> "Figure":
    """One example's way through a model. ``scores`` are its probabilities, or its values."""
    batch = x.reshape(1, *example_shape(model, x[None].shape))
    record = trace(model, params, batch)
    stages = [(path, np.asarray(record[path].output[0], np.float32)) for path in record.kinds]
    maps = [(f"after {path}", values) for path, values in stages if values.ndim == 3]
    maps = maps if len(maps) <= 8 else maps[:4] + maps[-4:]
    linear = [path for path, layer in model.walk() if layer.linear]
    weight = (
        np.asarray(trees.at(params, linear[0])["weight"], np.float32) if linear else np.zeros(0)
    )
    if weight.ndim == 4 or (x.ndim == 3 and len(weight) == x.size):
        kernels = weight.mean(2) if weight.ndim == 4 else weight.reshape(*x.shape, -1).mean(2)
        maps.insert(0, (f"weights of {linear[0]}", kernels))
    hidden = (
        [(path, values) for path, values in stages[:-1] if values.ndim == 1][-1:]
        if len(maps) < 2
        else []
    )

    heights = (
        [3.0]
        + [0.4 + 0.72 * math.ceil(min(v.shape[-1], MOST_MAPS) / 16) for _, v in maps]
        + [1.6] * len(hidden)
    )
    figure = new_figure(12, sum(heights))
    grid = figure.add_gridspec(len(heights), 4, height_ratios=heights)
    first, second, third, fourth = (figure.add_subplot(grid[0, i]) for i in range(4))
    draw_example(first, x).set_title("input")
    draw_example(
        second, np.asarray(saliency(model, params, batch), np.float32).reshape(x.shape), True
    ).set_title("saliency")
    _strongest(third, model, params, batch, x, stages)
    _scores(fourth, scores, classes)
    for row, (title, values) in enumerate(maps, 1):
        ax, (height, width, count) = figure.add_subplot(grid[row, :]), values.shape
        draw_signed(ax, _mosaic(values[..., :MOST_MAPS]))
        some = f"the first {MOST_MAPS} of " if count > MOST_MAPS else ""
        ax.set_title(f"{title}: {some}{count} of {height}x{width}", loc="left", fontsize=10)
    for path, values in hidden:
        draw_example(figure.add_subplot(grid[-1, :]), values).set_title(
            f"after {path}", loc="left", fontsize=10
        )
    return figure


def _strongest(
    ax: Any, model: Layer, params: Params, batch: np.ndarray, x: np.ndarray, stages: list[Any]
) -> None:
    """Mark on the input where the largest values of the last feature maps lie."""
    spatial = [i for i, (_, values) in enumerate(stages[:-1]) if values.ndim == 3]
    reader = stages[spatial[-1] + 1 if spatial else 0 if x.ndim == 3 else -1][0]
    indices, values = (np.asarray(a[0]) for a in strongest_features(model, params, batch, reader))
    ax.set_title(f"{len(indices)} strongest into {reader}")
    if x.ndim != 3:
        ax.bar(indices, values, color=ORANGE)
        return
    shape = stages[spatial[-1]][1].shape if spatial else x.shape
    rows, columns, _ = np.unravel_index(indices, shape)
    places, counts = np.unique(np.stack([rows, columns]), axis=1, return_counts=True)
    for site in reversed(sites(model, batch.shape[1:])):  # back to the middle of what each saw
        size = getattr(site.layer, "kernel", None) or getattr(site.layer, "window", None)
        if size and isinstance(site.layer, Conv | Pool):
            window = Window.over(site.input, size, site.layer.stride or size, site.layer.padding)
            offset = (np.array(window.size) - 1) / 2 - np.array(window.pads)[:, 0]
            places = places * np.array(window.stride)[:, None] + offset[:, None]
    draw_example(ax, x).scatter(
        *places[::-1], s=60 * counts, facecolors="none", edgecolors=ORANGE, linewidths=2
    )


def _scores(ax: Any, scores: np.ndarray, classes: Sequence[Any] | None) -> None:
    shown = np.sort(np.argsort(-scores)[:10])
    names = [plain(classes[i]) if classes else f"output {i}" for i in shown]
    bars = ax.barh(
        range(len(shown)),
        scores[shown],
        color=[BLUE if i == scores.argmax() else GREY for i in shown],
    )
    ax.bar_label(bars, fmt="{:.1%}" if classes else "{:.4g}", fontsize=8, padding=2)
    ax.set_yticks(range(len(shown)), names)
    ax.invert_yaxis()
    ax.set(
        xticks=[],
        title=f"predicted: {plain(classes[int(scores.argmax())])}" if classes else "prediction",
    )
    ax.margins(x=0.25)
    ax.spines[["top", "right", "bottom"]].set_visible(False)


def _mosaic(maps: np.ndarray) -> np.ndarray:
    """Lay (H, W, C) out 16 to a row, with NaN between."""
    zoom = math.ceil(24 / max(maps.shape[:2]))
    maps = maps.repeat(zoom, 0).repeat(zoom, 1)
    gap = max(2, maps.shape[1] // 12)
    maps = np.pad(maps, [(0, gap), (0, gap), (0, -maps.shape[2] % 16)], constant_values=np.nan)
    height, width, _ = maps.shape
    return maps.reshape(height, width, -1, 16).transpose(2, 0, 3, 1).reshape(-1, 16 * width)
