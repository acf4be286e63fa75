"""Work out the task and a `Preprocessing` from training examples."""

import math
from typing import Any

import numpy as np

from jnn.datasets import cells, columns, pictures
from jnn.datasets.columns import Reader, Words
from jnn.datasets.raw import Raw, channels_last, is_one_hot, labels, numeric, target_values
from jnn.datasets.tables import Table, key

TASKS = ("classification", "regression")
FEW_VALUES = 20
"""Whole-number targets with no more values than this are classes."""
MOST_CLASSES = 10_000


def infer_target(table: Table) -> str:
    """A column with a target's usual name; a table of pixels' first or last; else the last."""
    names = list(table.columns)
    for name in columns.TARGET_NAMES:
        if found := [column for column in names if key(column) == name]:
            return found[0]
    if _side(len(names)):
        raise ValueError(
            f"{table.source} has {len(names)} columns, which look like pixels with no label. "
            "Name one with --target"
        )
    if not _side(len(names) - 1):
        return names[-1]
    counts = {
        name: np.bincount(cells.words(table.columns[name])[1]) for name in (names[0], names[-1])
    }
    ends = [name for name, c in counts.items() if len(c) <= 100 and c.max() < 0.75 * len(table)]
    if len(ends) != 1:
        raise ValueError(
            f"{table.source}: the label could be the first column or the last. "
            "Pass --target 0 or --target -1"
        )
    return ends[0]


def table_target(
    reader: Reader, name: str, task: str | None, as_typed: bool, known: Any = ()
) -> tuple[Any, np.ndarray]:
    """Return the targets, as `Words` or as a `cells.Read`; and which rows have one.

    The classes of a trained model are ``known``, and are labels whatever they look like.
    """
    column = reader.table.columns[name]
    is_classes = as_typed or task == "classification"
    found = None if is_classes else reader.values(name, ("--categorical", name))
    if task == "regression" and found is None:
        reader.refuse(name, reader.numbers(name).wrong.argmax(), "is no number", "--task", TASKS[0])
    if found and (task or not _are_classes(found.values, reader, name)):
        return found, ~np.isnan(found.values)

    texts, rows = cells.words(column)
    others = [text for text in texts if not cells.is_missing(text)]
    are_numbers = all(map(cells.is_value, others))
    are_codes = not are_numbers and all(
        text.isupper() and 2 <= len(text) <= 3 for text in others
    )  # such as EU
    gaps = (
        cells.MISSING
        if are_numbers
        else [""]
        if as_typed or are_codes
        else ["", "?", "na", "n/a", "nan", "null", "#n/a"]
    )
    is_label = [text in known or text.casefold() not in gaps for text in texts]
    first: dict[str, str] = {}
    for i, text in enumerate(() if as_typed or known else texts):
        if len(text) > 1 and is_label[i] and first.setdefault(columns.spelling(text), text) != text:
            reason = "is also there in another letter case or spelling"
            reader.refuse(name, np.argmax(rows == i), reason, "--categorical", name)
            break
    return Words(texts, rows), np.array(is_label).take(rows)


def _are_classes(values: np.ndarray, reader: Reader, name: str) -> bool:
    """Few whole numbers; a column named as classes are; or codes, such as 01, or 1.1 and 1.10."""
    values = values[~np.isnan(values)]
    if len(np.unique(values[:100_000])) > min(MOST_CLASSES, max(2, len(values) // 2)):
        return False
    count, is_whole = len(np.unique(values)), (values % 1 == 0).all()
    texts = [
        text for text in cells.words(reader.table.columns[name])[0] if not cells.is_missing(text)
    ]
    is_padded = is_whole and any(text[0] == "0" and text[1:].isdecimal() for text in texts)
    is_named = key(name) in ("label", "class", "category") or _side(len(reader.table.columns) - 1)
    is_few = count <= FEW_VALUES
    return bool(
        is_padded
        or (is_whole and (is_few or is_named))
        or (len(texts) > count and count <= 5 * FEW_VALUES)
    )


def array_task(raw: Raw) -> str:
    if raw.y.dtype.kind not in "iuf" or is_one_hot(raw.y):
        return "classification"
    y = target_values(raw)
    count = len(np.unique(y))
    is_few = count <= min(FEW_VALUES, max(2, len(y) // 2))
    is_numbered = np.ptp(y) + 1 == count and y.min() in (0, 1) and 10 * count <= len(y)
    is_classes = y.shape[1] == 1 and (y % 1 == 0).all() and (is_few or is_numbered)
    return "classification" if is_classes else "regression"


def for_targets(raw: Raw, task: str, kept: Any) -> dict[str, Any]:
    if task == "regression":
        mean, std = zip(*map(_moments, target_values(raw)[kept].T), strict=True)
        return {"target_mean": list(mean), "target_std": list(std)}
    classes = _sorted(labels(raw)[0])
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(
            f"{raw.source} has {len(classes):,} classes, not from 2 to {MOST_CLASSES:,}"
        )
    return {"classes": classes}


def for_table(features: dict[str, Any], kept: Any) -> dict[str, Any]:
    words = {name: column for name, column in features.items() if isinstance(column, Words)}
    numbers = {name: column for name, column in features.items() if name not in words}
    found: dict[str, Any] = {"columns": list(features)}
    if not words and (side := _side(len(numbers))):
        ranges = np.array([(c.values.min(), c.values.max()) for c in numbers.values()])
        high, is_whole = (
            ranges.max(),
            not any((c.values % 1).any() for c in numbers.values() if c.form),
        )
        if ranges.min() >= 0 and (high <= 1 or (high <= 255 and is_whole)):
            return found | {"shape": (side, side, 1), "pixels": 255 if high > 1 else 1}

    categories = {
        name: _sorted([texts[i] for i in np.flatnonzero(np.bincount(rows.take(kept)))])
        for name, (texts, rows) in words.items()
    }
    training = {name: column.values.take(kept) for name, column in numbers.items()}
    gaps = [name for name, values in training.items() if np.isnan(values).any()]
    moments = [_moments(v[~np.isnan(v)] if name in gaps else v) for name, v in training.items()]
    # Standardising a rare category would make it huge.
    moments += [(0.0, 1.0)] * (len(gaps) + sum(map(len, categories.values())))
    mean, std = map(list, zip(*moments, strict=True))
    return found | {
        "shape": (len(mean),),
        "categories": categories or None,
        "gaps": gaps,
        "mean": mean,
        "std": std,
    }


def for_arrays(raw: Raw, kept: Any, size: int | None) -> dict[str, Any]:
    """``size`` is the longest side of pictures."""
    if raw.kind == "pictures":
        return pictures.survey(raw.x[kept], size) | {"pixels": 255}
    x = channels_last(numeric(raw.x, raw.source))[kept]
    if x.ndim not in (2, 4) or not x.size:
        raise ValueError(f"{raw.source}: examples must be vectors or images, got shape {x.shape}")
    low, high, side = x.min(), x.max(), _side(x.shape[1]) if x.ndim == 2 else None
    is_whole = x.ndim == 4 or x.dtype.kind != "f" or (x % 1 == 0).all()
    if (
        low >= 0
        and (high <= 1 or (high <= 255 and is_whole))
        and (x.ndim == 4 or side or x.dtype == np.uint8)
    ):
        return {"shape": (side, side, 1) if side else x.shape[1:], "pixels": 255 if high > 1 else 1}
    mean, std = zip(*map(_moments, x.reshape(-1, x.shape[-1]).T), strict=True)
    return {"shape": x.shape[1:], "mean": list(mean), "std": list(std)}


def for_pixels(x: np.ndarray) -> dict[str, Any]:
    """Each channel's mean and spread, by which the default models standardise pictures."""
    some = x[:: max(1, len(x) // 2000)]
    mean, std = zip(
        *map(_moments, some.reshape(-1, x.shape[-1] if x.ndim == 4 else 1).T), strict=True
    )
    return {"pixel_mean": list(mean), "pixel_std": list(std)}


def _moments(values: np.ndarray) -> tuple[float, float]:
    """Values that differ only by rounding are constant, and are not scaled up."""
    if not len(values):
        return 0.0, 1.0
    rounding = 16 * np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
    mean, spread = float(values.mean(dtype=float)), float(values.max()) - float(values.min())
    return mean, 1.0 if spread <= rounding * abs(mean) else float(values.std(dtype=float))


def _sorted(values: list[Any]) -> list[Any]:
    return sorted(sorted(values), key=lambda v: v.casefold() if isinstance(v, str) else v)


def _side(count: int) -> int | None:
    """The side of the square picture that has so many pixels, if it is 16 or more."""
    side = math.isqrt(count)
    return side if side >= 16 and side * side == count else None
