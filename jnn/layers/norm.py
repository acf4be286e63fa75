"""Normalisation. Statistics are taken in float32 at least, whatever the input's type."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Shape, as_float, spread, sum_leading, widened
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer, Training
from jnn.core.trees import RUNNING, Params, cast_like, zeros_like


def _mean_last(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def layer_norm_forward(params: Params, x: Array, epsilon: float = 1e-5) -> tuple[Array, Any]:
    """y = scale x̂ + bias, where x̂ = (x - mean) r and r = 1 / √(var + ε) over the last axis."""
    wide = widened(checked(params, x))
    centred = wide - wide.mean(-1, keepdims=True)
    r = lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
    xhat = centred * r
    return _scale_and_shift(params, xhat, x), (xhat, r)


def layer_norm_backward(
    params: Params, saved: Any, dy: Array, mean: Any = _mean_last
) -> tuple[Params, Array]:
    """dx = r (dx̂ - mean(dx̂) - x̂ mean(dx̂ x̂)), where dx̂ = scale dy."""
    xhat, r = saved
    wide = dy.astype(xhat.dtype)
    dxhat = wide * spread(params["scale"], dy).astype(xhat.dtype)
    dx = r * (dxhat - mean(dxhat) - xhat * mean(dxhat * xhat))
    dparams = {"scale": sum_leading(wide * xhat), "bias": sum_leading(wide)}
    return cast_like(dparams, params), dx.astype(dy.dtype)


def batch_norm_forward(
    params: Params, x: Array, training: Training | None = None, epsilon: float = 1e-5
) -> tuple[Array, Any]:
    """As layer norm, with statistics per feature: the batch's in training, else running ones."""
    wide = widened(checked(params, x))
    if training is None:
        running = lax.stop_gradient(params[RUNNING])
        mean, var = running["mean"].astype(wide.dtype), running["var"].astype(wide.dtype)
    else:
        if x.size == x.shape[-1]:
            raise ShapeError(
                "one vector has no variance, so batch norm cannot train on it. "
                "Use batches of two or more rows, or LayerNorm"
            )
        mean = _mean_leading(wide)
        var = _mean_leading((wide - spread(mean, x)) ** 2)
    r = lax.rsqrt(var + epsilon)
    xhat = (wide - spread(mean, x)) * spread(r, x)
    return _scale_and_shift(params, xhat, x), (xhat, r, mean, var, training)


def batch_norm_backward(params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
    """dx = scale r (dy - mean(dy) - x̂ mean(dy x̂)). Out of training the two means are absent."""
    xhat, r, _, _, training = saved
    dx = dy.astype(xhat.dtype)
    dscale, dbias = sum_leading(dx * xhat), sum_leading(dx)
    if training is not None:
        dx -= (spread(dbias, dy) + xhat * spread(dscale, dy)) * (dy.shape[-1] / dy.size)
    dx *= spread(params["scale"].astype(r.dtype) * r, dy)
    dparams = {"scale": dscale, "bias": dbias, RUNNING: zeros_like(params[RUNNING])}
    return cast_like(dparams, params), dx.astype(dy.dtype)


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalise each example over its last axis."""

    epsilon: float = 1e-5

    stepwise = True

    def init(self, key: Array, shape: Shape) -> Params:
        return {"scale": jnp.ones(shape[-1]), "bias": jnp.zeros(shape[-1])}

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        return layer_norm_forward(params, x, self.epsilon)

    backward = staticmethod(layer_norm_backward)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalise each feature over the batch, and over height and width.

    ``params["running"]`` keeps a share ``momentum`` of its old mean and variance at each step.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    mixes_rows = True

    def __post_init__(self) -> None:
        if not 0 <= self.momentum < 1:
            raise ValueError(f"BatchNorm momentum must be in [0, 1), got {self.momentum!r}")

    def init(self, key: Array, shape: Shape) -> Params:
        ones, zeros = jnp.ones(shape[-1]), jnp.zeros(shape[-1])
        return {"scale": ones, "bias": zeros, RUNNING: {"mean": zeros, "var": ones}}

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        return batch_norm_forward(params, x, training, self.epsilon)

    backward = staticmethod(batch_norm_backward)

    def running(self, params: Params, saved: Any) -> Params:
        _, _, mean, var, _ = saved
        old = params[RUNNING]
        new = cast_like({"mean": mean, "var": var}, old)
        return {RUNNING: {k: old[k] + (1 - self.momentum) * (new[k] - old[k]) for k in old}}


@dataclass(frozen=True)
class GroupNorm(Layer):
    """Normalise each example's groups of channels, over all its pixels or steps.

    The scale and the bias have an example's rank, such as (1, 1, C), which tells it from a batch.
    """

    groups: int
    epsilon: float = 1e-5

    def init(self, key: Array, shape: Shape) -> Params:
        if shape[-1] % positive(self.groups, "GroupNorm groups"):
            raise ShapeError(f"{self.groups} groups do not divide {shape[-1]} channels")
        shape = *(1,) * (len(shape) - 1), shape[-1]
        return {"scale": jnp.ones(shape), "bias": jnp.zeros(shape)}

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        """As layer norm, with each mean taken over a group."""
        wide = widened(checked(params, x))
        centred = wide - self._mean(params, wide)
        r = lax.rsqrt(self._mean(params, centred * centred) + self.epsilon)
        return _scale_and_shift(params, centred * r, x), (centred * r, r)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        dparams, dx = layer_norm_backward(params, saved, dy, lambda a: self._mean(params, a))
        return {name: d.reshape(params[name].shape) for name, d in dparams.items()}, dx

    def _mean(self, params: Params, x: Array) -> Array:
        """Of each value's group, in a shape that broadcasts to that of x."""
        rank = params["scale"].ndim
        if rank == 1 and x.ndim > 2:  # a scale of (C,) from elsewhere is for a batch
            rank = x.ndim - 1
        by_channel = x.mean(tuple(range(x.ndim - rank, x.ndim - 1)), keepdims=True)
        grouped = by_channel.reshape(*by_channel.shape[:-1], self.groups, -1)
        return grouped.mean(-1).repeat(x.shape[-1] // self.groups, -1)


@dataclass(frozen=True)
class RMSNorm(Layer):
    """Scale each example's last axis to a root mean square of 1. There is no mean, and no bias."""

    epsilon: float = 1e-5

    stepwise = True

    def init(self, key: Array, shape: Shape) -> Params:
        return {"scale": jnp.ones(shape[-1])}

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        """y = scale x̂, where x̂ = x r and r = 1 / √(mean(x²) + ε)."""
        wide = widened(checked(params, x))
        r = lax.rsqrt(_mean_last(wide * wide) + self.epsilon)
        y = spread(params["scale"], x).astype(r.dtype) * wide * r
        return y.astype(as_float(x).dtype), (wide * r, r)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        """dx = r (dx̂ - x̂ mean(dx̂ x̂)), where dx̂ = scale dy."""
        xhat, r = saved
        wide = dy.astype(r.dtype)
        dxhat = wide * spread(params["scale"], dy).astype(r.dtype)
        dx = r * (dxhat - xhat * _mean_last(dxhat * xhat))
        return cast_like({"scale": sum_leading(wide * xhat)}, params), dx.astype(dy.dtype)


@dataclass(frozen=True)
class Standardise(Layer):
    """y = (x - mean) / std, with a fixed mean and std for each channel, or one for all."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    stepwise = True

    def forward(self, params: Params, x: Array) -> tuple[Array, None]:
        x = as_float(x)
        return (x - spread(jnp.array(self.mean, x.dtype), x)) * self._gain(x), None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        """dx = dy / std."""
        return {}, dy * self._gain(dy)

    def _gain(self, x: Array) -> Array:
        return spread(jnp.array([1 / std for std in self.std], x.dtype), x)


def checked(params: Params, x: Array) -> Array:
    if x.shape[-1:] != params["scale"].shape[-1:]:
        raise ShapeError(
            f"expected {params['scale'].shape[-1]} features on the last axis, got shape {x.shape}"
        )
    return x


def _scale_and_shift(params: Params, xhat: Array, x: Array) -> Array:
    scale, bias = (spread(params[k], x).astype(xhat.dtype) for k in ("scale", "bias"))
    return (scale * xhat + bias).astype(as_float(x).dtype)


def _mean_leading(x: Array) -> Array:
    return sum_leading(x) * (x.shape[-1] / x.size)
