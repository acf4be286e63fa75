"""A model as a table."""

import math
from typing import Any

from jnn.core import trees
from jnn.core.layer import Layer
from jnn.core.shapes import as_example, parameter_shapes, shapes_of, sites
from jnn.text import table


def summary(model: Layer, shape: Any) -> str:
    if shape is None:
        return table(["layer", "settings"], [(path, repr(layer)) for path, layer in model.walk()])
    params = parameter_shapes(model, shape)
    rows = [
        (site.path, repr(site.layer), str(site.output), _count(trees.at(params, site.path)))
        for site in sites(model, shape)
        if not site.layer.children()
    ]
    first = "input", "", str(shapes_of(as_example(shape))), ""
    total = "total", "", "", _count(params)
    return table(["layer", "settings", "output", "parameters"], [first, *rows, total])


def _count(params: trees.Params) -> int:
    flat = trees.flatten(params)
    return sum(math.prod(leaf.shape) for p, leaf in flat.items() if not trees.is_statistic(p))
