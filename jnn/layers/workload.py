"""How much memory and arithmetic a model needs, from its shapes alone."""

import math
from typing import NamedTuple

import jax

from jnn.layers.base import Layer, Shape
from jnn.layers.containers import sites
from jnn.layers.tiles import ACCELERATOR_TILE_BYTES, CPU_TILE_BYTES, tile_size


class Workload(NamedTuple):
    row_bytes: int  # activations and patches, for one example
    row_products: int  # multiplications in one example's forward pass
    parameter_bytes: int


def workload(model: Layer, shape: Shape) -> Workload:
    values, products, parameters = math.prod(shape), 0, 0
    for site in sites(model, shape):
        own = sum(leaf.size for leaf in jax.tree.leaves(site.params))
        places = math.prod(site.output[:-1])
        values += math.prod(site.output) + (places * own // site.output[-1] if own else 0)
        products += places * own
        parameters += own
    return Workload(4 * values, products, 4 * parameters)


def rows_per_tile(model: Layer, batch_shape: Shape, is_cpu: bool) -> int:
    load = workload(model, batch_shape[1:])
    # Each tile reads every weight and adds to every gradient, so large weights want large tiles.
    budget = max(CPU_TILE_BYTES if is_cpu else ACCELERATOR_TILE_BYTES, 8 * load.parameter_bytes)
    return tile_size(batch_shape[0], load.row_bytes, budget)
