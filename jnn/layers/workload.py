"""How much memory and arithmetic a model needs, from its shapes alone."""

import math
from typing import NamedTuple

import jax

from jnn.layers.base import Layer, Shape
from jnn.layers.containers import sites


class Workload(NamedTuple):
    row_bytes: int  # every layer's output, for one example
    row_products: int  # multiplications in one example's forward pass
    parameter_bytes: int


def workload(model: Layer, shape: Shape) -> Workload:
    values, products, parameters = math.prod(shape), 0, 0
    for site in sites(model, shape):
        own = sum(leaf.size for leaf in jax.tree.leaves(site.params))
        places = math.prod(site.output[:-1])
        values += math.prod(site.output)
        products += places * own
        parameters += own
    return Workload(4 * values, products, 4 * parameters)
