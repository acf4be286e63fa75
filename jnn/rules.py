"""Learning rules other than backpropagation, and backward passes that you swap in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import glorot_uniform

from jnn import host
from jnn.backprop.functions import value_and_grad
from jnn.backprop.rule import Rule
from jnn.core import trees
from jnn.core.arrays import Shape
from jnn.core.functions import remember
from jnn.core.layer import Layer, Training, forward
from jnn.core.shapes import Site
from jnn.core.trees import Params
from jnn.core.wrapper import Wrapper
from jnn.losses import Loss

__all__ = [
    "DirectFeedbackAlignment",
    "FeedbackAlignment",
    "Rule",
    "SignSymmetry",
    "WithBackward",
    "angles",
    "straight_through",
]


@dataclass(frozen=True)
class FeedbackAlignment(Rule):
    """Send gradients back through fixed random weights (Lillicrap and others, 2016)."""

    def init(self, key: Array, site: Site, outputs: Shape) -> Params:
        return {"weight": glorot_uniform()(key, site.params["weight"].shape)}

    def weight(self, weight: Array, feedback: Params) -> Array:
        return feedback["weight"]


@dataclass(frozen=True)
class DirectFeedbackAlignment(Rule):
    """Send each layer's input a fixed random projection of the output's error (Nøkland, 2016)."""

    def init(self, key: Array, site: Site, outputs: Shape) -> Params:
        return {"projection": glorot_uniform()(key, (math.prod(outputs), math.prod(site.input)))}

    def send(self, dx: Array, error: Array, feedback: Params) -> Array:
        projection = feedback["projection"].astype(error.dtype)
        return (error.reshape(len(error), -1) @ projection).reshape(dx.shape)


@dataclass(frozen=True)
class SignSymmetry(Rule):
    """Send gradients back through the weights' signs, scaled by their mean magnitude."""

    def weight(self, weight: Array, feedback: Params) -> Array:
        return jnp.sign(weight) * jnp.abs(weight).mean()


@dataclass(frozen=True)
class WithBackward(Wrapper):
    """``layer``, with ``rule(params, x, dy) -> (dparams, dx)`` as its backward."""

    rule: Callable[[Params, Array, Array], tuple[Params, Array]]

    linear = False

    def __post_init__(self) -> None:
        super().__post_init__()
        remember(self.rule, "WithBackward")

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        y, saved = forward(self.layer, params, x, training)
        return y, (x, saved)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        return self.rule(params, saved[0], dy)

    def running(self, params: Params, saved: Any) -> Params:
        return self.layer.running(params, saved[1])


def straight_through(layer: Layer) -> Layer:
    """Return a layer without parameters whose backward hands dy on unchanged."""
    return WithBackward(layer, _unchanged)


def _unchanged(params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
    return {}, dy


def angles(
    model: Layer,
    loss: Loss,
    params: Params,
    x: Any,
    y: Any,
    rule: Rule,
    feedback: Params | None = None,
) -> dict[str, float]:
    """Return, for each layer with parameters, the degrees between the rule's and the true gradient.

    Below 90 the rule goes downhill. The angle is NaN where either gradient is zero.
    """
    true = value_and_grad(model, loss)(params, x, y)[1]
    ruled = value_and_grad(model, loss, rule=rule)(params, x, y, feedback=feedback)[1]
    found = {}
    for path, _ in model.walk():
        if trees.at(true, path):
            a, b = (_direction(trees.at(grads, path)) for grads in (true, ruled))
            found[path] = math.degrees(2 * math.atan2(host.norm(a - b), host.norm(a + b)))
    return found


def _direction(tree: Params) -> np.ndarray:
    flat = np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
    return flat / (host.norm(flat) or math.nan)
