import json

import numpy as np
import pytest
from PIL import Image

import jnn
from jnn.cli import main
from tests.helpers import assert_same, finished, normal, python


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
    process = python("-m", "jnn", "train", "--json", cwd=tmp_path)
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
    assert command("eval kind --json") == {
        "accuracy": trained["accuracy"],
        "loss": trained["loss"],
        "rows": 40,
    }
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
        ("train --data xor --model resnet", 1, "unknown model 'resnet'"),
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
