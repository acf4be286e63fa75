"""Time each public function, cold and warm, on small and large jobs."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jnn
from experiments.bench.report import markdown
from jnn import Conv, Dense, ReLU, Sequential

JOBS = {
    "small MLP, 100 rows": (jnn.mlp([20, 40, 5], "relu", None), (100, 20)),
    "CNN, 500 rows": (
        Sequential(
            *(Conv(24, 3, 1, 1), jnn.GroupNorm(4), jnn.SiLU(), jnn.MaxPool(2), Conv(40, 3, 2)),
            *(jnn.BatchNorm(), ReLU(), jnn.Flatten(), Dense(5)),
        ),
        (500, 40, 40, 3),
    ),
    "sequences, 200 rows": (
        Sequential(Dense(48), jnn.Residual(jnn.Attention(3)), jnn.GRU(72), jnn.Last(), Dense(5)),
        (200, 150, 9),
    ),
}


def calls(model: jnn.Layer, shape: tuple[int, ...], folder: str) -> dict[str, Callable[[], Any]]:
    rng, key, loss = np.random.default_rng(0), jax.random.key(0), jnn.cross_entropy
    x, y = rng.normal(size=shape).astype("f4"), rng.integers(5, size=shape[0])
    params = jax.jit(lambda: model.init(key, shape[1:]))()
    given, curvature = (model, params, x, y, loss), jnn.curvature
    return {
        "init": partial(model.init, key, shape[1:]),
        "fit, an epoch": lambda: jnn.fit(model, (x, y), batch_size=50).params,
        "sweep of 4": lambda: jnn.sweep(model, (x, y), seeds=range(4), batch_size=50).runs,
        "predict": partial(jnn.predict, model, params, x),
        "evaluate": partial(jnn.evaluate, model, params, (x, y)),
        "apply": partial(model.apply, params, x),
        "value_and_grad": partial(jnn.value_and_grad(model, loss), params, x, y),
        "per_example_grads": partial(jnn.per_example_grads(model, loss), params, x, y),
        "per_example_norms": partial(jnn.per_example_norms(model, loss), params, x, y),
        "saliency": partial(jnn.saliency, model, params, x),
        "trace": partial(jnn.trace, *given),
        "gradcheck of 2 rows": partial(jnn.gradcheck, model, params, x[:2]),
        "ggn_diagonal": partial(curvature.ggn_diagonal, *given),
        "ggn_product": partial(curvature.ggn_product, *given, params),
        "kfac and solve": lambda: curvature.kfac(*given).solve(params, 0.1),
        "ntk": partial(curvature.ntk, model, params, x),
        "sharpness": partial(curvature.sharpness, *given),
        "save": partial(jnn.save, f"{folder}/model.safetensors", model, params),
        "load": partial(jnn.load, f"{folder}/model.safetensors"),
        "save as ONNX": partial(jnn.save, f"{folder}/model.onnx", model, params, shape=shape[1:]),
    }


def milliseconds(call: Callable[[], Any]) -> str:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return f"{float(f'{1e3 * (time.perf_counter() - began):.2g}'):,g}"


if __name__ == "__main__":
    rows: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for job in JOBS.values():
            for name, call in calls(*job, folder).items():
                rows.setdefault(name, [name]).append(f"{milliseconds(call)} / {milliseconds(call)}")
    print(markdown(["Milliseconds: first call / second", *JOBS], rows.values()))
