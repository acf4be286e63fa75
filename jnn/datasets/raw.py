"""Examples as a file holds them, before any preprocessing."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Raw:
    """``x`` is an array, a `Table`, or an array of pictures' paths."""

    source: str
    kind: str  # "array", "table" or "pictures"
    x: Any
    y: Any = None  # an array; or labels as (the different texts, which each row has)
    is_sideways: bool = False  # as EMNIST's files are


def numeric(values: Any, source: str) -> np.ndarray:
    x = np.asarray(values)
    if x.dtype.kind not in "biuf" or x.ndim == 0:
        raise ValueError(f"{source}: examples must be rows of numbers, got {x.dtype} {x.shape}")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise ValueError(
            f"{source}: row {np.argwhere(~np.isfinite(x))[0, 0]} holds NaN or infinity"
        )
    return x


def channels_last(x: np.ndarray) -> np.ndarray:
    """Give grey images a channel axis, and move one that comes first, as in PyTorch."""
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        return np.moveaxis(x, 1, -1)
    return x[..., None] if x.ndim in (1, 3) else x


def labels(raw: Raw) -> tuple[list[Any], np.ndarray]:
    """The different labels, and which each row has. Text is a number only if it reads back so."""
    if isinstance(raw.y, tuple):
        distinct, rows = raw.y
    else:
        y = raw.y.argmax(1) if is_one_hot(raw.y) else raw.y
        if y.size != len(y):
            raise ValueError(f"{raw.source}: classes need one label a row, got shape {y.shape}")
        y = y.astype(str) if y.dtype.kind in "bS" else y
        if y.dtype.kind == "f" and (numeric(y, f"the labels of {raw.source}") % 1 == 0).all():
            y = y.astype(int)
        values, rows = np.unique(y.ravel(), return_inverse=True)
        distinct = values.tolist()
    is_whole = all(isinstance(text, str) and _is_whole(text) for text in distinct)
    return list(map(int, distinct)) if is_whole else distinct, rows


def is_one_hot(y: np.ndarray) -> Any:
    return y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()


def target_values(raw: Raw) -> np.ndarray:
    """The targets as numbers, (N, outputs)."""
    y = raw.y
    if raw.kind == "pictures":
        distinct, rows = labels(raw)
        y = np.array(distinct)[rows]
    return numeric(y, f"the targets of {raw.source}").reshape(len(y), -1).astype(float)


def _is_whole(text: str) -> bool:
    return len(text) < 18 and text.removeprefix("-").isdecimal() and str(int(text)) == text
