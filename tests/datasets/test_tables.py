import shlex

import numpy as np
import pandas as pd
import pytest

import jnn
from jnn.cli import main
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


def said(data, words):
    return any(words in note for note in data.notes)


def stored_with(data):
    """A model whose `inputs` show what the preprocessing does."""
    return jnn.Stored(jnn.Dense(1), {}, data.preprocessing)


def column_of(tmp_path, cells, separator=";", **options):
    """The numbers that a column is read as."""
    rows = [[cell, "ab"[i % 2]] for i, cell in enumerate(cells * 6)]
    data = read(tmp_path, text(rows, ["value", "kind"], separator), **options)
    x, how = stored_with(data).inputs(tmp_path / "table.csv")
    return (x[: len(cells), 0] * how.std[0] + how.mean[0]).tolist()


SAME = {
    "cp1252": text().replace("kind", "kind\u00a0").encode("cp1252"),
    "UTF-16": text(separator="\t").encode("utf-16"),
    "Excel's hint": "sep=;\n" + text(separator=";"),
    "aligned": "".join(f" {a:>7}  {b:>6}   {c:8} {d}\n" for a, b, c, d in [HEADER, *ROWS]),
    "aligned, then a tab": "".join(f'{a:7} {b:6}  {c}\t"{d}"\n' for a, b, c, d in [HEADER, *ROWS]),
    "a total": text() + "Total,700,,\n,,,\nSource: a survey,,,\n",
    "a bare total": text() + f",{sum(int(row[1]) for row in ROWS)},,\n",
    "two files joined": text(ROWS[:9]) + text(ROWS[9:]),
    "NumPy's header": "# " + text(separator=" "),
    "currency": text([[f"${r[0]}", f"{r[1]} EUR", *r[2:]] for r in ROWS]),
    "names": text([[f"person {i}", *r] for i, r in enumerate(ROWS)], ["who", *HEADER]),
    "a counter": text([[str(500 - i), *r] for i, r in enumerate(ROWS)], ["Customer", *HEADER]),
    "rows with no target": text([*ROWS, ["1", "2", "red", ""], ["1", "2", "red", "NA"]]),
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


@pytest.mark.parametrize("cell", ["red.", "RED", "\uff52\uff45\uff44"])
def test_a_category_in_another_spelling_is_no_new_one(cell, tmp_path):
    data = read(tmp_path, changed(7, 2, cell))
    assert_same(tuple(data), tuple(read(tmp_path, text())))
    assert said(data, "column 'colour': took")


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
        (changed(4, 1, "12 kg"), "line 6, column 'count': '12 kg'"),
        (changed(4, 1, "1e99"), "line 6, column 'count': '1e99'"),
        (changed(4, 3, "Dog"), "line 6.*another letter case"),
        (changed(4, 3, "dog,extra"), "line 6 has 5 cells"),
        ("a;kind\n" + "1,234;x\n2,500;y\n" * 5, "line 2.*decimals or separated thousands"),
        ("a;kind\n" + "800;x\n1.234;y\n" * 5, "line 3.*--decimal ,"),
        ("a,kind\n" + "01/02/2024,x\n03/04/2024,y\n" * 5, "line 2.*--dates mdy"),
        (
            changed(4, 2, '"red').replace(
                "\n" + ROWS[20][0] + f",{ROWS[20][1]},blue", '\n1,2,blue"'
            ),
            "line 6 has a stray",
        ),
        (changed(4, 2, '"red'), "line 6 has 3 cells.*stray"),
        (changed(1, 2, '"two\nlines"').replace(ROWS[9][0], "oops"), "line 12, column 'length'"),
        ('{"a": 1, "kind": "x"}\n' * 9, "JSON"),
        ("a,kind\n" + "1,x\n1,y\n" * 5, "same inputs"),
        (text(ROWS * 5) + "1,2,red,cat,9\n", "line 152"),
        (text(header=["a", "A", "b", "kind"]), "two columns named 'a'"),
        ("", "no rows"),
        ("a,b\n", "no rows"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_its_place(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_one_message_lists_every_problem_with_a_command_that_works(tmp_path):
    rows = [list(row) for row in ROWS]
    rows[3][0], rows[8][1] = "ten", "12 kg"
    with pytest.raises(
        ValueError, match="line 5, column 'length'.*line 10, column 'count'"
    ) as error:
        read(tmp_path, text(rows), "my table.csv", target="kind")
    command = shlex.split(str(error.value).partition("run: ")[2])
    assert main([*command[1:], "--epochs", "1", "--out", str(tmp_path / "run")]) == 0


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["800", "950", "1.200", "1.450"], [800, 950, 1200, 1450]),
        (["800", "1.000", "2.000"], [800, 1000, 2000]),
        (["1.200"] * 150 + ["0.5"], [1.2] * 150 + [0.5]),
        (["$3,232.40", "-$5", "($7.50)"], [3232.4, -5, -7.5]),
        (["3.232,40", "1.200", "1 000,5"], [3232.4, 1200, 1000.5]),
        (["$   1,400.00", "$(700.00)", "$-"], [1400, -700, 0]),
        (["1/13/69", "13-Jan-70", "1/1/29"], [-353, 12, 21550]),
        (["12%", "7,5 %"], [12, 7.5]),
        (["None"] * 50 + ["1", "3"], [2] * 50 + [1, 3]),
        (["1970-01-02", "1970-02-01T12:00:00Z"], [1, 31.5]),
        (["13/01/1970", "01/02/1970"], [12, 31]),
        (["1/13/1970", "1/2/1970"], [12, 1]),
        (["02.01.1970", "01.02.1970"], [1, 31]),
        (["2-Jan-1970", "Feb 1, 1970"], [1, 31]),
    ],
)
@pytest.mark.filterwarnings("ignore:filled gaps")
def test_a_column_is_judged_whole(cells, values, tmp_path):
    assert column_of(tmp_path, cells) == pytest.approx(
        values, rel=1e-5, abs=0.3 * ("None" in cells)
    )


def test_options_settle_what_the_file_does_not(tmp_path):
    assert column_of(tmp_path, ["800", "1.234"], decimal=",") == pytest.approx([800, 1234])
    assert column_of(tmp_path, ["02/01/1970", "01/02/1970"], dates="dmy") == pytest.approx([1, 31])


FRAME = pd.DataFrame(
    {
        "price": np.where(RNG.random(40) < 0.1, np.nan, RNG.uniform(1, 5000, 40).round(2)),
        "rate": RNG.uniform(1, 9, 40).round(3),
        "town": RNG.choice(["Zürich", "São Paulo, SP", 'the "City"'], 40),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(300, size=40), "D"),
        "kind": RNG.choice(["01", "1", "x"], 40),
    }
)
GERMAN = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}
WRITERS = {
    "t.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=0),
    "indexed.xlsx": FRAME.to_excel,
    "t.parquet": FRAME.to_parquet,
    "t.csv.gz": FRAME.to_csv,
    "german.csv": lambda path: FRAME.to_csv(path, index=False, encoding="cp1252", **GERMAN),
    "american.csv": lambda path: FRAME.to_csv(path, index=False, date_format="%m/%d/%y"),
    "unicode.txt": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "r.csv": lambda path: FRAME.to_csv(path, na_rep="NA", quoting=2),
    "r.txt": lambda path: FRAME.to_csv(path, sep=" ", na_rep="NA", quoting=2, index_label=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_as_programs_save_it(name, tmp_path):
    clean = read(tmp_path, FRAME.to_csv(index=False))
    WRITERS[name](tmp_path / name)
    other = load(tmp_path / name)
    assert_same(tuple(other), tuple(clean))
    assert other.preprocessing.categories == clean.preprocessing.categories
    with pytest.warns(UserWarning, match="filled gaps"):
        assert_same(*(stored_with(clean).inputs(source)[0] for source in (tmp_path / name, FRAME)))


def test_gaps_and_new_categories(tmp_path):
    rows = [["10", "NA", "no"], ["30", "EU", "yes"], ["?", "EU", "no"], ["", "NA", "yes"]] * 5
    data = read(tmp_path, text(rows, ["a", "region", "answer"]))
    how = data.preprocessing
    assert (how.gaps, how.categories) == (("a",), {"region": ["EU", "NA"]}) and said(
        data, "10 in 'a'"
    )
    assert data.train[0][data.train[0][:, 1] == 0, 0].mean() == pytest.approx(0, abs=1e-6)
    with pytest.warns(UserWarning, match="filled gaps|did not see, such as 'Mars'") as notes:
        x, _ = stored_with(data).inputs(
            pd.DataFrame({"region": ["Mars", "NA"], "a": [None, how.mean[0]]})
        )
    assert (x.tolist(), len(notes)) == ([[0, 1, 0, 0], [0, 0, 0, 1]], 2)


def test_a_file_for_prediction_is_not_misread(tmp_path):
    rows = [[str(i), *row] for i, row in enumerate(ROWS)]
    stored = stored_with(read(tmp_path, text(rows, ["id", *HEADER])))
    for content, message in (
        ("length;count;colour\n4,125;1;red\n", "may have decimals"),
        ("7,4.1,2,\n", "has 4 columns"),
    ):
        (tmp_path / "new.csv").write_text(content)
        with pytest.raises(ValueError, match=message):
            stored.inputs(tmp_path / "new.csv")
    assert stored.predict(pd.DataFrame(columns=HEADER)) == []


def test_labels_are_kept_as_typed(tmp_path):
    for labels in ["1.1", "1.10", "2.5"] * 9, ["1", "2"] * 80 + ["01"] * 3, ["EU", "NA", "AS"] * 9:
        rows = [[str(i % 7), label] for i, label in enumerate(labels)]
        assert read(tmp_path, text(rows, ["a", "b"])).preprocessing.classes == sorted(set(labels))
    counts = [[str(i % 7), str(i % 41)] for i in range(900)]
    assert read(tmp_path, text(counts, ["a", "visits"])).task == "regression"


def test_columns_named_by_years_match_by_name(tmp_path):
    rows = [[str(i % 3), str(i % 5), str(i % 7), "ab"[i % 2]] for i in range(20)]
    stored = stored_with(read(tmp_path, text(rows, ["2021", "2022", "2023", "kind"])))
    (tmp_path / "new.csv").write_text("2023,2021,2022\n3,1,2\n")
    assert_same(stored.inputs(tmp_path / "new.csv")[0], stored.inputs([[1, 2, 3]])[0])


def test_a_table_of_words_with_no_header_keeps_its_first_row(tmp_path):
    data = read(tmp_path, text([[str(i), *row[2:]] for i, row in enumerate(ROWS)], None))
    words = read(tmp_path, text([row[2:] for row in ROWS], None))
    assert_same(tuple(data), tuple(words))
    assert len(words.train[1]) + len(words.test[1]) == 30
    for known, row in (data, "7,red"), (data, "7,red,cat"), (words, "red"):
        (tmp_path / "new.csv").write_text(row)
        assert stored_with(known).inputs(tmp_path / "new.csv")[0].tolist() == [[0, 1]]


def test_a_copy_of_the_target_is_named(tmp_path):
    data = read(tmp_path, text([[r[3][0], *r] for r in ROWS * 2], ["initial", *HEADER]))
    assert [note for note in data.notes if "alone gives" in note][0].startswith(
        "the column 'initial'"
    )
    assert not said(read(tmp_path, text()), "alone gives")


def test_rounding_does_not_make_a_constant_vary(tmp_path):
    rows = [[str(0.1 + 0.2 if i % 2 else 0.3), *row] for i, row in enumerate(ROWS)]
    stored = stored_with(read(tmp_path, text(rows, ["c", *HEADER])))
    new = pd.DataFrame({"c": [0.301], "length": [1], "count": [1], "colour": ["red"]})
    assert stored.inputs(new)[0][0, 0] == pytest.approx(0.001)


def test_a_large_table_holds_no_zeros_and_trains_the_same(tmp_path, monkeypatch):
    dense = read(tmp_path, text())
    monkeypatch.setattr("jnn.datasets.preprocessing.DENSE_BYTES", 0)
    compact, model = read(tmp_path, text()), jnn.Dense(3)
    assert compact.train[0].ones.shape == (24, 1)
    parts = (jnn.datasets.hold_out(data.train, 0.25) for data in (compact, dense))
    runs = [jnn.fit(model, rows, batch_size=8, validation=held) for rows, held in parts]
    assert_close(*((run.params, run.history) for run in runs))
    stored = jnn.Stored(model, runs[0].params, compact.preprocessing)
    assert_same(np.asarray(stored.test_set(tmp_path / "table.csv")[0][0]), dense.test[0])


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
