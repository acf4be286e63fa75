"""Flax Linen, which compiles to the same program as Flax NNX and runs on every version of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from experiments.bench.autodiff import Loop, pool_by_reshape, settings
from experiments.bench.cases import Case, Spec

__all__ = ["Contestant", "settings"]


class Contestant(Loop):
    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        def layer(spec: Spec, x: Array) -> Array:
            kind, *sizes = spec
            if kind == "residual":
                return x + layers(sizes[0], x)
            if kind == "norm":
                return nn.BatchNorm(use_running_average=False, momentum=0.9)(x)
            if kind in ("max", "avg") and "reshape" in setting and sizes[0] == sizes[1]:
                return pool_by_reshape(kind, sizes[0], x)
            if kind in ("max", "avg"):
                return getattr(nn, f"{kind}_pool")(x, *((n, n) for n in sizes))
            if kind == "conv":
                features, kernel, stride, padding, bias = sizes
                return nn.Conv(features, (kernel, kernel), stride, padding, use_bias=bias)(x)
            if kind == "dense":
                return nn.Dense(sizes[0])(x)
            others = {"flatten": lambda x: x.reshape(len(x), -1), "mean": lambda x: x.mean((1, 2))}
            return (others.get(kind) or getattr(nn, kind))(x)

        def layers(specs: list[Spec], x: Array) -> Array:
            for spec in specs:
                x = layer(spec, x)
            return x

        class Network(nn.Module):
            @nn.compact
            def __call__(self, x: Array) -> Array:
                return layers(case.layers, x)

        state = jax.tree.map_with_path(
            lambda path, leaf: np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32),
            jax.eval_shape(Network().init, jax.random.key(0), x[:1]),
        )
        params, counts = state.pop("params"), {"Conv": 0, "Dense": 0}
        for weight, _ in case.weights():
            kind = "Conv" if weight.ndim == 4 else "Dense"
            params[f"{kind}_{counts[kind]}"]["kernel"] = weight
            counts[kind] += 1

        def apply(params: dict, state: dict, x: Array) -> tuple[Array, dict]:
            return Network().apply(state | {"params": params}, x, mutable=list(state))

        super().__init__(case, (x, y), setting, apply, *jax.tree.map(jnp.asarray, (params, state)))
