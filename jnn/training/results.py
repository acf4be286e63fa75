"""What a sweep found."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnn.backprop.objective import up_to_loss
from jnn.core.layer import Layer
from jnn.files import write_csv
from jnn.losses import Loss, binary_cross_entropy, cross_entropy
from jnn.text import table
from jnn.training.evaluation import predict, probabilities
from jnn.training.fit import Run


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of the grid. Its mean and spread, by epoch, leave out runs that diverged."""

    settings: dict[str, Any]
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if not run.diverged]

    def mean(self, column: str = "loss") -> np.ndarray:
        return self._stacked(column).mean(0)

    def spread(self, column: str = "loss") -> np.ndarray:
        """The standard deviation over the seeds."""
        values = self._stacked(column)
        return values.std(0, ddof=int(len(values) > 1))

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items()) or "all"

    def _stacked(self, column: str) -> np.ndarray:
        nothing = [np.full(self.runs[0].epochs, np.nan)]
        return np.array([run.history[column] for run in self.finished] or nothing)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The runs, setting by setting; within a setting, seed by seed."""

    model: Layer
    loss: Loss
    runs: list[Run]

    @property
    def by_setting(self) -> list[Setting]:
        groups = (list(runs) for _, runs in itertools.groupby(self.runs, lambda r: id(r.settings)))
        return [Setting(runs[0].settings, runs) for runs in groups]

    @property
    def best(self) -> Setting:
        """Of the settings with the fewest diverged runs, that with the lowest validation loss."""
        settings = [setting for setting in self.by_setting if setting.finished]
        if not settings:
            raise ValueError("every run diverged: try lower learning rates")
        if len(settings) == 1:
            return settings[0]
        if "val_loss" not in self.runs[0].history:
            raise ValueError("the best setting is chosen by validation: pass validation= to sweep")
        return min(settings, key=lambda s: (-len(s.finished), s.mean("val_loss")[-1]))

    def predict(self, x: Any, runs: list[Run] | None = None) -> np.ndarray:
        """Average over ``runs``, by default the best setting's.

        What is averaged is probabilities if the loss takes logits, and otherwise the outputs.
        """
        runs = [run for run in runs or self.best.runs if not run.diverged]
        if not runs:
            raise ValueError("all of these runs diverged")
        outputs = (predict(up_to_loss(self.model, self.loss), run.params, x) for run in runs)
        if self.loss in (cross_entropy, binary_cross_entropy):
            outputs = (probabilities(logits, self.loss) for logits in outputs)
        total = functools.reduce(lambda *both: jax.tree.map(np.add, *both), outputs)
        return jax.tree.map(lambda sums: sums.astype(float) / len(runs), total)

    def summary(self) -> list[dict[str, Any]]:
        """For each setting, the mean and spread of each score after the last epoch."""
        return [
            setting.settings
            | {"runs": len(setting.runs), "diverged": len(setting.runs) - len(setting.finished)}
            | {
                name: float(measure(column)[-1])
                for column in (self.runs[0].history if self.runs[0].epochs else ())
                for name, measure in ((column, setting.mean), (f"{column}_sd", setting.spread))
            }
            for setting in self.by_setting
        ]

    def to_csv(self, path: str | Path) -> None:
        """Write a row for each epoch of each run."""
        first = self.runs[0]
        rows = (
            [*run.settings.values(), run.seed, run.diverged, epoch, *scores]
            for run in self.runs
            for epoch, scores in enumerate(zip(*run.history.values(), strict=True), 1)
        )
        write_csv(path, [*first.settings, "seed", "diverged", "epoch", *first.history], rows)

    def __repr__(self) -> str:
        rows = self.summary()
        return table(list(rows[0]), [list(row.values()) for row in rows])
