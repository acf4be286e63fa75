"""From a path to training and test sets."""

import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnn.core.arrays import as_value, count_rows
from jnn.datasets import bundled, cells, idx, inference, pictures, tables
from jnn.datasets.arrays import read_arrays
from jnn.datasets.bundled import Pair
from jnn.datasets.preprocessing import Preprocessing, labels
from jnn.datasets.raw import Raw
from jnn.host import fingerprint

TEST_SHARE = 0.2
BUNDLED = {
    "mnist": Preprocessing((28, 28, 1), list(range(10)), pixels=255, bundled="mnist"),
    "xor": Preprocessing((2,), [0, 1], bundled="xor"),
}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Arrays ready for `jnn.fit`. It unpacks as ``train, test``."""

    train: Pair = field(repr=False)
    test: Pair = field(repr=False)
    preprocessing: Preprocessing = field(repr=False)
    notes: list[str]
    """What was inferred, and what was left out."""

    @property
    def task(self) -> str:
        return "regression" if self.preprocessing.classes is None else "classification"

    def __iter__(self) -> Iterator[Pair]:
        return iter((self.train, self.test))


def load(
    source: str | Path,
    target: str | None = None,
    *,
    task: str | None = None,
    seed: int = 0,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    size: int | None = None,
) -> Dataset:
    """Read "mnist", "xor", an IDX folder, a .npz file, a table, or a folder of class folders.

    Without a test split of its own, a fifth of each class is held out, drawn from ``seed``. The
    preprocessing is fitted on the training split alone.

    Args:
        target: A table's column to predict, by name or by position from 0.
        task: "classification" or "regression", if it is not to be inferred.
        ignore: Columns to leave out.
        categorical: Columns to take as categories, whatever they look like.
        size: The longest side to scale pictures to.
    """
    if task not in (None, *inference.TASKS):
        raise ValueError(f"task must be {' or '.join(inference.TASKS)}, got {task!r}")
    if name := bundled_name(source):
        train_pair, test_pair = getattr(bundled, name)()
        return Dataset(train_pair, test_pair, BUNDLED[name], [])
    notes: list[str] = []
    raw, test = read(source, notes)
    text: list[str] = []
    if raw.kind == "table":
        raw, text = _training_columns(raw, target, ignore, categorical, notes)
    elif target or ignore or categorical:
        raise ValueError(f"{source} is no table, so it has no columns to name")
    for split in filter(None, (raw, test)):
        check_labelled(split)
    if task is None:
        task = inference.infer_task(raw)
        notes.append(f"inferred the task: {task} (--task sets it)")

    if test:
        preprocessing = inference.infer_preprocessing(raw, task, text, size)
        return Dataset(
            encoded(preprocessing, raw), encoded(preprocessing, test), preprocessing, notes
        )
    strata = labels(raw) if task == "classification" else np.zeros(len(raw.y))
    kept, held = _split(strata, TEST_SHARE, seed)
    preprocessing = inference.infer_preprocessing(raw.rows(kept), task, text, size)
    x, y = encoded(preprocessing, raw)
    notes.append(f"held out {len(held):,} of the {len(y):,} rows for testing")
    preprocessing = replace(preprocessing, held_out={"checksum": fingerprint(x, y), "seed": seed})
    return Dataset((x[kept], y[kept]), (x[held], y[held]), preprocessing, notes)


def read_test(
    source: str | Path, target: str | None, preprocessing: Preprocessing | None
) -> tuple[Raw, bool]:
    """Return labelled examples to score a model on, and whether they are a test split."""
    raw, test = read(source, [])
    if raw.kind == "table":
        table, trained = raw.x, preprocessing and preprocessing.target
        if target is None and trained and table.attrs["has_header"] != trained.isdigit():
            target = trained
        column = (
            tables.find_column(table, target, raw.source)
            if target
            else inference.infer_target(table, raw.source)
        )
        raw = replace(raw, x=table.drop(columns=column), y=table[column])
    return check_labelled(test or raw), test is not None


def test_rows(raw: Raw, is_split: bool, preprocessing: Preprocessing) -> tuple[Pair, str]:
    """Preprocess examples and, if they are the training data, keep those that were held out."""
    x, y = encoded(preprocessing, raw)
    if (
        not is_split
        and preprocessing.held_out
        and preprocessing.held_out["checksum"] == fingerprint(x, y)
    ):
        held = _split(
            y if preprocessing.classes else np.zeros(len(y)),
            TEST_SHARE,
            preprocessing.held_out["seed"],
        )[1]
        return (x[held], y[held]), "the rows that training held out"
    return (x, y), "its test split" if is_split else "all its rows"


def hold_out(data: Any, share: float, seed: int = 0) -> tuple[Any, Any]:
    """Split ``(x, y)`` or ``(x, y, weight)`` in two, the second a ``share`` of the rows.

    If y is labels, it is that share of each class.
    """
    if not 0 < share < 1:
        raise ValueError(f"the share to hold out must be between 0 and 1, got {share}")
    parts = tuple(as_value(part, np.asarray) for part in data)
    y = parts[1]
    is_labels = isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "iu"
    kept, held = _split(y if is_labels else np.zeros(count_rows(parts)), share, seed)
    return jax.tree.map(lambda a: a[kept], parts), jax.tree.map(lambda a: a[held], parts)


def read(source: str | Path, notes: list[str]) -> tuple[Raw, Raw | None]:
    """Return a source's training or only examples, and its test examples if it has its own."""
    if bundled_name(source) == "xor":
        return Raw("xor", "array", *bundled.xor()[0]), Raw("xor", "array", *bundled.xor()[1])
    path = bundled.MNIST_FOLDER if bundled_name(source) else Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_dir() and idx.find_idx(path):
        train, test = (idx.read_idx_split(path, split) for split in ("train", "test"))
        return (train, test) if train else (test, None)  # type: ignore[return-value]
    if path.is_dir():
        return pictures.read_folder(path, notes)
    if path.suffix.lower() in (".npz", ".npy"):
        return read_arrays(path)
    if path.suffix.lower() in pictures.SUFFIXES:
        return Raw(str(path), "pictures", np.array([path])), None
    if "ubyte" in path.name.lower():
        return Raw(str(path), "array", idx.read_idx(path)), None
    return Raw(str(path), "table", tables.read_table(path)), None


def read_inputs(source: Any) -> Raw:
    """Return the examples to predict for: from a file, a folder, a pandas table or an array."""
    if hasattr(source, "columns"):
        return Raw("the table", "table", source.rename(columns=str))
    if not isinstance(source, str | Path):
        return Raw("the array", "array", source)
    if Path(source).is_dir() and (paths := list(pictures.pictures_in(Path(source)))):
        return Raw(str(source), "pictures", np.array(paths))
    raw, test = read(source, [])
    return test or raw


def bundled_name(source: str | Path) -> str | None:
    """Only text names bundled data: a folder called mnist is ``./mnist``, or a `Path`."""
    return source.lower() if isinstance(source, str) and source.lower() in BUNDLED else None


def encoded(preprocessing: Preprocessing, raw: Raw) -> Pair:
    return preprocessing.inputs(raw, strict=False), preprocessing.targets(raw)


def check_labelled(raw: Raw) -> Raw:
    if raw.y is None or not np.ndim(raw.y) or not np.ndim(raw.x):
        raise ValueError(
            f"{raw.source} has no labels. Pass a table, an .npz with x and y, or a folder"
        )
    if len(raw.x) != len(raw.y) or not len(raw.y):
        raise ValueError(f"{raw.source} has {len(raw.x)} examples and {len(raw.y)} labels")
    return raw


def _training_columns(
    raw: Raw,
    target: str | None,
    ignore: Sequence[str],
    categorical: Sequence[str],
    notes: list[str],
) -> tuple[Raw, list[str]]:
    """Split a table into features and target, and name the features that are categories."""
    table, source = raw.x, raw.source
    ignored, forced = (
        [tables.find_column(table, n, source) for n in ns] for ns in (ignore, categorical)
    )
    column = None if target is None else tables.find_column(table, str(target), source)
    table = table.drop(columns=[name for name in ignored if name != column]) if ignored else table
    if index := [name for name in tables.index_columns(table, source) if name != column]:
        notes.append(f"left out the index column {index[0]!r}")
        table = table.drop(columns=index)
    if table.shape[1] < 2:
        raise ValueError(
            f"{source} needs a column to predict and another, "
            "separated by commas, semicolons or tabs"
        )
    if column is None:
        column = inference.infer_target(table, source)
        notes.append(f"took the column {column!r} as the target (--target sets it)")
    worded = [n for n, dtype in table.dtypes.items() if dtype.kind not in "iuf" or n in forced]
    text = [name for name in worded if name in forced or not cells.is_numeric(table[name])]
    for name in text:
        if name not in forced:
            cells.check_categories(table[name], source)
    if text := [name for name in text if name != column]:
        notes.append(f"took as categories: {', '.join(text)}")
    return replace(raw, x=table.drop(columns=column), y=table[column]), text


def _split(strata: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows held out. Each class keeps a row, and its name plays no part."""
    order = np.random.RandomState(seed).permutation(len(strata))  # this generator never changes
    order = order[np.argsort(strata[order], kind="stable")]
    groups = np.split(order, np.unique(strata[order], return_index=True)[1][1:])
    held = np.sort(np.concatenate([g[: min(round(share * len(g)), len(g) - 1)] for g in groups]))
    if not len(held):
        raise ValueError(f"{len(strata)} rows in {len(groups)} classes are too few to hold any out")
    return np.setdiff1d(order, held), held
