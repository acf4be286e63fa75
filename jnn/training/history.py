"""Turn the losses of steps into a history of epochs."""

from collections.abc import Mapping

import numpy as np

KEPT_STEPS = 50_000


class History:
    """The record of one run, or of several along a leading axis of every array."""

    def __init__(self, epochs: int, runs: tuple[int, ...] = ()) -> None:
        self.epoch = 0  # how many are finished
        self._shape = (*runs, epochs)
        self._columns = {"loss": np.empty(self._shape)}
        self.open_losses = np.zeros((*runs, 0))  # of the steps of the unfinished epoch
        self.open_sizes = np.zeros(0)  # their rows, or the sums of their rows' weights
        self.step_losses = np.zeros(0, np.float32)

    @property
    def open_steps(self) -> int:
        return self.open_losses.shape[-1]

    def columns(self) -> dict[str, np.ndarray]:
        return {name: self._columns[name][..., : self.epoch] for name in sorted(self._columns)}

    def add_steps(self, losses: np.ndarray, sizes: np.ndarray, ends: np.ndarray) -> None:
        """Take in some steps, after ``ends`` of which an epoch was over.

        An epoch's mean is taken in one go, so how the steps came in changes no bit of it.
        """
        if losses.ndim == 1 and (room := KEPT_STEPS - len(self.step_losses)):
            self.step_losses = np.append(self.step_losses, losses[:room])
        ends = ends + self.open_steps
        if self.open_steps:
            losses = np.concatenate([self.open_losses, losses], -1)
            sizes = np.concatenate([self.open_sizes, sizes], -1)
        closed = ends[-1] if len(ends) else 0
        if closed:
            sums = _by_epoch(losses[..., :closed] * sizes[..., :closed], ends)
            totals = np.maximum(_by_epoch(sizes[..., :closed], ends), 1e-300)
            self._columns["loss"][..., self.epoch : self.epoch + len(ends)] = sums / totals
            self.epoch += len(ends)
        self.open_losses, self.open_sizes = losses[..., closed:].astype(float), sizes[..., closed:]

    def add_scores(self, scores: Mapping[str, np.ndarray | float]) -> None:
        """Note the validation scores of the epoch that has just ended."""
        for name, value in scores.items():
            self._column(f"val_{name}")[..., self.epoch - 1] = value

    def to_arrays(self) -> dict[str, object]:
        rest = {name: getattr(self, name) for name in ("open_losses", "open_sizes", "step_losses")}
        return {"columns": self.columns(), **rest}

    def restore(self, arrays: dict[str, object]) -> None:
        """Undo `to_arrays`."""
        columns = arrays.pop("columns")
        assert isinstance(columns, dict)
        self.epoch = len(columns["loss"])
        for name, values in columns.items():
            self._column(name)[: self.epoch] = values
        vars(self).update(arrays)

    def _column(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = np.empty(self._shape)
        return self._columns[name]


def _by_epoch(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Sums over the last axis. Epochs that end in one stretch are equally long, and may be tiny."""
    steps = values.reshape(*values.shape[:-1], len(ends), -1)
    return steps.sum(-1) if steps.shape[-1] > 8 else sum(np.moveaxis(steps, -1, 0), np.zeros(()))
