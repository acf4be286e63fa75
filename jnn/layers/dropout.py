"""Dropout."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn.core.arrays import Shape, as_float
from jnn.core.layer import Layer, Training
from jnn.core.trees import Params


def dropout_forward(x: Array, rate: float, training: Training | None) -> tuple[Array, Array | None]:
    """In training y = m x, where m is 0 with probability ``rate``, else 1 / (1 - rate). Saves m."""
    if training is None:
        return x, None
    x = as_float(x)
    kept = _random_bits(training.key, x.shape) >= np.uint32(rate * 2**32)
    mask = kept.astype(x.dtype) / (1 - rate)
    return x * mask, mask


def dropout_backward(mask: Array | None, dy: Array) -> Array:
    """dx = m dy."""
    return dy if mask is None else dy * mask


@dataclass(frozen=True)
class Dropout(Layer):
    """Zero a share ``rate`` of the values in training; do nothing otherwise."""

    rate: float

    stepwise = True

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise ValueError(f"Dropout rate must be at least 0 and below 1, got {self.rate!r}")

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Array | None]:
        return dropout_forward(x, float(self.rate), training)

    def backward(self, params: Params, saved: Array | None, dy: Array) -> tuple[Params, Array]:
        return {}, dropout_backward(saved, dy)


def _random_bits(key: Array, shape: Shape) -> Array:
    """Hash each value's place, which is much cheaper than `jax.random` for so many.

    Two keyed rounds of MurmurHash3's finalizer, which fuse into the loop that uses them.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits += word
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits.reshape(shape)
