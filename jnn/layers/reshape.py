"""Layers that only move or repeat values."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Shape, Value, as_float
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.padding import gradient_for, is_padded, values_of
from jnn.core.trees import Params
from jnn.layers.window import Size, check_images, sizes


@dataclass(frozen=True)
class Reshape(Layer):
    """Give each example this shape, in row-major order. One size may be -1, in a batch."""

    shape: Shape

    def __post_init__(self) -> None:
        each = self.shape if isinstance(self.shape, tuple | list) else (self.shape,)
        vars(self)["shape"] = tuple(n if n == -1 else positive(n, "each size") for n in each)

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        size = abs(math.prod(self.shape))
        for lead in *range(1, x.ndim), 0:
            found = math.prod(x.shape[lead:])
            if found == size or (-1 in self.shape and found % size == 0):
                return x.reshape(*x.shape[:lead], *self.shape), x
        raise ShapeError(f"cannot give examples the shape {self.shape}, from a batch of {x.shape}")

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        """dx is dy in the shape of x."""
        return {}, dy.reshape(x.shape)


@dataclass(frozen=True)
class Upsample(Layer):
    """Repeat each pixel ``factor`` times along each axis; (2,) is for sequences."""

    factor: Size

    stepwise = property(lambda self: len(self.factor) == 1)

    def __post_init__(self) -> None:
        vars(self)["factor"] = sizes(self.factor, "Upsample factor")

    def init(self, key: Array, shape: Shape) -> Params:
        check_images(shape, len(sizes(self.factor, "")))
        return {}

    def forward(self, params: Params, x: Array) -> tuple[Array, None]:
        factors, x = sizes(self.factor, ""), as_float(x)
        check_images(x.shape, len(factors))
        for axis, factor in enumerate(factors, -len(factors) - 1):
            x = x.repeat(factor, axis)
        return x, None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        """A pixel gets the sum of its copies' dy."""
        factors = sizes(self.factor, "")
        for axis, factor in enumerate(factors, dy.ndim - len(factors) - 1):
            copies = dy.shape[axis] // factor, factor
            dy = dy.reshape(*dy.shape[:axis], *copies, *dy.shape[axis + 1 :]).sum(axis + 1)
        return {}, dy

    def lengths_after(self, lengths: Array, shape: Shape) -> Array:
        return lengths * sizes(self.factor, "")[0]


@dataclass(frozen=True)
class Last(Layer):
    """The last real step of a sequence: (..., T, C) to (..., C)."""

    reads_lengths = True

    def init(self, key: Array, shape: Any) -> Params:
        check_images(values_of(shape), 1)
        return {}

    def forward(self, params: Params, x: Value) -> tuple[Array, Value]:
        if not is_padded(x):
            return x[..., -1, :], x
        return jnp.where(_is_last(x), x["values"], 0).sum(-2), x

    def backward(self, params: Params, x: Value, dy: Array) -> tuple[Params, Value]:
        """The last step gets dy, and the others nothing."""
        return {}, gradient_for(x, jnp.where(_is_last(x), dy[..., None, :], 0))


def _is_last(x: Value) -> Array:
    values = values_of(x)
    ends = x["lengths"][..., None, None].astype("int32") if is_padded(x) else values.shape[-2]
    return lax.broadcasted_iota("int32", values.shape, values.ndim - 2) == ends - 1
