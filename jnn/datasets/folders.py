"""Folders of pictures, with a subfolder for each class."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jnn.datasets.raw import Raw
from jnn.datasets.splits import split_named

SUFFIXES = {
    f".{suffix}"
    for suffix in "png jpg jpeg jfif mpo bmp gif tif tiff webp avif pgm ppm pbm".split()  # noqa: SIM905
}
UNREAD = {".heic", ".heif"}
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}


def read_folder(folder: Path, notes: list[str]) -> tuple[Raw, Raw | None]:
    """Return the training or only pictures, and the test pictures if the folder has its own."""
    folder = _innermost(folder, notes)
    inner = _subfolders(folder)
    words = {"set", "data", "images", "seg"}
    # A split holds classes, so a class that happens to be called "train" is no split.
    named = {split_named(f.name, words): f for f in inner[::-1] if _subfolders(f)}
    if "train" not in named:
        return _labelled(folder, notes), None
    train, test = named["train"], named.get("test") or named.get("validation")
    notes += [f"left out {path}" for path in inner if path not in (train, test)]
    notes += [f"training on {train}, and testing on {test}"] * bool(test)
    return _labelled(train, notes), _labelled(test, notes) if test else None


def pictures_in(folder: Path, notes: list[str]) -> list[Path]:
    files = list(_files(folder))
    found = [path for path in files if path.suffix.lower() in SUFFIXES]
    _note_left_out(sorted({*files} - {*found}) if found else [], notes)
    return found


def _innermost(folder: Path, notes: list[str]) -> Path:
    """An archive often unpacks into a folder that holds only the data's."""
    inner = _subfolders(folder)
    if len(inner) != 1 or not _subfolders(inner[0]):
        return folder
    notes.append(f"went into {inner[0]}")
    return _innermost(inner[0], notes)


def _labelled(folder: Path, notes: list[str]) -> Raw:
    folder = _innermost(folder, notes)
    paths: list[Path] = []
    labels: list[str] = []
    others = [path for path in _visible(folder) if not path.is_dir()]
    for each in _subfolders(folder):
        files = list(_files(each))
        own = [path for path in files if path.suffix.lower() in SUFFIXES]
        if own and len(_subfolders(each)) > 1 and not any(path.parent == each for path in own):
            raise ValueError(
                f"{each} holds only folders, so it is no class. Pass the folder whose subfolders "
                "are the classes, or name the splits train and test"
            )
        notes += [f"left out {each}, which holds no picture"] * (not own)
        name = unicodedata.normalize("NFC", each.name)  # macOS splits letters from their accents
        paths += own
        labels += [name] * len(own)
        others += sorted({*files} - {*own})
    _note_left_out(others, notes)
    if not paths:
        hint = f": {notes[-1]}" if others else ""
        raise ValueError(
            f"{folder} has neither IDX files nor a subfolder of pictures for each class{hint}"
        )
    return Raw(str(folder), "pictures", np.array(paths), np.array(labels))


def _note_left_out(files: list[Path], notes: list[str]) -> None:
    if kinds := Counter(path.suffix.lower() or "other" for path in files):
        listed = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
        advice = ". Convert HEIC to JPEG" * bool(kinds.keys() & UNREAD)
        notes.append(f"left out {listed} files, such as {files[0]}{advice}")


def _files(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        yield from _files(path) if path.is_dir() else [path]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _visible(folder: Path) -> list[Path]:
    shown = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in CLUTTER)
    return sorted(shown, key=lambda path: (path.name.casefold(), path.name))
