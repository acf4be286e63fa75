"""A model's predictions on a data set."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jnn.plots.drawing import draw_example, new_figure, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES = 40


def confusion(labels: np.ndarray, chances: np.ndarray, classes: Sequence[Any]) -> "Figure":
    """Count true class against predicted. Of many classes, those with most mistakes are shown."""
    predicted = chances.argmax(1)
    missed = np.bincount(labels[predicted != labels], minlength=len(classes))
    shown = np.sort(np.argsort(-missed, kind="stable")[:MOST_CLASSES])
    counts = np.array(
        [np.bincount(predicted[labels == i], minlength=len(classes))[shown] for i in shown]
    )
    side = max(4.5, 1.5 + 0.42 * len(shown))
    figure = new_figure(side, side)
    ax = figure.subplots()
    shade = np.log1p(counts)
    ax.imshow(shade, cmap="Blues", vmin=0)
    for (i, j), count in np.ndenumerate(counts):
        colour = "white" if shade[i, j] > 0.6 * shade.max() else "black"
        ax.text(j, i, str(count or ""), ha="center", va="center", color=colour, fontsize=8)
    names = [plain(classes[i]) for i in shown]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
    ax.set_xticks(range(len(shown)), names, **slant)
    ax.set_yticks(range(len(shown)), names)
    title = f"{(predicted == labels).mean():.2%} of {len(labels):,} right"
    ax.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def mistakes(
    x: np.ndarray, labels: np.ndarray, chances: np.ndarray, classes: Sequence[Any]
) -> "Figure":
    """The wrong predictions that the model was surest of."""
    wrong = np.flatnonzero(chances.argmax(1) != labels)
    wrong = wrong[np.argsort(-chances[wrong].max(1), kind="stable")][:24]
    rows = max(1, math.ceil(len(wrong) / 8))
    figure = new_figure(12, 0.5 + 1.9 * rows)
    figure.suptitle("The most confident mistakes" if len(wrong) else "No mistakes")
    for place, i in enumerate(wrong, 1):
        ax = figure.add_subplot(rows, 8, place)
        said, true = plain(classes[chances[i].argmax()], 14), plain(classes[labels[i]], 14)
        draw_example(ax, x[i])
        ax.set_title(f"{said} ({chances[i].max():.0%})\nrow {i} is {true}", fontsize=9)
    return figure


def decision_surface(scores: Any, x: np.ndarray, labels: np.ndarray | None = None) -> "Figure":
    """``scores`` maps rows of two inputs to probabilities (N, classes) or values (N, 1)."""
    margin = 0.25 * np.maximum(np.ptp(x, axis=0), 1)
    across, up = np.meshgrid(*np.linspace(x.min(0) - margin, x.max(0) + margin, 200).T)
    surface = scores(np.stack([across.ravel(), up.ravel()], 1)).reshape(200, 200, -1)
    figure = new_figure(5.6, 4.6)
    ax, count = figure.subplots(), surface.shape[-1]
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": 0, "vmax": 1} if count == 2 else {}
    style = {"cmap": "tab10", "vmin": -0.5, "vmax": max(9.5, count)} if count > 2 else style
    mesh = ax.pcolormesh(
        across, up, surface.argmax(-1) if count > 2 else surface[..., -1], alpha=0.75, **style
    )
    if count <= 2:
        figure.colorbar(
            mesh, label="probability of the second class" if count == 2 else "prediction"
        )
    colours = {"c": "white"} if labels is None or count == 1 else {"c": labels} | style
    ax.scatter(x[:, 0], x[:, 1], edgecolors="black", s=90 if len(x) < 20 else 16, **colours)
    ax.set(xlabel="first input", ylabel="second input", title="Decision surface")
    return figure
