"""One contestant in a process of its own. It answers each line of input with a line of JSON."""

import importlib
import json
import math
import os
import re
import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.cases import BATCHED_CNNS, CASES, FAMILIES

SECONDS = 0.5
"""About how long one timing lasts."""


def rate(work: Callable[[], int], seconds: float = SECONDS) -> float:
    """Examples a second, where ``work`` returns how many it did."""
    began, done = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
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


class Trainer:
    """Trains for about as long as it is asked to, in one call."""

    def __init__(self, contestant: Any, batch: int) -> None:
        self.contestant, self.batch, self.steps_a_second = contestant, batch, 1.0

    def __call__(self, seconds: float) -> float:
        while True:
            began = time.perf_counter()
            steps = self.contestant.train(math.ceil(seconds * self.steps_a_second))
            taken = time.perf_counter() - began
            self.steps_a_second = steps / taken
            if taken > seconds / 2:
                return self.steps_a_second * self.batch


def peak_megabytes() -> float:
    """Linux only. The portable ru_maxrss starts from the parent's peak."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return int(found[1]) / 1024 if found else np.nan


def main(library: str, name: str, data: str, epochs: str) -> None:
    case = replace(CASES[name], epochs=CASES[name].epochs * int(epochs))
    if is_alone := library == "one-core":  # jnn again
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    module = importlib.import_module(f"experiments.bench.with_{'jnn' if is_alone else library}")
    settings = module.settings(case) if not is_alone or case.shape[-1] == 3 else []
    x, y = (np.load(Path(data, f"{key}.npy")) for key in "xy")
    timers: dict[str, dict[str, Callable[[float], float]]] = defaultdict(
        dict
    )  # by task and setting

    def prepare(skip: list[str]) -> dict[str, float]:
        """Build and compile each setting, and return its loss on the first batch."""
        losses = {}
        for setting in (each for each in settings if not any(word in each for word in skip)):
            contestant = module.Contestant(case, x, y, setting)
            losses[setting] = contestant.first_step()
            contestant.train(1)
            timers["train"][setting] = Trainer(contestant, case.batch)
            predicts = hasattr(contestant, "predictors") and name in [*BATCHED_CNNS, *FAMILIES]
            predicts &= not is_alone
            for task, rows in {"predict": case.rows, "one row": 1}.items() if predicts else ():
                for way, predict in contestant.predictors(rows).items():
                    predict()
                    timers[task][f"{setting}{way}"] = partial(rate, predict)
        return losses

    def whole_job(setting: str) -> float:
        module.Contestant(case, x, y, setting).train(case.steps)
        return peak_megabytes()

    commands: dict[str, Callable[..., Any]] = {
        "prepare": prepare,
        "try": lambda task: {key: timer(SECONDS / 3) for key, timer in timers[task].items()},
        "time": lambda task, setting: timers[task][setting](SECONDS),
        "job": whole_job,
    }
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        answer = commands[command](*arguments)
        time.sleep(0.02 * (command != "job"))  # until this library's threads have stopped spinning
        print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
