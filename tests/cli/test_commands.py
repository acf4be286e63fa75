import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import jnn
from jnn import cli
from jnn.cli import main
from jnn.cli.folders import run_folder
from tests.helpers import (
    CNN,
    SHAPE,
    assert_close,
    assert_same,
    finished,
    normal,
    python,
    random_params,
)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch, cpu):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = main(line.split())
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status and not out else json.loads(out) if "--json" in line else out

    return run


def write_table(path, names=("cat", "dog")):
    rows = [
        f"{a},{b},{c},{names[int(a > b)]},{100 + 20 * a - 10 * c}" for a, b, c in normal(200, 3)
    ]
    path.write_text("\n".join(["a,b,c,kind,price", *rows]))


def test_mnist_with_no_arguments_then_every_other_command(tmp_path, command):
    process = python("-m", "jnn", "train", "--json", cwd=tmp_path, env={"XLA_FLAGS": ""})
    trained = json.loads(finished(process))
    assert trained["accuracy"] >= 0.99
    assert command("eval runs/mnist-1/model.safetensors --json")["accuracy"] == trained["accuracy"]

    x, y = jnn.datasets.bundled.mnist_split("test")
    (tmp_path / "digits").mkdir()
    for i in range(200):
        canvas = Image.new("L", (300, 240), 200)
        canvas.paste(
            Image.fromarray((200 - 200 * x[i, ..., 0]).astype(np.uint8)).resize((112, 112)),
            (i % 180, i % 120),
        )
        canvas.save(tmp_path / f"digits/{i:03}.jpg")
    found = command("predict runs/mnist-1 digits --json")
    assert np.mean([row["prediction"] for row in found] == y[:200]) >= 0.97
    assert command("inspect runs/mnist-1 digits/001.jpg --json")["prediction"] == y[1]
    for name in "curves", "confusion", "mistakes", "inspect":
        assert np.asarray(Image.open(tmp_path / f"runs/mnist-1/{name}.png")).std() > 10


def test_xor_and_never_overwriting(command, tmp_path):
    assert command("train --data xor --json")["accuracy"] == 1
    assert command("train --data xor --epochs 3 --json")["out"] == "runs/xor-2"
    assert len((tmp_path / "runs/xor-2/history.csv").read_text().splitlines()) == 4
    before = (tmp_path / "runs/xor-1/model.safetensors").read_bytes()
    assert "holds an earlier run" in command("train --data xor --out runs/xor-1", 1)
    assert "diverged" in command("train --data xor --out runs/xor-1 --overwrite --lr 1e38", 1)
    assert (tmp_path / "runs/xor-1/model.safetensors").read_bytes() == before
    assert command("inspect runs/xor-1 --index 1 --json")["prediction"] == 1
    assert command("train --data xor --out runs/xor-1 --overwrite --epochs 2 --json")["epochs"] == 2


def test_a_table_from_file_to_prediction(command, tmp_path):
    write_table(tmp_path / "t.csv", ("[red]cat\x1b[0m", "$\\dog$"))
    trained = command("train --data t.csv --target kind --ignore price --out kind --json")
    assert trained["accuracy"] >= 0.9
    scored = command("eval kind --json")
    classes = scored.pop("classes")
    assert scored == {name: trained[name] for name in ("accuracy", "loss", "baseline")} | {
        "rows": 40
    }
    assert scored["baseline"] == max(each["rows"] for each in classes) / 40
    right = [each["recall"] * each["rows"] for each in classes]
    assert sum(right) / 40 == pytest.approx(scored["accuracy"])
    assert sum(
        n / each["precision"] for n, each in zip(right, classes, strict=True)
    ) == pytest.approx(40)
    (tmp_path / "new.csv").write_text("c,b,a\n0,2,-2\n0,-2,2\n")
    assert [row["prediction"] for row in command("predict kind new.csv --json")] == [
        "[red]cat\x1b[0m",
        "$\\dog$",
    ]
    assert "[red]cat\\x1b[0m" in command("predict kind new.csv")
    assert command("inspect kind new.csv --json")["prediction"] == "[red]cat\x1b[0m"

    assert command("train --data t.csv --ignore kind --out price --json")["r2"] > 0.98
    assert [row["prediction"] for row in command("predict price new.csv --json")] == pytest.approx(
        [60, 140], abs=8
    )


def test_training_rows_are_never_scored_as_held_out(command, tmp_path):
    write_table(path := tmp_path / "t.csv")
    command("train --data t.csv --target kind --epochs 1 --out run")
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, *sorted(rows)]))
    assert "in another order" in command("eval run --data t.csv", 1)
    path.write_text("\n".join([header, *rows[1:]]))
    assert "has changed since training" in command("eval run", 1)


def test_a_run_no_better_than_its_baseline_says_so(tmp_path, capsys):
    rows = [f"{i % 2},{'ab'[i % 10 < 2]}" for i in range(100)]
    (tmp_path / "t.csv").write_text("\n".join(["a,kind", *rows]))
    main(
        [
            "train",
            "--data",
            str(tmp_path / "t.csv"),
            "--epochs",
            "9",
            "--out",
            str(tmp_path / "run"),
        ]
    )
    out, err = capsys.readouterr()
    assert "the commonest class: 80.00%" in out and "no better than always" in err


def test_a_folder_holds_one_run(command, tmp_path):
    command("train --data xor --epochs 1 --out run")
    with run_folder(tmp_path / "run", "", reuse=True):
        assert "another run is writing" in command("train --data xor --out run --overwrite", 1)
    command("sweep --data xor --lr 0.1 --seeds 1 --epochs 1 --out run --overwrite")
    names = {path.name for path in (tmp_path / "run").iterdir()}
    assert names == {"model.safetensors", "run.json", "sweep.csv", "sweep.png"}


def test_the_cache_of_programs_heals_and_is_bounded(tmp_path, monkeypatch):
    for age, name in enumerate(["jit_step-1-cache", "jit_new-1-cache", "jit_old-1-cache"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (99 - age, 99 - age))
    monkeypatch.setattr(cli, "CACHE_BYTES", 25)
    cli._prune(tmp_path)
    monkeypatch.setattr(
        cli,
        "jax",
        SimpleNamespace(config=SimpleNamespace(values={"jax_compilation_cache_dir": tmp_path})),
    )
    cli._show_warning("Error reading persistent compilation cache entry for 'jit_step': cut short")
    assert [path.name for path in tmp_path.iterdir()] == ["jit_new-1-cache"]


def test_nothing_is_guessed_for_a_model_saved_without_preprocessing(tmp_path):
    for model, x in (CNN, 5 * normal(9, *SHAPE)), (jnn.mlp([4, 2], output=None), normal(9, 4)):
        jnn.save(tmp_path / "model.safetensors", model, params := random_params(model, x.shape[1:]))
        found, outputs = (
            jnn.load(tmp_path / "model.safetensors").predict(x),
            jnn.predict(model, params, x),
        )
        assert_close(
            [row["prediction"] for row in found],
            (outputs.argmax(1) if model is CNN else outputs).tolist(),
        )
        assert (found[0]["confidence"] is None) == (model is not CNN)


def test_resuming_gives_the_same_bits(command, tmp_path):
    write_table(tmp_path / "t.csv")
    for rest in (
        "--epochs 4 --out whole",
        "--epochs 2 --out parts",
        "--epochs 4 --out parts --resume",
    ):
        command(f"train --data t.csv --target kind --rule dfa {rest}")
    assert_same(jnn.load("parts").params, jnn.load("whole").params)
    assert "batch_size was 32 and is now 5" in command(
        "train --data t.csv --target kind --rule dfa --out parts --resume --batch-size 5", 1
    )


def test_a_users_own_model(command, tmp_path):
    source = """if True:
        import jnn
        print("noise")
        class Twice(jnn.Layer):
            def forward(self, params, x): return 2 * x, None
            def backward(self, params, saved, dy): return {}, FACTOR * dy
        def net(outputs): return jnn.Sequential(jnn.Dense(8), Twice(), jnn.Tanh(), jnn.Dense(1))"""
    (tmp_path / "right.py").write_text(source.replace("FACTOR", "2"))
    (tmp_path / "wrong.py").write_text(source.replace("FACTOR", "3"))
    assert command("train --data xor --model right.py:net --out own --json")["accuracy"] == 1
    assert command("eval own --layers right.py --json")["accuracy"] == 1
    assert command("gradcheck own --layers right.py --json")["ok"]
    assert command("gradcheck --data xor --model wrong.py:net --json", 1)["failed"] == ["twice1"]


def test_sweep(command, tmp_path):
    found = command("sweep --data xor --lr 1e-6,0.1 --seeds 4 --epochs 100 --out s --json")
    assert (found["best"], found["accuracy"]) == ({"learning_rate": 0.1}, 1)
    assert len((tmp_path / "s/sweep.csv").read_text().splitlines()) == 801


def test_a_model_saved_without_preprocessing(command, tmp_path):
    x, y = jnn.datasets.bundled.mnist_split("test")
    for model in jnn.mlp([784, 10]), jnn.models.cnn():
        params = jnn.fit(model, (x[:1000], y[:1000])).params
        jnn.save(tmp_path / "model.json", model, params)
        np.save(tmp_path / "x.npy", (x[:9, ..., 0] * 255).round().astype(np.uint8))
        found = [row["prediction"] for row in command("predict model.json x.npy --json")]
        assert found == jnn.predict(model, params, x[:9]).argmax(1).tolist()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train --data nowhere.csv", 1, "nowhere.csv: No such file"),
        ("train --data xor --model vgg", 1, "unknown model 'vgg'"),
        ("train --data xor --model cnn", 1, "takes images"),
        ("train --data xor --model gone.py:net", 1, "gone.py: No such file"),
        ("train --data xor --optimizer newton", 1, "unknown optimizer"),
        ("train --data xor --lr -1", 1, "positive"),
        ("train --data xor --devices 99", 1, "--devices must be"),
        ("train --resume", 1, "needs --out"),
        ("train --epochs 0", 2, "--epochs"),
        ("train --nonsense", 2, "--nonsense"),
        ("eval nowhere.safetensors", 1, "No such file"),
    ],
)
def test_a_mistake_is_a_line_or_two(command, line, status, message, tmp_path):
    err = command(line, status)
    assert message in err
    assert len(err.splitlines()) <= 2
    assert not list(tmp_path.iterdir())
