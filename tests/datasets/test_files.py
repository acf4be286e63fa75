"""IDX, .npz, folders of pictures and single digits."""

import gzip
import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from jnn.datasets import load, mnist, read_idx
from jnn.datasets.bundled import mnist_split
from jnn.datasets.digits import read_digit
from tests.helpers import assert_close

IMAGES = np.resize(np.uint8([0, 51, 255]), (4, 3, 3))
LABELS = np.uint8([1, 2, 1, 2])


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_mnist_is_whole():
    (x, y), (test_x, test_y) = mnist()
    assert (x.shape, x.dtype, test_x.shape, x.max()) == (
        (60000, 28, 28, 1),
        np.float32,
        (10000, 28, 28, 1),
        1,
    )
    files = (
        idx(a.astype(np.uint8))
        for a in ((x[..., 0] * 255).round(), y, (test_x[..., 0] * 255).round(), test_y)
    )
    assert [hashlib.sha256(f).hexdigest()[:8] for f in files] == [
        "ba891046",
        "65a50cbb",
        "0fa7898d",
        "ff7bcfd4",
    ]


@pytest.mark.parametrize(("mark", "suffix"), [("-", ""), (".", ""), (".", ".gz")])
def test_idx_folders(mark, suffix, tmp_path):
    for split in "train", "t10k":
        for name, array in (f"images{mark}idx3", IMAGES), (f"labels{mark}idx1", LABELS):
            content = gzip.compress(idx(array)) if suffix else idx(array)
            (tmp_path / f"{split}-{name}-ubyte{suffix}").write_bytes(content)
    x, y = load(tmp_path).test
    assert_close(x, IMAGES[..., None] / 255)
    assert y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx(IMAGES)[:-1], "holds only 35"),
        (gzip.compress(idx(IMAGES), mtime=0)[:-9], "cut short"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (struct.pack(">4I", 0x803, 4_000_000_000, 28, 28), "over 8 GB"),
    ],
)
def test_broken_idx_files_are_named(content, cause, tmp_path):
    (tmp_path / "images.gz").write_bytes(content)
    with pytest.raises(ValueError, match=f"images.gz.*{cause}"):
        read_idx(tmp_path / "images.gz")


@given(st.integers(0, 15), st.integers(0, 255), st.none() | st.integers(0, 52), st.booleans())
def test_any_changed_idx_is_refused_or_read_as_it_says(
    tmp_path_factory, place, byte, length, zipped
):
    content, path = bytearray(idx(IMAGES)), tmp_path_factory.getbasetemp() / "changed"
    content[place] = byte
    path.write_bytes((gzip.compress(content, mtime=0) if zipped else content)[:length])
    try:
        array = read_idx(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert array.tobytes() == content[4 + 4 * array.ndim :]


def test_keras_npz(tmp_path):
    np.savez(
        tmp_path / "mnist.npz",
        x_train=IMAGES,
        y_train=LABELS,
        x_test=IMAGES[:2],
        y_test=LABELS[:2, None],
    )
    train, test = load(tmp_path / "mnist.npz")
    assert_close(train[0][0, 0, :, 0], [0, 0.2, 1])
    assert test[1].tolist() == [0, 1]


def test_npz_with_objects_or_other_names_is_refused(tmp_path):
    for arrays, message in (
        ({"x": np.array([{}]), "y": [1]}, "Python objects"),
        ({"a": [1], "b": [2]}, "Name them x and y"),
    ):
        np.savez(tmp_path / "data.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "data.npz")


def test_class_folders(tmp_path):
    for split, name in (
        ("train", "1"),
        ("train", "2"),
        ("train", "10"),
        ("Test", "1"),
        ("Test", "10"),
    ):
        folder = tmp_path / split / name
        folder.mkdir(parents=True)
        Image.new("RGB", (200, 100), (int(name), 0, 255)).save(folder / "a.PNG")
        for clutter in ".DS_Store", "Thumbs.db", "._a.PNG":
            (folder / clutter).write_bytes(b"\0")
    data = load(tmp_path)
    assert (data.preprocessing.classes, data.test[1].tolist()) == ([1, 2, 10], [0, 2])
    assert_close(data.test[0][1], np.broadcast_to([10 / 255, 0, 1], (32, 64, 3)))
    (folder / "broken.png").write_bytes(b"no picture")
    with pytest.raises(ValueError, match="broken.png cannot be read as a picture"):
        load(tmp_path)


def on_canvas(digit, paper, canvas):
    ink = np.asarray(digit.resize((140, 140), Image.Resampling.BICUBIC)) / 255
    picture = Image.new("L", (360, 280), canvas)
    picture.paste(Image.fromarray((paper * (1 - ink)).astype(np.uint8)), (190, 20))
    return picture


def in_alpha(digit, shade):
    return Image.merge("LA", [Image.new("L", digit.size, shade), digit])


FORMS = {
    "dark on light.png": lambda digit: digit.point(lambda v: 255 - v),
    "large and off-centre.jpg": lambda digit: on_canvas(digit, 190, 190),
    "on a card.jpg": lambda digit: on_canvas(digit, 255, 170),
    "uneven light.jpg": lambda digit: Image.fromarray(
        (on_canvas(digit, 220, 220) * np.linspace(0.6, 1, 360)).astype(np.uint8)
    ),
    "black in alpha.png": lambda digit: in_alpha(digit, 0),
    "white in alpha.png": lambda digit: in_alpha(digit, 255),
    "16 bits.png": lambda digit: Image.fromarray(np.asarray(digit).astype(np.uint16) * 257),
    "turned.jpg": lambda digit: digit.resize((112, 112)).rotate(90),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_digit_comes_back_as_its_twin(form, tmp_path):
    exif, twins = Image.Exif(), mnist_split("test")[0][:20, ..., 0]
    exif[0x0112] = 6 if form == "turned.jpg" else 1
    likeness = []
    for twin in twins:
        FORMS[form](Image.fromarray((twin * 255).astype(np.uint8))).save(tmp_path / form, exif=exif)
        likeness.append(
            np.corrcoef(read_digit(tmp_path / form).ravel(), twins.reshape(20, -1))[0, 1:]
        )
    assert np.argmax(likeness, 1).tolist() == list(range(20))
    assert np.diag(likeness).mean() > 0.93


def test_a_thin_pen_stroke_is_thickened_and_a_blank_page_refused(tmp_path):
    page = Image.new("L", (900, 700), 240)
    page.save(tmp_path / "page.png")
    with pytest.raises(ValueError, match="blank"):
        read_digit(tmp_path / "page.png")
    ImageDraw.Draw(page).ellipse((100, 100, 350, 500), outline=20, width=4)
    page.save(tmp_path / "page.png")
    digit = read_digit(tmp_path / "page.png")[..., 0]
    assert (digit.max() > 200, digit[14, 14], (digit > 50).any(1).sum()) == (True, 0, 20)
