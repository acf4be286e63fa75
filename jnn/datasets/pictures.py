"""Read pictures, all to one size and one scale."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

LONGEST_SIDE = 64
"""Larger pictures are scaled down to this, unless the user gives a size."""
ORIENTATION = 0x0112


def survey(paths: Sequence[Path], size: int | None) -> dict[str, Any]:
    """The commonest shape, scaled to the longest side; the white of deep pictures; the background.

    There are 3 channels if any picture has colour.
    """
    sizes: Counter[tuple[int, int]] = Counter()
    has_colour, brightest, inks = False, 0.0, list[bool]()
    for path in paths:
        with opened(path) as picture:
            has_exif = picture.format != "TIFF" and "exif" in picture.info  # Pillow turns a TIFF
            is_turned = has_exif and picture.getexif().get(ORIENTATION, 1) > 4
            sizes[picture.size if is_turned else picture.size[::-1]] += 1
            if _is_deep(picture):
                brightest = max(brightest, float(np.nan_to_num(np.asarray(picture)).max()))
            elif not has_colour and (len(picture.getbands()) > 2 or picture.mode == "P"):
                has_colour = bool(np.ptp(np.asarray(picture.convert("RGB")), axis=-1).any())
            if picture.has_transparency_data and not any(inks[-1:]):
                inks.append(_has_white_ink(picture))
    height, width = sizes.most_common(1)[0][0]
    scale = (size or min(LONGEST_SIDE, max(height, width))) / max(height, width)
    whites = 1, 255, 1023, 4095, 16383, 65535, brightest
    return {
        "shape": (
            max(1, round(height * scale)),
            max(1, round(width * scale)),
            3 if has_colour else 1,
        ),
        "deep_white": next(white for white in whites if white >= brightest) if brightest else None,
        "background": "by ink" if any(inks) else "white",
    }


def read_picture(
    path: Path, shape: Sequence[int], deep_white: float | None, background: str
) -> Any:
    """Return pixels from 0 to 255, which broadcast to ``shape``."""
    from PIL import Image

    with opened(path) as file:
        picture = upright(file, deep_white)
        if picture.has_transparency_data:
            is_dark = background == "by ink" and _has_white_ink(picture)
            behind = Image.new("RGBA", picture.size, "black" if is_dark else "white")
            picture = Image.alpha_composite(behind, picture.convert("RGBA"))
        if picture.mode != "F":
            picture = picture.convert("L" if shape[2] == 1 else "RGB")
        return np.atleast_3d(picture.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))


def upright(picture: Any, deep_white: float | None = None) -> Any:
    """Turn a picture as its EXIF says, and scale one of more than 8 bits to a white of 255.

    If training met no such picture, its white is 1 for floats and that of 16 bits for integers.
    """
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(picture, in_place=True)
    if not _is_deep(picture):
        return picture
    white = deep_white or (1 if picture.mode == "F" else 65535)
    pixels = np.nan_to_num(np.asarray(picture)) / (white / 255)
    return Image.fromarray(
        pixels.astype("f4") if deep_white else pixels.round().clip(0, 255).astype("u1")
    )


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    with open(path, "rb") as file:
        try:
            with Image.open(file) as picture:
                yield picture
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            is_unknown = isinstance(error, Image.UnidentifiedImageError)
            cause = "its format is unknown. Convert it to PNG or JPEG" if is_unknown else error
            raise ValueError(f"{path} cannot be read as a picture: {cause}") from None


def _has_white_ink(picture: Any) -> bool:
    grey, alpha = np.asarray(picture.convert("RGBA").convert("LA"), float).T
    return bool(alpha.min() < alpha.max() and np.average(grey, weights=alpha) > 200)


def _is_deep(picture: Any) -> bool:
    return picture.mode[0] in "IF"
