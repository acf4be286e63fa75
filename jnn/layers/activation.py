"""Layers without parameters that keep their input's shape."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import as_float
from jnn.core.errors import ShapeError
from jnn.core.layer import Layer
from jnn.core.trees import Params


def sigmoid_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = 1 / (1 + e⁻ˣ). Saves y."""
    y = lax.logistic(as_float(x))
    return y, y


def sigmoid_backward(params: Params, y: Array, dy: Array) -> tuple[Params, Array]:
    """dx = dy y (1 - y)."""
    return {}, dy * y * (1 - y)


def tanh_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = tanh x. Saves y."""
    y = jnp.tanh(as_float(x))
    return y, y


def tanh_backward(params: Params, y: Array, dy: Array) -> tuple[Params, Array]:
    """dx = dy (1 - y²)."""
    return {}, dy * (1 - y * y)


def relu_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = max(x, 0), and NaN stays NaN. Saves y."""
    x = as_float(x)
    y = jnp.where(x <= 0, 0, x)  # autodiff of jnp.maximum would give a slope of 1/2 at 0
    return y, y


def relu_backward(params: Params, y: Array, dy: Array) -> tuple[Params, Array]:
    """dx = 0 where x ≤ 0, and dy elsewhere."""
    return {}, jnp.where(y <= 0, 0, dy)


def gelu_forward(params: Params, x: Array) -> tuple[Array, tuple[Array, Array]]:
    """y = x Φ(x), with the exact normal distribution function Φ. Saves x and Φ(x)."""
    x = as_float(x)
    cdf = 0.5 * (1 + lax.erf(x * math.sqrt(0.5)))
    return x * cdf, (x, cdf)


def gelu_backward(params: Params, saved: tuple[Array, Array], dy: Array) -> tuple[Params, Array]:
    """dx = dy (Φ(x) + x φ(x)), where φ is the normal density."""
    x, cdf = saved
    return {}, dy * (cdf + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def softmax_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = eˣ / Σ eˣ over the last axis, shifted so that nothing overflows. Saves y."""
    x = as_float(x)
    e = jnp.exp(x - x.max(-1, keepdims=True))
    y = e / e.sum(-1, keepdims=True)
    return y, y


def softmax_backward(params: Params, y: Array, dy: Array) -> tuple[Params, Array]:
    """dx = y (dy - Σ y dy)."""
    if y.shape[-1] == 1:
        raise ShapeError("the softmax of one value is always 1, so nothing learns. Use Sigmoid()")
    return {}, y * (dy - (y * dy).sum(-1, keepdims=True))


def tanh_gelu_forward(params: Params, x: Array) -> tuple[Array, tuple[Array, Array]]:
    """y = x (1 + t) / 2, where t = tanh(√(2/π) (x + 0.044715 x³)). Saves x and t."""
    x = as_float(x)
    t = jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + t), (x, t)


def tanh_gelu_backward(
    params: Params, saved: tuple[Array, Array], dy: Array
) -> tuple[Params, Array]:
    """dx = dy (1 + t + x t') / 2."""
    x, t = saved
    slope = (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return {}, 0.5 * dy * (1 + t + x * slope)


def silu_forward(params: Params, x: Array) -> tuple[Array, tuple[Array, Array]]:
    """y = x s, where s = sigmoid(x). Saves x and s."""
    s = lax.logistic(x := as_float(x))
    return x * s, (x, s)


def silu_backward(params: Params, saved: tuple[Array, Array], dy: Array) -> tuple[Params, Array]:
    """dx = dy s (1 + x (1 - s))."""
    x, s = saved
    return {}, dy * s * (1 + x * (1 - s))


@dataclass(frozen=True)
class Sigmoid(Layer):
    """The logistic function."""

    stepwise = True
    forward = staticmethod(sigmoid_forward)
    backward = staticmethod(sigmoid_backward)


@dataclass(frozen=True)
class Tanh(Layer):
    """The hyperbolic tangent."""

    stepwise = True
    forward = staticmethod(tanh_forward)
    backward = staticmethod(tanh_backward)


@dataclass(frozen=True)
class ReLU(Layer):
    """The rectifier. Its slope at 0 is 0."""

    stepwise = True
    forward = staticmethod(relu_forward)
    backward = staticmethod(relu_backward)


@dataclass(frozen=True)
class GELU(Layer):
    """The Gaussian error linear unit: exact, or else GPT-2's ``approximate`` one."""

    approximate: bool = False

    stepwise = True

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        return (tanh_gelu_forward if self.approximate else gelu_forward)(params, x)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        return (tanh_gelu_backward if self.approximate else gelu_backward)(params, saved, dy)


@dataclass(frozen=True)
class SiLU(Layer):
    """The sigmoid linear unit, also called swish."""

    stepwise = True
    forward = staticmethod(silu_forward)
    backward = staticmethod(silu_backward)


@dataclass(frozen=True)
class LeakyReLU(Layer):
    """A rectifier with a small ``slope`` where x ≤ 0."""

    slope: float = 0.01

    stepwise = True

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        x = as_float(x)
        return jnp.where(x > 0, x, self.slope * x), x

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        """dx = dy where x > 0, and slope dy elsewhere."""
        return {}, jnp.where(x > 0, dy, self.slope * dy)


@dataclass(frozen=True)
class Softmax(Layer):
    """Turn the last axis into probabilities."""

    stepwise = True
    forward = staticmethod(softmax_forward)
    backward = staticmethod(softmax_backward)


ACTIVATIONS: dict[str, type[Layer]] = {
    layer.__name__.lower(): layer for layer in (Sigmoid, Tanh, ReLU, LeakyReLU, GELU, SiLU, Softmax)
}


def activation_named(name: str) -> Layer:
    """Return the activation called ``name``, in any letter case."""
    if str(name).lower() not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name.lower()]()
