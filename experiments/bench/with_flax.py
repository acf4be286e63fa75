"""Flax Linen, which compiles to the same program as Flax NNX and runs on every version of JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

from experiments.bench.autodiff import Loop, pool_by_reshape, settings
from experiments.bench.cases import Case, Spec

__all__ = ["Contestant", "settings"]


class Network(nn.Module):
    case: Case
    setting: str
    convolve: Callable[..., Array] = lax.conv_general_dilated

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weights, embeddings = (weight for weight, _ in self.case.weights()), []

        def given(weight: Any = None) -> Callable[..., Array]:
            """An initializer that gives the next of the case's weights."""
            weight = next(weights) if weight is None else weight
            return lambda key, shape, *_: jnp.asarray(weight).reshape(shape)

        def layers(specs: list[Spec], x: Array) -> Array:
            for kind, *sizes in specs:
                x = layer(kind, sizes, x)
            return x

        def layer(kind: str, sizes: list[Any], x: Array) -> Array:
            rank = x.ndim - 2
            if kind == "residual":
                return layers(sizes[0], x) + layers(sum(sizes[1:], []), x)
            if kind == "beside":
                return jnp.concatenate([x, layers(sizes[0], x)], -1)
            if kind in ("max", "avg") and "reshape" in self.setting and sizes[0] == sizes[1]:
                return pool_by_reshape(kind, sizes[0], x)
            if kind in ("max", "avg"):
                return getattr(nn, f"{kind}_pool")(x, *((n,) * rank for n in sizes))
            if kind == "conv":
                features, kernel, stride, padding, bias, groups = sizes
                options = {"use_bias": bias, "feature_group_count": groups, "kernel_init": given()}
                options["conv_general_dilated"] = self.convolve
                return nn.Conv(features, (kernel,) * rank, stride, padding, **options)(x)
            if kind == "up":
                options = {"transpose_kernel": True, "kernel_init": given()}
                return nn.ConvTranspose(sizes[0], (2, 2), (2, 2), "VALID", **options)(x)
            if kind in ("dense", "linear"):
                return nn.Dense(sizes[0], kernel_init=given())(x)
            if kind == "embed":
                embeddings.append(nn.Embed(*sizes, embedding_init=given()))
                return embeddings[0](x) + self.param("places", given(), (x.shape[1], sizes[1]))
            if kind == "attention":
                width = x.shape[-1]
                qkv = [layer("linear", [width], x).reshape(*x.shape[:2], *sizes, -1) for _ in "qkv"]
                mixed = jax.nn.dot_product_attention(*qkv, is_causal=True)
                return layer("linear", [width], mixed.reshape(x.shape))
            if kind == "lstm":
                gates = [iter(np.split(next(weights), 4, 1) * 2) for _ in range(2)]
                first, second = (lambda *a, own=own: given(next(own))(*a) for own in gates)
                is_new = self.is_initializing()
                options = {"kernel_init": first, "recurrent_kernel_init": second} if is_new else {}
                return nn.RNN(nn.OptimizedLSTMCell(sizes[0], **options))(x)
            return {
                "norm": lambda x: nn.BatchNorm(use_running_average=False, momentum=0.9)(x),
                "layernorm": lambda x: nn.LayerNorm(1e-5)(x),
                "flatten": lambda x: x.reshape(len(x), -1),
                "mean": lambda x: x.mean(tuple(range(1, 1 + rank))),
                "last": lambda x: x[:, -1],
                "tied": lambda x: embeddings[0].attend(x),
            }.get(kind, getattr(nn, kind, None))(x)

        return layers(self.case.layers, x)


class Contestant(Loop):
    convolve = staticmethod(lax.conv_general_dilated)

    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        network = Network(case, setting, self.convolve)
        state = jax.jit(lambda x: network.init(jax.random.key(0), x))(x[:1])
        params = state.pop("params")

        def apply(params: dict, state: dict, x: Array) -> tuple[Array, dict]:
            return network.apply(state | {"params": params}, x, mutable=list(state))

        super().__init__(case, (x, y), setting, apply, params, state)
