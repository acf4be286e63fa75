"""Pools as comparisons between P long rows, one for each position in the window."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn.layers.base import Layer, Shape, as_float
from jnn.layers.cpu.kernels import kernel
from jnn.layers.cpu.patches import Patches
from jnn.layers.pool import AvgPool, MaxPool, averaged
from jnn.layers.window import Window
from jnn.trees import Params

MOST_POSITIONS = 25
"""Winners are bits of an integer, and the comparisons are unrolled: larger windows stay plain."""


def pick(z: Array, ties: str, bias: Array | None = None, relu: bool = False) -> tuple[Array, Array]:
    """From z (P, N, L), return y = relu(max z + bias) and the winners, bit p for position p."""

    def compute() -> tuple[Array, Array]:
        rows = [z[p] for p in range(len(z))]
        y = functools.reduce(jnp.maximum, rows)
        winners = jnp.zeros(y.shape, _bits(len(z)).dtype)
        for row, bit in reversed(list(zip(rows, _bits(len(z)), strict=True))):
            claimed = bit if ties == "first" else winners | bit
            winners = jnp.where((row == y) | jnp.isnan(row), claimed, winners)
        if bias is not None:
            y += bias[None]
        if relu:
            return jnp.maximum(y, 0), jnp.where(y <= 0, 0, winners)
        return y, winners

    return kernel(compute)


def unpick(winners: Array, dy: Array, positions: int) -> Array:
    """The transpose of `pick`: from dy to (P, all of dy's values)."""
    winners, dy = winners.reshape(1, -1), dy.reshape(1, -1)
    return kernel(lambda: jnp.where(winners & _bits(positions)[:, None] != 0, dy, 0))


@dataclass(frozen=True)
class TunedMaxPool(Layer):
    pool: MaxPool

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        window = self.pool.over(x.shape)
        images = as_float(x).reshape(-1, *x.shape[-3:])
        z = _positions(window).take(images, -np.inf)
        y, winners = pick(z.reshape(len(z), len(images), -1), self.pool.ties)
        return y.reshape(_pooled(x.shape, window)), (x, winners)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, winners = saved
        window = self.pool.over(x.shape)
        return {}, _put(unpick(winners, dy, len(window.offsets)), window, x)


@dataclass(frozen=True)
class TunedAvgPool(Layer):
    pool: AvgPool

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        window = self.pool.over(x.shape)
        z = _positions(window).take(as_float(x).reshape(-1, *x.shape[-3:]))
        sums = functools.reduce(jnp.add, [z[p] for p in range(len(z))]).reshape(
            _pooled(x.shape, window)
        )
        return averaged(sums, window, x.shape), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        window = self.pool.over(saved.shape)
        share = averaged(dy, window, saved.shape)
        return {}, _put(jnp.broadcast_to(share, (len(window.offsets), *dy.shape)), window, saved)


def _bits(positions: int) -> np.ndarray:
    return (1 << np.arange(positions)).astype(np.uint8 if positions <= 8 else np.uint32)


def _positions(window: Window) -> Patches:
    (top, _), (left, _) = window.pads
    return Patches((1, 1), window.offsets, window.stride, window.out, (top, left))


def _pooled(shape: Shape, window: Window) -> Shape:
    return (*shape[:-3], *window.out, shape[-1])


def _put(dz: Array, window: Window, x: Array) -> Array:
    return _positions(window).put(dz, x.reshape(-1, *x.shape[-3:]).shape).reshape(x.shape)
