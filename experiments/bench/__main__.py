"""Time training and prediction in jnn and its peers, each in its own process, in turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import jnn
from experiments.bench import cases, report
from experiments.bench.cases import CASES, Case

LIBRARIES = ["jnn", "one-core", "torch", "flax", "flax_on_jnn", "equinox", "sklearn"]
ON_JAX = ["jnn", "one-core", "flax", "flax_on_jnn", "equinox"]
COLD = ["cnn-128", "fast", "784-256-10", "pairs"]
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "4000000000"}
"""For PyTorch, which is up to twice as fast if glibc keeps the memory that each step frees."""


class Worker:
    def __init__(self, python: str, library: str, job: list[str], **env: str) -> None:
        env |= KEEP_MEMORY if library == "torch" else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self.library, self.began = library, time.perf_counter()
        self.process = subprocess.Popen(
            [python, "-m", "experiments.bench.worker", library, *job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | env,
        )

    def ask(self, *command: Any) -> Any:
        print(json.dumps(command), file=self.process.stdin, flush=True)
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
    return dict(zip("xy", cases.examples(case, *jnn.datasets.mnist()[0]), strict=True))


def measure(name: str, data: str, options: argparse.Namespace) -> dict[tuple[str, str], Any]:
    """Return each contestant's figures, by its interpreter and its library."""
    job, workers = [name, data, str(options.epochs)], {}
    for library in options.libraries:
        for python in options.pythons if library in ON_JAX else [options.torch_python]:
            workers[python, library] = Worker(python, library, job)
    with ThreadPoolExecutor(2) as pool:  # compiling is not timed here
        prepared = pool.map(lambda worker: worker.ask("prepare", options.skip), workers.values())
        losses = {key: own for key, own in zip(workers, prepared, strict=True) if own}
    first = [loss for own in losses.values() for loss in own.values()]
    if not np.ptp(first) < 2e-3 * min(first):
        raise RuntimeError(f"{name}: the losses from the same weights differ: {losses}")

    found: dict[tuple[str, str], Any] = {key: {} for key in losses}
    for task in "train", "predict", "one row":
        tried = {key: workers[key].ask("try", task) for key in found}
        best = {key: max(rates, key=rates.get) for key, rates in tried.items() if rates}
        for key, setting in best.items():
            found[key][task] = {"setting": setting, "tried": tried[key], "rates": []}
        for _ in range(options.rounds if task == "train" else min(options.rounds, 3)):
            for key, setting in best.items():
                found[key][task]["rates"].append(workers[key].ask("time", task, setting))
    for worker in workers.values():
        worker.close()

    for (python, library), own in found.items() if name in options.cold else ():
        tried = own["train"]["tried"]
        setting = max((each for each in tried if "compile" not in each), key=tried.get)
        worker = Worker(python, library, job, JAX_ENABLE_COMPILATION_CACHE="false")
        own["cold"] = {"memory": worker.ask("job", setting), "seconds": worker.age()}
        worker.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.bench", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--skip", nargs="+", default=[], help="peers' settings, such as compile")
    parser.add_argument("--cold", nargs="*", default=COLD, help="cases to time from a cold start")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=1, help="multiplies each job, for a GPU")
    parser.add_argument("--pythons", nargs="+", default=[sys.executable], help="one for each JAX")
    parser.add_argument("--torch-python", default=sys.executable, help="if PyTorch is elsewhere")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    options = parser.parse_args()
    code = "import jax; print('JAX', jax.__version__, end='')"
    versions = {p: subprocess.check_output([p, "-c", code], text=True) for p in options.pythons}
    results: dict[str, Any] = {version: {} for version in versions.values()}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            for key, array in examples(CASES[name]).items():
                np.save(Path(folder, key), array)
            found = measure(name, folder, options)
            for python, version in versions.items():
                results[version][name] = {
                    library: own
                    for (where, library), own in found.items()
                    if where == python or library not in ON_JAX
                }
            print(f"timed {name}", file=sys.stderr)
            text = report.write(results, options.out)
    print(text)


if __name__ == "__main__":
    main()
