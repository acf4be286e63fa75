"""Self-attention. The equations are for one head, with queries, keys and values of (T, D).

Query t sees the first ``visible[t]`` keys. That makes attention causal, and hides padding.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Value, add_gradients, spread, widened
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.padding import gradient_for, is_padded, padded_like, values_of
from jnn.core.trees import Params
from jnn.layers.dense import Dense, init_weight_and_bias
from jnn.layers.window import check_images

INPUTS = "query", "key", "value"
SCORE_BYTES = 32 << 20
"""The (T, T) scores are never saved, and are made for as many heads at a time as fit in this."""


def attention_weights(q: Array, k: Array, visible: Array) -> Array:
    """P = softmax(S) along each row, for S = Q Kᵀ / √D."""
    scores = widened(q @ k.T) / math.sqrt(q.shape[-1])
    is_seen = jnp.arange(len(k), dtype=visible.dtype)[None, :] < visible[:, None]
    return jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf)).astype(q.dtype)


def attention_forward(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """Y = P V."""
    return attention_weights(q, k, visible) @ v


def attention_backward(
    q: Array, k: Array, v: Array, dy: Array, visible: Array
) -> tuple[Array, Array, Array]:
    """Back through the three steps: the weighted sum, the softmax, and the scores."""
    p = attention_weights(q, k, visible)
    dv, dp = p.T @ dy, dy @ v.T
    dscores = p * (dp - (p * dp).sum(-1, keepdims=True))  # zero wherever P is
    dscores /= math.sqrt(q.shape[-1])
    return dscores @ k, dscores.T @ q, dv


def heads_forward(q: Array, k: Array, v: Array, visible: Array, layer: "Attention") -> Array:
    """For (..., T, C), whose heads lie side by side."""
    return _by_head(attention_forward, layer.heads, visible, q, k, v)


def heads_backward(
    q: Array, k: Array, v: Array, dy: Array, visible: Array, layer: "Attention"
) -> tuple[Array, Array, Array]:
    return _by_head(attention_backward, layer.heads, visible, q, k, v, dy)


@dataclass(frozen=True)
class Projection(Dense):
    """A dense layer with as many features as it gets."""

    features: int = 1

    def init(self, key: Array, shape: Any) -> Params:
        return init_weight_and_bias(key, (shape[-1],) * 2, self.bias, self.weight_init)


@dataclass(frozen=True)
class Attention(Layer):
    """Multi-head self-attention on (..., T, C). Its children are its four dense layers."""

    heads: int
    causal: bool = False
    bias: bool = True

    mix: ClassVar[Any] = staticmethod(heads_forward)
    mix_backward: ClassVar[Any] = staticmethod(heads_backward)

    def __post_init__(self) -> None:
        positive(self.heads, "Attention heads")
        vars(self).update(dict.fromkeys((*INPUTS, "output"), Projection(bias=self.bias)))

    def init(self, key: Array, shape: Any) -> Params:
        check_images(values_of(shape), 1)
        return self.init_children(key, shape)

    def forward(self, params: Params, x: Value) -> tuple[Value, Any]:
        if (features := values_of(x).shape[-1]) % self.heads:
            raise ShapeError(f"{self.heads} heads do not divide {features} features")
        qkv, saved = zip(*(self.forward_child(n, params, x, None) for n in INPUTS), strict=True)
        qkv, visible = tuple(map(values_of, qkv)), self._visible(x)
        mixed = self.mix(*qkv, visible, Attention(self.heads, self.causal))
        y, last = self.forward_child("output", params, padded_like(x, mixed), None)
        return y, (qkv, visible, saved, last)

    def backward(self, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
        """x is read three times, so its three gradients add up."""
        (qkv, visible, saved, last), dx = saved, None
        dparams, dmixed = self.backward_child("output", params, last, dy)
        dqkv = self.mix_backward(
            *qkv, values_of(dmixed), visible, Attention(self.heads, self.causal)
        )
        for name, own, d in zip(INPUTS, saved, dqkv, strict=True):
            part, dread = self.backward_child(name, params, own, gradient_for(dy, d))
            dparams, dx = dparams | part, add_gradients(dx, dread)
        return dparams, dx

    def _visible(self, x: Value) -> Array:
        check_images(values_of(x).shape, 1)
        everywhere = jnp.ones(values_of(x).shape[:-1], jnp.float32)
        steps = everywhere.shape[-1]
        visible = spread(jnp.arange(1, steps + 1, dtype="f4"), everywhere) if self.causal else steps
        if is_padded(x):
            visible = jnp.minimum(visible, x["lengths"][..., None].clip(1).astype("f4"))
        return everywhere * visible


def _by_head(function: Callable[..., Any], heads: int, visible: Array, *arrays: Array) -> Any:
    """Run a function of one head's (T, D) arrays on each head of each row."""
    shape = *_, steps, features = arrays[0].shape
    rows, width = math.prod(shape[:-2]), features // heads
    each = [a.reshape(rows, steps, heads, width).swapaxes(1, 2) for a in arrays]
    each = [a.reshape(rows * heads, steps, width) for a in each]
    each.append(visible.reshape(rows, steps).repeat(heads, 0))
    at_once = max(1, SCORE_BYTES // (4 * steps * steps))
    run = functools.partial(lax.map, lambda own: function(*own), batch_size=at_once)
    found = (
        jax.vmap(function)(*each)
        if not isinstance(rows, int) or at_once >= rows * heads
        else run(each)
    )
    return jax.tree.map(
        lambda a: a.reshape(rows, heads, steps, width).swapaxes(1, 2).reshape(shape), found
    )
