"""Each experiment runs in its quick mode, and the benchmark runs."""

import json
import re
import runpy
import sys

import numpy as np
import pytest

from experiments.bench import report
from tests.helpers import ROOT, finished, python

PRINTS = {
    "alignment": r"direct feedback alignment: test accuracy [5-9]\d",
    "edge_of_stability": r"2 / rate = 12: .* 1[0-3]\.\d in the last",
    "fashion": r"test accuracy \d",
    "finetune": r"from scratch: test accuracy \d",
    "grokking": r"test accuracy passes 99% at step none",
    "nanogpt": r"validation loss [0-4]\.\d",
    "published": r"one_epoch: published 99.04, jnn \d",
    "reference": r"jnn's default: solved for 3 of 3",
    "ties": r"changes the gradient of [3-7]\d%",
    "xor_seeds": r"width 3 .* 100.0",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("experiments/[a-z]*.py")))
def test_quick_mode(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--quick", str(ROOT / "LICENSE")])
    runpy.run_path(str(ROOT / "experiments" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(PRINTS[name], printed), printed


def test_the_benchmark_runs(tmp_path):
    options = "--cases", "xor", "--libraries", "jnn", "--rounds", 1, "--out", tmp_path
    assert "| xor | 1 |" in finished(python("-m", "experiments.bench", *options))
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert results["xor"]["jnn"]["train"]["rates"][0] > 0 and (tmp_path / "speed.png").exists()


def test_the_kernels_benchmark_runs():
    printed = finished(python("-m", "experiments.bench.kernels", "--cases", "cnn-32"))
    assert re.search(r"\| cnn-32 \| 28x28, 1 to 16, 3x3/1 \| .* \| \d+, \d+% \|", printed), printed


def test_a_ratio_is_a_median_of_rounds_and_against_the_faster_peer():
    rates = {"jnn": [1, 12, 90], "flax": [1, 3, 3], "equinox": [1, 4, 9]}
    found = {library: {"train": {"rates": own}} for library, own in rates.items()}
    assert report.ratio(found, ["flax", "equinox"]) == 3
    assert np.isnan(report.ratio(found, ["torch"]))
