"""jnn, through `jnn.fit` and `jnn.predict`. Its data is on the device, as the peers' is."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax

import jnn
from experiments.bench.cases import Case, Spec


def settings(case: Case) -> list[str]:
    return ["fit"]


def layers(specs: list[Spec], case: Case) -> Iterator[jnn.Layer]:
    rank = len(case.shape) - 1
    kinds = {
        "conv": lambda f, k, *rest: jnn.Conv(f, (k,) * rank, *rest[:-1], groups=rest[-1]),
        "up": lambda features: jnn.ConvTranspose(features, 2, 2),
        "max": lambda window, stride: jnn.MaxPool((window,) * rank, stride),
        "mean": lambda: jnn.GlobalAvgPool(rank),
        "residual": lambda body, shortcut=(): jnn.Residual(
            *layers(body, case), shortcut=chain(shortcut) if shortcut else None
        ),
        "beside": lambda body: jnn.Parallel(chain([]), chain(body)),
        "attention": lambda heads: jnn.Attention(heads, causal=True),
        "gelu": lambda: jnn.GELU(approximate=True),
        "tied": lambda: jnn.Tied("embedding1", transposed=True),
    }
    kinds |= {"dense": jnn.Dense, "linear": jnn.Dense, "avg": jnn.AvgPool, "flatten": jnn.Flatten}
    kinds |= {"relu": jnn.ReLU, "sigmoid": jnn.Sigmoid, "norm": jnn.BatchNorm, "last": jnn.Last}
    kinds |= {"layernorm": jnn.LayerNorm, "lstm": jnn.LSTM, "embed": jnn.Embedding}

    def chain(specs: list[Spec]) -> jnn.Layer:
        return jnn.Sequential(*layers(specs, case))

    for kind, *sizes in specs:
        yield kinds[kind](*sizes)
        yield from [jnn.Positions(*case.shape)] if kind == "embed" else []


def build(case: Case) -> tuple[jnn.Sequential, dict]:
    """The model, with the case's weights."""
    model, weights = jnn.Sequential(*layers(case.layers, case)), case.weights()
    params = jax.tree.map_with_path(
        lambda path, leaf: np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32),
        jax.eval_shape(lambda: model.init(jax.random.key(0), case.shape)),
    )
    for path, _ in model.walk():
        if "weight" in (own := jnn.core.trees.at(params, path)):
            own["weight"] = next(weights)[0]
    return model, jax.device_put(params)


class Contestant:
    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        self.case, self.x, self.y = case, jax.device_put(x), y
        if jax.default_backend() == "cpu":
            self.x = np.asarray(self.x)  # the same memory, which NumPy slices without a copy
        self.model, self.params = build(case)
        self.loss = jnn.squared_error if case.is_xor else jnn.cross_entropy
        self.optimizer = (optax.adam if case.adam else optax.sgd)(case.rate)

    def fit(self, rows: int, epochs: int, shuffle: bool) -> jnn.Run:
        data, batch = (self.x[:rows], self.y[:rows]), self.case.batch
        return jnn.fit(
            self.model, data, self.loss, self.optimizer, epochs, batch, 0, shuffle, self.params
        )

    def first_step(self) -> float:
        return float(self.fit(self.case.batch, 1, False).step_losses[0])

    def train(self, steps: int) -> int:
        """Whole epochs. Each call checks the data again."""
        each = self.case.rows // self.case.batch
        return self.fit(self.case.rows, -(-steps // each), True).epochs * each

    def predictors(self, rows: int) -> dict[str, Callable[[], int]]:
        return {"": lambda: len(jnn.predict(self.model, self.params, self.x[:rows]))}
