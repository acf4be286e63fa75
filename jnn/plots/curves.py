"""Training, epoch by epoch."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jnn.plots.drawing import BLUE, GREY, ORANGE, new_figure, plain
from jnn.training.fit import Run
from jnn.training.results import Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def learning_curves(run: Run, steps_per_epoch: int | None = None) -> "Figure":
    """A panel for the loss, and for each other thing that was recorded, by epoch.

    Given ``steps_per_epoch``, the steps' losses and monitored values are drawn too.
    """
    names = list(dict.fromkeys(column.removeprefix("val_") for column in run.history))
    (figure, axes), epochs = _panels(len(names)), np.arange(1, run.epochs + 1)
    marker, by_step = "o" if run.epochs <= 30 else None, run.monitored | {"loss": run.step_losses}
    for ax, name in zip(axes, names, strict=True):
        if steps_per_epoch and steps_per_epoch > 1 and name in by_step:
            steps = np.arange(1, len(by_step[name]) + 1) / steps_per_epoch
            ax.plot(steps, by_step[name], color=GREY, linewidth=0.5, label="each step")
        for column, color, label in (name, BLUE, "training"), (f"val_{name}", ORANGE, "validation"):
            if column in run.history:
                ax.plot(epochs, run.history[column], color=color, marker=marker, label=label)
        ax.set(xlabel="epoch", ylabel=plain(name, 60))
        ax.legend(frameon=False)
    axes[0].set(yscale="log" if (run.history["loss"] > 0).all() else "linear")
    return figure


def _panels(count: int) -> tuple["Figure", list[Any]]:
    across = min(count, 3 if count < 10 else 6)
    down = -(-count // across)
    figure = new_figure(5 * across, 3.8 * down)
    return figure, [figure.add_subplot(down, across, i + 1) for i in range(count)]


def sweep_curves(sweep: Sweep) -> "Figure":
    """Each setting's mean by epoch, in a band of one standard deviation over its seeds."""
    columns, epochs = list(sweep.runs[0].history), np.arange(1, sweep.runs[0].epochs + 1)
    figure, axes = _panels(len(columns))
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
        ax.set(xlabel="epoch", ylabel=plain(column.replace("val_", "validation "), 60))
    axes[0].legend(frameon=False, fontsize=8)
    return figure
