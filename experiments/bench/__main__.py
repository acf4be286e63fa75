"""Time training and prediction in jnn and its peers, each in its own process, in turns."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jnn
from experiments.bench import report
from experiments.bench.cases import CASES, Case

LIBRARIES = ["jnn", "torch", "flax", "equinox", "sklearn"]
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "4000000000"}
"""For PyTorch, which is up to twice as fast if glibc keeps the memory that each step frees."""


class Worker:
    def __init__(self, library: str, name: str, data: Path, options: argparse.Namespace) -> None:
        python, env = sys.executable, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if library == "torch":
            python, env = options.torch_python, KEEP_MEMORY
        self.library, self.began = library, time.perf_counter()
        self.process = subprocess.Popen(
            [python, "-m", "experiments.bench.worker", library, name, data, str(options.epochs)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | env,
        )

    def ask(self, command: str) -> Any:
        print(command, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        raise RuntimeError(f"{self.library} failed at {command!r}")

    def age(self) -> float:
        return time.perf_counter() - self.began

    def close(self) -> None:
        self.process.communicate()


def examples(case: Case) -> dict[str, np.ndarray]:
    if case.is_xor:
        x, y = jnn.datasets.xor()[0]
        return {"x": x, "y": y[:, None].astype(np.float32)}
    x, y = (a[: case.rows] for a in jnn.datasets.mnist()[0])
    if math.prod(case.shape) != x[0].size:
        x = np.random.default_rng(0).random((case.rows, *case.shape), np.float32)
    return {"x": x.reshape(case.rows, *case.shape), "y": y}


def try_settings(worker: Worker, skip: list[str]) -> dict[str, float]:
    settings = [s for s in worker.ask("settings") if not any(word in s for word in skip)]
    rates = dict.fromkeys(settings, 0.0)
    for setting in settings if len(settings) > 1 else ():
        worker.ask(f"start {setting}")
        worker.ask("step")
        rates[setting] = max(worker.ask("train") for _ in range(2))
    worker.close()
    return rates


def measure(name: str, data: Path, options: argparse.Namespace) -> dict[str, Any]:
    workers, found = {}, {}
    for library in options.libraries:
        tried = {"fit": 0.0}
        if library != "jnn":
            tried = try_settings(Worker(library, name, data, options), options.skip)
        if not tried:
            continue
        setting = max(tried, key=tried.get)
        worker = Worker(library, name, data, options)
        worker.ask(f"start {setting}")
        own = found[library] = {"setting": setting, "tried": tried}
        own["loss"], own["first step"] = worker.ask("step"), worker.age()
        if library == "jnn":  # fit cannot stop after one step, so that was a job of its own
            worker.close()
            worker = Worker(library, name, data, options)
            worker.ask(f"start {setting}")
        workers[library] = worker
        own["memory"], own["process"] = worker.ask("job"), worker.age()
    losses = {library: own["loss"] for library, own in found.items()}
    if not np.ptp(list(losses.values())) < 2e-3 * min(losses.values()):
        raise RuntimeError(f"{name}: the losses from the same weights differ: {losses}")

    commands = {"train": "train", "predict": f"predict {CASES[name].rows}", "one row": "predict 1"}
    for key, command in commands.items():
        for _ in range(options.rounds if key == "train" else min(options.rounds, 3)):
            for library, worker in workers.items():
                if key == "train" or (library in ("jnn", "torch") and name in report.PREDICTED):
                    found[library].setdefault(key, []).append(worker.ask(command))
    for worker in workers.values():
        worker.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.bench", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--skip", nargs="+", default=[], help="peers' settings, such as compile")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=1, help="multiplies each job, for a GPU")
    parser.add_argument("--torch-python", default=sys.executable, help="if PyTorch is elsewhere")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            for key, array in examples(CASES[name]).items():
                np.save(Path(folder, key), array)
            results[name] = measure(name, Path(folder), options)
            print(f"timed {name}", file=sys.stderr)
            text = report.write(results, options.out)
    print(text)


if __name__ == "__main__":
    main()
