"""The trials of `experiments.bench.features` in jnn and plain JAX. ``folder`` is scratch space."""

import os
import signal
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jnn
from experiments.bench.cases import CASES, examples
from experiments.bench.with_jnn import Contestant, build
from experiments.bench.worker import mnist, rate, warm_seconds

Found = dict[str, float]


def race(folder: str, epochs: str, cache: str) -> Found:
    """Train and test tuomaso's recipe: in its own one epoch, or stretched over two."""
    if cache == "cached":
        jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    else:
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)  # so the kernels compile too
    x, y, x_test, y_test = mnist(folder, standardised=True)
    adam = optax.adam(optax.cosine_onecycle_schedule(235 * int(epochs), 0.01), b1=0.7, b2=0.9)
    run = jnn.fit(model := jnn.models.fast(), (x, y), jnn.cross_entropy, adam, int(epochs), 256)
    return {"accuracy": jnn.evaluate(model, run.params, (x_test, y_test))["accuracy"]}


def gradients(folder: str, name: str, way: str) -> Found:
    """A batch's mean gradient, or its examples' norms: by jnn, or by vmap of autodiff."""
    (model, params), (x, y) = build(CASES[name]), _rows(folder, name, CASES[name].batch)

    def norm(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
        grads = jax.grad(lambda p: -jax.nn.log_softmax(model.forward(p, x)[0])[y])(params)
        return optax.tree.norm(grads)

    ways = {
        "mean": jnn.value_and_grad(model, jnn.cross_entropy),
        "norms": jnn.per_example_norms(model, jnn.cross_entropy),
        "vmap": jax.vmap(norm, (None, 0, 0)),
    }
    call = partial(jax.jit(ways[way]), params, *jax.device_put((x, y)))
    jax.block_until_ready(call())
    return {"seconds": 1 / rate(lambda: len([jax.block_until_ready(call())]))}


def step(folder: str, name: str, way: str) -> Found:
    """One step of `jnn.fit`."""
    options = {
        "backprop": {},
        "fa": {"rule": jnn.rules.FeedbackAlignment()},
        "dfa": {"rule": jnn.rules.DirectFeedbackAlignment()},
        "sign": {"rule": jnn.rules.SignSymmetry()},
        "augment": {"augment": [partial(jnn.augment.shift, pixels=4), jnn.augment.flip]},
        "monitor": {"monitor": _gradient_norms},
        "bfloat16": {"compute_dtype": "bfloat16"},
    }[way]
    case, data = CASES[name], _rows(folder, name, CASES[name].rows)
    fit = partial(_fit(Contestant(case, *data, "fit")), **options)
    return {"seconds": warm_seconds(fit) / case.steps}


def _gradient_norms(step: Any) -> dict[str, jax.Array]:
    records = step.trace.items()
    return {
        path: optax.tree.norm(r.dparams)
        for path, r in records
        if "weight" in r.dparams or "scale" in r.dparams
    }


def curvature(folder: str, name: str, way: str) -> Found:
    """Of one batch, from arrays on the host."""
    (model, params), (x, y) = build(CASES[name]), _rows(folder, name, CASES[name].batch)
    function = jnn.curvature.kfac if "kfac" in way else jnn.curvature.ggn_diagonal
    call = partial(
        function, model, params, x, y, key=jax.random.key(0) if "sampled" in way else None
    )
    call()
    return {"seconds": 1 / rate(lambda: len([jax.block_until_ready(list(call().values()))]))}


def many(folder: str, name: str, count: str, way: str) -> Found:
    """Several seeds: as a sweep, or as calls of `jnn.fit`. Compiling counts, except in "warm"."""
    case, seeds = CASES[name], range(int(count))
    job = Contestant(case, *_rows(folder, name, case.rows), "fit")
    fit = _fit(job)
    if way == "sweep":
        sweep = partial(jnn.sweep, *fit.args, **fit.keywords, seeds=seeds)
        return {"seconds": timeit.timeit(sweep, number=1)}
    if way == "warm":
        fit()
    return {"seconds": timeit.timeit(lambda: [fit(seed=seed) for seed in seeds], number=1)}


def growth(folder: str, copies: str, epochs: str) -> Found:
    """cnn on several copies of MNIST, or for several epochs; compilation included."""
    data = [np.repeat(a, int(copies), 0) for a in mnist(folder)[:2]]
    fit = partial(jnn.fit, jnn.models.cnn(), data, epochs=int(epochs))
    return {"seconds": timeit.timeit(fit, number=1)}


def large_batch(folder: str) -> Found:
    """A step on 4,096 colour images of 64x64."""
    x = np.random.default_rng(0).random((4096, 64, 64, 3), np.float32)
    fit = partial(jnn.fit, jnn.models.convnet(), (x, np.arange(4096) % 10), batch_size=4096)
    return {"seconds": warm_seconds(fit)}


def mapped(folder: str, where: str) -> Found:
    """cnn over 27 copies of MNIST: a file of 5 GB, or epochs. "own MB" omits the file's pages."""
    (x, y), path, copies = mnist(folder)[:2], Path(folder, "large.npy"), 27
    if not path.exists():
        np.save(path, np.tile(x, (copies, 1, 1, 1)))
        os.sync()  # or the writing would go on while this is timed
    data, epochs = (
        ((np.load(path, "r"), np.tile(y, copies)), 1) if where == "file" else ((x, y), copies)
    )
    own = []

    def watch(*_: object) -> None:
        own.append(int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]))

    signal.signal(signal.SIGALRM, watch)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    began = time.perf_counter()
    jnn.fit(jnn.models.cnn(), data, epochs=epochs)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {"seconds": time.perf_counter() - began, "own MB": max(own) / 1024}


def table(folder: str, reader: str) -> Found:
    """Read MNIST's first 42,000 rows from a CSV file."""
    import pandas as pd

    if not (path := Path(folder, "digits.csv")).exists():
        x, y = (a[:42_000] for a in mnist(folder)[:2])
        pixels = pd.DataFrame((255 * x).round().astype(int).reshape(len(x), -1)).add_prefix("pixel")
        pixels.assign(label=y).to_csv(path, index=False)
    read = jnn.datasets.load if reader == "jnn" else pd.read_csv
    return {"seconds": timeit.timeit(partial(read, path), number=1)}


def _rows(folder: str, name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = (
        jnn.datasets.xor()[0] if CASES[name].is_xor else examples(CASES[name], *mnist(folder)[:2])
    )
    return x[:rows], y[:rows]


def _fit(job: Contestant) -> partial:
    sizes = {"epochs": job.case.epochs, "batch_size": job.case.batch}
    return partial(jnn.fit, job.model, (job.x, job.y), job.loss, job.optimizer, **sizes)
