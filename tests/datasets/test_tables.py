import numpy as np
import pandas as pd
import pytest

import jnn
from jnn.datasets import load
from tests.helpers import assert_close, assert_same

RNG = np.random.default_rng(0)
HEADER = ["length", "count", "colour", "kind"]
ROWS = [
    [
        f"{RNG.uniform(1, 9):.2f}",
        str(RNG.integers(50)),
        ["red", "blue"][i % 5 < 2],
        ["cat", "dog", "emu"][i % 3],
    ]
    for i in range(30)
]


def text(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(row) + "\n" for row in [header, *rows] if row)


def changed(row, column, cell):
    rows = [list(each) for each in ROWS]
    rows[row][column] = cell
    return text(rows)


def read(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(tmp_path / name, **options)


SAME = {
    "semicolons and decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{r[0]}"'.replace(".", ","), *r[1:]] for r in ROWS]),
    "tabs": text(separator="\t"),
    "spaces after commas": text(separator=", "),
    "byte-order mark": "\ufeff" + text(),
    "CRLF": text().replace("\n", "\r\n"),
    "CR": text().replace("\n", "\r"),
    "blank rows": "\n" + text().replace("emu\n", "emu\n\n,,,\n  \n"),
    "title": "Animals of 2024\n\n" + text(),
    "title with a comma": "Animals, by weight, and age\n" + text(),
    "padded title": "Animals,,,\n,,,\n" + text(),
    "index": text([[str(i), *r] for i, r in enumerate(ROWS)], ["", *HEADER]),
    "named index": text([[str(i + 1), *r] for i, r in enumerate(ROWS)], ["Id", *HEADER]),
    "row names as R writes them": text([[str(i + 1), *r] for i, r in enumerate(ROWS)]),
    "trailing separators": text().replace("\n", ",\n"),
    "upper case": text().upper(),
    "quoted": text([[f'"{cell}"' for cell in row] for row in ROWS]),
}


@pytest.mark.parametrize("form", SAME)
def test_as_people_save_it(form, tmp_path):
    clean, other = (read(tmp_path, content, target="kind") for content in (text(), SAME[form]))
    assert_same(tuple(other), tuple(clean))


def test_an_accent_or_a_minus_sign_is_the_same_however_it_is_encoded(tmp_path):
    clean = changed(0, 0, "-1.5").replace("red", "ros\u00e9")
    other = clean.replace("\u00e9", "e\u0301", 3).replace("-", "\u2212")
    assert_same(tuple(read(tmp_path, other)), tuple(read(tmp_path, clean)))


@pytest.mark.parametrize("cell", ["red.", "\uff52\uff45\uff44"])
def test_a_category_in_another_spelling_is_no_new_one(cell, tmp_path):
    with pytest.raises(ValueError, match="line 12, column 'colour'.*another letter case or spell"):
        read(tmp_path, changed(10, 2, cell))


def test_the_right_values(tmp_path):
    data = read(tmp_path, text())
    how, x = data.preprocessing, np.concatenate([data.train[0], data.test[0]])
    assert (how.classes, how.categories, how.target) == (
        ["cat", "dog", "emu"],
        {"colour": ["blue", "red"]},
        "kind",
    )
    assert np.bincount(data.test[1]).tolist() == [2, 2, 2]
    assert_close(np.sort(x[:, 0] * how.std[0] + how.mean[0]), sorted(float(r[0]) for r in ROWS))
    assert_close([data.train[0][:, 0].mean(), data.train[0][:, 0].std(), x[:, 2].sum()], [0, 1, 12])
    assert_same(tuple(read(tmp_path, text(header=None))), tuple(data))
    assert not np.array_equal(read(tmp_path, text(), seed=1).test[0], data.test[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (changed(4, 0, ""), "line 6, column 'length': the cell is empty"),
        (changed(4, 0, "n/a"), "line 6, column 'length': 'n/a' is not a plain number"),
        (changed(4, 1, "12 kg"), "line 6, column 'count': '12 kg'"),
        (changed(4, 1, "1e99"), "line 6, column 'count'.*not a finite"),
        (changed(4, 2, "?"), "line 6, column 'colour': '.' marks a missing value"),
        (changed(4, 3, ""), "line 6, column 'kind'"),
        (changed(4, 3, "Dog"), "line 6.*another letter case"),
        (changed(4, 3, "dog,extra"), "line 6 has 5 cells"),
        (changed(4, 1, '"1,234"'), "line 6, column 'count': '1,234' has a comma"),
        ("a;kind\n" + "1,234;x\n2,500;y\n" * 5, "line 2.*decimal comma or a thousands separator"),
        (text([[f"${r[0]}", *r[1:]] for r in ROWS]), "line 2, column 'length'.*not a plain number"),
        (text([[f"−${r[0]}", *r[1:]] for r in ROWS]), "line 2.*not a plain number"),
        (text([[f"name{i}", *r[1:]] for i, r in enumerate(ROWS)]), "30 different texts.*--ignore"),
        (text(ROWS * 5) + "1,2,red,cat,9\n", "line 152"),
        (text(header=["a", "A", "b", "kind"]), "two columns named 'a'"),
        (text().encode("utf-16"), "not UTF-8"),
        ("", "no rows"),
        ("a,b\n", "no rows"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_its_place(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_tasks_and_labels(tmp_path):
    assert read(tmp_path, text(), target="length").task == "regression"
    for names, classes in ("123", [1, 2, 3]), (["01", "02", "10"], ["01", "02", "10"]):
        numbered = text([[*r[:3], names[i % 3]] for i, r in enumerate(ROWS)])
        assert read(tmp_path, numbered).preprocessing.classes == classes
    assert read(tmp_path, numbered, task="regression").train[1].shape == (24, 1)


def test_preprocessing_travels_with_the_model(tmp_path):
    rows = [["10", "1", "no"]] * 5 + [["30", "1", "yes"]] * 5
    how = read(tmp_path, text(rows, ["a", "b", "answer"])).preprocessing
    params = {"weight": np.float32([[-1, 1], [0, 0]])}
    jnn.save(tmp_path / "model.safetensors", jnn.Dense(2, bias=False), params, how)
    stored = jnn.load(tmp_path / "model.safetensors")
    (tmp_path / "new.csv").write_text("note,B,a\nhello,1,40\n")
    for source in tmp_path / "new.csv", pd.DataFrame({"b": [1], "a": [40]}), [[40, 1]]:
        assert stored.inputs(source)[0].tolist() == [[2, 0]]
        assert stored.predict(source) == [
            {"prediction": "yes", "confidence": pytest.approx(1 / (1 + np.exp(-4)))}
        ]
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        stored.predict(pd.DataFrame({"a": [40], "c": [1]}))


def test_mnist_as_csv(tmp_path):
    x, y = (a[:100] for a in jnn.datasets.bundled.mnist_split("test"))
    pixels = (x.reshape(100, -1) * 255).round().astype(int).astype(str).tolist()
    first, names = (
        [[str(label), *row] for label, row in zip(y, pixels, strict=True)],
        [f"pixel{i}" for i in range(784)],
    )
    expected = jnn.datasets.hold_out((x, y), 0.2)
    for content in (
        text(first, ["label", *names]),
        text(first, None),
        text([r[1:] + r[:1] for r in first], None),
    ):
        data = read(tmp_path, content)
        assert_close(tuple(data), expected, 1e-6)
        for header in names, None:
            (tmp_path / "new.csv").write_text(text(pixels, header))
            assert_close(
                jnn.Stored(jnn.models.cnn(), {}, data.preprocessing).inputs(tmp_path / "new.csv")[
                    0
                ],
                x,
                1e-6,
            )
    with pytest.raises(ValueError, match="pixels with no label"):
        load(tmp_path / "new.csv")
