"""What a learning rule is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jnn.core import trees
from jnn.core.arrays import Shape, Value
from jnn.core.layer import Layer, key_of
from jnn.core.shapes import Site, as_example, sites
from jnn.core.trees import Params
from jnn.core.visits import Visit, backpropagate


@dataclass(frozen=True)
class Rule:
    """Decides what each Dense and Conv layer sends back to the layer before it, and how it learns.

    This base class is backpropagation. A subclass overrides any of the first four methods.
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

    def update(self, visit: Visit, error: Array, feedback: Params) -> Params:
        """Return what the optimizer gets in place of the layer's gradient, ``visit.dparams``.

        ``visit`` also has the layer's ``x``, ``y``, ``dy`` and ``params``.
        """
        return visit.dparams

    @property
    def changes_updates(self) -> bool:
        return type(self).update is not Rule.update

    def feedback(self, key: Array, model: Layer, shape: Any) -> Params:
        """Return the feedback of a whole model, by the paths of its layers."""
        places = sites(model, shape)
        shapes = [a.shape for a in jax.tree.leaves(as_example(places[-1].output))]
        outputs = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
        return trees.assemble(
            (site.path, self.init(key_of(key, site.path), site, outputs))
            for site in places
            if site.layer.linear
        )

    def stepper(self, feedback: Params, doutputs: Value, shares: Array) -> Callable[[Visit], Any]:
        """The step to take at each layer. Several outputs count as one long vector."""
        errors = jax.tree.leaves(doutputs)
        if len(errors) > 1:
            errors = [jnp.hstack([error.reshape(len(error), -1) for error in errors])]
        return lambda visit: self.step(feedback, errors[0], visit._replace(shares=shares))

    def step(self, feedback: Params, error: Array, visit: Visit) -> tuple[Params, Value]:
        if not visit.layer.linear:
            return backpropagate(visit)
        feedback, true = trees.at(feedback, visit.path), visit.params["weight"]
        weight = self.weight(true, feedback).astype(true.dtype)
        dparams, dx = backpropagate(visit._replace(params=visit.params | {"weight": weight}))
        dparams = self.update(visit._replace(dparams=dparams, dx=dx), error, feedback)
        return dparams, self.send(dx, error, feedback).astype(dx.dtype)
