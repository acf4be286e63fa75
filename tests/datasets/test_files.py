"""IDX, .npz, folders of pictures and single digits."""

import gzip
import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import jnn
from jnn.datasets import Preprocessing, load, mnist, read_idx
from jnn.datasets.bundled import mnist_split
from jnn.datasets.digits import read_digit
from jnn.storage import tensors
from tests.helpers import assert_close

IMAGES = np.resize(np.uint8([0, 51, 255, 9]), (4, 3, 3))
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


def folder_of(root, pictures, suffix="png", **options):
    for i, picture in enumerate(pictures * 3):
        (root / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        picture.save(root / "ab"[i % 2] / f"{i}.{suffix}", **options)
    return root


RAMPS = [np.linspace(0, 1, 24).reshape(4, 6), np.linspace(1, 0, 24).reshape(4, 6)]


@pytest.mark.parametrize(
    ("white", "dtype", "suffix"),
    [
        (1, "f4", "tif"),
        (255, "i4", "tif"),
        (1023, "u2", "png"),
        (4095, "u2", "png"),
        (255, "u1", "avif"),
    ],
)
def test_any_depth_keeps_its_content_at_the_scale_of_training(white, dtype, suffix, tmp_path):
    pictures = [Image.fromarray((white * ramp).astype(dtype)) for ramp in RAMPS]
    data = load(folder_of(tmp_path / "set", pictures, suffix, quality=100))
    assert_close(data.test[0][..., 0], RAMPS, 0.02)
    Image.fromarray((white * RAMPS[0] / 4).astype(dtype)).save(
        path := tmp_path / f"dim.{suffix}", quality=100
    )
    x, _ = jnn.Stored(jnn.Dense(1), {}, data.preprocessing).inputs(path)
    assert_close(x[0, ..., 0], RAMPS[0] / 4, 0.06)


def test_ink_of_either_shade_shows_on_transparency(tmp_path):
    alpha = Image.fromarray((255 * RAMPS[0]).astype("u1"))
    data = load(folder_of(tmp_path, [in_alpha(alpha, 255), in_alpha(alpha, 0)]))
    assert_close(data.test[0][..., 0], RAMPS, 0.01)


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg", "tif"])
def test_exif_turns_every_format(suffix, tmp_path):
    exif, pictures = (
        Image.Exif(),
        [Image.fromarray((255 * np.rot90(r)).astype("u1")) for r in RAMPS],
    )
    exif[0x0112] = 6
    x = load(
        folder_of(
            tmp_path,
            pictures,
            suffix,
            exif=exif,
            quality=100,
            **({"compression": "jpeg"} if suffix == "tif" else {}),
        )
    ).test[0]
    assert_close(x.mean(-1), RAMPS, 0.05)


def test_splits_are_recognised_and_nothing_is_passed_over(tmp_path):
    pictures = [Image.fromarray((255 * ramp).astype("u1")) for ramp in RAMPS]
    for i, names in enumerate([("training_set/training_set", "test_set"), ("Train", "eval")]):
        train, _ = (folder_of(tmp_path / str(i) / "archive" / name, pictures) for name in names)
        (train / "empty").mkdir()
        (train / "a" / "phone.HEIC").touch()
        data = load(tmp_path / str(i))
        assert (data.preprocessing.classes, len(data.test[1])) == (["a", "b"], 6)
        for words in "a (3), b (3)", "empty, which holds no picture", "1 .heic":
            assert words in " ".join(data.notes)
    for name in "north", "south":
        folder_of(tmp_path / "high" / name, pictures)
    with pytest.raises(ValueError, match="north holds only folders"):
        load(tmp_path / "high")
    with pytest.raises(ValueError, match="same inputs"):
        load(folder_of(tmp_path / "alike", pictures[:1] * 2))


def test_validation_arrays_are_used_or_named(tmp_path):
    arrays = {"x_train": IMAGES, "y_train": LABELS, "x_val": IMAGES[:2], "y_val": LABELS[:2]}
    np.savez(tmp_path / "a.npz", **arrays)
    np.savez(tmp_path / "b.npz", **arrays, x_test=IMAGES[:3], y_test=LABELS[:3])
    assert len(load(tmp_path / "a.npz").test[1]) == 2
    assert "left out the arrays x_val, y_val" in load(tmp_path / "b.npz").notes


def test_emnist_is_turned_upright_but_not_for_a_model_of_version_1(tmp_path):
    for split in "train", "test":
        (tmp_path / f"emnist-letters-{split}-images-idx3-ubyte").write_bytes(idx(IMAGES))
        (tmp_path / f"emnist-letters-{split}-labels-idx1-ubyte").write_bytes(idx(LABELS))
    assert_close(load(tmp_path).test[0][..., 0], IMAGES.swapaxes(1, 2) / 255)
    header = {"version": 1, "preprocessing": {"shape": [3, 3, 1], "classes": [1, 2], "pixels": 255}}
    header["model"] = {"type": "jnn.ReLU", "name": None, "settings": {}}
    tensors.write(tmp_path / "old", "model", header, {})
    assert_close(jnn.load(tmp_path / "old").test_set(tmp_path)[0][0][..., 0], IMAGES / 255)


def test_a_rows_scale_does_not_depend_on_the_others():
    x = np.full((2, 3, 3, 1), 0.5)
    x[1, 0, 0] = 2.1
    assert_close(jnn.Stored(jnn.ReLU(), {}, Preprocessing((3, 3, 1), pixels=1)).inputs(x)[0], x)


def test_the_default_recipe_learns_faint_pictures_on_a_bright_background(tmp_path):
    x, y = (a[:600] for a in mnist_split("test"))
    np.savez(tmp_path / "faint.npz", x=0.8 - 0.2 * x[:, ::2, ::2].repeat(3, -1), y=y)
    data = load(tmp_path / "faint.npz")
    recipe = jnn.recipes.recipe(data.preprocessing, 480)
    run = jnn.fit(
        recipe.model, data.train, optimizer=recipe.build_optimizer(480), epochs=9, batch_size=32
    )
    assert jnn.evaluate(recipe.model, run.params, data.test)["accuracy"] > 0.75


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
