"""Find the table in a CSV or TSV file: its separator, its header and its rows."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.I)
MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null"}
INDEX_NAMES = {
    "",
    "#",
    "id",
    "idx",
    "index",
    "no",
    "no.",
    "nr",
    "row",
    "row_id",
    "rowid",
    "unnamed:_0",
}
TARGET_NAMES = ["label", "target", "class", "y"]
SEPARATORS = "\t;|,"  # at equal merit the first wins: commas may be decimal
SAMPLE_LINES = 100

Rows = list[tuple[int, list[str]]]


def read_table(path: Path) -> Any:
    """Return a pandas table whose index is each row's line in the file.

    Only empty cells are missing values. Without a header, the columns are named "0", "1" and on.
    """
    import pandas as pd

    try:
        with open(path, encoding="utf-8-sig") as file:
            separator, rows = _separated("".join(itertools.islice(file, SAMPLE_LINES)))
            width = _usual_width(rows)[0]
            header, rows = _header(
                list(itertools.dropwhile(lambda r: _is_title(r[1], width), rows)), width
            )
            if not rows:
                raise ValueError("it has no rows of data")
            for line, cells in rows:
                if any(cells[width:]):
                    raise ValueError(f"line {line} has {len(cells)} cells, and most have {width}")
            file.seek(0)
            for _ in range(rows[0][0] - 1):
                file.readline()
            with warnings.catch_warnings():
                warnings.simplefilter(
                    "ignore", pd.errors.DtypeWarning
                )  # such cells are refused later
                table = pd.read_csv(
                    file,
                    sep=separator,
                    names=range(max(width, len(rows[0][1]))),
                    dtype={i: str for i in range(width) if any(map(_is_text, _column(rows, i)))},
                    keep_default_na=False,
                    na_values=[""],
                    skip_blank_lines=False,
                    skipinitialspace=True,
                )
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        cause = re.sub(r"(?<=in line )\d+", lambda m: str(int(m[0]) + rows[0][0] - 1), str(error))
        raise ValueError(f"{path} cannot be read as a table: {cause.strip()}") from None

    table.index += rows[0][0]
    if table[0].isna().any():
        table = table.dropna(how="all")
    table.attrs = {"has_header": header is not None, "decimal_point": _first_decimal_point(rows)}
    names = dict(enumerate(header or ()))
    unnamed = [i for i in table.columns[::-1] if not names.get(i)]
    empty = list(itertools.takewhile(lambda i: table[i].isna().all(), unnamed))
    table = table.drop(columns=empty) if empty else table
    table.columns = [names.get(i, "") if header else str(i) for i in table.columns]
    twice = [name for name, count in Counter(map(key, table.columns)).items() if count > 1]
    if twice:
        raise ValueError(f"{path} has two columns named {twice[0]!r}: rename one")
    return table


def key(name: object) -> str:
    """Names match whatever their letter case and spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", str(name).strip())).casefold()


def find_column(table: Any, name: str, source: str) -> Any:
    """Return the table's own spelling of ``name``, which may also be a position from 0, or -1."""
    columns = list(table.columns)
    if found := [column for column in columns if key(column) == key(name)]:
        return found[0]
    if re.fullmatch(r"-?\d+", name) and -len(columns) <= int(name) < len(columns):
        return columns[int(name)]
    listed = ", ".join(map(str, columns[:12])) + (", ..." if len(columns) > 12 else "")
    raise ValueError(f"{source} has no column {name!r}; its columns are {listed}")


def index_columns(table: Any, source: str) -> list[str]:
    """The columns that only number or name the rows."""
    first = table.iloc[:, 0]
    counts = (
        first.dtype.kind in "if" and first.iloc[0] in (0, 1) and (first.diff().iloc[1:] == 1).all()
    )
    if counts and len(table) > 10 and not table.attrs.get("has_header", True):
        raise ValueError(
            f"{source} has no header, and its first column counts the rows. Pass --ignore 0 if it "
            "is an index, or add a header"
        )
    named = (c for c in table.columns if key(c) in INDEX_NAMES)
    return [column for column in named if table[column].is_unique]


def _separated(sample: str) -> tuple[str, Rows]:
    """Pick the separator that gives the most rows the same number of cells."""
    if "\0" in sample:
        raise ValueError("it is not UTF-8 text: save it as CSV UTF-8")
    choices = []
    for separator in SEPARATORS:
        reader, rows, line = (
            csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True),
            [],
            1,
        )
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    rows.append((line, cells))
                line = reader.line_num + 1
        except csv.Error:  # a whole wide line as one cell
            continue
        width, count = _usual_width(rows)
        choices.append((count if width > 1 else 0, separator, rows))
    if not choices:
        raise ValueError("no comma, semicolon, tab or bar separates its cells")
    return max(choices, key=lambda choice: choice[0])[1:]


def _usual_width(rows: Rows) -> tuple[int, int]:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    sparse = len(filled) <= width // 2 or len(cells) < width - 1
    return sparse and bool(cells[0]) and not NUMBER.fullmatch(filled[0])


def _header(rows: Rows, width: int) -> tuple[list[str] | None, Rows]:
    """Split off the header, if the first row is unlike the rest."""
    if not rows:
        return None, rows
    first, rest = rows[0][1], rows[1:]
    if (
        len(first) != width
        and rest
        and all(_is_word(cell) for cell in rest[0][1] if cell)
        and any(map(NUMBER.fullmatch, rest[-1][1]))
    ):
        return _header(rest, width)  # a title that holds separators
    if len(first) == width - 1 and rest and not all(cells[-1] == "" for _, cells in rest):
        first = ["", *first] if all(map(_is_word, first)) else first  # as R writes row names
    numeric = [i for i in range(len(first)) if any(map(NUMBER.fullmatch, _column(rest, i)))]
    words = [i for i, cell in enumerate(first) if _is_word(cell)]
    counted = [cell for cell in first if NUMBER.fullmatch(cell)]
    if not rest:
        is_header = len(words) == len(first)
    else:
        is_header = (
            not numeric
            or any(i in numeric or key(first[i]) in TARGET_NAMES for i in words)
            or (len(counted) > 2 and counted == [str(i) for i in range(len(counted))])
            or (
                len(rest) > 20
                and bool(words)
                and all(_stands_out(first[i], _column(rest, i)) for i in words)
                and _rising(counted)
            )
        )
    return (first, rest) if is_header else (None, rows)


def _stands_out(cell: str, below: list[str]) -> bool:
    return cell not in below and len(set(below)) < len(below) / 2


def _rising(cells: list[str]) -> bool:
    """Whether numbers could be names, as years or wavelengths are."""
    values = [float(cell.replace(",", ".").replace("−", "-")) for cell in cells]
    return all(a < b for a, b in itertools.pairwise(values))


def _column(rows: Rows, i: int) -> list[str]:
    return [cells[i] for _, cells in rows if i < len(cells)]


def _is_word(cell: str) -> bool:
    return cell.casefold() not in MISSING and not NUMBER.fullmatch(cell)


def _is_text(cell: str) -> bool:
    """Whether pandas must leave a cell alone: it would retype True, and strip the zeros of 007."""
    return cell[:1].isalpha() or (cell[:1] == "0" and cell[1:2].isdigit())


def _first_decimal_point(rows: Rows) -> tuple[int, str] | None:
    dotted = ((line, c) for line, cells in rows for c in cells if "." in c and NUMBER.fullmatch(c))
    return next(dotted, None)
