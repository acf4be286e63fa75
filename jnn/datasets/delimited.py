"""Find the table in text: its separator, its header and its rows."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jnn.datasets.cells import is_missing, is_value

SEPARATORS = "\t;|,"  # at equal merit the first wins: commas may be decimal
SAMPLE_LINES = 100

Rows = list[tuple[int, list[str]]]  # with the line on which each starts


class Found(NamedTuple):
    header: list[str] | None
    columns: list[Any]
    separator: str
    place: Callable[[int], str]
    blank_rows: int  # of cells that are all empty


def parse(text: str, is_header: Any = None) -> Found:
    """Raises a ValueError that names the line. The first lines show the layout, and no type."""
    text = text.removeprefix("\ufeff").removeprefix("# ")  # NumPy starts a header so
    if "\0" in text or re.match(r'\s*(\[\s*)?(\{\s*"|<[!?a-zA-Z]|\[\s*\[)', text[:100]):
        raise ValueError("it is JSON, a web page or no text. Save it as CSV, .xlsx or Parquet")
    sample = _first_lines(text)
    is_one_column = is_header and is_header([sample.strip().partition("\n")[0].strip('" \r')])
    separator, rows = ("\t", list(_records(sample, "\t"))) if is_one_column else _separated(sample)
    if separator == " ":
        lines = (re.findall(r'(?:"[^"]*")+|\S+', line) for line in text.splitlines())
        text = "\n".join(map("\t".join, lines))
    delimiter, width = separator.replace(" ", "\t"), _usual_width(rows)[0]
    known = next((i for i, row in enumerate(rows) if is_header and is_header(row[1])), None)
    rows = rows[known:] if known is not None else _without_titles(rows, width)
    if not rows:
        raise ValueError("it has no rows of data")
    (line, first), rest = rows[0], rows[1:]
    width = _usual_width(rest)[0] or len(first)
    # R's header has no cell for the row names, and some programs end only the rows with a comma.
    has_names = known is not None or (len(first) != width and not any(map(is_value, first)))
    if has_names and not rest:
        raise ValueError("it has no rows of data")
    start = rest[0][0] if has_names else line
    columns, lines, blank = _columns(
        text[len(_first_lines(text, start - 1)) :], delimiter, width, start
    )
    skipped = int(not has_names and _is_header(first, rest, columns, is_header))
    has_names, columns = has_names or bool(skipped), [column[skipped:] for column in columns]
    if not len(columns[0]):
        raise ValueError("it has no rows of data")

    def is_unused(i: int) -> bool:
        return not (has_names and first[i:] and first[i]) and columns[i].unique().to_pylist() == [
            ""
        ]

    is_by_place = is_header and not has_names  # then an empty last column may be a gap
    while len(columns) > 1 and not is_by_place and is_unused(len(columns) - 1):
        columns.pop()
    header = [""] * (len(first) == len(columns) - 1) + first[: len(columns)] if has_names else None
    if header and (len(header) != len(columns) or any(first[len(columns) :])):
        raise ValueError(f"line {line} has {len(first)} cells, and most have {width}")
    return Found(header, columns, separator, lambda row: f"line {lines()[row + skipped]}", blank)


def _first_lines(text: str, count: int = SAMPLE_LINES) -> str:
    ends = itertools.islice(re.finditer(r"\r\n|\r|\n|\Z", text), count)
    return text[: max((end.end() for end in ends), default=0)]


def _records(text: str, delimiter: str, line: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank."""
    reader, start = (
        csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True),
        line,
    )
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield line, cells
        line = start + reader.line_num


def _separated(sample: str) -> tuple[str, Rows]:
    """Pick the separator that gives the most rows the same number of cells."""
    choices = {}
    for separator in SEPARATORS + " ":
        spaced = re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r?$)", "", sample).replace("\t", " ")
        try:
            choices[separator] = list(_records(spaced if separator == " " else sample, separator))
        except csv.Error:  # a whole wide line as one cell
            choices[separator] = []
    widths = {separator: _usual_width(rows) for separator, rows in choices.items()}
    best = max(SEPARATORS, key=lambda each: widths[each][1] * (widths[each][0] > 1))
    (width, count), (spaced_width, spaced_count) = widths[best], widths[" "]
    is_aligned = best == "\t" and re.search(r"\S  +\S", sample) and spaced_count >= count
    is_single = width == 1 or count < len(choices[best]) / 2
    is_regular = spaced_count > max(count * (width > 1), 0.9 * len(choices[" "]) - 3)
    is_spaced = spaced_width > width and (is_aligned or (is_single and is_regular))
    return (" ", choices[" "]) if is_spaced else (best, choices[best])


def _usual_width(rows: Rows) -> tuple[int, int]:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _without_titles(rows: Rows, width: int) -> Rows:
    def is_title(cells: list[str], below: Rows) -> bool:
        filled = [cell for cell in cells if cell]
        is_lone = (len(filled) == 1 and len(cells) > 2) or len(cells) < max(2, width - 1)
        if cells[0].lower() == "sep=" or (width > 1 and is_lone and _is_word(cells[0])):
            return True
        # A title that holds separators, or is padded with them, has the real header under it.
        has_words = (
            len(below) > 1 and len(below[0][1]) == width and all(map(_is_word, below[0][1][1:]))
        )
        is_odd = len(cells) != width or len(filled) <= width // 2
        return is_odd and has_words and any(map(is_value, below[-1][1]))

    while rows and is_title(rows[0][1], rows[1:]):
        rows = rows[1:]
    return rows


def _is_header(first: list[str], rest: Rows, columns: list[Any], is_header: Any) -> Any:
    """Whether the first row is unlike the rest."""
    words = [i for i, cell in enumerate(first) if _is_word(cell)]
    numeric = [i for i in range(len(first)) if any(is_value(r[i]) for _, r in rest if i < len(r))]
    over_numbers = [i for i in words if i in numeric]
    if any(not _recurs(columns[i]) or len(words) == len(first) > 1 for i in over_numbers):
        return True
    counted = [int(cell) for cell in first if re.fullmatch(r"0|[1-9]\d*", cell)]
    is_counting = (
        len(counted) > 1
        and (np.diff(counted) == 1).all()
        and len(words) + len(counted) >= len(first) - 1
    )
    if is_counting and (1900 <= counted[0] <= 2100 or (counted[0] == 0 and len(counted) > 2)):
        return bool(rest)  # years, or the names that pandas gives
    if is_header and is_header(first) is False:
        return False
    if not rest:
        return len(words) == len(first)
    values = [float(cell) for cell in first if re.fullmatch(r"-?\d+(\.\d+)?", cell)]
    could_be_names = not numeric or (
        len(rest) > 20 and (np.diff(values) > 0).all() and len(values) != 1
    )
    repeats = any(len({r[i] for _, r in rest if i < len(r)}) <= len(rest) / 2 for i in words)
    return (
        could_be_names and (repeats or not numeric) and not any(_recurs(columns[i]) for i in words)
    )


def _recurs(column: Any) -> bool:
    return column[1:].index(column[0]).as_py() >= 0


def _is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)


def _columns(text: str, delimiter: str, width: int, line: int) -> tuple[list[Any], Any, int]:
    """Read every cell as text. Also returns a function that lists the rows' lines, and how many
    rows were blank.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    @functools.cache
    def lines() -> list[int]:
        return [start for start, _ in _records(text, delimiter, line)]

    names, content, has_quotes = list(map(str, range(width))), text.encode(), '"' in text
    try:
        if has_quotes and f'{delimiter} "' in text:
            raise pa.ArrowInvalid("Arrow would keep quotes that follow a space")
        columns = pyarrow.csv.read_csv(
            pa.py_buffer(content if content.endswith(b"\n") else content + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, block_size=max(1 << 21, width << 14)),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ).columns
        columns = [column.combine_chunks() for column in columns]
        if not text.isascii() or any(gap in text for gap in {" ", "\t"} - {delimiter}):
            columns = list(map(pc.utf8_trim_whitespace, columns))
    except pa.ArrowInvalid:  # some row has another number of cells
        rows = [_fitted(cells, width, start) for start, cells in _records(text, delimiter, line)]
        columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]

    blank = pc.equal(columns[0], "")
    for column in columns[1:] if blank.true_count else ():
        blank = pc.and_(blank, pc.equal(column, ""))
    columns = (
        [column.filter(pc.invert(blank)) for column in columns] if blank.true_count else columns
    )
    for column in columns if has_quotes and content.count(b"\n") > len(columns[0]) else ():
        long = np.flatnonzero(pc.match_substring(column, "\n"))
        cells = column.take(long).to_pylist()
        if cells and all(c.count(delimiter) >= c.count("\n") * (width - 1) > 0 for c in cells):
            raise ValueError(f'line {lines()[long[0]]} has a stray ", which swallows the next rows')
    return columns, lines, blank.true_count


def _fitted(cells: list[str], width: int, line: int) -> list[str]:
    if len(cells) < width or any(cells[width:]):
        stray = '. It has a stray "' if any("\n" in cell for cell in cells) else ""
        raise ValueError(f"line {line} has {len(cells)} cells, and most have {width}{stray}")
    return cells[:width]
