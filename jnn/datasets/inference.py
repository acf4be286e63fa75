"""Work out a `Preprocessing` from training examples."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from jnn.datasets import cells, tables
from jnn.datasets.pictures import usual_shape
from jnn.datasets.preprocessing import (
    Preprocessing,
    channels_last,
    is_one_hot,
    labels,
    numeric,
    target_values,
)
from jnn.datasets.raw import Raw

TASKS = ("classification", "regression")
FEW_VALUES = 20
"""Whole-number targets with no more values than this are classes."""


def infer_target(table: Any, source: str) -> str:
    """A column with a target's usual name; a table of pixels' first or last; else the last."""
    for name in tables.TARGET_NAMES:
        if found := [column for column in table.columns if tables.key(column) == name]:
            return found[0]
    if _side(table.shape[1]):
        raise ValueError(
            f"{source} has {table.shape[1]} columns, which look like pixels with no label. "
            "Name one with --target"
        )
    if not _side(table.shape[1] - 1):
        return table.columns[-1]
    shares = {name: table[name].value_counts(normalize=True) for name in table.columns[[0, -1]]}
    ends = [name for name, share in shares.items() if len(share) <= 100 and share.max() < 0.75]
    if len(ends) != 1:
        raise ValueError(
            f"{source}: the label could be the first column or the last. "
            "Pass --target 0 or --target -1"
        )
    return ends[0]


def infer_task(raw: Raw) -> str:
    if (raw.kind == "table" and not cells.is_numeric(raw.y)) or (
        raw.kind != "table" and raw.y.dtype.kind not in "iuf"
    ):
        return "classification"
    y = target_values(raw)
    if y.shape[1] > 1:
        return "classification" if is_one_hot(y) else "regression"
    count = len(np.unique(y))
    few = count <= min(FEW_VALUES, max(2, len(y) // 2))
    numbered = np.ptp(y) + 1 == count and y.min() in (0, 1) and 10 * count <= len(y)
    return "classification" if (y == y.round()).all() and (few or numbered) else "regression"


def infer_preprocessing(
    train: Raw, task: str, text: Collection[str], size: int | None
) -> Preprocessing:
    """``text`` names the columns that hold categories; ``size`` is the longest side of pictures."""
    return Preprocessing(**_for_inputs(train, text, size), **_for_targets(train, task))


def _for_inputs(train: Raw, text: Collection[str], size: int | None) -> dict[str, Any]:
    if train.kind == "pictures":
        return {"shape": usual_shape(train.x, size), "pixels": 255}
    found: dict[str, Any] = {}
    if train.kind == "table":
        categories = {name: _sorted(cells.words(train.x[name], train.source)) for name in text}
        found = {"columns": list(train.x.columns), "categories": categories or None}
        x = Preprocessing((), **found).table_values(train)
    else:
        x = channels_last(numeric(train))
    if x.ndim not in (2, 4) or not x.size:
        raise ValueError(f"{train.source}: examples must be vectors or images, got shape {x.shape}")

    low, high = x.min(), x.max()
    side = _side(x.shape[1]) if x.ndim == 2 and not text else None
    in_range = low >= 0 and (high <= 1 or (high <= 255 and (x.ndim == 4 or _whole(x))))
    if in_range and (x.ndim == 4 or side or x.dtype == np.uint8):
        shape = (side, side, 1) if side else x.shape[1:]
        return found | {"shape": shape, "pixels": 255 if high > 1 else 1}
    mean, std = _moments(x.reshape(-1, x.shape[-1]))
    for i in range(
        x.shape[1] - sum(map(len, (found.get("categories") or {}).values())), x.shape[1]
    ):
        mean[i], std[i] = 0.0, 1.0  # standardising a rare category would make it huge
    return found | {"shape": x.shape[1:], "mean": mean, "std": std}


def _for_targets(train: Raw, task: str) -> dict[str, Any]:
    found = {"target": getattr(train.y, "name", None)}
    if task == "regression":
        mean, std = _moments(target_values(train))
        return found | {"target_mean": mean, "target_std": std}
    classes = _sorted(labels(train))
    if not 2 <= len(classes) <= 10_000:
        raise ValueError(
            f"{train.source}: classification needs 2 to 10,000 classes, not {len(classes)}"
        )
    return found | {"classes": classes}


def _moments(rows: np.ndarray) -> tuple[list[float], list[float]]:
    constant = rows.min(0) == rows.max(0)
    return rows.mean(0, float).tolist(), np.where(constant, 1, rows.std(0, float)).tolist()


def _sorted(values: np.ndarray) -> list[Any]:
    distinct = np.unique(values).tolist()
    return sorted(distinct, key=str.casefold) if values.dtype.kind == "U" else distinct


def _whole(x: np.ndarray) -> bool:
    return x.dtype.kind != "f" or bool((x == x.round()).all())


def _side(columns: int) -> int | None:
    """The side of the square picture that has so many pixels, if it is 16 or more."""
    side = math.isqrt(columns)
    return side if side >= 16 and side * side == columns else None
