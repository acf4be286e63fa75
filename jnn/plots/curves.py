"""Training, epoch by epoch."""

from typing import TYPE_CHECKING

import numpy as np

from jnn.plots.drawing import BLUE, GREY, ORANGE, new_figure, plain
from jnn.training.fit import Run
from jnn.training.results import Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def learning_curves(run: Run, steps_per_epoch: int | None = None) -> "Figure":
    """Loss and accuracy by epoch. Given ``steps_per_epoch``, the steps' losses are drawn too."""
    history, epochs = run.history, np.arange(1, run.epochs + 1)
    panels = 2 if "val_accuracy" in history else 1
    figure = new_figure(5.5 * panels, 3.8)
    axes = figure.subplots(1, panels, squeeze=False)[0]
    marker = "o" if run.epochs <= 30 else None
    if steps_per_epoch and steps_per_epoch > 1:
        steps = np.arange(1, len(run.step_losses) + 1) / steps_per_epoch
        axes[0].plot(steps, run.step_losses, color=GREY, linewidth=0.5, label="each step")
    axes[0].plot(epochs, history["loss"], color=BLUE, marker=marker, label="training")
    if "val_loss" in history:
        axes[0].plot(epochs, history["val_loss"], color=ORANGE, marker=marker, label="validation")
    axes[0].set(
        xlabel="epoch", ylabel="loss", yscale="log" if (history["loss"] > 0).all() else "linear"
    )
    axes[0].legend(frameon=False)
    if panels == 2:
        axes[1].plot(epochs, 100 * history["val_accuracy"], color=ORANGE, marker=marker)
        axes[1].set(xlabel="epoch", ylabel="validation accuracy (%)")
    return figure


def sweep_curves(sweep: Sweep) -> "Figure":
    """Each setting's mean by epoch, in a band of one standard deviation over its seeds."""
    columns, epochs = list(sweep.runs[0].history), np.arange(1, sweep.runs[0].epochs + 1)
    figure = new_figure(4.5 * len(columns) + 1, 4)
    axes = figure.subplots(1, len(columns), squeeze=False)[0]
    for ax, column in zip(axes, columns, strict=True):
        for setting in sweep.by_setting:
            mean, spread, lost = (
                setting.mean(column),
                setting.spread(column),
                len(setting.runs) - len(setting.finished),
            )
            label = plain(setting.label, 60) + (f" ({lost} diverged)" if lost else "")
            (line,) = ax.plot(epochs, mean, marker="o" if len(epochs) <= 30 else None, label=label)
            ax.fill_between(
                epochs, mean - spread, mean + spread, color=line.get_color(), alpha=0.2, linewidth=0
            )
        ax.set(xlabel="epoch", ylabel=column.replace("val_", "validation "))
    axes[0].legend(frameon=False, fontsize=8)
    return figure
