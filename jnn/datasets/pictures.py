"""Pictures, and folders of them with a subfolder for each class."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jnn.datasets.raw import Raw

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
    ".pbm",
}
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
LONGEST_SIDE = 64
"""Larger pictures are scaled down to this, unless the user gives a size."""


def read_folder(folder: Path, notes: list[str]) -> tuple[Raw, Raw | None]:
    """Return the training or only pictures, and the test pictures if the folder has its own."""
    named = {path.name.lower(): path for path in _visible(folder) if path.is_dir()}
    train = named.get("train") or named.get("training")
    if not train:
        return _labelled(folder, notes), None
    tests = (named.get(name) for name in ("test", "testing", "val", "valid", "validation"))
    test = next(filter(None, tests), None)
    if not test and len(named) > 1:  # one class among others that happens to be called "train"
        return _labelled(folder, notes), None
    notes += [f"left out {path}" for path in named.values() if path not in (train, test)]
    return _labelled(train, notes), _labelled(test, notes) if test else None


def pictures_in(folder: Path) -> Iterator[Path]:
    return (path for path in _files(folder) if path.suffix.lower() in SUFFIXES)


def usual_shape(paths: Sequence[Path], size: int | None) -> tuple[int, int, int]:
    """The commonest height and width, scaled to the longest side; 3 channels if any has colour."""
    sizes: Counter[tuple[int, int]] = Counter()
    colour = False
    for path in paths:
        with opened(path) as picture:
            turned = picture.format == "JPEG" and picture.getexif().get(0x0112, 1) > 4
            sizes[picture.size if turned else picture.size[::-1]] += 1
            colour = colour or (
                (len(picture.getbands()) > 2 or picture.mode == "P") and _has_colour(picture)
            )
    height, width = sizes.most_common(1)[0][0]
    scale = (size or min(LONGEST_SIDE, max(height, width))) / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale)), 3 if colour else 1


def read_picture(path: Path, shape: Sequence[int]) -> np.ndarray:
    """Return uint8 pixels of ``shape``, on white where the picture is transparent."""
    from PIL import Image

    with opened(path) as file:
        picture = upright(file)
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture = picture.convert("L" if shape[2] == 1 else "RGB")
        return np.asarray(picture.resize((shape[1], shape[0]), Image.Resampling.BICUBIC)).reshape(
            shape
        )


def upright(picture: Any) -> Any:
    """Turn a picture as its EXIF says, and bring 16-bit grey down to 8."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        return Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    return picture


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    with open(path, "rb") as file:
        try:
            with Image.open(file) as picture:
                yield picture
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            cause = (
                "its format is unknown"
                if isinstance(error, Image.UnidentifiedImageError)
                else error
            )
            raise ValueError(f"{path} cannot be read as a picture: {cause}") from None


def _has_colour(picture: Any) -> bool:
    return bool(np.ptp(np.asarray(picture.convert("RGB")), axis=-1).any())


def _labelled(folder: Path, notes: list[str]) -> Raw:
    paths: list[Path] = []
    labels: list[str] = []
    others = []
    for entry in _visible(folder):
        files = list(_files(entry)) if entry.is_dir() else [entry]
        own = [path for path in files if path.suffix.lower() in SUFFIXES and entry.is_dir()]
        name = unicodedata.normalize("NFC", entry.name)  # macOS splits letters from their accents
        paths, labels = paths + own, labels + [name] * len(own)
        others += sorted(set(files) - set(own))
    if not paths:
        raise ValueError(
            f"{folder} has neither IDX files nor a subfolder of pictures for each class"
        )
    if others:
        notes.append(
            f"left out {len(others)} files that are no class's pictures, such as {others[0]}"
        )
    return Raw(str(folder), "pictures", np.array(paths), np.array(labels))


def _files(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        yield from _files(path) if path.is_dir() else [path]


def _visible(folder: Path) -> list[Path]:
    shown = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in CLUTTER)
    return sorted(shown, key=lambda path: (path.name.casefold(), path.name))
