"""From raw examples to a model's inputs and targets, as training decided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jnn.datasets import cells, columns
from jnn.datasets.columns import Reader, Words
from jnn.datasets.digits import read_digit
from jnn.datasets.pictures import read_picture
from jnn.datasets.raw import Raw, channels_last, labels, numeric, target_values
from jnn.datasets.tables import Table, key
from jnn.memory import OneHotRows, aligned_empty

DENSE_BYTES = 64 << 20
"""A larger table keeps each category as one number, until a block of its rows is needed."""


@dataclass(frozen=True)
class Preprocessing:
    """All that training did to its data. Every field is JSON; docs/formats.md describes them."""

    shape: Sequence[int]
    classes: Sequence[str | int | float] | None = None
    pixels: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    columns: Sequence[str] | None = None
    categories: dict[str, list[str]] | None = None
    target: str | None = None
    target_mean: Sequence[float] | None = None
    target_std: Sequence[float] | None = None
    bundled: str | None = None
    held_out: dict[str, Any] | None = None
    header: bool = True
    width: int | None = None
    forms: dict[str, dict[str, str]] | None = None
    gaps: Sequence[str] = ()
    pixel_mean: Sequence[float] | None = None
    pixel_std: Sequence[float] | None = None
    deep_white: float | None = None
    background: str = "white"
    turns_emnist: bool = True

    def __post_init__(self) -> None:
        vars(self).update(shape=tuple(self.shape), gaps=tuple(self.gaps))

    @property
    def outputs(self) -> int:
        return len(self.classes or self.target_mean or [0])

    def inputs(self, raw: Raw, notes: list[str]) -> Any:
        """Return float32 examples."""
        if raw.kind == "pictures":
            return self._pictures(raw)
        if raw.kind == "table" and not len(raw.x):
            return np.zeros((0, *self.shape), np.float32)
        if raw.kind == "table":
            return self.encoded(self._features(raw.x, notes), notes)
        x = raw.x.swapaxes(1, 2) if raw.is_sideways and self.turns_emnist else raw.x
        return self.scaled(self._shaped(numeric(x, raw.source), raw.source))

    def scaled(self, values: np.ndarray) -> np.ndarray:
        x = aligned_empty(values.shape)
        if self.mean is None or self.std is None:
            return np.divide(values, self._white(values), x, dtype=np.float32)
        return np.divide(values - np.array(self.mean), self.std, x)

    def encoded(self, features: dict[str, Any], notes: list[str]) -> Any:
        """A table's numbers, then whether each of ``gaps`` is missing, then its categories."""
        categories = self.categories or {}
        values = {name: read.values for name, read in features.items() if name not in categories}
        rows = len(next(iter(features.values()))[1])  # a `Read` and `Words` both have rows second
        if not (self.columns and self.mean and self.std):  # pixels, or training had no table
            stacked = np.array(list(values.values()), "f4" if self.pixels else float).T
            return self.scaled(numeric(stacked, "the table").reshape(rows, *self.shape))
        dense, gaps = np.empty((len(values) + len(self.gaps), rows), np.float32), {}
        for i, (name, column) in enumerate(values.items()):
            dense[i] = (column - self.mean[i]) / self.std[i]
            if (missing := np.isnan(column)).any():
                dense[i, missing], gaps[name] = 0, missing.sum()
        dense[len(values) :] = np.reshape(
            [np.isnan(values[name]) for name in self.gaps], (-1, rows)
        )
        if gaps:
            listed = ", ".join(f"{count:,} in {name!r}" for name, count in gaps.items())
            notes.append(f"filled gaps with the training rows' mean: {listed}")

        ones, start = np.empty((len(categories), rows), np.int32), len(dense)
        for i, (name, known) in enumerate(categories.items()):
            places = columns.positions(features[name].texts, known)
            ones[i] = np.where(places < 0, -1, start + places).take(features[name].rows)
            if (new := ones[i] < 0).any():
                example = features[name].texts[features[name].rows[new.argmax()]]
                notes.append(
                    f"column {name!r}: {new.sum():,} rows have a category that training did "
                    f"not see, such as {example!r}. It counts as none of the others"
                )
            start += len(known)
        x = OneHotRows(dense.T, ones.T, start)
        return x if categories and x.nbytes > DENSE_BYTES else x[:]

    def targets(self, raw: Raw) -> np.ndarray:
        """Return class numbers, or standardised values (N, outputs)."""
        if self.classes is None:
            values = target_values(raw)
            return ((values - (self.target_mean or 0)) / (self.target_std or 1)).astype(np.float32)
        distinct, rows = labels(raw)
        numbers = columns.positions(distinct, self.classes)
        if (numbers < 0).any():
            raise ValueError(
                f"{raw.source} has the label {distinct[numbers.argmin()]!r}, which is none of "
                f"the model's classes: {', '.join(map(str, self.classes[:20]))}"
            )
        return numbers.take(rows)

    def values(self, outputs: np.ndarray) -> np.ndarray:
        """Undo the scaling of a regression's targets."""
        return outputs * np.array(self.target_std or 1.0) + np.array(self.target_mean or 0.0)

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """From rows of class probabilities, or of values, to predictions with their confidence."""
        if self.classes is None:
            values = (scores[:, 0] if scores.shape[1] == 1 else scores).tolist()
            return [{"prediction": value, "confidence": None} for value in values]
        best = zip(scores.argmax(1), scores.max(1).tolist(), strict=True)
        return [{"prediction": self.classes[i], "confidence": chance} for i, chance in best]

    def is_header(self, row: list[str]) -> bool | None:
        """Whether a row names the model's columns, or None if only the file can tell."""
        if not self.header:
            return False
        return True if self.columns and {*map(key, self.columns)} <= {*map(key, row)} else None

    def _features(self, table: Table, notes: list[str]) -> dict[str, Any]:
        reader, found = (
            Reader(self._matched(table), notes, trained=self.forms or {}),
            dict[str, Any](),
        )
        for name, column in reader.table.columns.items():
            form = (self.forms or {}).get(name, {})
            if name in (self.categories or {}):
                found[name] = Words(*cells.words(column))
                continue
            is_dates, unit = "dates" in form, form.get("unit", "")
            read = found[name] = reader.points_in_time(name) if is_dates else reader.numbers(name)
            is_other_unit = read.form.get("unit", "" if unit == "%" else unit) != unit
            if (wrong := read.wrong | (is_other_unit & np.isfinite(read.values))).any():
                kind = "a date" if is_dates else f"a number in {unit}" if unit else "a plain number"
                reader.refuse(name, wrong.argmax(), f"is not {kind}, as in training")
        reader.check()
        return found

    def _matched(self, table: Table) -> Table:
        """Pick the model's columns: by name or, where either side has no names, by place."""
        wanted, names = list(self.columns or ()), list(table.columns)
        own, count = {key(name): name for name in names}, len(wanted) or math.prod(self.shape)
        if wanted and self.header and table.has_header:
            if missing := [repr(name) for name in wanted if key(name) not in own]:
                listed = ", ".join(missing[:12])
                raise ValueError(f"{table.source} lacks the column {listed}, which the model needs")
            names = [own[key(name)] for name in wanted]
        elif not self.header and self.width in (len(names), len(names) + 1):
            places = [str(i) for i in range(self.width or 0)]
            places = places if len(names) == self.width else [p for p in places if p != self.target]
            names = [names[places.index(name)] for name in wanted]
        elif table.has_header and len(names) > count:
            names = [
                n for n in names if key(n) not in columns.TARGET_NAMES and not columns.is_index(n)
            ]
        if len(names) != count:
            raise ValueError(
                f"{table.source} has {len(names)} columns, and the model takes {count}"
            )
        renamed = zip(wanted or names, names, strict=True)
        return replace(table, columns={new: table.columns[old] for new, old in renamed})

    def _pictures(self, raw: Raw) -> np.ndarray:
        if not self.pixels:
            raise ValueError(f"{raw.x[0]} is a picture, and the model was not trained on pictures")
        x = aligned_empty((len(raw.x), *self.shape))
        for i, path in enumerate(raw.x):
            is_digit = self.bundled == "mnist"
            x[i] = (
                read_digit(path)
                if is_digit
                else read_picture(path, self.shape, self.deep_white, self.background)
            )
        return np.divide(x, np.float32(255), x)

    def _shaped(self, values: np.ndarray, source: str) -> np.ndarray:
        shape, size = tuple(self.shape), math.prod(self.shape)
        if _squeezed(values.shape) == _squeezed(shape) or values.shape == (size,):
            return values.reshape(1, *shape)
        rows = channels_last(values)
        if _squeezed(rows.shape[1:]) in (_squeezed(shape), _squeezed((size,))) or (
            len(shape) == 1 and rows[:1].size == size
        ):
            return rows.reshape(len(rows), *shape)
        raise ValueError(
            f"{source} has examples of shape {values.shape[1:]}, and the model takes {shape}"
        )

    def _white(self, values: np.ndarray) -> Any:
        """Training's, but for a picture that can only be on the other scale of 1 and 255."""
        if not self.pixels or not values.size:
            return np.float32(1)
        axes = tuple(range(1, values.ndim))
        highest = values.max(axes, keepdims=True)
        white = np.where(highest > 16, 255, self.pixels).astype(np.float32)
        if values.dtype.kind == "f" and (dim := (highest <= 2).ravel()).any() and self.pixels > 1:
            has_fractions = (values[dim] % 1).any(axes, keepdims=True)
            white[dim] = np.where(has_fractions | bool(self.bundled), 1, 255)
        return white


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]
