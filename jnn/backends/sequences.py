"""The layers of sequence models, on kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jnn.backends import plain
from jnn.backends.seam import with_kernel
from jnn.core.arrays import as_float, sum_leading
from jnn.core.trees import Params, cast_like
from jnn.layers.attention import Attention, heads_backward, heads_forward
from jnn.layers.norm import LayerNorm, checked
from jnn.layers.recurrent import Recurrent, recurrent_backward, recurrent_forward

layer_norm = with_kernel(plain.layer_norm, shared=(1, 2), rank=2)
layer_norm_gradients = with_kernel(plain.layer_norm_gradients, shared=(1,), rank=2)


class FusedLayerNorm(LayerNorm):
    """It saves x, from which x̂ is made again."""

    kind = "layernorm"

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        x = as_float(checked(params, x))
        y = layer_norm(_as_sequences(x), params["scale"], params["bias"], float(self.epsilon))
        return y.reshape(x.shape), x

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:  # type: ignore[override]
        arrays = _as_sequences(x), params["scale"], _as_sequences(dy)
        dx, dscale, dbias = layer_norm_gradients(*arrays, float(self.epsilon))
        dparams = {"scale": sum_leading(dscale), "bias": sum_leading(dbias)}
        return cast_like(dparams, params), dx.reshape(x.shape)

    def example_grads(self, params: Params, x: Array, dy: Array) -> Params:
        _, *sums = layer_norm_gradients(
            jnp.atleast_2d(x), params["scale"], jnp.atleast_2d(dy), float(self.epsilon)
        )
        return dict(zip(("scale", "bias"), map(sum_leading, sums), strict=True))


def _as_sequences(x: Array) -> Any:
    return x if x.ndim > 2 else x[..., None, :]


class FusedAttention(Attention):
    kind = "attention"
    mix = staticmethod(with_kernel(heads_forward, rank=2))
    mix_backward = staticmethod(with_kernel(heads_backward, rank=2))


class FusedRecurrent(Recurrent):
    kind = property(lambda self: self.cell.name)
    loop = staticmethod(with_kernel(recurrent_forward, shared=(1, 2), rank=2))
    loop_backward = staticmethod(with_kernel(recurrent_backward, shared=(2,), rank=2))
