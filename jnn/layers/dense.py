"""The fully connected layer."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, glorot_uniform

from jnn.layers.base import Layer, Shape, ShapeError, positive, spread, sum_leading
from jnn.trees import Params


def dense_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = x W + b, for x (..., C), W (C, F) and b (F,). Saves x.

    >>> dense_forward({"weight": jnp.array([[2.0], [3.0]])}, jnp.array([1.0, 10.0]))[0]
    Array([32.], dtype=float32)
    """
    check_features(params, x)
    y = x @ params["weight"]
    if "bias" in params:
        y += spread(params["bias"], y)
    return y, x


def dense_backward(params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
    """dW = xᵀ dy and db = Σ dy, both summed over the leading axes; dx = dy Wᵀ."""
    dparams = {"weight": jnp.einsum("...c,...f->cf", x, dy)}
    if "bias" in params:
        dparams["bias"] = sum_leading(dy)
    return dparams, dy @ params["weight"].T


@dataclass(frozen=True)
class Dense(Layer):
    """Map the last axis to ``features`` values."""

    features: int
    bias: bool = True
    weight_init: Initializer | None = field(default=None, kw_only=True, repr=False)

    linear = True
    forward = staticmethod(dense_forward)
    backward = staticmethod(dense_backward)

    def __post_init__(self) -> None:
        positive(self.features, "Dense features")

    def init(self, key: Array, shape: Shape) -> Params:
        return init_linear(key, (shape[-1], self.features), self.bias, self.weight_init)


def check_features(params: Params, x: Array) -> None:
    if x.shape[-1:] != params["weight"].shape[:1]:
        raise ShapeError(
            f"expected {len(params['weight'])} features on the last axis, got shape {x.shape}. "
            "Images need Flatten() before Dense"
        )


def init_linear(key: Array, shape: Shape, bias: bool, weight_init: Initializer | None) -> Params:
    """A weight of ``shape``, Glorot-uniform by default, and a bias of zeros."""
    weight = (weight_init or glorot_uniform())(key, shape)
    return {"weight": weight} | ({"bias": jnp.zeros(shape[-1], weight.dtype)} if bias else {})
