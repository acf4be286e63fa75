"""Batch norm on images as a few passes over long rows, fused with the ReLU after it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jnn.layers.base import Layer, Shape, Training
from jnn.layers.cpu.kernels import kernel, sum_rows
from jnn.layers.norm import BatchNorm, over_devices, shares, widened
from jnn.trees import RUNNING, Params, cast_like, zeros_like


@dataclass(frozen=True)
class TunedBatchNorm(Layer):
    """Saves x in place of x̂, which is never stored. An example is one row."""

    norm: BatchNorm
    relu: bool = False

    modal = True
    mixes_rows = True

    def init(self, key: Array, shape: Shape) -> Params:
        return self.norm.init(key, shape)

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        wide, features = widened(params, x), x.shape[-1]
        rows = wide.reshape(len(x) if x.ndim > 1 else 1, -1)
        if training is None:
            mean, var = (params[RUNNING][k].astype(rows.dtype) for k in ("mean", "var"))
        else:
            share = shares(wide, training).ravel()
            mean = over_devices(sum_rows(rows, features, share), training)
            centre = _along(mean, rows)
            squares = kernel(lambda: (rows - centre) ** 2)
            var = over_devices(sum_rows(squares, features, share), training)
        r = lax.rsqrt(var + self.norm.epsilon)
        centre, scale, bias = (_along(v, rows) for v in (mean, params["scale"], params["bias"]))
        gain = scale * _along(r, rows)

        def compute() -> Array:
            y = ((rows - centre) * gain + bias).astype(x.dtype)
            return jnp.maximum(y, 0) if self.relu else y

        y = kernel(compute)
        return y.reshape(x.shape), ((wide, y), r, mean, var, training)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        (x, y), r, mean, _, training = saved
        rows, d = x.reshape(y.shape), dy.reshape(y.shape).astype(x.dtype)
        centre, gain = _along(mean, rows), _along(params["scale"].astype(r.dtype) * r, rows)
        passed = kernel(lambda: jnp.where(y <= 0, 0, d)) if self.relu else d
        dbias = sum_rows(passed, len(r))
        dscale = r * sum_rows(kernel(lambda: passed * (rows - centre)), len(r))
        if training is None:
            dx = passed * gain
        else:
            share = shares(x, training).reshape(-1, 1)
            shift, slope = (_along(over_devices(v, training), rows) for v in (dbias, r * dscale))
            dx = kernel(lambda: gain * (passed - share * (shift + (rows - centre) * slope)))
        dparams = {"scale": dscale, "bias": dbias, RUNNING: zeros_like(params[RUNNING])}
        return cast_like(dparams, params), dx.reshape(dy.shape).astype(dy.dtype)

    def running(self, params: Params, saved: Any) -> Params:
        return self.norm.running(params, saved)


def _along(vector: Array, rows: Array) -> Array:
    """Repeat a per-feature vector along a whole row."""
    return jnp.tile(vector.astype(rows.dtype), rows.shape[1] // len(vector))[None]
