"""From ids, and from places in a sequence, to vectors."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, normal

from jnn.core.arrays import Shape, spread
from jnn.core.errors import ShapeError, positive
from jnn.core.layer import Layer
from jnn.core.trees import Params
from jnn.layers.dense import TransposedDense, dense_factors
from jnn.layers.window import check_images


def embedding_forward(params: Params, x: Array) -> tuple[Array, Array]:
    """y = W[x]. Compiled code cannot raise, so an id outside W gives NaN. Saves the ids."""
    ids = x.astype(jnp.int32)
    ids = jnp.where(ids.astype(x.dtype) == x, ids, -1)
    rows = jnp.asarray(params["weight"]).at[ids]
    return rows.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False), ids


def embedding_backward(params: Params, ids: Array, dy: Array) -> tuple[Params, None]:
    """dW[i] = Σ dy over the places whose id is i. Ids have no gradient."""
    return {"weight": jnp.zeros(params["weight"].shape, dy.dtype).at[ids].add(dy)}, None


@dataclass(frozen=True)
class Embedding(Layer):
    """Look up a vector of ``features`` for each id from 0 to ``count`` - 1. They start N(0, 1)."""

    count: int
    features: int
    weight_init: Initializer | None = field(default=None, kw_only=True, repr=False)

    stepwise = True
    forward = staticmethod(embedding_forward)
    backward = staticmethod(embedding_backward)

    def __post_init__(self) -> None:
        positive(self.count, "Embedding count")
        positive(self.features, "Embedding features")

    def init(self, key: Array, shape: Shape) -> Params:
        return {"weight": (self.weight_init or normal(1))(key, (self.count, self.features))}

    def factors(self, ids: Array, dy: Array) -> tuple[Array, Array]:
        """An embedding is a dense layer on one-hot vectors."""
        return dense_factors(jax.nn.one_hot(ids, self.count, dtype=dy.dtype), dy)

    def transposed(self) -> Layer:
        return TransposedDense()


@dataclass(frozen=True)
class Positions(Layer):
    """Add a learned vector for each place in a sequence (..., T, C), of up to ``length`` steps."""

    length: int

    stepwise = True

    def __post_init__(self) -> None:
        positive(self.length, "Positions length")

    def init(self, key: Array, shape: Shape) -> Params:
        check_images(shape, 1)
        return {"weight": normal(0.02)(key, (self.length, shape[-1]))}

    def forward(self, params: Params, x: Array) -> tuple[Array, None]:
        """y[t] = x[t] + W[t]."""
        if x.shape[-2] > self.length:
            raise ShapeError(f"there are {self.length} positions, for {x.shape[-2]} steps")
        return x + spread(params["weight"][: x.shape[-2]], x), None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        """dW[t] = Σ dy[t] over the batch; dx = dy."""
        used = dy.sum(tuple(range(dy.ndim - 2)))
        return {"weight": jnp.pad(used, [(0, self.length - len(used)), (0, 0)])}, dy
