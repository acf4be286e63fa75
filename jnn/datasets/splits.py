"""Hold rows out, and find them again."""

import re
from typing import Any

import jax
import numpy as np

from jnn.core.arrays import as_value, count_rows
from jnn.host import fingerprint
from jnn.memory import OneHotRows

TEST_SHARE = 0.2
SPLITS = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"val", "valid", "validation", "eval", "dev", "holdout"},
}


def split_named(name: str, others: set[str]) -> str | None:
    """The split that a name such as ``x_val`` or ``TrainingSet`` says, beside ``others`` words."""
    words = (
        set(re.findall(r"[a-z]+", re.sub(r"(?i)(?<=\w)(set|data)$", r" \1", name).lower())) - others
    )
    return next((split for split, names in SPLITS.items() if words and words <= names), None)


def hold_out(data: Any, share: float, seed: int = 0) -> tuple[Any, Any]:
    """Split ``(x, y)`` or ``(x, y, weight)`` in two, the second a ``share`` of the rows.

    If y is labels, it is that share of each class.
    """
    if not 0 < share < 1:
        raise ValueError(f"the share to hold out must be between 0 and 1, got {share}")
    parts = tuple(
        as_value(part, lambda a: a if isinstance(a, OneHotRows) else np.asarray(a)) for part in data
    )
    y = parts[1]
    is_labels = isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "iu"
    kept, held = drawn(y if is_labels else np.zeros(count_rows(parts), bool), share, seed)
    return rows_of(parts, kept), rows_of(parts, held)


def rows_of(data: Any, rows: Any) -> Any:
    return jax.tree.map(
        lambda a: a.subset(rows) if isinstance(a, OneHotRows) else a.take(rows, 0), data
    )


def drawn(strata: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows held out. Each class keeps a row, and its name plays no part."""
    order = np.random.RandomState(seed).permutation(len(strata))  # this generator never changes
    is_small = strata.dtype.kind in "iu" and strata.min() >= 0 and strata.max() < 2**15
    shuffled = strata[order].astype(np.int16) if is_small else strata[order]  # which sorts faster
    by_class = np.argsort(shuffled, kind="stable")
    groups = np.split(order[by_class], np.flatnonzero(np.diff(shuffled[by_class])) + 1)
    is_held = np.zeros(len(strata), bool)
    for group in groups:
        is_held[group[: min(round(share * len(group)), len(group) - 1)]] = True
    if not is_held.any():
        raise ValueError(f"{len(strata)} rows in {len(groups)} classes are too few to hold any out")
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def record(x: Any, y: np.ndarray, seed: int) -> dict[str, Any]:
    """Two checksums: one of the rows as they are, and one that their order does not change."""
    arrays = (*x.dense.T, *x.ones.T, y) if isinstance(x, OneHotRows) else (x, y)
    sums = (a.reshape(len(a), -1).view(np.uint32).sum(0, np.uint32) for a in arrays)
    return {"checksum": fingerprint(*arrays), "any order": fingerprint(*sums), "seed": seed}


def held_rows(x: Any, y: np.ndarray, stored: dict[str, Any], source: str) -> np.ndarray | None:
    """The rows that training held out, or None if this is other data."""
    now = record(x, y, stored["seed"])
    if stored["checksum"] == (now["checksum"] if "any order" in stored else fingerprint(x, y)):
        return drawn(y if y.ndim == 1 else np.zeros(len(y), bool), TEST_SHARE, stored["seed"])[1]
    if stored.get("any order") == now["any order"]:
        raise ValueError(
            f"{source} holds the training data in another order, so jnn cannot tell which rows "
            "were held out. Put them back in order, or pass other data"
        )
    return None
