"""Plain text for people: tables, and users' own words made safe to show."""

from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    r"""Spell out control characters, so that a label cannot steer a terminal.

    >>> print(printable("red\x1b[31m"))
    red\x1b[31m
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out rows in columns, with numbers to the right."""
    rows = list(rows)
    cells = [[_cell(value) for value in row] for row in [header, *rows]]
    for i in range(len(header)):
        width = max(len(row[i]) for row in cells)
        numeric = any(isinstance(row[i], int | float) for row in rows)
        for row in cells:
            row[i] = row[i].rjust(width) if numeric else row[i].ljust(width)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(value)
