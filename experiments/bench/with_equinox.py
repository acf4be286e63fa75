"""Equinox."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox import nn
from jax import Array

from experiments.bench.autodiff import Loop, pool_by_reshape
from experiments.bench.autodiff import settings as loop_settings
from experiments.bench.cases import FAMILIES, Case, Spec


def settings(case: Case) -> list[str]:
    return [] if case.layers in [each.layers for each in FAMILIES.values()] else loop_settings(case)


class Residual(nn.StatefulLayer):
    inner: nn.Sequential

    def __call__(self, x: Array, state: nn.State, *, key: Any = None) -> tuple[Array, nn.State]:
        y, state = self.inner(x, state)
        return x + y, state


def build(case: Case, setting: str) -> nn.Sequential:
    weights, key, features = case.weights(), jax.random.key(0), 0

    shaped = eqx.filter_eval_shape  # draws no weights only to throw them away

    def layer(spec: Spec) -> Any:
        nonlocal features
        kind, *sizes = spec
        if kind == "residual":
            return Residual(nn.Sequential([layer(each) for each in sizes[0]]))
        if kind == "norm":
            return nn.BatchNorm(features, "batch", momentum=0.9, mode="batch")
        if kind in ("max", "avg") and "reshape" in setting and sizes[0] == sizes[1]:
            return nn.Lambda(lambda x: pool_by_reshape(kind, sizes[0], x[..., None])[..., 0])
        if kind in ("max", "avg"):
            return (nn.MaxPool2d if kind == "max" else nn.AvgPool2d)(*sizes)
        if kind not in ("conv", "dense"):
            others = {"flatten": jnp.ravel, "mean": lambda x: x.mean((1, 2))}
            return nn.Lambda(others.get(kind) or getattr(jax.nn, kind))
        (weight, shape), features = next(weights), sizes[0]
        if kind == "conv":
            made = shaped(nn.Conv2d, shape[-1], *sizes[:4], use_bias=sizes[4], key=key)
            weight = weight.transpose(3, 2, 0, 1)
        else:
            made = shaped(nn.Linear, *weight.shape, key=key)
            weight = np.moveaxis(weight.T.reshape(features, *shape), -1, 1).reshape(features, -1)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), made)
        return jax.device_put(eqx.tree_at(lambda m: m.weight, zeros, weight))

    return nn.Sequential([layer(spec) for spec in case.layers])


class Contestant(Loop):
    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        model, state = nn.make_with_state(build)(case, setting)
        params, fixed = eqx.partition(model, eqx.is_inexact_array)

        def apply(params: Any, state: nn.State, x: Array) -> tuple[Array, nn.State]:
            model = eqx.combine(params, fixed)
            return jax.vmap(lambda x: model(x, state), out_axes=(0, None), axis_name="batch")(x)

        super().__init__(case, (np.moveaxis(x, -1, 1), y), setting, apply, params, state)
