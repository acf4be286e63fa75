"""One contestant in a process of its own. It answers each line of input with a line of JSON."""

import importlib
import json
import re
import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.cases import CASES

SECONDS = 0.4
"""About how long one timing lasts."""


def rate(work: Callable[[], int]) -> float:
    """Examples a second, where ``work`` returns how many it did."""
    began, done = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        done += work()
    return done / (time.perf_counter() - began)


def warm_seconds(work: Callable[[], Any]) -> float:
    """The median of three calls, after one that compiles."""
    return float(np.median(timeit.repeat(work, number=1, repeat=4)[1:]))


def mnist(folder: str, standardised: bool = False) -> list[np.ndarray]:
    """x, y, x_test and y_test, as `experiments.bench.features` left them."""
    x, y, x_test, y_test = np.load(Path(folder, "mnist.npz")).values()
    for images in (x, x_test) if standardised else ():
        images -= 0.1307
        images /= 0.3081
    return [x, y, x_test, y_test]


def training_rate(contestant: Any, batch: int, most: int) -> float:
    """Of the whole job, or of as many steps as fit a timing."""
    steps = 1
    while steps < most:
        began = time.perf_counter()
        done = contestant.train(steps)
        if (seconds := time.perf_counter() - began) > SECONDS / 2:
            return done * batch / seconds
        steps = min(8 * done, max(2 * done, int(done * SECONDS / seconds)))
    return rate(lambda: contestant.train(most) * batch)


def peak_megabytes() -> float:
    """Linux only. The portable ru_maxrss starts from the parent's peak."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return int(found[1]) / 1024 if found else np.nan


def main(library: str, name: str, data: str, epochs: str) -> None:
    module = importlib.import_module(f"experiments.bench.with_{library}")
    case = replace(CASES[name], epochs=CASES[name].epochs * int(epochs))
    x, y = (np.load(Path(data, f"{key}.npy")) for key in "xy")
    for line in sys.stdin:
        command, _, setting = line.strip().partition(" ")
        answer: Any
        if command == "settings":
            answer = module.settings(case)
        elif command == "start":
            contestant = module.Contestant(case, x, y, setting)
            answer = None
        elif command == "step":
            answer = contestant.first_step()
        elif command == "job":
            contestant.train(case.steps)
            answer = peak_megabytes()
        elif command == "train":
            answer = training_rate(contestant, case.batch, case.steps)
        else:
            predictors = contestant.predictors(int(setting))
            answer = max(rate(predict) for predict in predictors if predict())
        print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
