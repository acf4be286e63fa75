"""Read a table's cells as numbers or as categories, and refuse those that are neither."""

import re
from typing import Any, NoReturn

import numpy as np

from jnn.datasets.tables import MISSING, NUMBER

GROUPED = r"[-+]?[1-9]\d{0,2},\d{3}"
"""Either thousands, or a decimal comma."""
DRESSED_NUMBER = r"[-+(−]?\s*[$€£¥]?\s*[-+]?\d[\d.,'’\s]*\s*[%$€£¥)]?"
"""A number with a currency, a percent sign or separated thousands."""
MOST_CATEGORIES = 1000


def is_numeric(column: Any) -> bool:
    """Whether a column is meant as numbers, even if some cells are not."""
    if column.dtype.kind in "iuf":
        return True
    text = _text(column)
    text = text[~text.str.casefold().isin(MISSING)]
    return bool((text.str.fullmatch(NUMBER) | text.str.fullmatch(DRESSED_NUMBER)).mean() >= 0.5)


def numbers(table: Any, source: str) -> np.ndarray:
    """Return all the columns as one array, or raise with the first cell that is no number."""
    worded = [name for name, dtype in table.dtypes.items() if dtype.kind not in "iuf"]
    if worded:
        texts = {name: _text(table[name]) for name in worded}
        for text in texts.values():
            refuse(
                text,
                ~text.str.fullmatch(NUMBER),
                source,
                "is not a plain number. Correct it, or pass --ignore or --categorical",
            )
        _check_commas(list(texts.values()), table.attrs.get("decimal_point"), source)
        table = table.copy()
        for name, text in texts.items():
            table[name] = text.str.replace(",", ".").astype(float)
    values = table.to_numpy(np.int64 if all(d == np.int64 for d in table.dtypes) else float)
    if values.dtype.kind == "f" and not (fine := abs(values) < 3e38).all():
        i = np.argwhere(~fine)[0, 1]
        refuse(table.iloc[:, i], ~fine[:, i], source, "is not a finite float32. Correct it")
    return values


def words(column: Any, source: str) -> np.ndarray:
    """Return a column as text, or raise with its first empty cell."""
    text = _text(column)
    refuse(text, text == "", source, "")
    return text.to_numpy(str)


def check_categories(column: Any, source: str) -> None:
    """Raise if a text column, which the user has not called categories, may be something else."""
    text = _text(column)
    advice = f"If it is a category, pass --categorical {column.name}"
    refuse(text, text.str.casefold().isin(MISSING), source, f"marks a missing value. {advice}")
    distinct = text.drop_duplicates()
    again = distinct.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated()
    spelt = f"is also there in another letter case or spelling. {advice} of its own"
    refuse(distinct, again, source, spelt)
    if len(distinct) > min(MOST_CATEGORIES, max(10, len(text) // 2)):
        raise ValueError(
            f"{source}: column {column.name!r} has {len(distinct)} different texts in {len(text)} "
            f"rows, such as {text.iloc[0]!r} on line {text.index[0]}, so it holds neither numbers "
            f"nor categories. Pass --ignore {column.name!r}"
        )


def refuse(column: Any, wrong: Any, source: str, reason: str) -> None:
    """Raise for the first cell of ``column`` that is ``wrong``, if there is one."""
    if np.any(wrong):
        _raise(column, int(np.argmax(np.asarray(wrong))), source, reason)


def _raise(column: Any, row: int, source: str, reason: str) -> NoReturn:
    cell = _text(column).iloc[row]
    fault = f"{cell!r} {reason}" if cell else "the cell is empty. Fill it in, or remove the row"
    raise ValueError(f"{source}, line {column.index[row]}, column {column.name!r}: {fault}")


def _check_commas(texts: list[Any], point: tuple[int, str] | None, source: str) -> None:
    """A comma is decimal if some cell shows that it cannot separate thousands."""
    commas = [text[text.str.contains(",")] for text in texts]
    commas = [cells for cells in commas if len(cells)]
    if commas and point:
        _raise(
            commas[0],
            0,
            source,
            f"has a comma, but {point[1]} on line {point[0]} has a point. "
            "Use one decimal mark, and no thousands separator",
        )
    if commas and all(cells.str.fullmatch(GROUPED).all() for cells in commas):
        _raise(
            commas[0],
            0,
            source,
            "may have a decimal comma or a thousands separator. "
            "Save the table with decimal points, and no separator",
        )


def _text(column: Any) -> Any:
    text = column.astype(object).where(column.notna(), "").astype(str).str.strip()
    text = text.str.normalize("NFC").str.replace(re.compile(r"^−(?=[\d.,])"), "-", regex=True)
    # Empty rows make pandas read whole numbers as floats.
    return (
        text.str.replace(re.compile(r"\.0$"), "", regex=True) if column.dtype.kind == "f" else text
    )
