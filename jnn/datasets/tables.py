"""A table of cells, as text, from a file or from pandas."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jnn.datasets import cells, delimited

WORKBOOKS = ".xlsx", ".xlsm"
FOOTER = r"(grand )?(totals?|sum|summe|gesamt|average|mean)\W*"


@dataclass(frozen=True)
class Table:
    """Columns by name, each an Arrow array of text. Without a header they are "0", "1" and on."""

    source: str
    columns: dict[str, Any]
    rows: int
    has_header: bool = True
    separator: str | None = None  # None if the numbers were stored as numbers
    place: Callable[[int], str] = "row {}".format

    def __len__(self) -> int:
        return self.rows

    def without(self, names: Collection[str]) -> "Table":
        return replace(self, columns={k: c for k, c in self.columns.items() if k not in names})

    def where(self, kept: Any) -> "Table":
        """The rows for which ``kept`` is true."""
        rows, columns = kept.nonzero()[0], {k: c.filter(kept) for k, c in self.columns.items()}
        return replace(self, columns=columns, rows=len(rows), place=lambda i: self.place(rows[i]))

    def find(self, name: object) -> str:
        """Return the table's own spelling of a name, which may also be a position from 0, or -1."""
        names, name = list(self.columns), str(name)
        if found := [column for column in names if key(column) == key(name)]:
            return found[0]
        if re.fullmatch(r"-?\d+", name) and -len(names) <= int(name) < len(names):
            return names[int(name)]
        listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        raise ValueError(f"{self.source} has no column {name!r}; its columns are {listed}")


def key(name: object) -> str:
    """Names match whatever their letter case and spacing, and R's points in place of spaces."""
    return re.sub(r"[\s_.]+", "_", unicodedata.normalize("NFC", str(name).strip())).casefold()


def read_table(path: Path, notes: list[str], is_header: Any = None) -> Table:
    """``is_header(cells)`` knows the header when it sees it, or gives None if it cannot say."""
    import pandas as pd
    import pyarrow as pa
    from charset_normalizer import from_bytes

    path.open("rb").close()  # for the system's own words about an unreadable file
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return from_frame(pd.read_parquet(path), str(path))
        if path.suffix.lower() in WORKBOOKS:
            sheets = pd.read_excel(path, None, header=None, engine="openpyxl", na_filter=False)
            name, *others = [name for name, sheet in sheets.items() if sheet.size] or list(sheets)
            notes += [f"read the sheet {name!r}, and left out {', '.join(others)}"] * bool(others)
            text = sheets[name].to_csv(header=False, index=False)
        else:
            content = pa.input_stream(path).read()  # unpacks .gz and .bz2
            decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
            text = str(decoded.best() or "\0")
        found = delimited.parse(text, is_header)
    except ImportError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise ValueError(f"{path} cannot be read as a table: {str(error).strip()}") from None
    separator = None if path.suffix.lower() in WORKBOOKS else found.separator
    names = found.header or [str(i) for i in range(len(found.columns))]
    columns = _by_name(names, found.columns, str(path))
    table = Table(
        str(path), columns, len(found.columns[0]), bool(found.header), separator, found.place
    )
    notes += [f"passed over {found.blank_rows:,} rows of empty cells"] * bool(found.blank_rows)
    return _without_footer(_without_repeated_header(table, notes), notes)


def from_frame(frame: Any, source: str) -> Table:
    """Floats stay floats: as text they would read back the same, but slowly."""
    import pyarrow as pa

    def as_arrow(column: Any) -> Any:
        if column.dtype.kind == "f":
            return pa.array(column.astype(float), from_pandas=True)
        texts = column.astype("string").str.strip().fillna("")
        return pa.array(texts.to_numpy(object), pa.string())

    names, has_header = (
        list(map(str, frame.columns)),
        list(frame.columns) != list(range(frame.shape[1])),
    )
    columns = _by_name(names, [as_arrow(frame.iloc[:, i]) for i in range(len(names))], source)
    return Table(source, columns, len(frame), has_header)


def _by_name(names: list[str], columns: list[Any], source: str) -> dict[str, Any]:
    names = [name or (f"Unnamed: {i}" if i else "") for i, name in enumerate(names)]
    if twice := [name for name, count in Counter(map(key, names)).items() if count > 1]:
        raise ValueError(f"{source} has two columns named {twice[0]!r}: rename one")
    return dict(zip(names, columns, strict=True))


def _without_repeated_header(table: Table, notes: list[str]) -> Table:
    """As files that were joined end to end have."""
    import pyarrow.compute as pc

    repeats = np.full(len(table), table.has_header and len(table.columns) > 1)
    for name, column in table.columns.items():
        if not repeats.any():
            return table
        repeats &= np.array(pc.equal(column, name))
    notes += [f"left out {repeats.sum():,} rows that repeat the header"] * bool(repeats.any())
    return table.where(~repeats)


def _without_footer(table: Table, notes: list[str]) -> Table:
    """Leave out a row of totals near the end, and the remarks under it."""
    for row in range(max(2, len(table) - 4), len(table)):
        texts = [(column, column[row].as_py()) for column in table.columns.values()]
        column, word = next(each for each in texts if each[1])
        is_named = re.fullmatch(FOOTER, word, re.I) and column.index(word).as_py() == row
        if is_named or (not texts[0][1] and all(_is_sum(c, row) for c, text in texts if text)):
            notes.append(f"left out the totals, and all from {table.place(row)} on")
            return table.where(np.arange(len(table)) < row)
    return table


def _is_sum(column: Any, row: int) -> bool:
    values = cells.numbers(column[: row + 1]).values
    is_of_several = np.count_nonzero(np.nan_to_num(values[:row])) > 1
    return bool(
        is_of_several and values[row] and np.isclose(np.nansum(values[:row]), values[row], 1e-4)
    )
