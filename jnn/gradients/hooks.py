"""Step into the backward pass, layer by layer. Traces, norms and rules are all built on this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from jnn import trees
from jnn.layers.base import Layer, Shape, Wrapper, key_of
from jnn.layers.containers import Site, sites
from jnn.trees import Params


class Visit(NamedTuple):
    """The backward pass as it reaches one layer."""

    path: str
    layer: Layer
    params: Params
    x: Array
    y: Array
    saved: Any
    dy: Array
    dx: Array | None = None  # known once the layer has run


Step = Callable[[Visit], tuple[Params, Array]]


def backprop(visit: Visit) -> tuple[Params, Array]:
    """The usual step: the layer's own backward."""
    return visit.layer.backward(visit.params, visit.saved, visit.dy)


def hooked(model: Layer, step: Step = backprop) -> Layer:
    """Return the model with ``step`` as each layer's backward.

    What one hooked copy of a model saves, any other can run backward from.
    """
    return model.map(partial(_hook, step))


@dataclass(frozen=True)
class _Hook(Wrapper):
    path: str
    step: Step

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, y, own = saved
        return self.step(Visit(self.path, self.layer, params, x, y, own, dy))


def _hook(step: Step, path: str, layer: Layer) -> Layer:
    return _Hook(layer, path, step)


@dataclass(frozen=True)
class Rule:
    """Decides what each Dense and Conv layer sends back to the layer before it.

    This base class is backpropagation. A subclass overrides any of the first three methods.
    """

    def init(self, key: Array, site: Site, outputs: Shape) -> Params:
        """Return one layer's fixed feedback. ``outputs`` is the shape of the model's output."""
        return {}

    def weight(self, weight: Array, feedback: Params) -> Array:
        """Return the weight to send the gradient back through."""
        return weight

    def send(self, dx: Array, error: Array, feedback: Params) -> Array:
        """Return what to send back in place of ``dx``. ``error`` is the output's gradient."""
        return dx

    def feedback(self, key: Array, model: Layer, shape: Shape) -> Params:
        """Return the feedback of a whole model, named as its parameters are."""
        places = sites(model, tuple(shape))
        return trees.assemble(
            (site.path, self.init(key_of(key, site.path), site, places[-1].output))
            for site in places
            if site.layer.linear
        )

    def step(self, feedback: Params, error: Array, visit: Visit) -> tuple[Params, Array]:
        if not visit.layer.linear:
            return backprop(visit)
        feedback, true = trees.at(feedback, visit.path), visit.params["weight"]
        weight = self.weight(true, feedback).astype(true.dtype)
        dparams, dx = backprop(visit._replace(params=visit.params | {"weight": weight}))
        return dparams, self.send(dx, error, feedback).astype(dx.dtype)
