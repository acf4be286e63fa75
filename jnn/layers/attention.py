"""Self-attention. The equations are for one head, with queries, keys and values of (T, D)."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Shape, widened
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.trees import Params
from jnn.layers.dense import Dense, init_weight_and_bias
from jnn.layers.window import check_images

SCORE_BYTES = 32 << 20
"""The (T, T) scores are never saved, and are made for as many heads at a time as fit in this."""


def attention_weights(q: Array, k: Array, causal: bool) -> Array:
    """P = softmax(S) along each row, for S = Q Kᵀ / √D. If causal, no step sees a later one."""
    scores = widened(q @ k.T) / math.sqrt(q.shape[-1])
    if causal:
        scores = jnp.where(jnp.tri(len(q), dtype=bool), scores, -jnp.inf)
    return jax.nn.softmax(scores).astype(q.dtype)


def attention_forward(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    """Y = P V."""
    return attention_weights(q, k, causal) @ v


def attention_backward(
    q: Array, k: Array, v: Array, dy: Array, causal: bool = False
) -> tuple[Array, Array, Array]:
    """Back through the three steps: the weighted sum, the softmax, and the scores."""
    p = attention_weights(q, k, causal)
    dv, dp = p.T @ dy, dy @ v.T
    dscores = p * (dp - (p * dp).sum(-1, keepdims=True))  # zero wherever P is masked
    dscores /= math.sqrt(q.shape[-1])
    return dscores @ k, dscores.T @ q, dv


@dataclass(frozen=True)
class Projection(Dense):
    """A dense layer with as many features as it gets."""

    features: int = 1

    def init(self, key: Array, shape: Shape) -> Params:
        return init_weight_and_bias(key, (shape[-1],) * 2, self.bias, self.weight_init)


@dataclass(frozen=True)
class Attention(Layer):
    """Multi-head self-attention on (..., T, C). Its children are its four dense layers."""

    heads: int
    causal: bool = False
    bias: bool = True

    def __post_init__(self) -> None:
        positive(self.heads, "Attention heads")
        vars(self).update(dict.fromkeys((*INPUTS, "output"), Projection(bias=self.bias)))

    def init(self, key: Array, shape: Shape) -> Params:
        check_images(shape, 1)
        return self.init_children(key, shape)

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        if x.shape[-1] % self.heads:
            raise ShapeError(f"{self.heads} heads do not divide {x.shape[-1]} features")
        qkv, saved = zip(*(self.forward_child(n, params, x, None) for n in INPUTS), strict=True)
        y, last = self.forward_child("output", params, self._by_head(attention_forward, *qkv), None)
        return y, (qkv, saved, last)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        """x is read three times, so its three gradients add up."""
        qkv, saved, last = saved
        dparams, dmixed = self.backward_child("output", params, last, dy)
        dx = jnp.zeros_like(dy)
        for name, own, d in zip(
            INPUTS, saved, self._by_head(attention_backward, *qkv, dmixed), strict=True
        ):
            part, dread = self.backward_child(name, params, own, d)
            dparams, dx = dparams | part, dx + dread
        return dparams, dx

    def _by_head(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Run a function of one head's (T, D) arrays on each head of each row."""
        *lead, steps, features = arrays[0].shape
        shape = math.prod(lead), steps, self.heads, features // self.heads
        heads = [a.reshape(shape).swapaxes(1, 2).reshape(-1, steps, shape[-1]) for a in arrays]
        function = functools.partial(function, causal=self.causal)
        at_once = max(1, SCORE_BYTES // (4 * steps * steps))
        if at_once >= len(heads[0]):
            found = jax.vmap(function)(*heads)
        else:
            found = lax.map(lambda each: function(*each), heads, batch_size=at_once)

        def joined(a: Array) -> Array:
            return (
                a.reshape(shape[0], self.heads, *a.shape[1:])
                .swapaxes(1, 2)
                .reshape(arrays[0].shape)
            )

        return jax.tree.map(joined, found)


INPUTS = "query", "key", "value"
