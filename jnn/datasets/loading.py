"""From a path to training and test sets."""

import errno
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jnn.datasets import bundled, columns, folders, idx, inference, splits, tables
from jnn.datasets.arrays import read_arrays
from jnn.datasets.bundled import Pair
from jnn.datasets.columns import Reader, Words
from jnn.datasets.preprocessing import Preprocessing
from jnn.datasets.raw import Raw, labels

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
    decimal: str | None = None,
    dates: str | None = None,
) -> Dataset:
    """Read "mnist", "xor", an IDX folder, a .npz file, a table, or a folder of class folders.

    Without a test split of its own, a fifth of each class is held out, drawn from ``seed``. Means,
    spreads and categories come from the training split alone.

    Args:
        target: A table's column to predict, by name or by position from 0.
        task: "classification" or "regression", if it is not to be inferred.
        ignore: Columns to leave out.
        categorical: Columns to take as categories, as they are typed.
        size: The longest side to scale pictures to.
        decimal: "." or ",", where a table leaves it open whether 1.200 has decimals.
        dates: "dmy" or "mdy", where it leaves open which day 01/02/2024 is.
    """
    options = {"task": task, "decimal": decimal, "dates": dates}
    for name, choices in zip(options, (inference.TASKS, (".", ","), ("dmy", "mdy")), strict=True):
        if options[name] not in (None, *choices):
            raise ValueError(
                f"{name} must be {choices[0]!r} or {choices[1]!r}, got {options[name]!r}"
            )
    if bundle := bundled_name(source):
        train_pair, test_pair = getattr(bundled, bundle)()
        return Dataset(train_pair, test_pair, BUNDLED[bundle], [])
    notes: list[str] = []
    raw, test = read(source, notes)
    features, decided, is_task_given = None, dict[str, Any](), task is not None
    if raw.kind == "table":
        given = [
            *options.items(),
            ("target", target),
            *(("ignore", n) for n in ignore),
            *(("categorical", n) for n in categorical),
        ]
        command = ["jnn", "train", "--data", str(source)]
        command += [word for k, v in given if v is not None for word in (f"--{k}", str(v))]
        reader = Reader(raw.x, notes, decimal, dates)
        raw, features, decided = _columns(reader, target, task, ignore, categorical, command)
        task = inference.TASKS[not isinstance(raw.y, Words)]
    elif target or ignore or categorical:
        raise ValueError(f"{source} is no table, so it has no columns to name")
    else:
        raw, test = check_labelled(raw), test and check_labelled(test)
        task = task or inference.array_task(raw)
    notes += [f"inferred the task: {task} (--task sets it)"] * (not is_task_given)

    strata = labels(raw)[1] if task == "classification" else np.zeros(len(raw.x), bool)
    kept, held = (slice(None), None) if test else splits.drawn(strata, splits.TEST_SHARE, seed)
    decided |= inference.for_targets(raw, task, kept)
    decided |= (
        inference.for_table(features, kept) if features else inference.for_arrays(raw, kept, size)
    )
    preprocessing = Preprocessing(**decided)
    x = preprocessing.encoded(features, notes) if features else preprocessing.inputs(raw, notes)
    train = whole = x, preprocessing.targets(raw)
    if test:
        tested = preprocessing.inputs(test, notes), preprocessing.targets(test)
    else:
        with ThreadPoolExecutor(1) as pool:
            record = pool.submit(splits.record, *whole, seed)
            train, tested = splits.rows_of(whole, kept), splits.rows_of(whole, held)
        preprocessing = replace(preprocessing, held_out=record.result())
        notes.append(f"held out {len(tested[1]):,} of the {len(x):,} rows for testing")
    if preprocessing.pixels:
        preprocessing = replace(preprocessing, **inference.for_pixels(train[0]))
    _look_over(raw.source, whole, preprocessing, features or {}, notes)
    return Dataset(train, tested, preprocessing, notes)


def read(
    source: str | Path, notes: list[str], trained: Preprocessing | None = None
) -> tuple[Raw, Raw | None]:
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
        return folders.read_folder(path, notes)
    if path.suffix.lower() in (".npz", ".npy"):
        return read_arrays(path, notes)
    if path.suffix.lower() in folders.SUFFIXES | folders.UNREAD:
        return Raw(str(path), "pictures", np.array([path])), None
    if "ubyte" in path.name.lower():
        return Raw(str(path), "array", idx.read_idx(path), is_sideways=idx.is_sideways(path)), None
    return Raw(
        str(path), "table", tables.read_table(path, notes, trained and trained.is_header)
    ), None


def read_inputs(source: Any, notes: list[str], trained: Preprocessing | None) -> Raw:
    """Return the examples to predict for: from a file, a folder, a pandas table or an array."""
    if hasattr(source, "columns"):
        return Raw("the table", "table", tables.from_frame(source, "the table"))
    if not isinstance(source, str | Path):
        return Raw("the array", "array", np.asarray(source))
    if Path(source).is_dir() and (paths := folders.pictures_in(Path(source), notes)):
        return Raw(str(source), "pictures", np.array(paths))
    raw, test = read(source, notes, trained)
    return test or raw


def read_test(
    source: str | Path, target: str | None, notes: list[str], trained: Preprocessing | None
) -> tuple[Raw, bool]:
    """Return labelled examples to score a model on, and whether they are a test split."""
    raw, test = read(source, notes, trained)
    if raw.kind != "table":
        return check_labelled(test or raw), test is not None
    if trained and target is None and raw.x.has_header == trained.header:
        target = trained.target
    name = inference.infer_target(raw.x) if target is None else raw.x.find(target)
    reader = Reader(raw.x, notes, trained=(trained and trained.forms) or {})
    task = inference.TASKS[trained.classes is None] if trained else None
    known = set(map(str, (trained and trained.classes) or ()))
    raw, _ = _labelled_rows(reader, name, *inference.table_target(reader, name, task, False, known))
    reader.check()
    return replace(raw, x=raw.x.without([name])), False


def bundled_name(source: str | Path) -> str | None:
    """Only text names bundled data: a folder called mnist is ``./mnist``, or a `Path`."""
    return source.lower() if isinstance(source, str) and source.lower() in BUNDLED else None


def check_labelled(raw: Raw) -> Raw:
    if raw.y is None or not np.ndim(raw.y) or not np.ndim(raw.x):
        raise ValueError(
            f"{raw.source} has no labels. Pass a table, an .npz with x and y, or a folder"
        )
    if len(raw.x) != len(raw.y) or not len(raw.y):
        raise ValueError(f"{raw.source} has {len(raw.x)} examples and {len(raw.y)} labels")
    return raw


def _columns(
    reader: Reader,
    target: str | None,
    task: str | None,
    ignore: Sequence[str],
    categorical: Sequence[str],
    command: list[str],
) -> tuple[Raw, dict[str, Any], dict[str, Any]]:
    """Return the labelled rows, the features by name, and what is decided so far."""
    table, notes = reader.table, reader.notes
    ignored, typed = ({table.find(name) for name in names} for names in (ignore, categorical))
    if target is None:
        unlikely = {n for n in table.columns if n in ignored or columns.is_index(n)}
        name = inference.infer_target(
            table.without(unlikely) if table.columns.keys() - unlikely else table
        )
        notes.append(f"took the column {name!r} as the target (--target sets it)")
    else:
        name = table.find(target)
    if len(table.columns.keys() - ignored | {name}) < 2:
        raise ValueError(
            f"{table.source} needs a column to predict and another, "
            "separated by commas, semicolons, tabs or spaces"
        )
    raw, form = _labelled_rows(
        reader, name, *inference.table_target(reader, name, task, name in typed)
    )
    reader = replace(reader, table=raw.x.without(ignored - {name}))
    names = [n for n in reader.table.columns if n != name]
    reader.read_ahead(names)
    found = {n: reader.feature(n, n in typed) for n in names}
    reader.check(command)
    features = {n: column for n, column in found.items() if column is not None}
    if not features:
        raise ValueError(f"{table.source} has no column to learn from: {'; '.join(notes)}")
    for kind, names in {
        "categories": [n for n, column in features.items() if isinstance(column, Words)],
        "points in time": [
            n for n, column in features.items() if "dates" in getattr(column, "form", ())
        ],
    }.items():
        notes += [f"took as {kind}: {', '.join(names)}"] * bool(names)
    forms: Any = {n: c.form for n, c in features.items() if not isinstance(c, Words) and c.form}
    forms = {
        n: own | {"separator": table.separator} if "decimal" in own else own
        for n, own in (forms | {name: form}).items()
    }
    layout = {"header": table.has_header, "width": len(table.columns)}
    return raw, features, layout | {"target": name, "forms": forms}


def _labelled_rows(reader: Reader, name: str, y: Any, has_target: np.ndarray) -> tuple[Raw, Any]:
    """The rows that have a target, and how a numeric target was written."""
    table, (y, form) = reader.table, (y, {}) if isinstance(y, Words) else (y.values, y.form)
    if not has_target.any():
        reader.check()
        raise ValueError(f"{table.source}: no row has a value in the column {name!r}")
    if not has_target.all():
        missing, row = (~has_target).sum(), int(has_target.argmin())
        reader.notes.append(
            f"left out {missing:,} rows with no {name!r}, such as row {row + 1:,}, "
            f"which has {reader.cell(name, row)!r}"
        )
        table = table.where(has_target)
        if isinstance(y, Words):
            used, rows = np.unique(y.rows[has_target], return_inverse=True)
            y = Words([y.texts[i] for i in used], rows)
        else:
            y = y[has_target]
    return Raw(table.source, "table", table, y), form


def _look_over(
    source: str,
    data: Pair,
    preprocessing: Preprocessing,
    features: dict[str, Any],
    notes: list[str],
) -> None:
    """Say what the user should know before trusting a score."""
    x, y = data
    if all((x[start : start + 256] == x[:1]).all() for start in range(0, len(x), 256)):
        raise ValueError(f"{source}: every example has the same inputs, so nothing can be learnt")
    if classes := preprocessing.classes:
        counts = [
            f"{name} ({count:,})" for name, count in zip(classes, np.bincount(y), strict=True)
        ]
        notes.append(
            f"{len(classes):,} classes: {', '.join(counts[:20])}" + ", ..." * (len(counts) > 20)
        )
    for name in columns.giveaways(features, y, bool(classes)):
        notes.append(f"the column {name!r} alone gives the target. If it is a copy, pass --ignore")
