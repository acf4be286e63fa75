"""Flax NNX."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from experiments.bench.autodiff import Loop, settings
from experiments.bench.cases import Case, Spec

__all__ = ["Contestant", "settings"]


class Residual(nnx.Sequential):
    def __call__(self, x: Array) -> Array:
        return x + super().__call__(x)


class Contestant(Loop):
    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        weights, rngs, features = case.weights(), nnx.Rngs(0), 0

        def layer(spec: Spec) -> Any:
            nonlocal features
            kind, *sizes = spec
            if kind == "residual":
                return Residual(*map(layer, sizes[0]))
            if kind == "norm":
                return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)
            if kind in ("max", "avg"):
                return lambda x: getattr(nnx, f"{kind}_pool")(x, *((n, n) for n in sizes))
            if kind not in ("conv", "dense"):
                others = {"flatten": lambda x: x.reshape(len(x), -1)}
                return (others | {"mean": lambda x: x.mean((1, 2))}).get(kind) or getattr(nnx, kind)
            weight, features = next(weights)[0], sizes[0]
            given = {"kernel_init": lambda *_: jnp.asarray(weight), "rngs": rngs}
            if kind == "dense":
                return nnx.Linear(*weight.shape, **given)
            given |= {"padding": sizes[3], "use_bias": sizes[4]}
            return nnx.Conv(*weight.shape[2:], weight.shape[:2], sizes[2], **given)

        graph, params, state = nnx.split(nnx.Sequential(*map(layer, case.layers)), nnx.Param, ...)

        def apply(params: Any, state: Any, x: Array) -> tuple[Array, Any]:
            model = nnx.merge(graph, params, state, copy=True)
            return model(x), nnx.state(model, nnx.BatchStat)

        super().__init__(case, (x, y), setting, apply, params, state)
