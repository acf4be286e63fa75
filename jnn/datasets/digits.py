"""Make a drawn or photographed digit look like MNIST's: light ink in 20x20, centred in 28x28."""

from pathlib import Path
from typing import Any

import numpy as np

from jnn.datasets.pictures import opened, upright

WORKING_SIDE = 400
THINNEST_STROKE = 0.09
"""As a share of the digit's size. MNIST's strokes are seldom thinner, and a pen's often are."""


def read_digit(path: Path) -> np.ndarray:
    """Return uint8 pixels (28, 28, 1)."""
    with opened(path) as file:
        picture = upright(file).convert("RGBA")
        picture.thumbnail((WORKING_SIDE, WORKING_SIDE))
        grey, alpha = np.moveaxis(np.asarray(picture.convert("LA"), np.float32), -1, 0)
    ink = _ink(_opaque(grey, alpha / 255))
    if ink.max() < 8:
        raise ValueError(f"{path} is blank: there is no digit to read")
    return _centred(_fitted(_thickened(_cropped(ink))))[..., None]


def _opaque(grey: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Fill what is transparent: with the paper's shade or, with no paper, against the ink."""
    if np.median(alpha) > 0.5:
        behind = np.median(grey[alpha > 0.5])
        return grey * alpha + behind * (1 - alpha)
    return max((grey * alpha + behind * (1 - alpha) for behind in (0, 255)), key=np.std)


def _ink(grey: np.ndarray) -> np.ndarray:
    """How far each pixel is from the paper, in the direction of the ink."""
    contrast = grey - _paper(grey)
    if (card := _card(grey, contrast)) is not None:
        return _ink(card)
    return np.maximum(contrast if (contrast**3).sum() > 0 else -contrast, 0)


def _paper(grey: np.ndarray) -> np.ndarray:
    """The background, as a quadratic surface so that uneven light is no ink."""
    v, u = np.meshgrid(*(np.linspace(-1, 1, n) for n in grey.shape), indexing="ij")
    terms = np.stack([np.ones_like(u), u, v, u * v, u * u, v * v], -1)
    step = max(1, max(grey.shape) // 64)
    few, values = terms[::step, ::step].reshape(-1, 6), grey[::step, ::step].ravel()
    off = abs(values - np.median(_rim(grey)))
    for _ in range(4):
        near = off <= 2 * np.quantile(off, 0.4) + 1
        weights = np.linalg.lstsq(few[near], values[near])[0]
        off = abs(values - few @ weights)
    return terms @ weights


def _card(grey: np.ndarray, contrast: np.ndarray) -> np.ndarray | None:
    """If the digit is on a sheet that lies on something else, return the inside of the sheet."""
    from scipy import ndimage

    marked = ndimage.binary_fill_holes(abs(contrast) > max(10, 4 * np.median(abs(contrast))))
    parts, count = ndimage.label(ndimage.binary_opening(marked, iterations=2))
    if not count:
        return None
    rows, columns = ndimage.find_objects(parts)[np.bincount(parts.ravel())[1:].argmax()]
    margin = 1 + min(rows.stop - rows.start, columns.stop - columns.start) // 25
    box = tuple(slice(span.start + margin, span.stop - margin) for span in (rows, columns))
    inside = contrast[box]
    if min(inside.shape) < 16:
        return None
    shade = np.median(inside)
    even = (abs(_rim(inside) - shade) < abs(shade) / 2).mean() > 0.85
    return (
        grey[box]
        if even and (abs(inside - shade) > max(40, abs(shade) / 2)).mean() > 0.002
        else None
    )


def _cropped(ink: np.ndarray) -> np.ndarray:
    """The box of the strokes, from 0 to 1, without noise and specks."""
    from scipy import ndimage

    ink = ink / np.quantile(ink[ink > ink.max() / 2], 0.7)
    parts, _ = ndimage.label(ink > 0.25, np.ones((3, 3)))
    areas = np.bincount(parts.ravel())
    strokes = (parts > 0) & (areas[parts] >= 0.04 * areas[1:].max())
    ink = np.where(ndimage.binary_dilation(strokes, iterations=2) & (ink > 0.08), ink.clip(0, 1), 0)
    return ink[ndimage.find_objects((ink > 0.15).astype(int))[0]]


def _thickened(ink: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    solid = np.pad(ink > 0.4, 1)
    edges = np.diff(solid, axis=0).sum() + np.diff(solid, axis=1).sum()
    width = 2.5 * solid.sum() / edges  # a stroke's area over half its outline
    radius = int((THINNEST_STROKE * max(ink.shape) - width) / 2 + 0.5)
    if radius < 1:
        return ink
    disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    return ndimage.grey_dilation(np.pad(ink, radius), footprint=disc)


def _fitted(ink: np.ndarray) -> np.ndarray:
    from PIL import Image

    size: Any = [max(1, round(20 * n / max(ink.shape))) for n in ink.shape[::-1]]
    picture = Image.fromarray((255 * ink).round().astype(np.uint8))
    return np.asarray(picture.resize(size, Image.Resampling.LANCZOS))


def _centred(digit: np.ndarray) -> np.ndarray:
    pads = []
    for axis, n in enumerate(digit.shape):
        mass = digit.sum(1 - axis, dtype=float) + 1e-9
        before = int(np.clip(round(14 - mass @ np.arange(n) / mass.sum()), 0, 28 - n))
        pads.append((before, 28 - n - before))
    return np.pad(digit, pads)


def _rim(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
