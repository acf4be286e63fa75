"""Write a file whole, or not at all; and find the folder for compiled code."""

import csv
import io
import os
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path


def write_atomically(path: str | Path, content: bytes) -> None:
    """Replace ``path``. A kill or a full disk leaves what was there before."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def cache_folder(name: str) -> Path | None:
    """A folder for compiled code, or None if there is none that only this user can write to."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jnn")
    try:
        for folder in root, root / name:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = folder.stat()
            if os.name == "posix" and (found.st_uid != os.geteuid() or found.st_mode & 0o022):
                return None
    except OSError:
        return None
    return folder


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table. Text that a spreadsheet would take for a formula gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in (header, *rows):
        writer.writerow(f"'{cell}" if _is_formula(cell) else cell for cell in row)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
