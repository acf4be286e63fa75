"""Turn the records of steps into a history of epochs."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from jnn.training.step import Record

KEPT_STEPS = 50_000


class History:
    """The record of one run, or of several along a leading axis of every array."""

    def __init__(self, epochs: int, blank: Record, runs: tuple[int, ...] = ()) -> None:
        self.epoch = 0  # how many are finished
        self._shape, nothing = (*runs, epochs), np.zeros((*runs, 0), np.float32)
        self._columns = {name: np.empty(self._shape) for name in _by_name(blank)}
        self._open = dict.fromkeys(self._columns, nothing)  # the steps of the unfinished epoch
        self._monitored = {name: [nothing] for name in blank.monitored}
        self.open_sizes = np.zeros(0)  # those steps' rows, or the sums of their rows' weights
        self.step_losses = np.zeros(0, np.float32)

    @property
    def open_steps(self) -> int:
        return self._open["loss"].shape[-1]

    def columns(self) -> dict[str, np.ndarray]:
        order = sorted(self._columns, key=lambda name: (name != "loss", name))
        return {name: self._columns[name][..., : self.epoch] for name in order}

    def monitored(self) -> dict[str, np.ndarray]:
        for parts in self._monitored.values():
            parts[:] = [np.concatenate(parts, -1)]
        return {name: parts[0] for name, parts in self._monitored.items()}

    def add_steps(self, record: Record, sizes: np.ndarray, ends: np.ndarray) -> None:
        """Take in some steps, after ``ends`` of which an epoch was over.

        An epoch's mean is taken in one go, so how the steps came in changes no bit of it.
        """
        if record.loss.ndim == 1 and (room := KEPT_STEPS - len(self.step_losses)):
            self.step_losses = np.append(self.step_losses, record.loss[:room])
        for name, values in record.monitored.items():
            self._monitored[name].append(values)
        sizes = sizes if record.tokens is None else record.tokens.astype(float)
        ends, is_open = ends + self.open_steps, self.open_steps > 0
        sizes = np.concatenate([self.open_sizes, sizes], -1) if is_open else sizes
        closed, epochs = ends[-1] if len(ends) else 0, slice(self.epoch, self.epoch + len(ends))
        totals = closed and np.maximum(_by_epoch(sizes[..., :closed], ends), 1e-300)
        for name, values in _by_name(record).items():
            values = np.concatenate([self._open[name], values], -1) if is_open else values
            if closed:
                with np.errstate(invalid="ignore"):  # a monitor may give infinities
                    sums = _by_epoch(values[..., :closed] * sizes[..., :closed], ends)
                self._columns[name][..., epochs] = sums / totals
            self._open[name] = values[..., closed:].astype(float)
        self.epoch, self.open_sizes = epochs.stop, sizes[..., closed:]

    def add_scores(self, scores: Mapping[str, np.ndarray | float]) -> None:
        """Note the validation scores of the epoch that has just ended."""
        for name, value in scores.items():
            self._column(f"val_{name}")[..., self.epoch - 1] = value

    def to_arrays(self) -> dict[str, object]:
        """Names are quoted, since a slash would make a branch of the file's tree."""
        others = {name: values for name, values in self._open.items() if name != "loss"}
        named = {"columns": self.columns(), "open": others, "monitored": self.monitored()}
        return {
            **{part: {quote(k, ""): v for k, v in each.items()} for part, each in named.items()},
            "open_losses": self._open["loss"],
            "open_sizes": self.open_sizes,
            "step_losses": self.step_losses,
        }

    def restore(self, arrays: dict[str, Any]) -> None:
        """Undo `to_arrays`."""
        columns, others, monitored = (
            {unquote(name): values for name, values in arrays.get(part, {}).items()}
            for part in ("columns", "open", "monitored")
        )
        self.epoch = len(columns["loss"])
        for name, values in columns.items():
            self._column(name)[: self.epoch] = values
        self._open = {"loss": arrays["open_losses"], **others}
        self._monitored = {name: [values] for name, values in monitored.items()}
        self.open_sizes, self.step_losses = arrays["open_sizes"], arrays["step_losses"]

    def _column(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = np.empty(self._shape)
        return self._columns[name]


def _by_name(record: Record) -> dict[str, Any]:
    return {"loss": record.loss, **record.metrics, **record.monitored}


def _by_epoch(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Sums over the last axis. Epochs that end in one stretch are equally long, and may be tiny."""
    steps = values.reshape(*values.shape[:-1], len(ends), -1)
    return steps.sum(-1) if steps.shape[-1] > 8 else sum(np.moveaxis(steps, -1, 0), np.zeros(()))
