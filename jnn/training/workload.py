"""How much memory and arithmetic a model needs, from its shapes alone."""

import math
from typing import Any, NamedTuple

import jax

from jnn.core.layer import Layer
from jnn.core.reuse import cached
from jnn.core.shapes import as_example, parameter_shapes, sites


class Workload(NamedTuple):
    row_bytes: int  # every layer's output, for one example
    row_products: int  # multiplications in one example's forward pass
    parameter_bytes: int
    widest_bytes: int  # the largest layer's output, for one example


@cached
def workload(model: Layer, example: Any) -> Workload:
    sizes, products = [_size(example)], 0
    for site in sites(model, example):
        if not site.layer.children():
            outputs = jax.tree.leaves(as_example(site.output))
            sizes.append(_size(outputs))
            products += _size(site.params) * max(
                (math.prod(y.shape[:-1]) for y in outputs), default=0
            )
    parameters = _size(parameter_shapes(model, example))
    return Workload(4 * sum(sizes), products, 4 * parameters, 4 * max(sizes))


def _size(shapes: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))
