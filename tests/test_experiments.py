"""Each experiment runs in its quick mode, and the benchmark runs."""

import json
import re

import numpy as np
import pytest

from experiments.bench import report
from tests.helpers import ROOT, finished, python

PRINTS = {
    "alignment": r"direct feedback alignment: test accuracy [5-9]\d",
    "published": r"one_epoch: published 99.04, jnn \d",
    "reference": r"jnn's default: solved for 3 of 3",
    "ties": r"changes the gradient of [3-7]\d%",
    "xor_seeds": r"width 3 .* 100.0",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("experiments/[a-z]*.py")))
def test_quick_mode(name, tmp_path):
    printed = finished(python(ROOT / "experiments" / f"{name}.py", "--quick", cwd=tmp_path))
    assert re.search(PRINTS[name], printed), printed


def test_the_benchmark_runs(tmp_path):
    options = "--cases", "xor", "--libraries", "jnn", "--rounds", 1, "--out", tmp_path
    assert "| xor | 1 |" in finished(python("-m", "experiments.bench", *options))
    found = json.loads((tmp_path / "results.json").read_text())["xor"]["jnn"]
    assert 0 < found["loss"] < 0.5 and (tmp_path / "speed.png").exists()


def test_a_ratio_is_of_medians_and_against_the_faster_peer():
    found = {"jnn": {"train": [1, 12, 90]}, "flax": {"train": [3]}, "equinox": {"train": [4]}}
    assert report.ratio(found, ["flax", "equinox"]) == 3
    assert np.isnan(report.ratio(found, ["torch"]))
