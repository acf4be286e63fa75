"""Read a column's cells as numbers, as dates or as words. Each function sees the whole column."""

import contextlib
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

MISSING = ["", "?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "none", "null"]
MISSING += ["#n/a", "#nv", "#div/0!", "#value!", "#num!", "unknown", "missing"]
"""Among numbers or dates. Among words, each is a word."""

_GAP = "[ \u00a0\u202f]"
NUMBER = (
    rf"^(?P<opening>[-+−(]?)(?P<before>[$€£¥₹]|R\$|[A-Z]{{3}}{_GAP})?{_GAP}*(?P<sign>[-−(]?)"
    rf"(?P<digits>\d(?:[\d.,'’]|{_GAP}\d\d\d)*|[.,]\d+)(?P<exponent>[eE][-+]?\d+)?"
    rf"(?P<after>{_GAP}?[%$€£¥₹]|{_GAP}[A-Za-z°]{{1,3}})?\)?$"
)
GRAMMARS = {
    point: rf"^(\d*|[1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}})([{point}]\d*)?$"
    for point, gap in ((".", "[,'’ \u00a0\u202f]"), (",", "[.'’ \u00a0\u202f]"))
}
"""The digits of a number, for each decimal mark."""

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATES = {
    "year first": r"^\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?$|^\d{4}-(0[1-9]|1[012])$",
    "year last": r"^\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)(,? \d.*)?$",
    "month named": rf"(?i)^([a-z]+, )?(\d\d?[- .]+{_MONTH}|{_MONTH}\.? \d\d?)"
    r"[-, .]+\d\d(\d\d)?( .*)?$",
}


class Read(NamedTuple):
    """A column as floats, NaN where a cell is missing or ``wrong``, and how it was written."""

    values: np.ndarray
    wrong: np.ndarray
    form: dict[str, str]  # "decimal": "." or ","; "unit": such as "$"; "dates": "dmy" or "mdy"
    unsure: int | None = None  # a row that could be read in two ways


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number or a date."""
    return bool(re.match(NUMBER, cell)) or _is_date(cell)


def _is_date(cell: str) -> bool:
    return any(re.match(pattern, cell) for pattern in DATES.values())


def likely_kind(column: Any) -> str:
    """Which reading to try on the whole column, by cells from all over it."""
    spread = column.take(np.linspace(0, len(column) - 1, 40, dtype=int)).to_pylist()
    filled = {cell for cell in spread if isinstance(cell, str) and not is_missing(cell)}
    if not filled and column.null_count == 0 and isinstance(spread[0], str):
        filled = set(column.filter(~_are_missing(column))[:40].to_pylist())
    values = [cell for cell in filled if is_value(cell)]
    if filled and not values:
        return "words"
    return "dates" if 2 * sum(map(_is_date, values)) > len(values) else "numbers"


def distinct(column: Any) -> Any:
    """As Arrow's dictionary of the different texts, and indices into it."""
    is_encoded = hasattr(column, "dictionary")
    return column if is_encoded else column.cast("string").fill_null("").dictionary_encode()


def words(column: Any) -> tuple[list[str], np.ndarray]:
    """The different texts, and which each row has. A whole number has no ".0" after it."""
    encoded = distinct(column)
    texts = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    if all(is_missing(text) or re.fullmatch(r"-?\d+([.,]0+)?", text) for text in texts):
        texts = [re.sub(r"(?<=\d)[.,]0+$", "", text) for text in texts]
    places = {text: i for i, text in enumerate(dict.fromkeys(texts))}
    renumbered = np.array([places[text] for text in texts], np.int32)
    return list(places), renumbered.take(encoded.indices.to_numpy())


def numbers(column: Any, decimal: str | None = None) -> Read:
    """``decimal`` is the mark to assume if the column's own cells do not settle it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.type != pa.string():
        return _finite(column.to_numpy(zero_copy_only=False), {})
    if (values := _plain_numbers(column)) is not None:
        dotted = column[:999].filter(pc.match_substring(column[:999], "."))
        if not _matches(dotted, r"^[-+]?[1-9]\d{0,2}\.\d{3}$").all():
            return _finite(values, {"decimal": "."})
        if not (np.frombuffer(column.buffers()[2] or b"", np.uint8) == ord(".")).any():
            return _finite(values, {})
    encoded = column.dictionary_encode()
    found, rows = _dressed_numbers(encoded.dictionary, decimal), encoded.indices.to_numpy()
    unsure = None if found.unsure is None else int(np.argmax(rows == found.unsure))
    return Read(found.values[rows], found.wrong[rows], found.form, unsure)


def _plain_numbers(column: Any) -> np.ndarray | None:
    """Arrow reads these ten times as fast as any pattern does. It fails slowly, so try on few."""
    import pyarrow as pa
    import pyarrow.compute as pc

    for gaps in [], ["", "NA"]:
        with contextlib.suppress(pa.ArrowInvalid):
            for cells in column[:999], column:
                filled = pc.if_else(pc.is_in(cells, pa.array(gaps)), None, cells) if gaps else cells
                values = filled.cast(pa.float64())
            return values.to_numpy(zero_copy_only=False)
    return None


def _dressed_numbers(cells: Any, decimal: str | None) -> Read:
    """Numbers with a currency, a unit, separated thousands or a decimal comma."""
    import pyarrow as pa
    import pyarrow.compute as pc

    zeroed = pc.replace_substring_regex(cells, r"^([$€£¥₹]) *-$", r"\1 0")  # as accountants write
    found = pc.extract_regex(zeroed, NUMBER)
    part = {field.name: found.field(field.name) for field in found.type}
    units = pc.utf8_trim_whitespace(pc.binary_join_element_wise(part["before"], part["after"], ""))
    is_number, digits = np.array(found.is_valid()), part["digits"]
    counts = sorted(units.filter(is_number).value_counts().to_pylist(), key=lambda c: -c["counts"])
    unit = counts[0]["values"] if counts else ""
    fits = {mark: is_number & _matches(digits, pattern) for mark, pattern in GRAMMARS.items()}
    marked = is_number & _matches(digits, "[.,]")
    either = fits["."] & fits[","] & marked  # such as 1.200
    votes = {mark: (fit & marked & ~either).sum() for mark, fit in fits.items()}
    mark = max(votes, key=votes.__getitem__) if any(votes.values()) else None
    if not mark and either.any() and (is_number & ~marked & ~_matches(digits, r"\d{4}")).any():
        # A program that writes 800 with no decimals does not write 1.200 for 1.2.
        trailing = digits.filter(either & _matches(digits, "0$"))
        mark = {".": ",", ",": "."}[trailing[0].as_py()[-4]] if len(trailing) else None
    unsure = int(either.argmax()) if either.any() and not (mark or decimal) else None
    point = mark or decimal or "."

    is_right = fits[point] & np.array(
        pc.is_in(units, pa.array([unit, ""] if unit != "%" else [unit]))
    )
    plain = pc.replace_substring(pc.replace_substring_regex(digits, rf"[^\d{point}]", ""), ",", ".")
    plain = pc.if_else(is_right, pc.binary_join_element_wise(plain, part["exponent"], ""), None)
    is_negative = _matches(part["opening"], "[-−(]") | _matches(part["sign"], ".")
    values = plain.cast(pa.float64()).to_numpy(zero_copy_only=False) * np.where(is_negative, -1, 1)
    read = _finite(values, {name: v for name, v in (("decimal", mark), ("unit", unit)) if v})
    return Read(read.values, read.wrong | ~(is_right | _are_missing(cells)), read.form, unsure)


def dates(column: Any, order: str | None = None) -> Read:
    """As days since 1970. ``order`` is "dmy" or "mdy", if the column's own cells do not say."""
    import pandas as pd

    encoded = distinct(column)
    cells, rows = encoded.dictionary, encoded.indices.to_numpy()
    days, form, unsure = np.full(len(cells), np.nan), {"dates": order or ""}, None
    for kind, pattern in DATES.items():
        chosen = _matches(cells, pattern)
        if not chosen.any():
            continue
        texts = cells.filter(chosen).to_pandas()
        if kind == "year last":
            first, second, rest = texts.str.extract(r"(\d+)\D(\d+)\D(.*)").to_numpy(object).T
            shown = "dmy" if first.astype(int).max() > 12 or "." in texts[0][:3] else None
            form["dates"] = shown or ("mdy" if second.astype(int).max() > 12 else order or "")
            if not form["dates"] and (differs := first.astype(int) != second.astype(int)).any():
                unsure = int(np.argmax(rows == np.flatnonzero(chosen)[differs.argmax()]))
            month, day = (second, first) if form["dates"] == "dmy" else (first, second)
            texts = pd.Series(
                np.where(month.astype(int) <= 12, month + "/" + day + "/" + rest, "?")
            )
        is_iso = kind == "year first"
        if not is_iso:  # Excel's rule for a year of two digits, which does not change with time
            texts = texts.str.replace(
                r"^([^:]*?\w+\W+\w+\W+)(\d\d)(?=$|,? \d+:)", _with_century, regex=True
            )
        times = pd.to_datetime(
            texts, format="ISO8601" if is_iso else "mixed", errors="coerce", utc=True
        )
        days[chosen] = (times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return Read(days[rows], (np.isnan(days) & ~_are_missing(cells))[rows], form, unsure)


def _with_century(match: re.Match[str]) -> str:
    return f"{match[1]}{20 if int(match[2]) < 30 else 19}{match[2]}"


def _finite(values: np.ndarray, form: dict[str, str]) -> Read:
    wrong = (values > 3e38) | (values < -3e38)  # beyond float32
    return Read(np.where(wrong, np.nan, values) if wrong.any() else values, wrong, form)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return np.array(pc.match_substring_regex(cells, pattern).fill_null(False))


def _are_missing(cells: Any) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    return np.array(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))
