"""From raw examples to a model's inputs and targets, in the same way every time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jnn.datasets import cells, tables
from jnn.datasets.digits import read_digit
from jnn.datasets.pictures import read_picture
from jnn.datasets.raw import Raw
from jnn.memory import aligned_empty


@dataclass(frozen=True)
class Preprocessing:
    """All that training did to its data. Every field is JSON, and is stored with the model."""

    shape: Sequence[int]
    """Of one example, as the model takes it."""
    classes: Sequence[str | int | float] | None = None
    """The label for each output; None in regression."""
    pixels: int | None = None
    """For pictures, the value of white in the training data: 255 or 1."""
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    columns: Sequence[str] | None = None
    categories: dict[str, list[str]] | None = None
    """For each text column, its values. Each becomes an input that is 0 or 1."""
    target: str | None = None
    target_mean: Sequence[float] | None = None
    target_std: Sequence[float] | None = None
    bundled: str | None = None
    """``"mnist"`` or ``"xor"``, if that was the data. An MNIST model finds a picture's digit."""
    held_out: dict[str, Any] | None = None
    """The checksum of the data and the seed, if a test split was drawn from it."""

    @property
    def outputs(self) -> int:
        return len(self.classes or self.target_mean or [0])

    def inputs(self, raw: Raw, strict: bool = True) -> np.ndarray:
        """Return float32 examples. Unless ``strict``, an unknown category is all zeros."""
        if raw.kind == "pictures":
            values, white = self._pictures(raw), 255
        else:
            values = self.table_values(raw, strict) if raw.kind == "table" else numeric(raw)
            values = self._shaped(values, raw.source)
            white = self._white(values)
        x = aligned_empty(values.shape)
        if self.mean is None or self.std is None:
            return np.divide(values, np.float32(white), x, dtype=np.float32)
        return np.divide(values - np.array(self.mean), self.std, x)

    def targets(self, raw: Raw) -> np.ndarray:
        """Return class numbers, or standardised values (N, outputs)."""
        if self.classes is None:
            values = target_values(raw)
            return ((values - (self.target_mean or 0)) / (self.target_std or 1)).astype(np.float32)
        given = labels(raw)
        numbers = _positions(given, self.classes)
        if (numbers < 0).any():
            raise ValueError(
                f"{raw.source} has the label {given[numbers.argmin()].item()!r}, which is none of "
                f"the model's classes: {', '.join(map(str, self.classes[:20]))}"
            )
        return numbers.astype(np.int32)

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

    def table_values(self, raw: Raw, strict: bool = True) -> np.ndarray:
        """The numeric columns in the order of training, then the text columns' 0s and 1s."""
        table, categories = self._matched(raw), self.categories or {}
        numeric = table.drop(columns=list(categories)) if categories else table
        parts = [cells.numbers(numeric, raw.source)]
        for name, known in categories.items():
            numbers = _positions(cells.words(table[name], raw.source), known)
            listed = ", ".join(known[:20])
            cells.refuse(
                table[name],
                strict & (numbers < 0),
                raw.source,
                f"was not seen in training: {listed}",
            )
            parts.append(numbers[:, None] == np.arange(len(known)))
        return np.hstack(parts) if categories else parts[0]

    def _matched(self, raw: Raw) -> Any:
        """Pick the model's columns: by name or, where either side has no names, by place."""
        table, wanted = raw.x, list(self.columns or ())
        own = {tables.key(name): name for name in table.columns}
        named = table.attrs.get("has_header", True)
        if named and wanted and not all(name.isdigit() for name in wanted):
            if missing := [name for name in wanted if tables.key(name) not in own]:
                raise ValueError(
                    f"{raw.source} lacks the column {missing[0]!r}, which the model needs"
                )
            return table[[own[tables.key(name)] for name in wanted]].set_axis(wanted, axis=1)
        count = len(wanted) or math.prod(self.shape)
        if table.shape[1] > count:
            extra = [
                self.target,
                *(tables.TARGET_NAMES + sorted(tables.INDEX_NAMES) if named else ()),
            ]
            table = table.drop(columns=list({own[k] for k in map(tables.key, extra) if k in own}))
        if table.shape[1] != count:
            raise ValueError(
                f"{raw.source} has {table.shape[1]} columns, and the model takes {count}"
            )
        return table.set_axis(wanted, axis=1) if wanted else table

    def _pictures(self, raw: Raw) -> np.ndarray:
        if not self.pixels:
            raise ValueError(f"{raw.x[0]} is a picture, and the model was not trained on pictures")
        if self.bundled == "mnist":
            return np.stack([read_digit(path) for path in raw.x])
        return np.stack([read_picture(path, self.shape) for path in raw.x])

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

    def _white(self, values: np.ndarray) -> int:
        """Pixels come from 0 to 255 or from 0 to 1, whichever the model was trained on."""
        if not self.pixels or not values.size:
            return 1
        return 255 if values.max() > 2 else 1 if values.dtype.kind == "f" else self.pixels


def numeric(raw: Raw) -> np.ndarray:
    """An array's examples, checked."""
    x = np.asarray(raw.x)
    if x.dtype.kind not in "biuf" or x.ndim == 0:
        raise ValueError(f"{raw.source}: examples must be rows of numbers, got {x.dtype} {x.shape}")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise ValueError(
            f"{raw.source}: row {np.argwhere(~np.isfinite(x))[0, 0]} holds NaN or infinity"
        )
    return x


def channels_last(x: np.ndarray) -> np.ndarray:
    """Give grey images a channel axis, and move one that comes first, as in PyTorch."""
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        return np.moveaxis(x, 1, -1)
    return x[..., None] if x.ndim in (1, 3) else x


def labels(raw: Raw) -> np.ndarray:
    """The targets as labels: numbers if all read back the same as numbers, and otherwise text."""
    y = cells.words(raw.y, raw.source) if hasattr(raw.y, "iloc") else np.asarray(raw.y)
    if y.ndim == 2 and y.shape[1] > 1 and is_one_hot(y):
        return y.argmax(1)
    if y.size != len(y):
        raise ValueError(f"{raw.source}: classes need one label a row, got shape {y.shape}")
    y = y.ravel().astype(str) if y.dtype.kind in "bS" else y.ravel()
    if y.dtype.kind == "f":
        y = numeric(Raw(f"the labels of {raw.source}", "array", y))
        return y.astype(int) if (y == y.round()).all() else y
    whole = y.dtype.kind == "U" and all(_is_whole(text) for text in np.unique(y))
    return y.astype(int) if whole else y


def is_one_hot(y: np.ndarray) -> bool:
    return bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def target_values(raw: Raw) -> np.ndarray:
    """The targets as numbers, (N, outputs)."""
    if hasattr(raw.y, "iloc"):
        return cells.numbers(raw.y.to_frame(), raw.source).astype(float)
    y = labels(raw) if raw.kind == "pictures" else raw.y
    return (
        numeric(Raw(f"the targets of {raw.source}", "array", y)).reshape(len(y), -1).astype(float)
    )


def _is_whole(text: str) -> bool:
    return len(text) < 18 and text.removeprefix("-").isdecimal() and str(int(text)) == text


def _positions(values: np.ndarray, known: Sequence[Any]) -> np.ndarray:
    """Each value's place in ``known``, or -1. Letter case counts only where it tells two apart."""
    exact = {str(name): i for i, name in enumerate(known)}
    folded = {name.casefold(): i for name, i in exact.items()}
    folded = folded if len(folded) == len(exact) else {}
    distinct, which = np.unique(values, return_inverse=True)
    names = [str(value) for value in distinct.tolist()]
    return np.array([exact.get(name, folded.get(name.casefold(), -1)) for name in names], int)[
        which
    ]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]
