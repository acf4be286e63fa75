"""jnn, through `jnn.fit` and `jnn.predict`. Its data is on the device, as the peers' is."""

from collections.abc import Callable

import jax
import numpy as np
import optax

import jnn
from experiments.bench.cases import Case, Spec


def settings(case: Case) -> list[str]:
    return ["fit"]


def layer(spec: Spec) -> jnn.Layer:
    if spec[0] == "residual":
        return jnn.Residual(*map(layer, spec[1]))
    kinds = {"conv": jnn.Conv, "dense": jnn.Dense, "max": jnn.MaxPool, "avg": jnn.AvgPool}
    kinds |= {"relu": jnn.ReLU, "sigmoid": jnn.Sigmoid, "norm": jnn.BatchNorm}
    return (kinds | {"flatten": jnn.Flatten, "mean": jnn.GlobalAvgPool})[spec[0]](*spec[1:])


def build(case: Case) -> tuple[jnn.Sequential, dict]:
    """The model, with the case's weights."""
    model, weights = jnn.Sequential(*map(layer, case.layers)), case.weights()
    params = jax.tree.map_with_path(
        lambda path, leaf: np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32),
        jax.eval_shape(lambda: model.init(jax.random.key(0), case.shape)),
    )
    for path, each in model.walk():
        if each.linear:
            jnn.core.trees.at(params, path)["weight"] = next(weights)[0]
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
