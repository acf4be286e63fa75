"""Decide what each column of a training table is, and read a later table in the same way."""

import functools
import itertools
import re
import shlex
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jnn.datasets import cells
from jnn.datasets.tables import Table, key
from jnn.host import usable_cores

MOST_CATEGORIES = 1000
GAPS = {"", "na", "nan"}
TARGET_NAMES = ["label", "target", "class", "y"]


class Words(NamedTuple):
    texts: list[str]
    rows: np.ndarray  # which text each row has


@dataclass
class Reader:
    """Reads a table's columns, and collects what is wrong so that one message can say it all."""

    table: Table
    notes: list[str]
    decimal: str | None = None
    dates: str | None = None
    trained: dict[str, dict[str, str]] = field(default_factory=dict)  # how columns were written
    problems: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)  # options of the command that would get past

    def __post_init__(self) -> None:
        columns = self.table.columns
        self._kind = functools.cache(lambda name: cells.likely_kind(columns[name]))
        self._alone = functools.cache(lambda name: cells.numbers(columns[name]))
        self._distinct = functools.cache(lambda name: cells.distinct(columns[name]))

    def read_ahead(self, names: Sequence[str]) -> None:
        """Do the slow part of reading these columns on all the cores."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            for name in names:
                pool.submit(self._alone if self._kind(name) == "numbers" else self._distinct, name)

    def numbers(self, name: str) -> cells.Read:
        """What a column does not settle, the other columns may, or else the kind of file."""
        found, table = self._alone(name), self.table
        if found.unsure is None:
            return found
        others = (self._alone(n) for n in table.columns if self._kind(n) == "numbers")
        marks = {other.form.get("decimal") for other in others} - {None}
        texts = cells.words(table.columns[name])[0]
        are_all_dotted = all("." in text or cells.is_missing(text) for text in texts)
        has_points = table.separator in (None, ",") or (table.separator != ";" and are_all_dotted)
        trained = self.trained.get(name, {})
        is_alike = trained.get("separator") == table.separator
        usual = "." if has_points else trained.get("decimal") if is_alike else None
        if not (mark := self.decimal or (marks.pop() if len(marks) == 1 else usual)):
            reason, likelier = (
                "may have decimals or separated thousands",
                ".,"[table.separator == ";"],
            )
            self.refuse(name, found.unsure, reason, "--decimal", likelier)
            return found
        found = cells.numbers(table.columns[name], mark)
        return found._replace(form=found.form | {"decimal": mark})

    def points_in_time(self, name: str) -> cells.Read:
        order = self.dates or self.trained.get(name, {}).get("dates")
        found = cells.dates(self.table.columns[name], order)
        if found.unsure is not None:
            self.refuse(name, found.unsure, "may have the day or the month first", "--dates", "mdy")
        return found

    def feature(self, name: str, is_category: bool) -> cells.Read | Words | None:
        """A column as numbers or as words; or None, with a note, if it has nothing to teach."""
        column = self.table.columns[name]
        if not is_category and (found := self.values(name, ("--ignore", name))):
            if np.isnan(found.values).all() and not found.wrong.any():
                return self._leave_out(name, "is empty")
            if len(self.table.columns) > 2 and _numbers_the_rows(name, found):
                return self._leave_out(name, "only numbers the rows")
            return found
        encoded = self._distinct(name)
        count, empty = len(encoded.dictionary), encoded.dictionary.index("").as_py()
        filled = int(np.count_nonzero(encoded.indices.to_numpy() != empty))
        is_many = count > min(MOST_CATEGORIES, max(10, filled // 2)) or count == len(column) > 4
        if is_many and not is_category:
            return self._leave_out(name, f"has {count:,} different texts (--categorical keeps it)")
        words = Words(*cells.words(encoded))
        return words if is_category else self._merged(name, words)

    def values(self, name: str, remedy: tuple[str, ...]) -> cells.Read | None:
        """A column as numbers or dates, or None if it holds words or codes."""
        if (kind := self._kind(name)) == "words":
            return None
        is_dates = kind == "dates"
        found = self.points_in_time(name) if is_dates else self._alone(name)
        right, wrong = (int(np.count_nonzero(a)) for a in (np.isfinite(found.values), found.wrong))
        if wrong:
            count = len(self.table.columns[name].unique())
            are_codes = wrong >= 3 and not is_dates and count <= max(20, len(self.table) / 10)
            if right < 4 * wrong or are_codes:
                return None
            kind = "a date" if is_dates else "a number"
            remedy = () if remedy[0] == "--categorical" and count > len(self.table) / 2 else remedy
            more = f", as are {wrong - 1:,} more" * (wrong > 1)
            self.refuse(name, found.wrong.argmax(), f"is not {kind} like the others{more}", *remedy)
        return found if is_dates else self.numbers(name)

    def refuse(self, name: str, row: Any, reason: str, *remedy: str) -> None:
        place, cell = self.table.place(int(row)), self.cell(name, row)
        self.problems.append(f"{place}, column {name!r}: {cell!r} {reason}")
        if shlex.join(remedy) not in self.remedies:
            self.remedies.append(shlex.join(remedy))

    def check(self, command: Sequence[str] = ()) -> None:
        """Raise if there are problems. ``command`` is that which met them."""
        advice = f". Correct the file or, if this is right, run: {shlex.join(command)} "
        advice = advice + " ".join(self.remedies) if command and all(self.remedies) else ""
        if self.problems:
            raise ValueError(f"{self.table.source}: {'; '.join(self.problems)}{advice}")

    def cell(self, name: str, row: Any) -> str:
        return str(self.table.columns[name][int(row)].as_py())

    def _merged(self, name: str, words: Words) -> Words:
        """Words that differ only in letter case or a last point are one; single letters are not."""
        first: dict[str, str] = {}
        usual = [
            first.setdefault(spelling(text) if len(text) > 1 else text, text)
            for text in words.texts
        ]
        if again := [text for text, own in zip(words.texts, usual, strict=True) if text != own]:
            self.notes.append(
                f"column {name!r}: took {again[0]!r} as {first[spelling(again[0])]!r}"
                + f", and {len(again) - 1} more likewise" * (len(again) > 1)
            )
        places = {text: i for i, text in enumerate(first.values())}
        return Words(
            list(places), np.array([places[text] for text in usual], np.int32).take(words.rows)
        )

    def _leave_out(self, name: str, reason: str) -> Any:
        self.notes.append(f"left out the column {name!r}, which {reason}")


def spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def positions(texts: Sequence[Any], known: Sequence[Any]) -> np.ndarray:
    """Each text's place in ``known``, or -1. Spelling counts only where it tells two apart."""
    exact = {str(name): i for i, name in enumerate(known)}
    loose = {spelling(name): i for name, i in exact.items()}
    loose = loose if len(loose) == len(exact) else {}
    if len(gaps := loose.keys() & GAPS) == 1:  # R writes NA where pandas writes nothing
        loose |= dict.fromkeys(GAPS, loose[gaps.pop()])
    return np.array([exact.get(str(t), loose.get(spelling(str(t)), -1)) for t in texts], np.int32)


def is_index(name: str) -> bool:
    return bool(re.fullmatch(r"|#|(row_?)?(id|idx|index|no_?|nr|number)|row|unnamed:_0", key(name)))


def _numbers_the_rows(name: str, found: cells.Read) -> bool:
    """Whether a column counts the rows, in any order, or gives each an id."""
    values, rows = found.values, len(found.values)
    is_named = is_index(name) or re.search(r"(?i:[ _.]id)$|[a-z]I[dD]$", name)
    are_years = values.min() >= 1800 and values.max() <= 2200
    is_counter = rows > 10 and np.ptp(values) == rows - 1 and not are_years
    return (
        bool(is_named or is_counter)
        and "dates" not in found.form
        and (values % 1 == 0).all()
        and len(np.unique(values)) == rows
    )


def giveaways(
    features: dict[str, cells.Read | Words], y: np.ndarray, is_classes: bool
) -> list[str]:
    """The columns that alone give the target, judged by rows from all over the table."""
    rows = np.linspace(0, len(y) - 1, min(len(y), 5000), dtype=int)
    y, found = y[rows].ravel(), []
    for name, column in itertools.islice(features.items(), 200 if len(y) >= 20 else 0):
        values = (column.rows if isinstance(column, Words) else np.nan_to_num(column.values))[rows]
        order = np.lexsort((y, values))
        changes, steps = np.diff(y[order]) != 0, np.diff(values[order]) != 0
        is_function = changes.any() and not (changes & ~steps).any()
        if (
            is_function
            and (steps.sum() < len(y) / 10 or (is_classes and changes.sum() < len(set(y))))
        ) or (
            not is_classes
            and steps.any()
            and changes.any()
            and abs(np.corrcoef(values, y)[0, 1]) > 0.9999
        ):
            found.append(name)
    return found
