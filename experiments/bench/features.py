"""Time all that is not plain training: each trial in a process of its own, in turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import jnn
from experiments.bench.__main__ import KEEP_MEMORY
from experiments.bench.report import markdown

GROUPS = {
    # Each trial is a function of trials_jax or trials_torch, then its arguments.
    "race-1": ["jax race 1 cached", "jax race 1 cold", "torch race 1"],
    "race-2": ["jax race 2 cached", "jax race 2 cold", "torch race 2"],
    "norms-mlp": [f"jax gradients 784-256-10 {way}" for way in ("norms", "mean", "vmap")]
    + ["torch norms 784-256-10"],
    "norms-convnet": [f"jax gradients convnet {way}" for way in ("norms", "mean", "vmap")]
    + ["torch norms convnet"],
    "norms-transformer": ["jax gradients transformer norms", "jax gradients transformer mean"]
    + ["torch norms transformer"],
    **{
        f"{way}-{name}": [f"{library} curvature {name} {way}" for library in ("jax", "torch")]
        for name in ("784-256-10", "convnet")
        for way in ("diagonal", "sampled-diagonal", "kfac", "sampled-kfac")
    },
    "hooks": [f"jax step resnet-20 {way}" for way in ("backprop", "monitor", "augment")],
    "rules-mlp": [f"jax step 784-256-10 {way}" for way in ("backprop", "fa", "dfa", "sign")],
    "rules-convnet": [f"jax step convnet {way}" for way in ("backprop", "fa", "dfa", "sign")],
    "bfloat16": ["jax step fast backprop", "jax step fast bfloat16"],
    "sweep-xor": ["jax many xor 1000 sweep"],
    "sweep-mlp": ["jax many 784-30-10 32 sweep", "jax many 784-30-10 32 warm"]
    + ["torch many 784-30-10 32 loop", "torch many 784-30-10 32 func"],
    "sweep-convnet": [
        "jax many convnet 8 sweep",
        "jax many convnet 8 cold",
        "jax many convnet 8 warm",
    ],
    "growth": ["jax growth 1 1", "jax growth 1 10", "jax growth 10 1"],
    "large-batch": ["jax large_batch"],
    "mapped": ["jax mapped memory", "jax mapped file"],
    "table": ["jax table pandas", "jax table jnn"],
}


def trial(name: str, folder: str, torch_python: str) -> dict[str, float]:
    """What a trial returns, with its peak memory. ``seconds`` defaults to the whole process's."""
    library, function, *arguments = name.split()
    code = (
        f"import json, sys; from experiments.bench import trials_{library} as trials, worker; "
        f"found = trials.{function}(*sys.argv[1:]); "
        "print(json.dumps({'peak MB': worker.peak_megabytes()} | found))"
    )
    python, env = (torch_python, KEEP_MEMORY) if library == "torch" else (sys.executable, {})
    began = time.perf_counter()
    command = [python, "-c", code, folder, *arguments]
    output = subprocess.check_output(command, env=os.environ | env)
    return {"seconds": time.perf_counter() - began} | json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.bench.features", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torch-python", default=sys.executable, help="if PyTorch is elsewhere")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (x, y), (x_test, y_test) = jnn.datasets.mnist()
        np.savez(Path(folder, "mnist"), x=x, y=y, x_test=x_test, y_test=y_test)
        for group in options.groups:
            names = GROUPS[group]
            if group.startswith("race"):
                trial(names[0], folder, "")  # fills the cache
            rounds = [
                [trial(name, folder, options.torch_python) for name in names]
                for _ in range(options.rounds)
            ]
            rows, first = [], median(found[0]["seconds"] for found in rounds)
            for name, found in zip(names, zip(*rounds, strict=True), strict=True):
                times = [each.pop("seconds") for each in found]
                rest = (f"{key} {median(each[key] for each in found):.5g}" for key in found[0])
                seconds = f"{median(times):.3g} ±{np.ptp(times) / 2 / median(times):.0%}"
                rows.append([name, seconds, f"{median(times) / first:.3g}", ", ".join(rest)])
            print(markdown([group, "seconds", "x the first", "also"], rows), "\n", flush=True)


if __name__ == "__main__":
    main()
