"""On a GPU XLA hands convolutions to cuDNN by itself. Attention has to ask."""

from typing import Any

import jax
from jax import Array

from jnn.core.layer import Layer, changed
from jnn.layers.attention import Attention, heads_backward, heads_forward

IMPLEMENTATION: Any = "cudnn"


def with_vendors_attention(layer: Layer) -> Layer:
    is_ours = type(layer) is Attention
    return changed(VendorsAttention(1), **vars(layer)) if is_ours else layer


def _fused(q: Array, k: Array, v: Array, visible: Array, layer: Attention) -> Array:
    steps, features = q.shape[-2:]
    by_head = (a.reshape(-1, steps, layer.heads, features // layer.heads) for a in (q, k, v))
    lengths = visible.reshape(-1, steps)[:, -1].astype("int32")
    return jax.nn.dot_product_attention(
        *by_head,
        is_causal=layer.causal,
        key_value_seq_lengths=lengths,
        implementation=IMPLEMENTATION,
    ).reshape(q.shape)


def _fused_backward(q: Array, k: Array, v: Array, dy: Array, *others: Any) -> Any:
    """The library's own backward kernel, to which `jax.vjp` is the only public way."""
    return jax.vjp(lambda q, k, v: _fused(q, k, v, *others), q, k, v)[1](dy)


def _or_else(fused: Any, plain: Any) -> Any:
    """cuDNN takes 16-bit floats, and only some sizes and cards. JAX says so when it is traced."""

    def function(*arguments: Any) -> Any:
        try:
            return (fused if arguments[0].dtype.itemsize == 2 else plain)(*arguments)
        except (NotImplementedError, RuntimeError, ValueError):
            return plain(*arguments)

    return staticmethod(function)


class VendorsAttention(Attention):
    mix, mix_backward = _or_else(_fused, heads_forward), _or_else(_fused_backward, heads_backward)
