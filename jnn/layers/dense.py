"""The fully connected layer."""

import math
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, glorot_uniform

from jnn.core.arrays import Shape, as_float, spread, sum_leading
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.trees import Params


def dense_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = x W + b, for x (..., C), W (C, F) and b (F,). Saves x.

    >>> dense_forward({"weight": jnp.array([[2.0], [3.0]])}, jnp.array([1.0, 10.0]))[0]
    Array([32.], dtype=float32)
    """
    check_features(params, x)
    x = as_float(x, params["weight"].dtype)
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


def dense_factors(x: Array, dy: Array) -> tuple[Array, Array]:
    """x and dy, with whatever axes lie between the rows and the features as one."""
    uses = math.prod(x.shape[1:-1])
    return x.reshape(len(x), uses, x.shape[-1]), dy.reshape(len(x), uses, dy.shape[-1])


@dataclass(frozen=True)
class Dense(Layer):
    """Map the last axis to ``features`` values."""

    features: int
    bias: bool = True
    weight_init: Initializer | None = field(default=None, kw_only=True, repr=False)

    stepwise = True
    linear = True
    forward = staticmethod(dense_forward)
    backward = staticmethod(dense_backward)
    factors = staticmethod(dense_factors)

    def __post_init__(self) -> None:
        positive(self.features, "Dense features")

    def init(self, key: Array, shape: Shape) -> Params:
        return init_weight_and_bias(key, (shape[-1], self.features), self.bias, self.weight_init)

    def transposed(self) -> Layer:
        return TransposedDense()


@dataclass(frozen=True)
class TransposedDense(Layer):
    """y = x Wᵀ, with the weight of another layer: see `jnn.Tied`."""

    stepwise = True
    linear = True

    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        return dense_forward({"weight": params["weight"].T}, x)

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        """dW = dyᵀ x and dx = dy W: the input and the cotangent change places."""
        return {"weight": jnp.einsum("...c,...f->cf", dy, x)}, dy @ params["weight"]

    def factors(self, x: Array, dy: Array) -> tuple[Array, Array]:
        return dense_factors(dy, x)


def check_features(params: Params, x: Array) -> None:
    if x.shape[-1:] != params["weight"].shape[:1]:
        raise ShapeError(
            f"expected {len(params['weight'])} features on the last axis, got shape {x.shape}. "
            "Images need Flatten() before Dense"
        )


def init_weight_and_bias(
    key: Array, shape: Shape, bias: bool, weight_init: Initializer | None
) -> Params:
    """A weight of ``shape``, Glorot-uniform by default, and a bias of zeros."""
    weight = (weight_init or glorot_uniform())(key, shape)
    return {"weight": weight} | ({"bias": jnp.zeros(shape[-1], weight.dtype)} if bias else {})
