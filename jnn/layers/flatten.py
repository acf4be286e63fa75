"""From images to vectors."""

import math
from dataclasses import dataclass

from jax import Array

from jnn.core.arrays import Shape
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.trees import Params


def flatten_forward(x: Array, axes: int = 3) -> tuple[Array, Array]:
    """Join the last ``axes`` axes, in row-major order. Saves x, for its shape."""
    _check_axes(x.shape, axes)
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:])), x


def flatten_backward(x: Array, dy: Array) -> Array:
    """dx is dy in the shape of x."""
    return dy.reshape(x.shape)


@dataclass(frozen=True)
class Flatten(Layer):
    """Join the last ``axes`` axes: by default (..., H, W, C) to (..., H·W·C)."""

    axes: int = 3

    def __post_init__(self) -> None:
        positive(self.axes, "Flatten axes")

    def init(self, key: Array, shape: Shape) -> Params:
        _check_axes(shape, self.axes)
        return {}

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        return flatten_forward(x, self.axes)

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, flatten_backward(saved, dy)


def _check_axes(shape: Shape, axes: int) -> None:
    if len(shape) < axes:
        raise ShapeError(
            f"expected at least {axes} axes to flatten, got shape {shape}. "
            f"For examples that are not (height, width, channels), use Flatten({len(shape)})"
        )
